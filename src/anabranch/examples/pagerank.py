"""PageRank: the paper's Program 3, with the rank of pages without links spread evenly.

As in the paper there is no join. Each page sends a share of its rank along each link, and its
list of links to itself; one by-key collect puts the pages together again.
"""

from collections.abc import Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any

import anabranch as ab
from anabranch import collectors as c
from anabranch.examples import printable

Message = tuple[str, float, Sequence[str]]
"""For a page: some rank, and some of its links."""

Page = tuple[str, list[Any]]
"""A page, with [the rank it has been sent, its links]."""


def receive(page: list[Any], message: Message) -> None:
    page[0] += message[1]
    if message[2]:
        page[1] += message[2]


def merge(page: list[Any], other: list[Any]) -> list[Any]:
    return [page[0] + other[0], page[1] + other[1]]


def send(name: str, rank: float, links: Sequence[str]) -> list[Message]:
    shares = zip(links, repeat(rank / (len(links) or 1)), repeat(()))
    return [(name, 0.0, links), *shares]


def assemble(messages: ab.Stream[Message]) -> ab.Collection[Page]:
    pages: ab.ByKeyCollector[Message, str, list[Any]]
    pages = ab.ByKeyCollector(itemgetter(0), lambda: [0.0, ()], receive, merge)
    return messages.collect_to_stream(pages).persist()


def pagerank(
    lines: ab.Stream[str], iterations: int = 10, damping: float = 0.85
) -> ab.Stream[tuple[str, float]]:
    """Each line is a page and the pages that it links to."""
    rows = lines.map(str.split).filter(bool)
    pages = assemble(rows.flat_map(lambda row: send(row[0], 0.0, tuple(row[1:]))))
    count = len(pages)
    base = 1 / (count or 1)  # a page's rank is base + damping * what it has been sent

    def rank(page: Page) -> float:
        return float(base + damping * page[1][0])

    for _ in range(iterations if count else 0):
        stranded = pages.stream().filter(lambda page: not page[1][1]).collect(c.sum(rank))
        pages = assemble(pages.stream().flat_map(lambda p: send(p[0], rank(p), p[1][1])))
        base = (1 - damping + damping * stranded) / count
    return pages.stream().map(lambda page: (page[0], rank(page)))


def main(
    files: list[str],
    iterations: int = 10,
    damping: float = 0.85,
    top: int = 20,
    encoding: str | None = None,
) -> None:
    """Print the highest ranks in a graph whose lines are `page link link ...`."""
    if iterations < 0 or not 0 <= damping <= 1:
        raise ab.UsageError("--iterations cannot be negative, and --damping is from 0 to 1.")
    ranks = pagerank(ab.read_text(files, encoding=encoding), iterations, damping)
    for name, rank in ranks.sorted(key=lambda pair: (-pair[1], pair[0])).limit(top):
        print(f"{printable(name)} {rank:.10g}")
