"""The commands. Our own errors print as a message; errors of user code keep their traceback."""

import contextlib
import functools
import io
import json
import os
import sys
import threading
from pathlib import Path
from typing import Annotated

import typer

import anabranch as ab
from anabranch.base.errors import Error
from anabranch.base.system import scratch
from anabranch.base.text import counted
from anabranch.cli import operating, web
from anabranch.cli.engine_option import EngineOption, choose_engine
from anabranch.cli.loading import load

StoreArgument = Annotated[str, typer.Argument(help="A store's folder, or its postgresql:// URL.")]
Destination = Annotated[str, typer.Argument(help="A folder or a schema that is new or empty.")]

app = typer.Typer(
    help="Data processing on one machine or many.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def run(
    context: typer.Context,
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    engine: EngineOption = None,
) -> None:
    """Run a Python script with a chosen default engine. Other arguments go to the script."""
    choose_engine(engine)
    os.execv(sys.executable, [sys.executable, "--", str(script), *context.args])


@app.command()
def status(
    store: StoreArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
) -> None:
    """Say what is waiting in a store and why, whether it is running or stopped."""
    from anabranch.flows.status.report import read_jobs
    from anabranch.vats.status import status_of
    from anabranch.vats.store.place import place_of
    from anabranch.vats.store.tables import Store

    found = status_of(store)
    with contextlib.closing(place_of(store).open()) as database:
        jobs = read_jobs(Store(database), is_running=found.running)
    if as_json:
        operating.print_json(found.to_dict() | {"jobs": [job.to_dict() for job in jobs]})
    else:
        print(*(f"job {job}" for job in jobs), found, sep="\n")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def check(
    context: typer.Context,
    store: StoreArgument,
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    seconds: Annotated[int, typer.Option(min=1, help="How long the script may run.")] = 30,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
) -> None:
    """Say which vats, waiting methods and jobs of a store a script's code would refuse or reset.

    It changes nothing in the store, and exits with 1 if there are any. The script runs until it
    first waits for its cluster. Other arguments go to the script.
    """
    from anabranch.cli import checking

    problems, notes = checking.check(store, script, context.args, seconds)
    if as_json:
        found = {"problems": [problem._asdict() for problem in problems], "notes": notes}
        print(json.dumps(found, indent=2), flush=True)
    else:
        verdict = f"{counted(len(problems), 'problem')}." if problems else "It fits."
        print(*problems, *notes, verdict, sep="\n", flush=True)
    sys.stderr.flush()
    os._exit(bool(problems))  # without waiting for threads that the script has started


@app.command()
def dashboard(store: StoreArgument, port: int = 0) -> None:
    """Show a store, running or stopped, on a page, until Ctrl-C. Prints its secret address."""
    with ab.dashboard(store, port=port) as page, contextlib.suppress(KeyboardInterrupt):
        print(page.url, flush=True)
        threading.Event().wait()


@app.command()
def backup(store: StoreArgument, destination: Destination) -> None:
    """Take a consistent copy of a store, even a running one. The copy is a store."""
    from anabranch.vats.store.place import place_of

    ab.backup(store, destination)
    print(f"copied to {place_of(destination).home}")


@app.command()
def restore(copy: StoreArgument, destination: Destination) -> None:
    """Make a store from a backup or a stopped store. It can move between SQLite and PostgreSQL."""
    backup(copy, destination)


@app.command()
def graph(
    target: Annotated[str, typer.Argument(metavar="MODULE:CLASS", help="Or FILE.py:CLASS.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .svg or .dot file.", dir_okay=False)
    ] = None,
) -> None:
    """Compile a class, or take a compiled graph, and draw it. By default, print Graphviz source."""
    from anabranch.shipping.hints import signature_of

    if output is not None and output.suffix not in (".svg", ".dot"):
        raise ab.UsageError(f"The output is a .svg or a .dot file, not {output}.")
    found = load(target)
    if isinstance(found, type):
        try:
            signature_of(found).bind()
        except TypeError:
            raise ab.UsageError(
                f"{found.__name__} takes arguments. In its module, write `graph = ab.compile("
                f"{found.__name__}, ...)`, and draw MODULE:graph."
            ) from None
    compiled = found if isinstance(found, ab.Graph) else ab.compile(found)
    if output is None:
        print(compiled.to_dot())
        return
    try:
        output.write_text(
            compiled.to_svg() if output.suffix == ".svg" else compiled.to_dot(), "utf-8"
        )
    except OSError as error:
        raise ab.WriteError(f"{output} cannot be written: {error.strerror}.") from None


for _command in operating.COMMANDS:
    app.command()(_command)
app.command()(web.serve)
app.command(context_settings={"ignore_unknown_options": True})(web.call)


@app.command()
def clean() -> None:
    """Remove temporary data that killed jobs left behind. Running jobs are left alone."""
    removed = scratch.clean()
    print("\n".join(f"removed {path}" for path in removed) or "nothing to remove")


@functools.cache
def with_examples() -> typer.Typer:
    """The examples import most of the library, so the other commands start without them."""
    from anabranch.cli.examples import examples

    app.add_typer(examples, name="example")
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack some characters
    names = [c.callback.__name__ for c in app.registered_commands if c.callback]
    is_known = len(sys.argv) > 1 and sys.argv[1] in names
    try:
        (app if is_known else with_examples())(prog_name="anabranch")
    except Error as error:
        sys.exit(f"error: {error}")
