"""Make users' text safe to show."""


def printable(text: str) -> str:
    """Spell out control characters, so that a file's text cannot command the terminal."""
    return "".join(c if c.isprintable() or c == "\t" else repr(c)[1:-1] for c in text)
