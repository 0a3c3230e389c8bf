"""`anabranch check`: run a script against a stand-in cluster, and see what would not fit."""

import contextlib
import signal
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from anabranch.base.errors import Error, UsageError
from anabranch.vats import checking
from anabranch.vats.checking import Problem
from anabranch.vats.cluster import Cluster
from anabranch.vats.core.client import Client
from anabranch.vats.core.messages import NOWHERE, host_name
from anabranch.vats.core.records import Limits
from anabranch.vats.hosts.code import check_code
from anabranch.vats.hosts.runner import CLOCK
from anabranch.vats.naming import Names
from anabranch.vats.owner import Deployable, Owner
from anabranch.vats.reading import VatReader
from anabranch.vats.references import Ref, clients, vat_of
from anabranch.vats.status import HostInfo
from anabranch.vats.store.backups import in_todays_format
from anabranch.vats.store.connection import StoreConnection
from anabranch.vats.store.place import StorePlace, place_of
from anabranch.vats.supplies import Supplies, by_home

T = TypeVar("T")


class _EndOfScript(BaseException):
    """The script has come to where it would need a running cluster."""


def _end(*args: object, **kwargs: object) -> NoReturn:
    raise _EndOfScript


class _NoDriver:
    """Implements `Driver`. Calls go nowhere, and the first wait ends the script."""

    block = arrival = staticmethod(_end)

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args: None


class _StandIn(Owner):
    run = scale = resume = status = staticmethod(_end)

    def __init__(self, place: StorePlace) -> None:
        super().__init__(None)
        self.place, self._store = place, StoreConnection(place)
        self.problems: list[Problem] = []
        self.deployed: set[str] = set()
        with self.reading() as store:
            placement, epoch = (
                store.placement()._replace(lenient=True),
                store.owner_epoch() + (1 << 20),
            )
        driver: Any = _NoDriver()
        self._client = Client(place.home, epoch, placement, CLOCK, Limits(), driver)
        self._client.releasing = lambda vat: None  # type: ignore[method-assign]
        self._names = Names(self._client, self.reading)

    def __exit__(self, *details: object) -> None:
        return None

    def close(self, **options: object) -> None:
        return None

    def reading(self) -> Any:
        return self._store.reading()

    def hosts(self) -> list[HostInfo]:
        return [HostInfo(host_name(n), None, "") for n in range(self._client.placement.hosts)]

    def check_code(self, name: str, code: object) -> None:
        check_code(name, code)

    def ask(self, vat: Ref[Any], method: str) -> Any:
        with self.reading() as store, VatReader(store, self.place.home).load(vat_of(vat)) as loaded:
            return getattr(loaded.root, method)() if loaded else _end()

    def spawn(self, cls: type[T], /, *args: Any, name: str | None = None, **kwargs: Any) -> Ref[T]:
        try:
            return super().spawn(cls, *args, name=name, **kwargs)
        except UsageError as error:
            self.problems.append(
                Problem("vat", f"spawning {name or cls.__qualname__!r}", str(error))
            )
            return Ref(self.place.home, NOWHERE)

    def deploy(self, deployable: Deployable[T]) -> T:
        name = deployable.vat_name
        self.deployed.add(name)
        try:
            stand_in, losses = deployable.rehearse(self)
        except Error as error:
            self.problems.append(_about(name, f"it would be refused. {error}"))
            raise _EndOfScript from None
        self.problems += [_about(name, f"it would be reset: {loss}.") for loss in losses]
        return stand_in


def _about(vat_name: str, why: str) -> Problem:
    prefix, _, name = vat_name.partition(" ")
    kind = "job" if prefix == "job" else "service"
    return Problem(kind, f"{kind} {name!r}", why)


def check(
    store: str, script: Path, arguments: list[str], seconds: int
) -> tuple[list[Problem], list[str]]:
    """Give the problems, and notes on what could not be checked."""
    with in_todays_format(place_of(store)) as place:
        cluster = _StandIn(place)
        _run(script, arguments, cluster, seconds)
        problems = [*cluster.problems, *checking.problems_in(place, thorough=True)]
        with cluster.reading() as reader:
            names = {f"job {name}" for name in reader.jobs()}
            names |= {f"program {name}" for name in reader.services()}
    notes = []
    for name in sorted(names - cluster.deployed):
        kind = name.partition(" ")[0]
        if new := sorted(x for x in cluster.deployed - names if x.startswith(f"{kind} ")):
            other = new[0].partition(" ")[2]
            why = f"the script does not deploy it, and {other!r} would start empty."
            problems.append(_about(name, f"{why} If that is its new name, keep the old one."))
        else:
            notes.append(str(_about(name, "not checked, since the script did not deploy it.")))
    return problems, notes


def _run(script: Path, arguments: list[str], cluster: _StandIn, seconds: int) -> None:
    """It stays `__main__` afterwards, since the store may name its classes."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__, home = str(script.resolve()), cluster.place.home
    sys.argv[:], sys.path[0] = [str(script), *arguments], str(script.resolve().parent)
    clients[home], by_home[home] = cluster._client, Supplies()  # noqa: SLF001
    Cluster.stand_in = lambda: cluster
    signal.signal(signal.SIGALRM, _end)
    signal.alarm(seconds)
    try:
        with contextlib.suppress(_EndOfScript), contextlib.redirect_stdout(sys.stderr):
            exec(compile(script.read_bytes(), main.__file__, "exec"), vars(main))
    except SystemExit as ending:
        if ending.code:
            raise UsageError(
                f"{script} has exited with {ending.code!r}, so it was not checked."
            ) from None
    except Exception as error:
        traceback.print_exception(error)
        raise UsageError(f"{script} has failed, so it was not checked.") from None
    finally:
        signal.alarm(0)
