"""Turn where a batch's records came from into data, so that the batch can be stored."""

import itertools
from dataclasses import dataclass
from typing import Any, TypeVar

from anabranch.base.errors import ReadError
from anabranch.connectors.source import Place, SourceBatch

B = TypeVar("B", bound=SourceBatch | ReadError)


@dataclass
class Places:
    """A batch's `locate`, as data."""

    first: Place
    positions: range | list[int]

    def __call__(self, index: int) -> Place:
        return self.first._replace(position=self.positions[index])


def as_data(batch: B) -> B:
    if not isinstance(batch, SourceBatch):
        return batch
    count, locate = len(batch.records), batch.locate
    if not count or (first := locate(0)) is None:
        return type(batch)(batch.records)
    positions: Any = range(first.position, first.position + count)
    if locate(count - 1) != first._replace(position=positions[-1]):
        places = map(locate, range(count))
        positions = [place.position for place in itertools.takewhile(bool, places) if place]
    return type(batch)(batch.records, Places(first, positions))
