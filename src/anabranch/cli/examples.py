"""The commands under `anabranch example`."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import typer

from anabranch.base.errors import Error
from anabranch.cli.engine_option import EngineOption, choose_engine
from anabranch.examples import (
    ads,
    bank,
    cards,
    checkout,
    demo,
    groupings,
    key_value,
    kmeans,
    logistic,
    nexmark,
    orders,
    pagerank,
    recommender,
    ring,
    sample,
    sessions,
    shop,
    spawn_gather,
    tpch,
    wordcount,
)

examples = typer.Typer(help="Run a program that ships with anabranch.")


@examples.callback(invoke_without_command=True)
def _list_examples(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        print(context.get_help(), end="")


def _with_engine_option(example: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(example)

    @functools.wraps(example)
    def command(*, engine: str | None, **arguments: Any) -> None:
        choose_engine(engine)
        try:
            example(**arguments)
        except Error as error:  # here the reader's option is a flag
            error.args = (re.sub(r'\bencoding=["\']([\w-]+)["\']', r"--encoding \1", str(error)),)
            raise

    option = inspect.Parameter(
        "engine", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=EngineOption
    )
    parameters = [*signature.parameters.values(), option]
    vars(command)["__signature__"] = signature.replace(parameters=parameters)
    command.__annotations__ = {**example.__annotations__, "engine": EngineOption}
    return command


for _example in (wordcount, sample, pagerank, kmeans):
    examples.command(_example.__name__.rpartition(".")[2])(_with_engine_option(_example.main))
for _example in (
    demo,
    nexmark,
    bank,
    spawn_gather,
    ring,
    ads,
    groupings,
    tpch,
    sessions,
    cards,
    orders,
    checkout,
    key_value,
    recommender,
    logistic,
    shop,
):
    examples.command(_example.__name__.rpartition(".")[2].replace("_", "-"))(_example.main)
