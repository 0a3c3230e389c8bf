"""Prepare text for messages, and make users' text safe to show."""

import re
from collections.abc import Iterable

_WEB_KEY = re.compile(r"(#|/hook/|Bearer )[0-9a-fA-F]{40}\b")


def counted(number: int, noun: str) -> str:
    """Give "1 vat" or "1,200 vats"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def printable(text: str) -> str:
    """Spell out control characters, so that a file's text cannot command the terminal."""
    return "".join(c if c.isprintable() or c == "\t" else repr(c)[1:-1] for c in text)


def without(text: str, secrets: Iterable[object]) -> str:
    """Blank out each of the secrets that is set."""
    for secret in sorted(map(str, filter(None, secrets)), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def without_web_keys(text: str) -> str:
    """Blank out the secret of each web-key and webhook."""
    return _WEB_KEY.sub(r"\1***", text)


def shown_record(record: object) -> str:
    """Give the start of its repr, for an error's message. That must not raise another error."""
    try:
        return f"{record!r:.300}"
    except (RecursionError, ValueError):  # too deep, or a number with too many digits
        return f"a {type(record).__name__} that is too large to show"
    except Exception:
        return f"a {type(record).__name__}"
