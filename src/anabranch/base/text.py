"""Make users' text safe to show."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """Spell out control characters, so that a file's text cannot command the terminal."""
    return "".join(c if c.isprintable() or c == "\t" else repr(c)[1:-1] for c in text)


def without(text: str, secrets: Iterable[object]) -> str:
    """Blank out each of the secrets that is set."""
    for secret in sorted(map(str, filter(None, secrets)), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
