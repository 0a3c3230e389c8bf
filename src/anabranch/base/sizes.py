"""Read sizes such as "32MB", print them, and estimate how much memory objects take."""

import re
import sys
from collections.abc import Collection, Iterable
from itertools import chain, islice

from anabranch.base.checks import require_count
from anabranch.base.errors import UsageError

KB, MB, GB = 1 << 10, 1 << 20, 1 << 30

_UNITS = {"": 1, "K": KB, "M": MB, "G": GB, "T": GB << 10}
_FLAT = frozenset({str, bytes, int, float, bool, type(None)})
_SAMPLE = 32
_DEPTH = 6
_POINTER = 8
Kinds = tuple[type, ...]


def parse_size(name: str, size: int | str) -> int:
    """Give the bytes of the argument `name`. Units are powers of 1,024."""
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([KMGT]?)I?B?\s*", size.upper())
        if not match:
            raise UsageError(f'{name} must be bytes or a size such as "64MB", not {size!r}.')
        size = int(float(match[1]) * _UNITS[match[2]])
    require_count(name, size, 1)
    return size


def format_size(size: int) -> str:
    for unit, factor in (("GB", GB), ("MB", MB), ("KB", KB)):
        if size >= factor:
            return f"{size / factor:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size} bytes"


def weigh(
    items: Collection[object], sample: int = _SAMPLE, depth: int = _DEPTH, skip: Kinds = ()
) -> int:
    """Estimate the bytes that the items and all they hold take, from an even sample of them.

    Instances of `skip` are left out.
    """
    count = len(items)
    if not count:
        return 0
    step = max(1, count // sample)
    picked = items[::step] if isinstance(items, list) else list(islice(items, 0, None, step))
    narrower = max(2, sample // 4)
    total = sum(_weigh_one(item, narrower, depth, skip) for item in picked)
    return (total // len(picked) + _POINTER) * count


def _weigh_one(item: object, sample: int, depth: int, skip: Kinds) -> int:
    if isinstance(item, skip):
        return 0
    size = sys.getsizeof(item, 64)
    if type(item) in _FLAT or not depth or isinstance(item, type):
        return size
    parts: Iterable[Collection[object]]
    if isinstance(item, dict):
        parts = (dict.keys(item), dict.values(item))
    elif isinstance(item, list | tuple | set | frozenset):
        parts = (item,)
    elif hasattr(type(item), "nbytes") and isinstance(nbytes := getattr(item, "nbytes", None), int):
        return max(size, nbytes)
    else:
        slots = (getattr(item, name, None) for name in getattr(type(item), "__slots__", ()))
        parts = (list(chain(getattr(item, "__dict__", {}).values(), slots)),)
    return size + sum(weigh(part, sample, depth - 1, skip) for part in parts)
