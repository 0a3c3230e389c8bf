"""The nodes of a workflow. Only there can a stateless step be given a strategy."""

from pipelines import collecting, oracle
from pipelines.building import NODES, Step
from pipelines.functions import add_digit, copies, digit, most, renumber
from pipelines.oracle import function


def _node(draw, operation, strategy, meaning, shape):
    return Step(f" >> flow.node(ops.{operation}{strategy}{draw.name()})", meaning, shape)


@NODES.entry(weight=2)
def stateless(draw):
    operation, outputs_of, records = draw.pick(
        ("Map(renumber)", lambda record: [renumber(record)], "tuples"),
        ("FlatMap(copies)", copies, "tuples"),
        ("Filter(most)", lambda record: [record] * most(record), draw.shape.records),
    )
    strategy = draw.pick("Local()", "Single()", "Shuffle(2)", "RepartitionedOutput(3)")
    order = draw.shape.order if strategy in ("Local()", "Single()") else None
    shape = draw.shape.but(order=order, records=records)
    return _node(
        draw, operation, f", strategy=s.{strategy}", lambda f: oracle.each(f, outputs_of), shape
    )


@NODES.entry()
def running_reduce(draw):
    key = draw.key()
    in_order = draw.shape.has_order_for(key)
    reduce = "add_digit" if in_order else "add_one"

    def step(total, record):
        total = add_digit(total, record) if in_order else total + 1
        return total, (function(key)(record), total)

    return _node(
        draw,
        f"KeyedReduce({key}, {reduce}, int)",
        collecting.keyed_strategy(draw),
        lambda flow: oracle.stateful_map(flow, function(key), step, None),
        draw.shape.shuffled_by(key, records="tuples"),
    )


@NODES.entry(weight=0.5)
def final_reduce(draw):
    key, (strategy, _) = draw.key(), collecting.any_strategy(draw)
    totals = collecting.by_key("", key, lambda records: sum(map(digit, records)))
    draw.note("acts at the end")
    return _node(
        draw,
        f"KeyedReduce({key}, add_digit, int, merge=add, running=False)",
        strategy,
        lambda flow: oracle.at_end(flow, lambda records: totals.meaning(records).items()),
        draw.shape.results(records="tuples"),
    )
