"""A subscriber's vat. Its file of deliveries is both its audit trail and its queue, so one that
never reads takes only disk."""

import json
from functools import partial
from typing import Any

import anabranch as ab

PAGE = 512 * 1024
"""The bytes that a batch, a pull or a push has at most, give or take an event."""
_RETRY_SECONDS = 5


class Batcher:
    """Holds events back until there are `size`, or the first has waited for `seconds`.

    It uses private members of its agent, because a subscriber could call any public method.
    """

    def __init__(self, file: ab.Ref[Any], size: int, seconds: float, push: Any) -> None:
        self._agent = SubscriberAgent(file, push)
        self._size, self._seconds = size, seconds
        self._lines: ab.List[str] = ab.List()
        self._bytes, self._since = 0, 0.0
        """The size of the lines that are held back, and when the first of them came."""
        self._timed = False

    def agent(self, push: Any) -> ab.Ref[Any]:
        if push is not None and self._agent._push is not None:  # noqa: SLF001
            self._agent._push = push  # noqa: SLF001
        return ab.export(self._agent)

    def take(self, lines: list[str]) -> None:
        self._since = self._since if self._bytes else ab.now()
        self._lines.extend(lines)
        self._bytes += sum(map(len, lines))
        if (count := len(self._lines)) >= self._size or self._bytes > PAGE:
            self._release(count if self._bytes > PAGE else count - count % self._size)
        if self._bytes and not self._timed:
            self._check_later()

    def close(self) -> ab.Promise[None]:
        self._release(len(self._lines))
        return ab.when(self._agent._file.length(), self._destroy_file)  # noqa: SLF001

    def _destroy_file(self, length: int) -> ab.Promise[None]:
        return ab.destroy(self._agent._file)  # noqa: SLF001

    def _check_later(self) -> None:
        self._timed = True
        ab.after(max(0, self._since + self._seconds - ab.now()), self._check)

    def _check(self) -> None:
        self._timed = False
        if self._bytes and ab.now() < self._since + self._seconds:
            self._check_later()
        else:
            self._release(len(self._lines))

    def _release(self, count: int) -> None:
        if batch := self._lines[:count]:
            del self._lines[:count]
            self._bytes -= sum(map(len, batch))
            self._since = ab.now()
            self._agent._deliver(batch)  # noqa: SLF001


class SubscriberAgent:
    """What a subscriber holds. A cursor is an offset in its file."""

    def __init__(self, file: ab.Ref[Any], push: Any) -> None:
        self._file, self._push, self._trouble = file, push, ""
        self._acknowledged = self._length = self._recent_from = 0
        self._recent: ab.List[str] = ab.List()
        """The end of the file, for a subscriber that keeps up."""
        self._offered: list[int] = []
        self._arrival: Any = None
        if push is not None:
            self._push_next()

    def pull(self, acknowledge: int | None = None, wait: float = 20, limit: int = 1000) -> Any:
        """Give the `events` that are not acknowledged, and the `cursor` after them. If there are
        none, wait for some."""
        if self._push is not None:
            raise ab.UsageError("This subscriber's events are pushed to it.")
        valid_wait = isinstance(wait, int | float) and 0 <= wait <= 60
        if not valid_wait or type(limit) is not int or limit < 1:
            raise ab.UsageError("wait is 0 to 60 seconds, and limit a number of events.")
        if acknowledge is not None:
            self.acknowledge(acknowledge)
        if self._acknowledged < self._length or not wait:
            return self._read(limit)
        read = partial(self._read, limit)
        return ab.when(ab.timeout(self._next_arrival(), wait), read, read)

    def acknowledge(self, cursor: int) -> None:
        """Say that the events up to a cursor are dealt with. It is safe to repeat."""
        if type(cursor) is not int or not (cursor <= self._acknowledged or cursor in self._offered):
            raise ab.UsageError(f"{cursor!r:.40} is not a cursor that a recent pull gave.")
        self._acknowledged = max(self._acknowledged, cursor)
        self._offered = [offered for offered in self._offered if offered > cursor]
        self._forget(self._acknowledged)

    def status(self) -> dict[str, Any]:
        return {
            "delivered": self._length,
            "acknowledged": self._acknowledged,
            "error": self._trouble,
        }

    def _deliver(self, lines: list[str]) -> None:
        self._file.append(data := "\n".join([*lines, ""]), wait=False)
        self._recent.extend(lines)
        self._length += len(data)  # JSON is ASCII
        self._forget(self._length - PAGE)
        if self._arrival:
            self._arrival[1].resolve()
            self._arrival = None

    def _forget(self, until: int) -> None:
        count = 0
        while self._recent_from < until:
            self._recent_from += len(self._recent[count]) + 1
            count += 1
        del self._recent[:count]

    def _next_arrival(self) -> Any:
        self._arrival = self._arrival or ab.promise()
        return self._arrival[0]

    def _read(self, limit: int, woken: object = None) -> Any:
        if (start := self._acknowledged) == self._recent_from:
            return self._offer(start, limit, {"lines": self._recent[:limit]})
        return ab.when(self._file.lines(start, PAGE), partial(self._offer, start, limit))

    def _offer(self, start: int, limit: int, read: dict[str, Any]) -> dict[str, Any]:
        lines = read["lines"][:limit]
        cursor = start + sum(map(len, lines)) + len(lines)
        if cursor > self._acknowledged and cursor not in self._offered:
            self._offered = [*self._offered[-99:], cursor]
        return {"events": json.loads(f"[{','.join(lines)}]"), "cursor": cursor}

    def _push_next(self, result: object = None) -> None:
        if self._acknowledged < self._length:
            ab.when(ab.gather([self._read(1000)]), self._push_page, self._push_failed)
        else:
            ab.when(self._next_arrival(), self._push_next)

    def _push_page(self, pages: list[Any]) -> None:
        taken = self._push.receive(pages[0]["events"])
        ab.when(taken, partial(self._pushed, pages[0]["cursor"]), self._push_failed)

    def _pushed(self, cursor: int, result: object) -> None:
        self._acknowledged, self._offered, self._trouble = cursor, [], ""
        self._forget(cursor)
        self._push_next()

    def _push_failed(self, error: Exception) -> None:
        self._trouble = f"{type(error).__name__}: {error}"
        ab.after(_RETRY_SECONDS, self._push_next)
