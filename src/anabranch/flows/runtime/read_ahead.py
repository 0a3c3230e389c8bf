"""What a reader has read beyond its positions, while helpers prepare it.

None of it is saved. A reader that is loaded again reads it again, and ignores the late answers.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anabranch.connectors.following import PollResult
from anabranch.connectors.source import TextBatch
from anabranch.flows.runtime.helping import Prepared
from anabranch.vats.references import Ref
from anabranch.vats.scope import thread

_PIECE_SECONDS = 0.025
"""How much work a helper is given at once."""
_PIECES_EACH = 4
_LONGEST_PAUSE = 256


@dataclass
class Piece:
    number: int
    polled: PollResult
    helper: Ref[Any] | None
    """The one that has yet to answer."""
    prepared: Prepared | None = None


class ReadAhead:
    def __init__(self) -> None:
        self.helpers: Sequence[Ref[Any]] | None = None
        """None until the reader has asked for them."""
        self.pieces: deque[Piece] = deque()
        self.was_lost = False
        """Whether pieces were under way when it was saved."""
        self._count = self._pause = 0
        self._next_pause = 1
        """After a failure, the reader works alone for this many reads."""
        self._seconds_each: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pieces": deque(), "was_lost": self.was_lost or bool(self.pieces)}

    @property
    def is_full(self) -> bool:
        return len(self.pieces) >= _PIECES_EACH * max(1, len(self.helpers or ()))

    @property
    def is_paused(self) -> bool:
        return self._pause > 0 or self._seconds_each is None

    def piece_size(self, most: int) -> int:
        fitting = _PIECE_SECONDS / self._seconds_each if self._seconds_each else most
        return max(1, min(most, int(fitting), 10 * thread.scope.host.limits.slice_records))

    def is_worth_sharing(self, polled: PollResult, least_seconds: float) -> bool:
        """It is if it is text, there is more behind it, and it would take a while."""
        batches = [batch for piece in polled.pieces for batch in piece.batches]
        texts = [batch for batch in batches if isinstance(batch, TextBatch)]
        if self.is_paused or not polled.behind or not texts or len(texts) < len(batches):
            return False
        return sum(len(text.records) for text in texts) * (self._seconds_each or 0) >= least_seconds

    def add(self, polled: PollResult, *, share: bool) -> Piece:
        """With `share`, it is for the helper that has least to do."""
        busy = Counter(piece.helper for piece in self.pieces)
        helper = min(self.helpers, key=busy.__getitem__) if share and self.helpers else None
        self._count += 1
        self.pieces.append(Piece(self._count, polled, helper))
        return self.pieces[-1]

    def answered(self, number: int, prepared: Prepared | None) -> None:
        for piece in self.pieces:
            if piece.number == number:
                piece.helper, piece.prepared = None, prepared
                if prepared is None:
                    self.failed()

    def note_speed(self, records: int, seconds: float, *, was_shared: bool) -> None:
        if records:
            self._seconds_each = seconds / records
        if was_shared:
            self._next_pause = 1
        elif records:
            self._pause = max(0, self._pause - 1)

    def failed(self) -> None:
        if self._pause:
            return
        self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause, _LONGEST_PAUSE)
