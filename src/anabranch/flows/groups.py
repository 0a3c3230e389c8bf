"""Key groups: the units in which keys move between the workers of a running job."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.base.keys import stable_hash
from anabranch.flows.context import Worker

_LEAST_GROUPS = 1024
_ROUTING_HOOKS = frozenset({"deploy", "deliver", "locate", "keepers"})
STATE_HOOKS = frozenset({"process", "on_timer", "on_watermark", "finish", "rescale"})


class KeyGroups(list[Worker]):
    """Workers, and which of them has each key group. `ab.scatter` goes by it.

    A key's group is its stable hash modulo `groups`. At first that is a multiple of the number of
    workers, so each key is just where `ab.scatter` puts it with a plain list.
    """

    groups: int
    owners: tuple[int, ...] | None
    """For each group, the index of its worker. None until a group has moved."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        if not isinstance(workers, Sequence) or set(map(type, workers)) != {Worker}:
            raise UsageError(
                f"KeyGroups takes a list of workers, not {workers!r:.80}.\nA strategy with "
                "moves_groups and another deployment needs key_groups and with_key_groups."
            )
        super().__init__(workers)
        self.groups = getattr(workers, "groups", -(-_LEAST_GROUPS // len(self)) * len(self))
        self.owners = getattr(workers, "owners", None)

    def group_of(self, key: Any) -> int:
        return stable_hash(key) % self.groups

    def owner(self, group: int) -> Worker:
        return self[group % len(self) if self.owners is None else self.owners[group]]

    def moved(self, moves: Mapping[int, Worker]) -> "KeyGroups":
        """Give a copy in which these groups have these workers."""
        return self._with(self, [moves.get(n) or self.owner(n) for n in range(self.groups)])

    def spread_over(self, workers: Sequence[Worker]) -> "KeyGroups":
        """Give a copy in which these workers have equal shares. As few groups move as can."""
        share, extra = divmod(self.groups, len(workers))
        room = Counter({worker: share + (n < extra) for n, worker in enumerate(workers)})
        owners, to_move = list(map(self.owner, range(self.groups))), []
        for group, worker in enumerate(owners):
            if room[worker]:
                room[worker] -= 1
            else:
                to_move.append(group)
        for group, worker in zip(to_move, _in_turn(room), strict=True):
            owners[group] = worker
        return self._with(workers, owners)

    def _with(self, workers: Sequence[Worker], owners: list[Worker]) -> "KeyGroups":
        copy, indexes = KeyGroups(workers), {worker: n for n, worker in enumerate(workers)}
        copy.groups, copy.owners = self.groups, tuple(map(indexes.__getitem__, owners))
        return copy


def _in_turn(room: Counter[Worker]) -> Iterable[Worker]:
    for taken in range(max(room.values())):
        yield from (worker for worker, count in room.items() if count > taken)


def moves_groups(strategy: Any) -> bool:
    """A subclass that routes or keeps state in a way of its own does not inherit `moves_groups`."""
    for cls in type(strategy).__mro__:
        if "moves_groups" in vars(cls):
            return bool(strategy.moves_groups)
        if not (_ROUTING_HOOKS | STATE_HOOKS).isdisjoint(vars(cls)):
            return False
    return False
