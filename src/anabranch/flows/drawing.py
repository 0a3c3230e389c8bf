"""Draw a workflow: as Graphviz source, and as SVG for notebooks, which may not have Graphviz."""

import graphlib

from anabranch.base import drawing
from anabranch.base.drawing import Arrow, Box, quoted
from anabranch.base.text import printable
from anabranch.flows.nodes import Link, NodeSpec

_MAX_LETTERS = 24
_OPERATION_FILL, _SOURCE_OR_SINK_FILL = "#eef3fb", "#eef7ee"


def to_dot(name: str, specs: dict[str, NodeSpec], links: list[Link]) -> str:
    lines = [f"digraph {quoted(name)} {{", "  rankdir=LR; node [shape=box];"]
    for spec in specs.values():
        style = "" if spec.inputs and spec.outputs else ", style=rounded"
        lines.append(f"  {quoted(spec.name)} [label={quoted(*_caption(spec))}{style}];")
    for link in links:
        ends = f"{quoted(link.source)} -> {quoted(link.target)}"
        ports = " → ".join(filter(None, _port_labels(link, specs)))
        lines.append(f"  {ends} [label={quoted(ports)}];")
    return "\n".join([*lines, "}"])


def to_svg(specs: dict[str, NodeSpec], links: list[Link]) -> str:
    """Each node stands in the column after the last that leads to it."""
    before = {name: [link.source for link in links if link.target == name] for name in specs}
    columns: dict[str, int] = {}
    for name in graphlib.TopologicalSorter(before).static_order():
        columns[name] = max((columns[other] + 1 for other in before[name]), default=0)
    boxes = [_box(spec, columns[name]) for name, spec in specs.items()]
    return drawing.to_svg(boxes, [_arrow(link, specs) for link in links])


def _box(spec: NodeSpec, column: int) -> Box:
    fill = _OPERATION_FILL if spec.inputs and spec.outputs else _SOURCE_OR_SINK_FILL
    return Box(spec.name, list(map(_shortened, _caption(spec))), column, fill)


def _arrow(link: Link, specs: dict[str, NodeSpec]) -> Arrow:
    output_label, input_label = map(_shortened, _port_labels(link, specs))
    outputs = tuple(dict.fromkeys([*specs[link.source].outputs, link.output]))
    start = _port_position(outputs, link.output)
    end = _port_position(specs[link.target].inputs, link.input)
    return Arrow(link.source, link.target, output_label, input_label, start, end)


def _caption(spec: NodeSpec) -> list[str]:
    return [printable(line) for line in (spec.name, spec.label, repr(spec.strategy))]


def _port_labels(link: Link, specs: dict[str, NodeSpec]) -> tuple[str, str]:
    """A port is named only where its node has several."""
    return (
        link.output if len(specs[link.source].outputs) > 1 else "",
        link.input if len(specs[link.target].inputs) > 1 else "",
    )


def _port_position(ports: tuple[str, ...], port: str) -> float:
    return (ports.index(port) + 1) / (len(ports) + 1)


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_LETTERS else "…" + text[1 - _MAX_LETTERS :]
