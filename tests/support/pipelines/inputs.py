"""The sources. Here `draw.shape` says only whether one is to be endless, and live."""

from pipelines.building import INPUTS, STEPS, Shape, Step, joined
from pipelines.cases import KEYS
from pipelines.oracle import Flow, Item


def wanted(*, endless, live):
    return Shape(None, "any", endless, live, None)


def other_stream(draw, *, endless, unchanging=False):
    """Draw the second stream of a join, a lookup or a concat. If the first has a time, it mostly
    gets one in the same unit."""
    shape = wanted(endless=endless, live=draw.shape.live)
    entry = "unchanging_files" if unchanging else None
    while not (other := draw.nested(INPUTS, shape, "r", entry)):
        pass
    if other.shape.live and draw.case.is_live and draw.chance(0.5):
        other = other._replace(code=other.code + ".with_engine(live)")
    if draw.shape.carries and draw.chance(0.8):
        in_unit = other.shape.but(carries=draw.shape.carries)
        other = joined(other, draw.nested(STEPS, in_unit, "ru", "with_time"))
    return draw.followed(other, 0 if draw.is_nested or unchanging else draw.pick(0, 0, 1), "r")


@INPUTS.entry(weight=3)
def files(draw, unchanging=False):
    def code(name):
        follow = ", follow=follow" * draw.shape.endless
        if draw.case.target == "workflow":
            return f'sources.jsonl("{name}/"{follow})'
        return f'ab.read_jsonl("{name}/"{follow})'

    if draw.shape.endless:
        draw.note("followed files")
    in_turn = not draw.shape.endless and not _has_readers(draw)
    count = _partitions(draw)
    return _input(draw, code, list, count, in_turn=in_turn, unchanging=unchanging)


@INPUTS.entry(weight=0)
def unchanging_files(draw):
    """It may be followed, but has all its records at the start."""
    return files(draw, unchanging=True)


@INPUTS.entry(weight=2)
def polled(draw):
    def code(name):
        source = f'Polled("{name}", {"follow" if draw.shape.endless else False})'
        return source if draw.case.target == "workflow" else f"ab.read({source})"

    return _input(draw, code, tuple, _partitions(draw), in_turn=False)


@INPUTS.entry(weight=3)
def items(draw):
    if draw.shape.endless or draw.case.target == "workflow":
        return None
    count = min(draw.pick(1, 2, 7), draw.case.partitions**2)
    step = _input(draw, lambda name: f'ab.stream(items("{name}"), partitions={count})', tuple, 1)
    if count == 1:
        return step
    return step._replace(shape=step.shape.moved(order=None if _has_readers(draw) else "all"))


@INPUTS.entry()
def table(draw):
    def code(name):
        rows = f'ab.stream(table_of(items("{name}")), partitions={draw.pick(1, 2)})'
        return rows + '.map(lambda r: (r["key"], r["time"], r["number"]))'

    return None if draw.case.is_live or draw.shape.live else _input(draw, code, tuple, 1)


@INPUTS.entry(weight=0.5)
def lake_table(draw):
    if draw.case.target == "workflow":
        return None
    format = draw.pick("delta", "delta", "iceberg")
    options = ", follow=follow" * draw.shape.endless + draw.pick("", ", into=TextRow")

    def code(name):
        where = (
            f'"{name}.table"' if format == "delta" else f'"all.{name}", catalog=iceberg_catalog()'
        )
        return f"ab.read_{format}({where}{options})"

    step = _input(draw, code, tuple, 1, ending=format)
    is_live = draw.case.is_live and draw.shape.live
    return step._replace(code=step.code + ".with_engine(live)" * is_live + ".map(of_row)")


@INPUTS.entry()
def iterator(draw):
    if draw.shape.endless or draw.case.target == "workflow":
        return None
    return _input(draw, lambda name: f'ab.stream(iter(items("{name}")))', tuple, 1)


@INPUTS.entry()
def batch_stage(draw):
    if draw.shape.endless or draw.is_nested or draw.case.target not in ("simulator", "processes"):
        return None
    start = draw.nested(INPUTS, wanted(endless=False, live=False), "b", "items")
    head = draw.followed(start._replace(code=start.code + '.with_engine("inline")'), 2, "b")
    if head.code.endswith('"inline")'):  # with no step there, the live job reads the items itself
        return None
    return head._replace(shape=head.shape.but(live=True, time=None))


def _partitions(draw):
    return min(draw.pick(1, 2, 2, 3), draw.case.partitions)


def _has_readers(draw):
    return draw.shape.live and (draw.case.readers or 1) > 1


def _input(draw, code, form, count, *, in_turn=True, unchanging=False, ending=""):
    """`in_turn` says that the partitions are read one after another."""
    name, endless, by_key = f"in{draw.label}{ending}", draw.shape.endless, draw.chance(0.6)
    rows = [row for row in draw.case.rows if row.input == draw.number]

    def fed(stage):
        partitions = [[] for _ in range(count)]
        for row in rows:
            if stage == (row.stage if endless and not unchanging else 0):
                slot = KEYS.index(row.event[0]) if by_key else row.slot
                partitions[slot % count].append(row.event)
        return partitions

    def meaning(world):
        ended = world.stage is None or not endless
        stages = [fed(n) for n in range(len(draw.case.stages) if ended else world.stage + 1)]
        found = []
        for index in range(count):
            events = [event for stage in stages for event in stage[index]]
            found += [Item((name, index), form(event)) for event in events]
        return Flow(world, found, ended, frozenset((name, n) for n in range(0 if ended else count)))

    draw.parts.inputs[name] = fed
    order = "all" if count == 1 or in_turn else "key" if by_key else None
    time = "exact" if draw.case.is_live else None
    shape = Shape(order, f"{form.__name__}s", endless, draw.shape.live, time)
    named = f'.named("{name}")' * (draw.case.is_live and draw.case.target != "workflow")
    return Step(code(name) + named, meaning, shape)
