"""Streams whose partitions a test spells out."""

import itertools
from collections.abc import Iterable
from typing import Any

import pytest

import anabranch as ab
from anabranch.engines import Engine


class Listed(ab.Source[Any]):
    """Each partition is an iterable, or an int from which to count for ever."""

    def __init__(self, parts: Iterable[Any]) -> None:
        self._parts = list(parts)

    def partitions(self) -> list[Any]:
        return self._parts

    def read(self, partition: Any) -> Iterable[Any]:
        return itertools.count(partition) if isinstance(partition, int) else list(partition)


def parts(engine: Engine, *partitions: Any) -> ab.Stream[Any]:
    return ab.read(Listed(partitions)).with_engine(engine)


def on(engine: Engine, records: Iterable[Any], partitions: int | None = None) -> ab.Stream[Any]:
    return ab.stream(records, partitions=partitions).with_engine(engine)


def needs(engine: Engine, capability: str) -> None:
    if capability not in engine.capabilities:
        pytest.skip(f"{engine} does not declare {capability!r}")


def same(record: Any) -> Any:
    return record
