"""Visitors' sessions in a web server's log: one pipeline, as a backfill and as a live job."""

import random
import re
import tempfile
import time
from datetime import UTC, datetime, timedelta
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

import typer

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks

LINE = re.compile(r'(\S+) \S+ \S+ \[([^]]+)\] "(?:[^"\\]|\\.)*" \d+ \S+(?: "(?:[^"\\]|\\.)*"){0,2}')
STAMP = "%d/%b/%Y:%H:%M:%S %z"


def parse(line: str) -> tuple[str, datetime]:
    if not (found := LINE.fullmatch(line)):
        raise ValueError("This is not a line of a common or combined log.")
    return found[1], datetime.strptime(found[2], STAMP)


def as_row(result: tuple[tuple[ab.Window, str], int]) -> dict[str, Any]:
    (window, visitor), hits = result
    return {"visitor": visitor, "start": window.start, "end": window.end, "hits": hits}


def sessions(lines: ab.Stream[str], bad: ab.Sink[Any], idle: float | None = None) -> ab.Stream[Any]:
    """A session ends 30 minutes after its last hit. Lines may be a minute out of order."""
    return (
        lines.map(parse, on_error=ab.divert(bad))
        .window(ab.session(minutes=30), time=itemgetter(1), lateness=60, idle=idle)
        .group_by(itemgetter(0), c.count(), name="sessions")
        .map(as_row)
    )


def invent(count: int) -> list[str]:
    luck, start = random.Random(1), datetime(2026, 1, 1, tzinfo=UTC)
    times = (start + timedelta(seconds=20 * n - luck.randrange(60)) for n in range(count))
    return [f'v{luck.randrange(200)} - - [{t:{STAMP}}] "GET / HTTP/1.1" 200 1\n' for t in times]


def compare(lines: list[str], folder: Path) -> None:
    (log := folder / "access.log").write_text("".join(lines), encoding="utf-8")
    backfill = sessions(ab.read_text(log), sinks.jsonl(folder / "bad.jsonl")).to_list()
    print(f"backfill: {len(backfill):,} sessions")

    log.write_text("")
    live = engines.Live(folder / "state", "sessions", hosts=2)
    out, bad = sinks.jsonl(folder / "live.jsonl"), sinks.jsonl(folder / "bad-live.jsonl")
    with sessions(ab.read_text(log, follow=True).with_engine(live), bad).start(out):
        for start in range(0, len(lines), 500):
            with log.open("a", encoding="utf-8") as file:
                file.writelines(lines[start : start + 500])
            time.sleep(0.05)
    # Without follow, the same job reads the rest, and the end of input closes the last sessions.
    sessions(ab.read_text(log).with_engine(live), bad).write(out)
    found = ab.read_jsonl(folder / "live.jsonl").map(_with_datetimes).to_list()
    order = itemgetter("visitor", "start")
    same = sorted(found, key=order) == sorted(backfill, key=order)
    print(f"live, while the log grew: {len(found):,} sessions, {'the same' if same else 'OTHERS'}")


def _with_datetimes(row: dict[str, Any]) -> dict[str, Any]:
    return row | {end: datetime.fromisoformat(row[end]) for end in ("start", "end")}


def main(
    log: Annotated[Path | None, typer.Argument(exists=True, dir_okay=False)] = None,
    follow: Annotated[
        Path | None, typer.Option(help="Follow it, with state and output here.")
    ] = None,
) -> None:
    """Find the sessions in an access log, or an invented one: as a backfill, and then live."""
    if follow is not None and log is not None:
        lines = ab.read_text(log, follow=True).with_engine(
            engines.Live(follow / "state", "sessions")
        )
        bad, out = sinks.jsonl(follow / "bad.jsonl"), sinks.jsonl(follow / "sessions.jsonl")
        sessions(lines, bad).write(out)
    elif follow is not None:
        raise ab.UsageError("--follow needs a log.")
    else:
        given = [f"{line}\n" for line in ab.read_text(log)] if log else invent(5000)
        with tempfile.TemporaryDirectory() as folder:
            compare(given, Path(folder))
