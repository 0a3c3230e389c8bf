"""Find what of a store the running code could not go on with. It reads, and changes nothing."""

import contextlib
import functools
import inspect
import pickle
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from anabranch.base.errors import StoreError, UnknownMethodError
from anabranch.base.stored import PREFIX, MissingCode
from anabranch.base.text import printable
from anabranch.vats.containers.large.mapping import entries_of
from anabranch.vats.core import messages as m
from anabranch.vats.core.heap import ROOT
from anabranch.vats.core.methods.running import explained
from anabranch.vats.core.names import unpack
from anabranch.vats.core.outcomes import Undo
from anabranch.vats.core.vat import Vat
from anabranch.vats.reading import VatReader
from anabranch.vats.scope import Scope
from anabranch.vats.store.database import unseal
from anabranch.vats.store.place import StorePlace
from anabranch.vats.store.tables import Store

_PAGE, _ALL, _LISTED = 1000, 1 << 60, 10


class Problem(NamedTuple):
    kind: str
    """vat, method, effect, job or service."""
    subject: str
    why: str

    def __str__(self) -> str:
        return printable(f"{self.subject}: {self.why}".replace("\n", " "))


def listed(problems: list[Problem]) -> str:
    more = [f"and {len(problems) - _LISTED:,} more"] * (len(problems) > _LISTED)
    return "\n".join(f"  {line}" for line in [*problems[:_LISTED], *more])


def problems_in(place: StorePlace, *, thorough: bool) -> list[Problem]:
    """If it is not `thorough`, it leaves out the entries of large state that are not in memory, and
    what is on hold already."""
    home = f"a check of {place.home}"
    with contextlib.closing(place.open()) as database:
        store = Store(database)
        reader, problems = VatReader(store, home), list(_effects(store, home, thorough))
        skipped = set() if thorough else {vat for vat, _ in store.holds()}
        calls: dict[int, list[m.Message]] = defaultdict(list)
        for message in _waiting_messages(store):
            calls[message[1]].append(message)
        for id, name, class_name in _vats(store):
            if id not in skipped:
                subject = m.describe_vat(id, name, class_name)
                found = _in_vat(reader, store, id, calls.get(id, []), thorough)
                problems += [Problem(kind, subject, why) for kind, why in found]
    return problems


def _vats(store: Store) -> Iterator[tuple[int, str | None, str]]:
    after, page = 0, "SELECT vat, name, class FROM vats WHERE vat > ? ORDER BY vat LIMIT ?"
    while rows := store.database.query(page, after, _PAGE):
        yield from rows
        after = rows[-1][0]


def _waiting_messages(store: Store) -> list[m.Message]:
    with store.database.snapshot():
        hosts = range(store.placement().hosts)
        kept = [message for host in hosts for _, message in store.held(host, 0, _ALL)]
        return [message for message in (*kept, *store.in_flight()) if message[0] == m.CALL]


def _in_vat(
    reader: VatReader, store: Store, id: int, calls: list[m.Message], thorough: bool
) -> Iterator[tuple[str, str]]:
    try:
        with reader.load(id) as vat:
            if vat is None:
                return
            if thorough:
                _read_large_state(vat)
            if not vat.class_name.startswith(PREFIX):
                vat.require_callbacks(_ALL)
                found = dict.fromkeys([*_in_callbacks(vat), *_in_calls(vat, calls)])
                yield from (("vat", why) for why in found)
                yield from (("method", why) for why in _in_methods(vat, store, thorough))
    except StoreError:
        raise
    except (Exception, Undo) as error:
        yield "vat", explained(error)


def _read_large_state(vat: Vat) -> None:
    for large in vat.heap.large_containers():
        keys, cursor = large.next_keys()
        entries_of(large).values_of(keys)
        while cursor is not None:
            keys, cursor = large.next_keys(cursor)
            entries_of(large).values_of(keys)


def _in_callbacks(vat: Vat) -> Iterator[str]:
    for callbacks, count in vat.waiting_callbacks(_ALL):
        with contextlib.suppress(Exception):  # `require_callbacks` has judged those that fail here
            for callback in filter(None, unpack(callbacks, vat)[:2]):
                if why := _why_not_callable(callback, [None] * count, {}):
                    yield f"a callback is waiting, and {why}"


def _why_not_callable(function: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    while isinstance(function, functools.partial):
        args, kwargs = (*function.args, *args), function.keywords | kwargs
        function = function.func
    if not inspect.isfunction(getattr(function, "__func__", function)):
        return None
    try:
        inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        return f"{function.__qualname__}() does not take its arguments: {error}"
    except (ValueError, NameError):  # its signature cannot be read
        return None
    return None


def _in_calls(vat: Vat, calls: list[m.Message]) -> Iterator[str]:
    for _, _, _, _, number, name, arguments, *_ in calls:
        try:
            if number == ROOT or number in vat.heap.exported:
                vat.find_method(number, name)
            unpack(arguments, vat)
        except (MissingCode, UnknownMethodError) as error:
            yield f"a call of {name}() is waiting, and {error}"


def _in_methods(vat: Vat, store: Store, thorough: bool) -> Iterator[str]:
    waiting = "SELECT number, name, label, trouble FROM methods WHERE vat = ? ORDER BY number"
    for number, name, label, trouble in store.database.query(waiting, vat.id):
        try:
            if thorough or not trouble:
                vat.methods.try_to_load(number)
        except (Exception, Undo) as error:
            yield f"{name} waits at {label}, and could not go on: {explained(error)}"


def _effects(store: Store, home: str, thorough: bool) -> Iterator[Problem]:
    """One of each function is tried."""
    first_of_each = (
        "SELECT name, data, error FROM effects WHERE (vat, number) IN (SELECT vat, MIN(number) "
        "FROM effects WHERE (queue, vat) IN (SELECT queue, MIN(vat) FROM effects GROUP BY queue) "
        "GROUP BY queue, vat)"
    )
    for name, data, error in store.database.query(first_of_each):
        try:
            why = _why_not_callable(*unpack(unseal(data, "an effect"), Scope(home)))
            if why and (thorough or "TypeError" not in error):
                yield Problem("effect", f"the effects of {name}", why)
        except MissingCode as missing:
            if thorough or not error:
                yield Problem("effect", f"the effects of {name}", str(missing))
        except (LookupError, pickle.UnpicklingError):  # it needs the code of a job
            continue
