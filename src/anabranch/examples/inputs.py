"""What the examples read when they are given no files."""

import random
from typing import Annotated

import typer

import anabranch as ab

FilesArgument = Annotated[list[str] | None, typer.Argument(help="By default, invented input.")]
_WORDS = "the river leaves and joins a channel of water again bank slow stone reed bend island"


def invented_text() -> list[str]:
    luck, words = random.Random(1), _WORDS.split()
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    return [" ".join(luck.choices(words, weights, k=8)) for _ in range(2000)]


def lines_of(files: list[str] | None, encoding: str | None) -> ab.Stream[str]:
    return ab.read_text(files, encoding=encoding) if files else ab.stream(invented_text())
