"""The `--engine` option, which `run` and the batch examples share."""

import os
from typing import Annotated

import typer

EngineOption = Annotated[
    str | None,
    typer.Option("--engine", metavar="NAME", help="The default engine: inline, local, ..."),
]


def choose_engine(engine: str | None) -> None:
    if engine is not None:
        from anabranch.streams.registry import check_engine

        os.environ["ANABRANCH_ENGINE"] = str(check_engine(engine))
