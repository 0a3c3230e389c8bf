"""Virtual clusters. A maker is the right to spawn vats on some hosts, and is a vat itself.

Every public method here can be called by whoever holds the maker, from the web too.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

from anabranch.base.errors import NoSuchVatError, UsageError
from anabranch.base.keys import stable_hash
from anabranch.base.stored import MissingCode
from anabranch.vats import verbs
from anabranch.vats.authority.proxies import refuse_revoked, revoker_of
from anabranch.vats.containers import Dict, List, Set
from anabranch.vats.core.heap import ROOT
from anabranch.vats.core.messages import host_name
from anabranch.vats.core.names import class_name, find
from anabranch.vats.core.vat import Interceptor
from anabranch.vats.references import Promise, Ref, ping, vat_of
from anabranch.vats.scope import thread
from anabranch.vats.spawning import MAX_NAME

Pair = tuple[Ref[Any], Ref[Any]]
"""A maker and its revoker."""


class MakerRevoker:
    def __init__(self, maker: "_Maker") -> None:
        self._maker = maker

    def revoke(self, vats: bool = False) -> Promise[None]:
        """Stop the maker and its subclusters. With `vats`, destroy what they have spawned."""
        if not isinstance(vats, bool):
            raise UsageError(f"vats is True or False, not {vats!r:.60}.")
        ended = self._maker._revoke(vats)  # noqa: SLF001  (a holder could call a public one)
        return verbs.when(verbs.gather(ended), _nothing)


class _Maker(Interceptor):
    def __init__(self, children: Iterable[Ref[Any]] = ()) -> None:
        verbs.export(MakerRevoker(self))
        self._children: List[Ref[Any]] = List(children)
        """The revokers of the makers that were made from this one."""
        self._revoked = self._destroys = False
        self._spawned = 0

    def hosts(self) -> list[str]:
        raise NotImplementedError

    def supercluster(self, makers: Mapping[str, Ref[Any]] | list[Ref[Any]]) -> Promise[Pair]:
        """Give one maker for the hosts of several, named "label/host", and its revoker."""
        if isinstance(makers, list | tuple):
            makers = {str(n): maker for n, maker in enumerate(makers)}
        if not (
            isinstance(makers, Mapping)
            and makers
            and all(isinstance(maker, Ref) for maker in makers.values())
            and all(isinstance(label, str) and "/" not in label for label in makers)
        ):
            raise UsageError('supercluster takes makers by label, as in {"east": a, "west": b}.')
        return self._unite({label: maker.subcluster() for label, maker in makers.items()})

    def _unite(self, parts: dict[str, Promise[Pair]]) -> Promise[Pair]:
        described = verbs.gather(verbs.when(part, _describe) for part in parts.values())
        return verbs.when(described, partial(self._united, list(parts)))

    def _united(self, labels: list[str], parts: list[Any]) -> Pair:
        return self._adopt(verbs.spawn(Supercluster, dict(zip(labels, parts, strict=True))))

    def _adopt(self, maker: Ref[Any]) -> Pair:
        self._children.append(revoker := revoker_of(maker))
        if self._revoked:  # while the members were being asked
            revoker.revoke(self._destroys)
        return maker, revoker

    def _revoke(self, vats: bool) -> list[Promise[Any]]:
        self._revoked, self._destroys = True, self._destroys or vats
        return [verbs.when(child.revoke(vats), None, _unless_gone) for child in self._children]

    def _intercepts(self, number: int) -> bool:
        return self._revoked and number == ROOT

    def _intercept(self, number: int, *call: Any) -> NoReturn:
        refuse_revoked(number)

    def _has(self, host: object) -> bool:
        return host in self.hosts()

    def _among_own(self, hosts: Any) -> list[str]:
        if hosts is None:
            return self.hosts()
        if not isinstance(hosts, list | tuple | set) or not hosts:
            raise UsageError(f'hosts is a list, such as ["host-0"], not {hosts!r:.80}.')
        for host in hosts:
            if not self._has(host):
                own = ", ".join(self.hosts())
                raise UsageError(f"This maker has no host {host!r:.80}. It has: {own}.")
        return sorted(set(hosts))

    def _place(self, host: str | None) -> str:
        """Choose a host. The random choice is a hash, so that a simulator's seed repeats it."""
        hosts = self._among_own(None if host is None else [host])
        self._spawned += 1
        return hosts[stable_hash((thread.scope.id, self._spawned)) % len(hosts)]


class VatMaker(_Maker):
    """With no `hosts` it has them all. With no `classes` it takes any class, but none by name."""

    def __init__(
        self, hosts: list[str] | None = None, classes: dict[str, str] | None = None
    ) -> None:
        super().__init__()
        self._hosts, self._classes = hosts, classes
        self._names: Dict[str, Ref[Any]] = Dict()
        self._vats: Set[Ref[Any]] = Set()

    def hosts(self) -> list[str]:
        return self._hosts or list(map(host_name, range(thread.scope.placement.hosts)))

    def spawn(
        self, cls: type | str, /, *args: Any, name: Any = None, host: Any = None, **kwargs: Any
    ) -> Promise[Ref[Any]]:
        """Make a vat, on a random host unless one is named, or find this maker's of that name."""
        known = None if name is None else self._names.get(_check_name(name))
        if known is not None:
            again = partial(self._spawn_again, known, cls, args, kwargs, name, host)
            return verbs.when(ping(known), partial(_give, known), again)
        slot = int(self._place(host).partition("-")[2])
        vat: Ref[Any] = verbs.spawn(self._class_of(cls), *args, host=slot, **kwargs)
        self._vats.add(vat)
        if name is not None:
            self._names[name] = vat
        return verbs.when(ping(vat), partial(_give, vat))

    def find(self, name: str) -> Promise[Ref[Any] | None] | None:
        vat = self._names.get(_check_name(name))
        return vat and verbs.when(ping(vat), partial(_give, vat), _unless_gone)

    def destroy(self, name: str) -> Promise[None] | None:
        """Delete the vat of that name, if there is one."""
        if (vat := self._names.pop(_check_name(name), None)) is None:
            return None
        self._vats.discard(vat)
        return verbs.destroy(vat)

    def subcluster(self, hosts: Any = None, classes: Any = None) -> Pair:
        """Give a maker for some of the hosts and classes, with its own names, and its revoker."""
        listed = self._classes
        if classes is not None:
            if not isinstance(classes, list | tuple):
                raise UsageError(f"classes is a list, not {classes!r:.80}.")
            found = set(map(self._class_of, classes))
            if len(listed := {cls.__name__: class_name(cls) for cls in found}) < len(found):
                raise UsageError("Two of the classes have the same name.")
        own = self._hosts if hosts is None else self._among_own(hosts)
        return self._adopt(verbs.spawn(VatMaker, own, listed))

    def _has(self, host: object) -> bool:
        placement = thread.scope.placement
        if self._hosts is None and placement.lenient:
            return bool(placement.slot_on(host) >= 0)
        return super()._has(host)

    def _class_of(self, cls: Any) -> Any:
        if isinstance(cls, type) and self._classes is None:
            return cls
        name = cls.__name__ if isinstance(cls, type) else cls
        if isinstance(name, str) and name in (listed := self._classes or {}):
            try:
                if (found := find(listed[name])) is cls or cls is name:
                    return found
            except MissingCode as error:
                raise UsageError(str(error)) from None
        raise UsageError(
            f"This maker may not spawn {name!r:.80}. Its owner has listed, in classes=: "
            f"{', '.join(sorted(self._classes or ())) or 'nothing'}."
        )

    def _spawn_again(
        self, dead: Ref[Any], cls: Any, args: Any, kwargs: Any, name: str, host: Any, error: Any
    ) -> Promise[Ref[Any]]:
        if self._revoked:
            refuse_revoked(ROOT)
        if self._names.get(name) == dead:
            del self._names[name]
            self._vats.discard(dead)
        return self.spawn(cls, *args, name=name, host=host, **kwargs)

    def _revoke(self, vats: bool) -> list[Promise[Any]]:
        ended = list(map(verbs.destroy, sorted(self._vats, key=vat_of))) if vats else []
        return super()._revoke(vats) + ended


class Supercluster(_Maker):
    """It works through a subcluster of its own in each member."""

    def __init__(self, parts: dict[str, Any]) -> None:
        super().__init__(revoker for _, revoker, _ in parts.values())
        self._members = {label: maker for label, (maker, _, _) in parts.items()}
        self._hosts = [f"{label}/{host}" for label, part in parts.items() for host in part[2]]
        self._homes: Dict[str, str] = Dict()
        """The host of each name."""

    def hosts(self) -> list[str]:
        return self._hosts

    def spawn(
        self, cls: type | str, /, *args: Any, name: Any = None, host: Any = None, **kwargs: Any
    ) -> Promise[Ref[Any]]:
        place = self._place(host)
        if name is not None:
            place = self._homes.setdefault(_check_name(name), place)
        label, _, own = place.partition("/")
        made: Promise[Ref[Any]] = self._members[label].spawn(
            cls, *args, name=name, host=own, **kwargs
        )
        return made

    def find(self, name: str) -> Any:
        place = self._homes.get(_check_name(name))
        return place and self._members[place.partition("/")[0]].find(name)

    def destroy(self, name: str) -> Any:
        place = self._homes.pop(_check_name(name), None)
        return place and self._members[place.partition("/")[0]].destroy(name)

    def subcluster(self, hosts: Any = None, classes: Any = None) -> Promise[Pair]:
        shares: dict[str, list[str]] = {}
        for label, _, own in (host.partition("/") for host in self._among_own(hosts)):
            shares.setdefault(label, []).append(own)
        return self._unite(
            {label: self._members[label].subcluster(own, classes) for label, own in shares.items()}
        )


def _describe(pair: Any) -> Promise[list[Any]]:
    maker, revoker = pair
    return verbs.gather([maker, revoker, maker.hosts()])


def _check_name(name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME:
        raise UsageError(f"A name is a string of 1 to {MAX_NAME:,} characters, not {name!r:.80}.")
    return name


def _give(value: Any, result: object) -> Any:
    return value


def _nothing(result: object) -> None:
    return None


def _unless_gone(error: Exception) -> None:
    if not isinstance(error, NoSuchVatError):
        raise error
