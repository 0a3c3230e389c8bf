"""PageRank: Program 3 of the DistributableStream paper. Pages without links share rank evenly.

As in the paper there is no join. Each page sends a share of its rank along each link, and its
list of links to itself; one by-key collect puts the pages together again.
"""

from itertools import repeat
from operator import itemgetter

import anabranch as ab
from anabranch import collectors as c
from anabranch.base.text import printable
from anabranch.examples.inputs import FilesArgument, lines_of

Received = float | tuple[float, str]
"""The rank that a page has been sent, with its links once those have come too. The links stay in
one string, which is far cheaper to move than a list of them."""

RankedPage = tuple[str, tuple[float, str]]


def send(name: str, rank: float, links: str) -> list[tuple[str, Received]]:
    targets = links.split()
    return [(name, (0.0, links)), *zip(targets, repeat(rank / (len(targets) or 1)))]


def merge(left: Received, right: Received) -> Received:
    if isinstance(right, float):
        return left + right if isinstance(left, float) else (left[0] + right, left[1])
    (rank, links), (more_rank, more_links) = whole(left), whole(right)
    return (
        rank + more_rank,
        f"{links} {more_links}" if links and more_links else links or more_links,
    )


def whole(received: Received) -> tuple[float, str]:
    return received if isinstance(received, tuple) else (received, "")


def assemble(messages: ab.Stream[tuple[str, Received]]) -> ab.Collection[RankedPage]:
    pages = messages.collect_to_stream(c.to_dict(itemgetter(0), itemgetter(1), merge))
    return pages.map(lambda page: (page[0], whole(page[1]))).persist()


def pagerank(
    lines: ab.Stream[str], iterations: int = 10, damping: float = 0.85
) -> ab.Stream[tuple[str, float]]:
    """Each line is a page and the pages that it links to."""
    rows = lines.map(str.split).filter(bool)
    pages = assemble(rows.map(lambda row: (row[0], (0.0, " ".join(row[1:])))))
    base = 1.0  # as in the paper, ranks average 1 until the end

    def rank(page: RankedPage) -> float:
        return base + damping * page[1][0]

    for _ in range(iterations):
        pages = assemble(pages.stream().flat_map(lambda p: send(p[0], rank(p), p[1][1])))
        # What was damped, or had no link to follow, is shared by all.
        base = 1 - damping * pages.stream().collect(c.mean(lambda page: page[1][0], default=0))
    count = len(pages)
    return pages.stream().map(lambda page: (page[0], rank(page) / count))


def main(
    files: FilesArgument = None,
    iterations: int = 10,
    damping: float = 0.85,
    top: int = 20,
    encoding: str | None = None,
) -> None:
    """Print the highest ranks in a graph whose lines are `page link link ...`."""
    if iterations < 1 or not 0 <= damping <= 1:
        raise ab.UsageError("--iterations must be at least 1, and --damping is from 0 to 1.")
    ranks = pagerank(lines_of(files, encoding), iterations, damping)
    for name, rank in ranks.sorted(key=lambda pair: (-pair[1], pair[0])).limit(top):
        print(f"{printable(name)} {rank:.10g}")
