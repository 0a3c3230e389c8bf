"""Distributed reservoir sampling: the paper's Program 2."""

import anabranch as ab
from anabranch import collectors as c
from anabranch.base.text import printable


def main(
    files: list[str], size: int = 10, seed: int | None = None, encoding: str | None = None
) -> None:
    """Print a uniform sample of the lines of text files."""
    for line in ab.read_text(files, encoding=encoding).collect(c.sample(size, seed=seed)):
        print(printable(line))
