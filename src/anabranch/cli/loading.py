"""Find what the command line names."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

import anabranch as ab


def load(target: str) -> Any:
    module, _, name = target.rpartition(":")
    path = Path(module)
    sys.path.insert(0, str(path.parent) if path.suffix == ".py" else "")
    try:
        return pkgutil.resolve_name(f"{path.stem if path.suffix == '.py' else module}:{name}")
    except (ImportError, AttributeError, ValueError) as error:
        raise ab.UsageError(f"{target} is not a MODULE:CLASS that can be found: {error}") from None
