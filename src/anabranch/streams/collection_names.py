"""Check the name of a collection, and say when it is taken or unknown."""

import re
from collections.abc import Sequence

from anabranch.base.errors import CollectionError, OutputExistsError, UsageError


def check_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise UsageError(
            f"{name!r:.120} cannot name a collection.\n"
            "Use up to 100 letters, digits, underscores, dots and dashes."
        )
    return name


def name_taken(name: str) -> OutputExistsError:
    return OutputExistsError(
        f"A collection named {name!r} already exists.\n"
        f"Use it with engine.collection({name!r}), or replace it with overwrite=True."
    )


def not_found(name: str, place: object, names: Sequence[str]) -> CollectionError:
    known = f"The collections there are: {', '.join(names)}." if names else "There are none there."
    return CollectionError(f"There is no collection named {name!r} in {place}.\n{known}")
