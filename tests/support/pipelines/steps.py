"""The steps of a stream that know nothing of time. To add one, add an entry such as `filter_`."""

import math
from collections import Counter
from dataclasses import replace

from pipelines import collecting, functions, oracle
from pipelines.building import STEPS, Step
from pipelines.functions import blank
from pipelines.inputs import other_stream
from pipelines.oracle import function

# Steps for each record


@STEPS.entry(weight=2)
def filter_(draw):
    keep, on_error, diverted = draw.divert("most")
    return Step(
        f".filter({keep}{on_error})",
        lambda flow: oracle.each(flow, lambda r: [r] if function(keep)(r) else [], diverted),
        draw.shape,
    )


@STEPS.entry(weight=2)
def map_(draw):
    plain, records = draw.pick(("renumber", "tuples"), ("renumber_in_place", "lists"))
    if draw.shape.records == "any":  # it may share a part with another record
        plain, records = "renumber", "tuples"
    change, on_error, diverted = draw.divert(plain)
    return Step(
        f".map({change}{on_error})",
        lambda flow: oracle.each(flow, lambda r: [function(change)(r)], diverted),
        draw.shape.but(records=records),
    )


@STEPS.entry(weight=2)
def flat_map(draw):
    expand, on_error, diverted = draw.divert("copies")
    return Step(
        f".flat_map({expand}{on_error})",
        lambda flow: oracle.each(flow, function(expand), diverted),
        draw.shape.but(records="tuples"),
    )


@STEPS.entry()
def map_batches(draw):
    change, on_error, diverted = draw.divert("renumber_all")
    return Step(
        f".map_batches({change}, size={draw.pick(1, 3, 1024)}{on_error})",
        lambda flow: oracle.each(flow, lambda r: function(change)([r]), diverted),
        draw.shape.but(records="tuples"),
    )


@STEPS.entry()
def map_tables(draw):
    """The steps after it can be translated, so on a batch engine they run on columns."""
    options = (
        f'format="{draw.pick("arrow", "numpy", "pandas", "polars")}", size={draw.pick(3, 500)}'
    )
    return Step(
        f".map(as_fields).map_batches(same, {options})"
        '.filter(lambda r: r["number"] % 5 != 1).map(lambda r: (r["key"], r["time"], r["number"]))',
        lambda flow: oracle.each(
            flow, lambda r: [functions.renumber(r)] * (functions.digit(r) != 1)
        ),
        draw.shape.but(records="tuples"),
    )


@STEPS.entry()
def peek(draw):
    look, on_error, diverted = draw.divert("number")
    return Step(
        f".peek({look}{on_error})",
        lambda flow: oracle.screened(flow, function(look), diverted),
        draw.shape,
    )


@STEPS.entry()
def call(draw):
    if draw.case.target != "simulator" or not draw.shape.live:
        return None
    change, on_error, diverted = draw.divert("renumber")
    method = "renumber_most" if diverted else "renumber"
    if not diverted and draw.shape.records != "any" and draw.chance(0.5):
        method = "renumber_parts, star=True"
    return Step(
        f".call(clerk.{method}{on_error})",
        lambda flow: oracle.each(flow, lambda r: [function(change)(r)], diverted),
        draw.shape.moved(records="tuples"),
    )


@STEPS.entry(weight=2)
def map_async(draw):
    plain = draw.pick("renumber", "renumber_soon")
    change, on_error, diverted = draw.divert(plain)
    options = f", concurrency={draw.pick(1, 3, 50)}{on_error}{draw.name()}"
    options += draw.pick("", "", ", timeout=60", ", retries=1" * (not diverted))
    meaning = function(change.replace(plain, "renumber"))
    return Step(
        f".map_async({change}{options})",
        lambda flow: oracle.each(flow, lambda r: [meaning(r)], diverted),
        draw.shape.moved(records="tuples"),
    )


@STEPS.entry(weight=0.5)
def per_worker(draw):
    return Step(
        ".map(made_once(ab.per_worker(lambda: renumber)))",
        lambda flow: oracle.each(flow, lambda r: [functions.renumber(r)]),
        draw.shape.but(records="tuples"),
    )


# Steps that count or move records


def _by_position(draw, code, meaning, shape):
    """Where the order is chance, so is which records pass, and only their number is compared."""
    if draw.shape.order == "all":
        return Step(code, meaning, shape)
    if shape.carries:  # so would their times be
        return None
    return Step(
        f"{code}.map(blank)",
        lambda flow: oracle.each(meaning(flow), lambda record: [blank(record)]),
        shape.but(records="tuples", time=None),
    )


@STEPS.entry()
def skip(draw):
    count = draw.pick(0, 1, 4, 15)
    return _by_position(
        draw,
        f".skip({count}{draw.name()})",
        lambda flow: flow.of(flow.items[count:]),
        draw.shape.moved(),
    )


@STEPS.entry()
def limit(draw):
    shape, count = draw.shape, draw.pick(0, 3, 10, 25, 1000)
    if draw.parts.outputs:  # how much earlier steps have written when it is reached is chance
        return None
    if draw.is_nested and shape.endless and not shape.in_branch:  # the other side would wait
        return None
    ends = not shape.in_branch
    draw.note("acts at the end")
    return _by_position(
        draw,
        f".limit({count}{draw.name()})",
        lambda flow: oracle.limit(flow, count, ends),
        shape.but(endless=shape.endless and not ends, time=None, ends_by_chance=True),
    )


@STEPS.entry()
def repartition(draw):
    code = f".repartition({draw.pick(1, 2, 5)})"
    if draw.shape.endless:
        return Step(code, lambda flow: flow, draw.shape.moved(order=None))
    return Step(code, oracle.rearranged_at_end, draw.shape.but(time=None))


@STEPS.entry(weight=2)
def sorted_(draw):
    if draw.shape.endless:
        return None
    by = draw.pick("digit", "show") if draw.shape.order == "all" else "show"
    if draw.shape.carries and draw.shape.order != "all":  # equal records may differ in time
        return None
    if "sorts" in draw.parts.notes and draw.case.is_live:  # two have no names to be known by
        return None
    draw.note("sorts")
    reverse = draw.chance(0.5)
    return Step(
        f".sorted({by}, reverse={reverse})",
        lambda flow: oracle.rearranged_at_end(flow, function(by), reverse),
        draw.shape.but(order="all", time=None),
    )


@STEPS.entry(weight=2)
def with_engine(draw):
    if draw.case.is_live or draw.shape.in_branch:
        return None
    engine = draw.pick("engine", "engine", '"inline"', "engines.Live(hosts=0)")
    if draw.case.target != "inline" and draw.chance(0.3):
        engine = draw.pick('"local"', 'engines.Auto(["inline", "local"])')
    live = "Live" in engine
    return Step(f".with_engine({engine})", lambda flow: flow, draw.shape.but(live=live))


@STEPS.entry(weight=2)
def tee(draw):
    if draw.is_nested or not draw.may_write:
        return None
    start = Step("", lambda flow: flow, draw.shape.but(in_branch=True))
    branch = draw.followed(start, draw.pick(0, 1, 1, 2), "t")
    code = branch.code + ".map(plain)" * (branch.shape.records == "any")
    output, sink = draw.output("tee", branch.shape.order)
    diverted = None
    if draw.chance(0.4):
        diverted, other = draw.output("diverted")
        limit = draw.pick("", ", limit=100_000")
        sink = f'PickySink("{output}", on_error=ab.divert({other}{limit}))'

    def meaning(flow):
        for record in branch.meaning(flow).records:
            is_refused = diverted and functions.number(record) % 3 == 0
            flow.write(diverted if is_refused else output, [record])
        return flow

    through = f", through=lambda branch: branch{code}" if code else ""
    return Step(f".tee({sink}{through}{draw.name()})", meaning, draw.shape)


# Steps with a key


@STEPS.entry(weight=2)
def distinct(draw):
    shape, key = draw.shape, draw.pick("key", "mixed_key", "show", "same")
    if key in ("key", "mixed_key") and not shape.has_order_for(key):
        key = "show"
    argument = "None" if key == "same" and shape.records == "tuples" else key
    if key == "same" and shape.records != "tuples":
        argument = key = "show"
    if shape.carries and not shape.has_order_for(key):
        return None
    ttl = ", ttl=10**6" * (draw.chance(0.2) and not shape.had_time)  # by the clock
    return Step(
        f".distinct({argument}{ttl}{collecting.keyed_strategy(draw)}{draw.name()})",
        lambda flow: oracle.distinct(flow, function(key)),
        shape.shuffled_by(key),
    )


@STEPS.entry(weight=4)
def stateful_map(draw):
    if draw.shape.carries:
        return None
    key = draw.key()
    in_order = draw.shape.has_order_for(key)
    step, on_error, diverted = draw.divert("chain" if in_order else "tally")
    ttl = ", ttl=10**6" * (
        draw.chance(0.1) and not draw.shape.had_time
    )  # by the clock, so it must never be reached
    options = f"{on_error}{ttl}{collecting.keyed_strategy(draw)}{draw.name()}"
    shape = draw.shape.shuffled_by(key, records="tuples")
    return Step(
        f".stateful_map({key}, {step}, initial=int{options})",
        lambda flow: oracle.stateful_map(flow, function(key), function(step), diverted),
        shape if in_order else shape.but(order=None, time=None),
    )


@STEPS.entry(weight=2)
def process_by_the_clock(draw):
    on_record, on_error, diverted = draw.divert("note")
    options = f"{on_error}{collecting.keyed_strategy(draw)}{draw.name()}"
    draw.note("acts at the end")

    def meaning(flow):
        timeless = replace(oracle.without_time(flow), reached=0)
        return oracle.process(
            timeless, functions.key, function(on_record), functions.sum_up, diverted
        )

    return Step(
        ".with_time(None)" * draw.shape.had_time
        + f".process(key, {on_record}, on_timer=sum_up, initial=int{options})",
        meaning,
        draw.shape.results(records="tuples"),
    )


@STEPS.entry(weight=2)
def running(draw):
    def meaning(flow):
        counts = Counter(map(functions.key, flow.records))
        return updates(flow, counts.items())

    options = f", every={draw.pick(0, 0.1, 1)}{collecting.keyed_strategy(draw)}{draw.name()}"
    return Step(
        f".running(key, c.count(){options}){without_repeats(draw)}",
        meaning,
        draw.shape.results(records="tuples"),
    )


def without_repeats(draw):
    """How many updates of a count there are is chance. What these steps make of them is not."""
    name = f', name="updates{draw.label}"' * draw.case.is_live
    return f".flat_map(counts_up_to).distinct(show{name})"


def updates(flow, counts):
    records = [record for result in counts for record in functions.counts_up_to(result)]
    return oracle.distinct(flow.of_records(records), functions.show)


@STEPS.entry(weight=3)
def group_by(draw):
    if draw.shape.endless:
        return None
    key, (strategy, splits) = draw.key(), collecting.any_strategy(draw)
    inner = collecting.collector(draw, collecting.needs_of(draw, key, splits))
    groups = collecting.by_key("", key, inner.meaning)
    return Step(
        f".group_by({key}, {inner.code}{strategy}{draw.name()})",
        lambda flow: oracle.at_end(flow, lambda records: groups.meaning(records).items()),
        draw.shape.results(),
    )


@STEPS.entry(weight=2)
def collect_to_stream(draw):
    if draw.shape.endless:
        return None
    strategy, splits = collecting.any_strategy(draw)
    found = collecting.collector(draw, collecting.needs_of(draw, None, splits))

    def results(records):
        return found.meaning(records).items() if found.key else [found.meaning(records)]

    return Step(
        f".collect_to_stream({found.code}{strategy if found.key else ''}{draw.name()})",
        lambda flow: oracle.at_end(flow, results),
        draw.shape.results(),
    )


# Steps with a second stream


def has_room_for_other(draw):
    """Deeper nesting would only make the scripts hard to read."""
    return not draw.is_nested or (draw.shape.in_branch and draw.label.count("t") == 1)


def may_be_endless(draw):
    return draw.case.is_live and draw.shape.live


def have_one_unit(*shapes):
    return len({shape.carries for shape in shapes} - {None}) <= 1


def pairs_of(left, right):
    return "tuples" if left.records == right.records == "tuples" else "any"


@STEPS.entry(weight=2)
def concat(draw):
    shape = draw.shape
    if shape.endless or not has_room_for_other(draw):
        return None
    other = other_stream(draw, endless=may_be_endless(draw) and draw.chance(0.8))

    if not have_one_unit(shape, other.shape):
        return None

    def meaning(flow):
        if not flow.ended:
            return replace(flow, open_partitions=frozenset(["the other"]), reached=-math.inf)
        then = other.meaning(flow.world)
        return flow.beside(then, flow.items + then.items)

    def weaker(field, *ranked):
        return min(getattr(shape, field), getattr(other.shape, field), key=ranked.index)

    return Step(
        f".concat({other.code})",
        meaning,
        shape.beside(
            other.shape,
            carries=other.shape.carries and shape.carries,
            order=weaker("order", None, "key", "all"),
            records=weaker("records", "any", "lists", "tuples"),
            time=weaker("time", None, "bounded", "exact"),
            endless=other.shape.endless,
        ),
    )


@STEPS.entry(weight=3)
def union(draw):
    if not has_room_for_other(draw):
        return None
    shape, other = draw.shape, other_stream(draw, endless=may_be_endless(draw) and draw.chance(0.8))
    carries = other.shape.carries and shape.carries
    if not have_one_unit(shape, other.shape) or shape.ends_by_chance or other.shape.ends_by_chance:
        return None

    def meaning(flow):
        more = other.meaning(flow.world)
        return flow.beside(more, flow.items + more.items)

    is_known = shape.time and other.shape.time and not (shape.timed or other.shape.timed)
    return Step(
        f".union({other.code})",
        meaning,
        shape.beside(
            other.shape,
            carries=carries,
            order=None,
            records=shape.records if shape.records == other.shape.records else "any",
            time=(shape.time if shape.time == other.shape.time else "bounded")
            if is_known
            else None,
            endless=shape.endless or other.shape.endless,
        ),
    )


@STEPS.entry(weight=3)
def join(draw):
    if not has_room_for_other(draw):
        return None
    shape, key, how = draw.shape, draw.key(), draw.pick("inner", "inner", "left", "right", "outer")
    if shape.endless and how in ("right", "outer"):
        how = "inner"
    endless = how == "inner" and may_be_endless(draw) and draw.chance(0.5)
    other = other_stream(draw, endless=endless)
    strategy, right_is_first = collecting.keyed_strategy(draw), not endless
    if how == "inner" and draw.chance(0.6):
        kind = draw.pick(
            *("JoinMatrix(4)", "JoinMatrix(3, rows=1)", "JoinBiclique(2)", "JoinBiclique(5)"),
            *("ContRand(4)", "ContRand(4, groups=2)"),
        )
        strategy, right_is_first = f", strategy=s.{kind}", False
    if other.shape.endless and "Keyed" in (strategy or "Keyed"):
        draw.note("acts at the end")  # with a bounded right side, it keeps no left records
    key_of = function(key)

    has_table = not other.shape.carries and how in ("inner", "left")
    carries = shape.carries if has_table else other.shape.carries and shape.carries
    if not have_one_unit(shape, other.shape) or (carries and has_table and other.shape.endless):
        return None

    def meaning(left):
        right = other.meaning(left.world)
        joined = oracle.join(
            left,
            right if other.shape.carries else oracle.without_time(right),
            how,
            lambda item, partner: key_of(item.record) == key_of(partner.record),
            left_is_done=lambda item: True,
            right_is_done=lambda item: left.ended,
        )
        return replace(joined, reached=-math.inf) if how in ("right", "outer") else joined

    keeps_time = right_is_first and how in ("inner", "left")
    return Step(
        f'.join({other.code}, {key}, {key}, "{how}"{strategy}{draw.name()})',
        meaning,
        shape.beside(other.shape, carries=carries).moved(
            order=None,
            records=pairs_of(shape, other.shape),
            endless=shape.endless or other.shape.endless,
            **({} if keeps_time else {"time": None}),
        ),
    )


@STEPS.entry(weight=2)
def lookup(draw):
    """When a change of the table meets a record is chance, so the table does not change."""
    if not has_room_for_other(draw):
        return None
    shape, key, how = draw.shape, draw.key(), draw.pick("left", "inner")
    endless = may_be_endless(draw) and draw.chance(0.3)
    if endless and not shape.endless and (shape.carries or shape.timed):
        return None  # the oracle has no word for records that have ended, in a step that has not
    table = other_stream(draw, endless=endless, unchanging=endless)
    if not table.shape.has_order_for(key):
        return None
    return Step(
        f'.lookup({table.code}, {key}, {key}, "{how}"{draw.name()})',
        lambda flow: oracle.lookup(flow, table.meaning(flow.world), function(key), how),
        shape.beside(table.shape).shuffled_by(
            key,
            records=pairs_of(shape, table.shape),
            endless=shape.endless or endless,
        ),
    )
