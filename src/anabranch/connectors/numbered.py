"""Write to a server exactly once, by keeping each batch's number there in the same transaction."""

import os
import pickle
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from xxhash import xxh3_64_hexdigest

from anabranch.base import stored
from anabranch.base.errors import WriteError
from anabranch.connectors.sink import Appender


class Ledger(Protocol):
    """One writer's connection. After an error it is closed."""

    def append(self, number: int, digest: str, rows: list[Any]) -> tuple[int, str]:
        """Write the rows unless the server has taken this batch or a later one. Give the number
        and the digest of the last batch that it has then taken."""

    def close(self) -> None: ...


class NumberedAppender(Appender[Any]):
    """A writer's name is random, and lies in the store. So a new store starts afresh, and an
    older copy of the same store is detected."""

    def __init__(self, sink: object) -> None:
        self._shown = str(sink)
        self._ledgers: dict[str, Ledger] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ledgers": {}}

    @abstractmethod
    def rows(self, records: Sequence[Any]) -> list[Any]:
        """In the turn: give what is to be sent, or raise for a record that cannot be."""

    @abstractmethod
    def connect(self, name: str) -> Ledger: ...

    def encode(self, records: Sequence[Any], memo: str | None) -> tuple[bytes, str]:
        name = memo or os.urandom(12).hex()
        return stored.dumps((name, self.rows(records))), name

    def split(self, piece: bytes) -> list[tuple[bytes, Any]]:
        name, rows = pickle.loads(piece)
        return [(stored.dumps((name, [row])), self.as_record(row)) for row in rows]

    def as_record(self, row: Any) -> Any:
        """Give what is diverted for a row that the server refuses."""
        return row

    def append(self, writer: int, number: int, pieces: list[bytes], position: None) -> None:
        rows: list[Any] = []
        for piece in pieces:
            name, more = pickle.loads(piece)
            rows += more
        ledger = self._ledgers.pop(name, None) or self.connect(name)
        try:
            taken = ledger.append(number, digest := xxh3_64_hexdigest(b"".join(pieces)), rows)
        except BaseException:
            ledger.close()
            raise
        self._ledgers[name] = ledger
        if taken != (number, digest):
            raise WriteError(
                f"{self._shown} has taken more from this job than the store knows of, at batch "
                f"{number:,}. Nothing was written.\nThe store is an older copy. Put back the "
                "newer one, or give the sink a new name and accept the repeats."
            )

    def close(self) -> None:
        while self._ledgers:
            self._ledgers.popitem()[1].close()
