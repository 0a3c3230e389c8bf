"""Let a low package find a built-in plug-in by name, without depending on the package that has it.

`anabranch/__init__.py` registers them. Each is imported on first use.
"""

import pkgutil
import time
from typing import Any


class Plugins(dict[str, str]):
    """For each name, where its class is, as "module:name"."""

    def load(self, name: str) -> Any:
        return pkgutil.resolve_name(self[name])


engines = Plugins()
"""By the name that `with_engine` takes."""
catalogs = Plugins()
"""Where an engine keeps collections. An engine without its own uses "files"."""
fleets = Plugins()
"""By the name that `ab.Cluster(on=)` takes."""
file_systems = Plugins()
"""By the scheme of a URL, where fsspec has none or another."""

host_modules: set[str] = set()
"""What each new host imports at once. Otherwise each would wait its turn to, as a job starts."""

IMPORTED_AT = time.time()
"""When this program imported anabranch. A forked child has its parent's."""
