"""How a pipeline ends. A terminal's code is an expression of `stream`, and its meaning writes the
output. That of a batch job gives the list of its results, unless it writes a file."""

import functools

from pipelines import collecting
from pipelines.building import TERMINALS, Step
from pipelines.functions import most
from pipelines.oracle import function


def _ending(draw, code, output, results):
    return Step(code, lambda flow: flow.write(output, results(flow.records)), draw.shape)


def _returning(draw, code, results, order="all"):
    if draw.case.is_live:
        return None
    draw.parts.outputs["result"] = order
    return _ending(draw, code, "result", results)


def _as_json(draw):
    return "stream.map(plain)" if draw.shape.records == "any" else "stream"


@TERMINALS.entry(weight=8)
def start(draw):
    if not draw.case.is_live:
        return None
    if draw.case.target != "processes" and draw.chance(0.4):
        output, sink, stream = "collected", "run.collected", "stream"
        draw.parts.outputs[output] = None if draw.case.edits else draw.shape.order
    else:
        (output, sink), stream = draw.output("out", draw.shape.order), _as_json(draw)
    if draw.case.target == "workflow":
        return _ending(draw, f'stream >> flow.sink({sink}, name="out")', output, list)
    return _ending(draw, f'{stream}.start({sink}, name="out")', output, list)


@TERMINALS.entry(weight=0.7)
def to_table(draw):
    if draw.case.target == "workflow":
        return None
    format = draw.pick("parquet", "parquet", "delta", "delta", "iceberg")
    draw.parts.outputs[name := f"out_{format}"] = None
    where = f'"all.{name}", catalog=iceberg_catalog()' if format == "iceberg" else f'"{name}"'
    options = draw.pick("roll_seconds=0.5", 'partition_by="part", schema=row_schema()')
    sink = f"sinks.{format}({where}, {options})"
    ending = f'start({sink}, name="out")' if draw.case.is_live else f"write({sink})"
    return _ending(draw, f"stream.map(as_row).{ending}", name, list)


@TERMINALS.entry(weight=6)
def all_records(draw):
    code = draw.pick(
        *["stream.to_list()"] * 3,
        "list(stream)",
        "list(stream.persist())",
        "stream.persist().stream().to_list()",
        "stream.explain() and stream.to_list()",
    )
    return _returning(draw, code, list, draw.shape.order)


@TERMINALS.entry(weight=0.3)
def to_pandas(draw):
    code = 'list(map(json.loads, stream.map(show).to_pandas(columns=["text"])["text"]))'
    return _returning(draw, code, list, draw.shape.order)


@TERMINALS.entry(weight=0.3)
def to_arrow(draw):
    options = draw.pick('["text"]', "schema=text_schema()")
    table = f"stream.map(lambda record: (show(record),)).to_arrow({options})"
    code = f'list(map(json.loads, {table}["text"].to_pylist()))'
    return _returning(draw, code, list, draw.shape.order)


@TERMINALS.entry(weight=2)
def write(draw):
    if draw.case.is_live:
        return None
    output, sink = draw.output("out", None if draw.shape.live else draw.shape.order)
    return _ending(draw, f"{_as_json(draw)}.write({sink})", output, list)


@TERMINALS.entry(weight=0.5)
def for_each(draw):
    if draw.case.is_live:
        return None
    draw.parts.outputs["seen.jsonl"] = None
    return _ending(draw, 'stream.for_each(appender("seen.jsonl"))', "seen.jsonl", list)


@TERMINALS.entry(weight=3)
def collect(draw):
    found = collecting.collector(draw, collecting.needs_of(draw, None, False))
    explain = f"stream.explain({found.code}) and " * draw.chance(0.2)
    code = f"{explain}[stream.collect({found.code})]"
    return _returning(draw, code, lambda records: [found.meaning(records)])


@TERMINALS.entry(weight=0.5)
def count(draw):
    return _returning(draw, "[stream.count()]", lambda records: [len(records)])


@TERMINALS.entry(weight=0.5)
def reduce(draw):
    combine = "later" if draw.shape.order == "all" else "greater"
    return _returning(
        draw,
        f'[stream.reduce({combine}, initial="")]',
        lambda records: [functools.reduce(function(combine), records, "")],
    )


@TERMINALS.entry(weight=6)
def first(draw):
    if draw.parts.outputs or draw.shape.order != "all":
        return None
    return _returning(draw, "[stream.first(default=-1)]", lambda records: records[:1] or [-1])


@TERMINALS.entry()
def stops_early(draw):
    if draw.parts.outputs:  # how much earlier steps have written by then is chance
        return None
    options = [
        ("any(most)", lambda records: any(map(most, records))),
        ("all(most)", lambda records: all(map(most, records))),
    ]
    code, result = draw.pick(*options)
    return _returning(draw, f"[stream.{code}]", lambda records: [result(records)])
