"""The commands that look into a store and act on it. `ab.Operator` does the work."""

import datetime
import json
import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

import anabranch as ab
from anabranch.base.sizes import format_size
from anabranch.base.text import printable, without_web_keys

if TYPE_CHECKING:
    from anabranch.operating.listing import Entry

Store = Annotated[str, typer.Argument(help="A store's folder, or its postgresql:// URL.")]
OneName = Annotated[str, typer.Argument(help="The name or the id of a vat, a job or a service.")]
Name = Annotated[str | None, typer.Argument(help="A name, an id, or a pattern such as 'order *'.")]
Kind = Annotated[str | None, typer.Option("--class", help="A class's name, or job, or service.")]
State = Annotated[str | None, typer.Option(help="Such as paused, retrying, failed or waiting.")]
Failing = Annotated[bool, typer.Option("--failing", help="All that are in trouble.")]
ErrorText = Annotated[str | None, typer.Option(help="Text that the reason must have.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="List what it would act on, and stop.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print it as JSON.")]
_SHOWN, _LONGEST_NAME, _LONGEST_WHY = 100, 40, 200


def _operator(store: str) -> "ab.Operator":
    """Looking at state must not import a program that lies in the current folder, and start it."""
    sys.path[:] = [folder for folder in sys.path if folder not in ("", os.getcwd())]
    return ab.Operator(store)


def print_json(value: Any) -> None:
    print(without_web_keys(json.dumps(value, indent=2)))


def ls(
    store: Store,
    name: Name = None,
    kind: Kind = None,
    state: State = None,
    failing: Failing = False,
    error: ErrorText = None,
    limit: Annotated[
        int | None, typer.Option(min=0, help="By default 100; with --json, all. 0 is all.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List a store's vats, jobs and services, with the state of each."""
    from anabranch.operating.troubles import error_group

    most = (None if as_json else _SHOWN) if limit is None else limit or None
    counts_all = failing or most is None
    wanted = {"kind": kind, "state": state, "failing": failing, "error": error}
    entries = _operator(store).ls(
        name, limit=None if counts_all or not most else most + 1, **wanted
    )
    if name is not None and not entries and not set(name) & set("*?"):
        _operator(store).show(name)  # it says that there is none of that name
    if as_json:
        print_json([entry.to_dict() for entry in entries[:most]])
        return
    _print_table(entries[:most])
    if most is not None and len(entries) > most:
        print(f"... and {f'{len(entries) - most:,} ' * counts_all}more. For all: --limit 0")
    if failing:
        print(f"\n{len(entries):,} failing" + ":" * bool(entries))
        for why, count in Counter(error_group(entry.why) for entry in entries).most_common(10):
            print(f"{count:>8,}  {why[:_LONGEST_WHY]}")


def _print_table(entries: list["Entry"]) -> None:
    rows = [(x.label, printable(x.kind), x.state, x.why[:_LONGEST_WHY]) for x in entries]
    rows = [("NAME", "CLASS", "STATE", "WHY"), *rows] if rows else []
    widths = [min(max(len(row[n]) for row in rows), _LONGEST_NAME) if rows else 0 for n in range(3)]
    for *cells, why in rows:
        print(
            *(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)), why, sep="  "
        )


def show(store: Store, name: OneName, as_json: AsJson = False) -> None:
    """Show one vat, job or service: its state, what it waits for, and its last error."""
    details = _operator(store).show(name)
    if as_json:
        print_json(details)
    else:
        print(*(printable(without_web_keys(line)) for line in _lines(details)), sep="\n")


def _lines(shown: dict[str, Any]) -> list[str]:
    title = f"{shown['name'] or 'a vat'} ({shown['kind']}, id {shown['id']})"
    lines = [f"{title}: {shown['state']}", *[f"  {shown['why']}"] * bool(shown["why"])]
    waits = [
        f"  {x['name']} awaits {x['awaits']} at {x['place']}, since {_time(x['since'])}"
        + f", with {_compact(x['variables'])}" * bool(x["variables"])
        for x in shown.get("methods", ())
    ]
    waits += map(_effect_line, shown.get("effects", ()))
    if (timers := shown.get("timers")) and timers["count"]:
        waits.append(f"  timers: {timers['count']:,}, the next at {_time(timers['next'])}")
    waits += [f"  a kept message: {message}" for message in shown.get("messages", ())]
    lines += ["", "Waiting:", *waits] * bool(waits)
    if error := shown.get("error"):
        when = f", in {error['method']}()" * bool(error["method"])
        when += f", at {_time(error['at'])}" if error["at"] else ""
        lines += [
            "",
            f"Last error{when}:",
            *(f"  {x}" for x in error["traceback"] or [error["summary"]]),
        ]
    lines += ["", f"State, {format_size(shown['bytes'])}:", *_state_lines(shown)]
    skipped = [f"  {_time(x['at'])}: {_compact(x)}" for x in shown.get("skipped", ())]
    return lines + ["", "Skipped records:", *skipped] * bool(skipped)


def _effect_line(effect: dict[str, Any]) -> str:
    since = effect["running_since"]
    line = f"  the effect {effect['name']}, "
    line += f"running since {_time(since)}" if since else f"due at {_time(effect['due'])}"
    if effect["error"]:
        line += (
            f". {effect['failures']} of {effect['retries'] + 1} attempts failed: {effect['error']}"
        )
    return line


def _state_lines(shown: dict[str, Any]) -> list[str]:
    if "job" in shown:
        job = shown["job"]
        marks = {job["paused_by"]: "  <- it has paused the job"}
        return [
            f"  {name}: {node['records_in']:,} in, {node['records_out']:,} out, "
            f"{node['backlog']:,} waiting, {len(node['workers'])} workers, "
            f"{node['seconds']:.1f} s of work{marks.get(name, '')}"
            for name, node in job["nodes"].items()
        ]
    fields = shown["service"] if "service" in shown else shown["fields"]
    if fields is None:
        return ["  It is too large to show. See anabranch dump."]
    return [f"  {name} = {_compact(value)}" for name, value in fields.items()]


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _time(seconds: float) -> str:
    return f"{datetime.datetime.fromtimestamp(min(seconds, 2e11), datetime.UTC):%F %T} UTC"


def dump(
    store: Store,
    name: OneName,
    part: Annotated[str | None, typer.Argument(help="One field, or one step of a job.")] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="The same: it is always JSON Lines.")
    ] = False,
) -> None:
    """Print all the state of a vat, a job or a service, as one line of JSON for each key."""
    for record in _operator(store).dump(name, part):
        print(json.dumps(record))


def retry(
    store: Store,
    name: Name = None,
    kind: Kind = None,
    state: State = None,
    failing: Failing = False,
    error: ErrorText = None,
    call: Annotated[
        str | None, typer.Option(help="The method to call on each vat that has failed.")
    ] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Have what is paused, asleep, retrying or hanging try again now."""
    operator = _operator(store)
    wanted: dict[str, Any] = {"kind": kind, "state": state, "failing": failing, "error": error}
    entries = operator.retry(name, call=call, dry_run=dry_run, **wanted)
    _report(operator, "retry", entries, dry_run, as_json)
    may_have_left_some = call is None and state is None and not as_json
    if may_have_left_some and (failed := operator.ls(name, kind=kind, error=error, state="failed")):
        print(f"{len(failed):,} more have failed for good. To start them anew: --call METHOD")


def cancel(
    store: Store,
    name: Name = None,
    kind: Kind = None,
    state: State = None,
    failing: Failing = False,
    error: ErrorText = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Cancel the waiting methods, effects and timers of vats. Their state stays."""
    operator = _operator(store)
    wanted = {"kind": kind, "state": state, "failing": failing, "error": error}
    _report(operator, "cancel", operator.cancel(name, dry_run=dry_run, **wanted), dry_run, as_json)


def skip(
    store: Store,
    name: Name = None,
    failing: Failing = False,
    error: ErrorText = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Take out the record that has paused a job, and go on. `show` lists the skipped records."""
    operator = _operator(store)
    entries = operator.skip(name, failing=failing, error=error, dry_run=dry_run)
    _report(operator, "skip the bad record in", entries, dry_run, as_json)


def rescale(
    store: Store,
    name: Name,
    workers: Annotated[int, typer.Option(help="The new number.")],
    step: Annotated[str | None, typer.Argument(help="For a job: the name of its step.")] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Give a job's step, or a service, another number of workers."""
    operator = _operator(store)
    entries = operator.rescale(name, step, workers=workers, dry_run=dry_run)
    _report(operator, "rescale", entries, dry_run, as_json)


def _report(
    operator: "ab.Operator", verb: str, entries: list["Entry"], dry_run: bool, as_json: bool
) -> None:
    when = "never" if dry_run else "now" if operator.is_running else "at the next start"
    if as_json:
        print_json({"done": when, "entries": [entry.to_dict() for entry in entries]})
        return
    _print_table(entries[:_SHOWN])
    if len(entries) > _SHOWN:
        print(f"... and {len(entries) - _SHOWN:,} more")
    if dry_run:
        print(f"Would {verb} {len(entries):,}. Nothing was changed.")
    else:
        later = " The store is stopped, so that happens at its next start." * (
            when != "now" and bool(entries)
        )
        print(f"Asked to {verb} {len(entries):,}.{later}")


COMMANDS: list[Callable[..., None]] = [ls, show, dump, retry, cancel, skip, rescale]
