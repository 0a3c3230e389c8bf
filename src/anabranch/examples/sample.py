"""Distributed reservoir sampling: Program 2 of the DistributableStream paper."""

from anabranch import collectors as c
from anabranch.base.text import printable
from anabranch.examples.inputs import FilesArgument, lines_of


def main(
    files: FilesArgument = None,
    size: int = 10,
    seed: int | None = None,
    encoding: str | None = None,
) -> None:
    """Print a uniform sample of the lines of text files."""
    for line in lines_of(files, encoding).collect(c.sample(size, seed=seed)):
        print(printable(line))
