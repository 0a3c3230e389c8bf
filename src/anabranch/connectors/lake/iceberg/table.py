"""Find an Iceberg table in its catalog."""

import functools
import os
from collections.abc import Mapping
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.base.extras import LazyModule, import_extra
from anabranch.connectors.arrow.library import pa
from anabranch.connectors.lake.schemas import with_single_types
from anabranch.connectors.lake.storage import secrets_in

CatalogSpec = Any
"""A catalog's properties, its name in pyiceberg's own configuration, or a pyiceberg `Catalog`."""

arrow_io: Any = LazyModule("pyiceberg.io.pyarrow", "iceberg")
catalogs: Any = LazyModule("pyiceberg.catalog", "iceberg")
exceptions: Any = LazyModule("pyiceberg.exceptions", "iceberg")
expressions: Any = LazyModule("pyiceberg.expressions", "iceberg")


class IcebergAddress:
    """It holds no connection, so that it can be pickled."""

    def __init__(self, table: str | tuple[str, ...], catalog: CatalogSpec) -> None:
        import_extra("pyiceberg.io.pyarrow", "iceberg")
        parts = tuple(table.split(".")) if isinstance(table, str) else table
        if not isinstance(parts, tuple) or len(parts) < 2 or not all(parts):
            raise UsageError(f'An Iceberg table is named "namespace.table", not {table!r:.60}.')
        self.parts, self.name = parts, ".".join(parts)
        if isinstance(catalog, catalogs.Catalog):
            kind = f"{type(catalog).__module__}.{type(catalog).__qualname__}"
            own = {} if "type" in catalog.properties else {"py-catalog-impl": kind}
            catalog = {**own, **catalog.properties, "name": catalog.name}
        if not isinstance(catalog, str | Mapping):
            raise UsageError(
                'catalog must be a dict such as {"uri": ..., "warehouse": ...}, or the name of a '
                f"catalog in .pyiceberg.yaml, not a {type(catalog).__name__}."
            )
        self._properties = {"name": catalog} if isinstance(catalog, str) else dict(catalog)
        self.catalog_name = self._properties.pop("name", "default")
        self.secrets = secrets_in(self._properties)
        self._fix_relative_paths()

    def _fix_relative_paths(self) -> None:
        """Workers may have another working folder, and a table keeps its files' paths for good."""
        warehouse, uri = (str(self._properties.get(name, "")) for name in ("warehouse", "uri"))
        if uri.startswith("sqlite:///") and ":memory:" not in uri:
            self._properties["uri"] = f"sqlite:///{os.path.abspath(uri.removeprefix('sqlite:///'))}"
            if warehouse and ":" not in warehouse:
                self._properties["warehouse"] = os.path.abspath(warehouse)

    @property
    def is_local(self) -> bool:
        """Is the catalog or the warehouse a file of this machine?"""
        places = (str(self._properties.get(name, "")) for name in ("uri", "warehouse"))
        return any(place.startswith(("sqlite:", "file:", "/")) for place in places)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "catalog"}

    @functools.cached_property
    def catalog(self) -> Any:
        return catalogs.load_catalog(self.catalog_name, **self._properties)

    def open(self) -> Any:
        """Give None if there is no such table."""
        try:
            return self.catalog.load_table(self.parts)
        except (exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError):
            return None


def arrow_schema(schema: Any) -> Any:
    usual = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}

    def change(kind: Any) -> Any:
        return kind if isinstance(kind, pa.BaseExtensionType) else usual.get(kind, kind)

    return pa.schema(with_single_types(pa.struct(schema.as_arrow()), change))
