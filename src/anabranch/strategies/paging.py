"""Say when a built-in strategy may keep its states in an `ab.LargeDict`."""

from anabranch.flows.groups import STATE_HOOKS
from anabranch.flows.strategy import Strategy
from anabranch.vats.scope import thread


def may_page(strategy: Strategy) -> bool:
    """A hook of a user's subclass may rely on a dict, as it gets without `memory=`."""
    hooks = (getattr(strategy, name) for name in STATE_HOOKS)
    are_ours = all(h is None or h.__module__.startswith("anabranch.") for h in hooks)
    return are_ours or thread.scope.host.limits.memory is not None
