"""Recognise the names that logrotate and logging libraries give to rotated files."""

import functools
import re

_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst|zstd|lz4|lz|lzo|lzma|br|zip|7z|Z)$")
_NUMBER_OR_DATE = re.compile(r"([._-]\d[\d._:T-]*?)(\.[A-Za-z]\w*)?")
_COUNT_OR_LONG_DATE = re.compile(r"\.\d+|\D(\d\D?){6}.*")
_SEPARATOR = re.compile(r"(?<=.)[._~-]")


def uncompressed_name(name: str) -> str:
    return _COMPRESSED.sub("", name)


@functools.lru_cache(1 << 16)
def logs_named_by(name: str) -> tuple[tuple[str, bool], ...]:
    """Give each name that this one could be rotated from, and whether it has a number or a date.

    For app.log, those with one are app.log.1, app.log-20261224, app.log.1.txt, app.1.log and
    app-20261224.log. Those without are such as app.log.tmp and app.log~. Each may be compressed.
    """
    plain = uncompressed_name(name)
    numbered, others = [], [plain] if plain != name else []
    for separator in _SEPARATOR.finditer(plain):
        base, rest = plain[: separator.start()], plain[separator.start() :]
        if found := _NUMBER_OR_DATE.fullmatch(rest):
            mark, extension = found.groups()
            # app-2.log is more likely the log of another process.
            if extension and _COUNT_OR_LONG_DATE.fullmatch(mark):
                numbered.append(base + extension)
            numbered.append(base)
        else:
            others.append(base)
    return (*((base, True) for base in numbered), *((base, False) for base in others))


def age_order(name: str) -> list[int]:
    """Sort the rotated names of a log oldest first: counts go down, and dates go up."""
    numbers = re.findall(r"\d+", uncompressed_name(name))
    is_date = any(len(number) >= 4 for number in numbers[-6:])
    return [int(number) if is_date else -int(number) for number in numbers]
