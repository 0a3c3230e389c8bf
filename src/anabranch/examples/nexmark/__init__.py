"""Nexmark, the auction benchmark of stream processors: its events, and fifteen of its queries."""

from typing import Annotated

import typer

import anabranch as ab
from anabranch import engines
from anabranch.examples.nexmark.events import generate
from anabranch.examples.nexmark.queries import QUERIES


def main(
    query: Annotated[str, typer.Argument(help=", ".join(QUERIES))] = "q5",
    events: Annotated[int, typer.Option(min=0, help="How many to invent.")] = 20_000,
    live: Annotated[bool, typer.Option(help="Run it as a live job.")] = False,
) -> None:
    """Run a Nexmark query on invented auction events."""
    if query not in QUERIES:
        raise ab.UsageError(f"There is no query {query!r}. There are: {', '.join(QUERIES)}.")
    stream = ab.stream(list(generate(events)))
    if live:
        stream = stream.with_engine(engines.Live(hosts=2))
    results = QUERIES[query](stream).to_list()
    print(QUERIES[query].__doc__)
    for result in sorted(results, key=repr)[:3]:
        print(result)
    print(f"{len(results):,} results")
