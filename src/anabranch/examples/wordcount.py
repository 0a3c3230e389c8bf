"""WordCount: Program 1 of the DistributableStream paper."""

import anabranch as ab
from anabranch import collectors as c
from anabranch.base.text import printable
from anabranch.examples.inputs import FilesArgument, lines_of


def word_counts(lines: ab.Stream[str]) -> ab.Stream[tuple[str, int]]:
    return lines.flat_map(str.split).collect_to_stream(c.frequencies())


def main(files: FilesArgument = None, top: int = 20, encoding: str | None = None) -> None:
    """Print the commonest words of text files, with their counts."""
    counts = word_counts(lines_of(files, encoding))
    for word, count in counts.sorted(key=lambda pair: (-pair[1], pair[0])).limit(top):
        print(f"{count:>8} {printable(word)}")
