"""What was released stays: its names and signatures.

Add to released/api.txt when there is more, and never change or remove a line of it.
"""

import inspect

import public_api
import pytest
import typer.main
from recordings import RELEASED

from anabranch.cli.app import with_examples


def commands(command, path="anabranch"):
    yield from (
        f"{path} {flag}" for option in command.params for flag in option.opts if flag[0] == "-"
    )
    for name, inner in getattr(command, "commands", {}).items():
        yield f"{path} {name}"
        yield from commands(inner, f"{path} {name}")


def offered():
    """Give a line for each name, and for each way to pass an argument or leave it out."""
    for title, entries in public_api.sections():
        for name, thing in entries:
            yield (whole := f"{title}: {name}")
            signature = public_api.parameters(name, thing) or inspect.Signature()
            own = list(signature.parameters.values())
            for place, p in enumerate(own):
                if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
                    yield f"{whole} takes {p.kind.description}"
                    continue
                if p.kind != p.KEYWORD_ONLY:
                    yield f"{whole} takes {p.name} at {place}"
                if p.kind != p.POSITIONAL_ONLY:
                    yield f"{whole} takes {p.name}=" + repr(p.default) * (p.default is not p.empty)
            needed = [p.name for p in own if p.default is p.empty and "VAR" not in p.kind.name]
            if needed:
                yield f"{whole} needs {' '.join(needed)}"
    yield from commands(typer.main.get_command(with_examples()))


def test_nothing_that_was_offered_has_gone():
    released = set((RELEASED / "api.txt").read_text().splitlines())
    now = set(offered())
    assert sorted(released - now) == []
    assert sorted(now - released) == [], (
        "add these to released/api.txt, if no call of old needs them"
    )


@pytest.mark.slow
def test_the_reference_is_up_to_date():
    assert public_api.PAGE.read_text() == public_api.page(), "run tests/support/public_api.py"
