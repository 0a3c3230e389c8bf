"""What a live query leaves in a store when its caller is killed. Nobody can finish it."""

import anabranch as ab
from anabranch import engines
from recorded import Feed, pause

WAITING = ("promises", "changes")
ONLY_HALFWAY = True
NUMBERS = list(range(12))
_unfinished = []


def numbers(cluster):
    return ab.read(Feed(NUMBERS, 2)).with_engine(engines.Live(cluster=cluster, readers=1))


def begin(cluster):
    _unfinished.append(iter(numbers(cluster)))
    next(_unfinished[0])
    pause(cluster, 1)


def finish(cluster):
    while _unfinished:
        _unfinished.pop().close()
    assert numbers(cluster).limit(len(NUMBERS)).to_list() == NUMBERS
