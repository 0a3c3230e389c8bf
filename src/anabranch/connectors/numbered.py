"""Write to a server exactly once, by keeping each batch's number there in the same transaction."""

import os
import pickle
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from xxhash import xxh3_64_hexdigest

from anabranch.base import stored
from anabranch.base.errors import BadRecordError, WriteError
from anabranch.connectors.sink import Appender


class Ledger(Protocol):
    """One writer's connection. After an error it is closed."""

    def append(self, number: int, digest: str, rows: list[Any]) -> tuple[int, str]:
        """Write the rows if `comes_next` says so. Give the number and the digest of the last batch
        that the server has then taken, where the number -1 stands for none."""

    def close(self) -> None: ...


def comes_next(number: int, last: int | None) -> bool:
    """Is this batch to be written, when `last` is the last that the server has taken?

    None is unknown, as when a server lets the number expire. The store is then trusted.
    """
    return last is None or last == number - 1


class NumberedAppender(Appender[Any]):
    """The server keeps the number of each writer's last batch, under the writer's name.

    That name is random, and is kept in the store. So a new store starts afresh, and an older copy
    of the same store is detected, as is a server that has lost commits.
    """

    keeps_ledger_after_refusal = False
    """Whether a ledger that has raised `BadRecordError` can be used again."""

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
        rows = self.rows(records)
        try:
            return stored.dumps((name, rows)), name
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise BadRecordError(
                f"A record for {self._shown} cannot be stored: {error}.\nConvert it in a map step."
            ) from error

    def split(self, piece: bytes) -> list[tuple[bytes, Any]]:
        name, rows = pickle.loads(piece)
        return [(stored.dumps((name, [row])), self.as_record(row)) for row in rows]

    def as_record(self, row: Any) -> Any:
        """Give what is diverted for a row that the server refuses."""
        return row

    def how_to_accept_loss(self, name: str, number: int) -> str:
        """Say how the writer `name` can go on at batch `number`, without the ones before it."""
        return "give the sink a new name."

    def append(self, writer: int, number: int, pieces: list[bytes], position: Any) -> Any:
        rows: list[Any] = []
        for piece in pieces:
            name, more = pickle.loads(piece)
            rows += more
        ledger = self._ledgers.pop(name, None) or self.connect(name)
        try:
            taken = ledger.append(number, digest := xxh3_64_hexdigest(b"".join(pieces)), rows)
        except BaseException as error:
            if isinstance(error, BadRecordError) and self.keeps_ledger_after_refusal:
                self._ledgers[name] = ledger
            else:
                ledger.close()
            raise
        self._ledgers[name] = ledger
        if taken[0] < number:
            self._ledgers.pop(name).close()  # it may remember a number that is about to be mended
            raise WriteError(
                f"{self._shown} has lost commits: it has {taken[0] + 1:,} of the {number:,} "
                "batches that it took from this writer. Nothing more was written.\nThe server may "
                "have been restored, or replaced by a standby that was behind. Put back its newer "
                f"data. To go on without the lost records, {self.how_to_accept_loss(name, number)}"
            )
        if taken != (number, digest):
            raise WriteError(
                f"{self._shown} has taken more from this job than the store knows of, at batch "
                f"{number:,}. Nothing was written.\nThe store is an older copy. Put back the "
                "newer one, or give the sink a new name and accept the repeats."
            )

    def close(self) -> None:
        while self._ledgers:
            self._ledgers.popitem()[1].close()
