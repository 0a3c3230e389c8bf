"""Stand-ins for a partitioned field, which learn the keys that an atomic method uses.

The compiler knows where a method uses a field by key, or counts it. Only there does the method meet
a view. Everywhere else it gets a container of the field's own type.
"""

from typing import Any, Protocol

from anabranch.programs.elements import Partitioned

_REMOVERS = ("pop", "discard", "remove")


class FieldAccess(Protocol):
    """The first three give a container of the field's type in which this key can be used."""

    def at(self, key: Any) -> Any: ...
    def to_assign(self, key: Any) -> Any: ...
    def to_remove(self, key: Any) -> Any: ...
    def count(self) -> int: ...
    def whole(self) -> Any: ...


class FieldView:
    """Stands in for a field. It has no public names, which would hide the field's keyed methods."""

    __slots__ = ("_access",)

    def __init__(self, access: FieldAccess) -> None:
        self._access = access

    def __getitem__(self, key: Any) -> Any:
        return self._access.at(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._access.to_assign(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._access.to_remove(key)[key]

    def __contains__(self, key: Any) -> bool:
        return key in self._access.at(key)

    def __len__(self) -> int:
        return self._access.count()

    def __getattr__(self, name: str) -> Any:
        container_for = self._access.to_remove if name in _REMOVERS else self._access.at

        def keyed_method(key: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(container_for(key), name)(key, *args, **kwargs)

        return keyed_method


class _MatrixView(FieldView):
    __slots__ = ()

    def __getitem__(self, cell: Any) -> Any:
        return self._access.at(_row_of(cell))[cell]

    def __setitem__(self, cell: Any, value: Any) -> None:
        self._access.at(_row_of(cell))[cell] = value

    def __delitem__(self, cell: Any) -> None:
        del self._access.at(_row_of(cell))[cell]

    def __contains__(self, cell: Any) -> bool:
        return cell in self._access.at(_row_of(cell))


def _row_of(cell: Any) -> Any:
    """The Matrix itself refuses an index that is no pair."""
    return cell[0] if type(cell) is tuple and cell else None


def view_of(element: Partitioned, access: FieldAccess) -> FieldView:
    return (_MatrixView if element.is_matrix else FieldView)(access)


def whole_field(view: FieldView) -> Any:
    return view._access.whole()  # noqa: SLF001
