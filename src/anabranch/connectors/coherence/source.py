"""Read a cache. The client cannot address its partitions, so the keys are shared out."""

from collections.abc import Iterable, Iterator
from typing import Any

from anabranch.base.chunks import chunked
from anabranch.base.errors import UsageError
from anabranch.connectors.coherence.cache import Cache
from anabranch.connectors.coherence.values import as_key, decode
from anabranch.connectors.source import PARTITIONS, Source

_AT_ONCE = 1000


class CoherenceSource(Source[Any]):
    """Gives a cache's "entries", "keys" or "values", in the order of the keys' JSON."""

    def __init__(self, cache: str, *, address: str | None = None, what: str = "entries") -> None:
        if what not in ("entries", "keys", "values"):
            raise UsageError(f'what= is "entries", "keys" or "values", not {what!r:.60}.')
        self._cache, self._what = Cache(cache, address), what

    def __str__(self) -> str:
        return f"read_coherence({self._cache.name})"

    def partitions(self) -> Iterable[list[bytes]]:
        keys = sorted(self._cache.keys())
        return list(chunked(keys, max(_AT_ONCE, len(keys) // PARTITIONS + 1)))

    def size(self, partition: list[bytes]) -> int:
        return 100 * len(partition)

    def read(self, partition: list[bytes]) -> Iterator[Any]:
        for keys in chunked(partition, _AT_ONCE):
            if self._what == "keys":
                yield from (as_key(decode(key)) for key in keys)
                continue
            for key, value in sorted(self._cache.get_all(keys).items()):
                yield (
                    decode(value)
                    if self._what == "values"
                    else (as_key(decode(key)), decode(value))
                )
