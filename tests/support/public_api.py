"""The public API, read from the code. `python tests/support/public_api.py` writes docs/api.md."""

import functools
import importlib
import inspect
import re
from pathlib import Path

MODULES = "collectors engines operations pubsub sinks sources strategies testing web"
RETURNED = {
    "a live job": "engines.live.job:LiveJob",
    "a server": "web.server.serving:Server",
    "a maker": "vats.authority.makers:VatMaker",
    "a hook's ctx": "flows.context:Context",
    "a deploy hook's ctx": "flows.context:Deploying",
}
PAGE = Path(__file__).parents[2] / "docs/api.md"


def sections():
    """Give (title, [(name, thing)]), with each class's own methods after it."""
    for suffix in ("", *(f".{name}" for name in MODULES.split())):
        module = importlib.import_module(f"anabranch{suffix}")
        named = [(name, getattr(module, name)) for name in sorted(module.__all__, key=str.lower)]
        yield f"anabranch{suffix}", [x for pair in named for x in _with_members(*pair)]
    for title, place in RETURNED.items():
        module, _, name = place.partition(":")
        cls = getattr(importlib.import_module(f"anabranch.{module}"), name)
        yield f"Of {title}", list(_members(name, cls, ()))


def _with_members(name, thing):
    if not inspect.ismodule(thing):
        yield name, thing
    if inspect.isclass(thing) and not name.endswith("Suite") and name[0].isupper():
        yield from _members(name, thing, _listed() - {thing})


@functools.cache
def _names_in_the_manual():
    """A method is public if the manual speaks of it."""
    text = "".join(page.read_text() for page in PAGE.parent.glob("*.md") if page != PAGE)
    return set(re.findall(r"[`.](\w+)", text))


def _listed():
    import anabranch as ab

    return {ab.Strategy, ab.Operation, ab.engines.Engine, ab.Sink, ab.Source, ab.Collector}


def _members(name, cls, listed_elsewhere):
    for member in dir(cls):
        owner = next(base for base in cls.__mro__ if member in vars(base))
        own = owner.__module__.startswith("anabranch") and member[0] != "_"
        inherited = any(member in dir(base) for base in listed_elsewhere if base in cls.__mro__)
        thing = vars(owner)[member]
        shown = member in _names_in_the_manual()
        if (
            own
            and shown
            and not inherited
            and (inspect.isfunction(thing) or isinstance(thing, property))
        ):
            yield f"{name}.{member}", thing


def parameters(name, thing):
    """Give them as a call would spell them, or None for what is not called."""
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, BaseException)):
        return None
    signature = inspect.signature(thing)
    bare = [
        p.replace(annotation=p.empty, default=p.default if _is_plain(p.default) else ...)
        for p in list(signature.parameters.values())["." in name :]
    ]
    return inspect.Signature(bare)


def _is_plain(default):
    return default is inspect.Parameter.empty or isinstance(default, str | int | float | None)


def spelled(name, thing):
    return f"{name}{parameters(name, thing) or ''}".replace("=Ellipsis", "=...")


def page():
    lines = [
        "# API reference",
        "",
        "Every public name. The other pages say how they work together.",
    ]
    for title, entries in sections():
        lines += ["", f"## {title}", ""]
        for name, thing in entries:
            own = vars(thing).get("__doc__") if inspect.isclass(thing) else thing.__doc__
            text = " ".join(inspect.cleandoc(own or "").split("\n\n")[0].split())
            text = "" if re.match(r"\w+\(|The base class of", text) else text
            lines.append(f"{'  ' * ('.' in name)}- `{spelled(name, thing)}` {text}".rstrip())
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
