"""Seeded inputs, made once and kept in .cache/bench."""

import functools
import itertools
import os
import random
import shutil
import string
from collections import Counter
from pathlib import Path

FOLDER = Path(__file__).parent.parent / ".cache" / "bench"


def cached(write):
    def path():
        target = FOLDER / f"{write.__name__}.txt"
        if not target.exists():
            FOLDER.mkdir(parents=True, exist_ok=True)
            with open(draft := target.with_suffix(".draft"), "w") as file:
                write(file)
            draft.rename(target)
        return str(target)

    return path


@cached
def text(file):
    """100 MB in lines of 12 words, drawn by Zipf's law from a vocabulary of 100,000."""
    draws, words = random.Random(1), {}
    while len(words) < 100_000:
        words["".join(draws.choices(string.ascii_lowercase, k=draws.randint(2, 9)))] = None
    words, weights = list(words), list(itertools.accumulate(1 / n for n in range(1, 100_001)))
    while file.tell() < 100_000_000:
        drawn = draws.choices(words, cum_weights=weights, k=12_000)
        file.writelines(" ".join(drawn[n : n + 12]) + "\n" for n in range(0, len(drawn), 12))


@cached
def text_ten_times(file):
    for _ in range(10):
        with open(text()) as source:
            shutil.copyfileobj(source, file)


@functools.cache
def word_counts():
    with open(text()) as file:
        return Counter(word for line in file for word in line.split())


@cached
def graph(file):
    """100,000 vertices with ten random links each."""
    draws = random.Random(2)
    for vertex in range(100_000):
        print(vertex, *draws.sample(range(100_000), 10), file=file)


@cached
def points(file):
    draws = random.Random(3)
    for n in range(1_000_000):
        print(*(f"{draws.gauss(n % 10 * axis, 3):.4f}" for axis in range(4)), file=file)


@functools.cache
def text_in_parts():
    """The same text as one file for each core, for readers that do not split a file."""
    lines, count = Path(text()).read_text().splitlines(True), len(os.sched_getaffinity(0))
    paths = [FOLDER / f"text-{n}-of-{count}.txt" for n in range(count)]
    for n, path in enumerate(paths):
        path.write_text("".join(lines[len(lines) * n // count : len(lines) * (n + 1) // count]))
    return list(map(str, paths))
