"""Draw a workflow: as Graphviz source, and as SVG for notebooks, which may not have Graphviz."""

import graphlib
from collections import Counter
from html import escape

from anabranch.base.text import printable
from anabranch.flows.nodes import Link, NodeSpec

_WIDTH, _HEIGHT, _GAP_X, _GAP_Y, _LETTERS = 170, 58, 70, 36, 24


def to_dot(name: str, specs: dict[str, NodeSpec], links: list[Link]) -> str:
    lines = [f"digraph {quoted(name)} {{", "  rankdir=LR; node [shape=box];"]
    for spec in specs.values():
        style = "" if spec.inputs and spec.outputs else ", style=rounded"
        lines.append(f"  {quoted(spec.name)} [label={quoted(*_caption(spec))}{style}];")
    for link in links:
        ends = f"{quoted(link.source)} -> {quoted(link.target)}"
        lines.append(f"  {ends} [label={quoted(_ports(link, specs))}];")
    return "\n".join([*lines, "}"])


def to_svg(specs: dict[str, NodeSpec], links: list[Link]) -> str:
    """Each node stands in the column after the last that leads to it."""
    before = {name: [x.source for x in links if x.target == name] for name in specs}
    column: dict[str, int] = {}
    for name in graphlib.TopologicalSorter(before).static_order():
        column[name] = max((column[other] + 1 for other in before[name]), default=0)
    rows, corner, shapes = Counter[int](), {}, []
    for name in specs:
        corner[name] = (
            10 + column[name] * (_WIDTH + _GAP_X),
            10 + rows[column[name]] * (_HEIGHT + _GAP_Y),
        )
        rows[column[name]] += 1
    for link in links:
        (x1, y1), (x2, y2) = corner[link.source], corner[link.target]
        x1, y1 = (
            x1 + _WIDTH,
            y1
            + _height((*dict.fromkeys([*specs[link.source].outputs, link.output]),), link.output),
        )
        y2 += _height(specs[link.target].inputs, link.input)
        # A link that skips columns runs in the gap below its source's row.
        gap = corner[link.source][1] + _HEIGHT + _GAP_Y // 2
        way = [(x1 + _GAP_X, gap), (x2 - _GAP_X, gap)] if x2 - x1 > _GAP_X else []
        path, (x, y) = f"M{x1} {y1}", (x1, y1)
        for nx, ny in [*way, (x2, y2)]:
            path, x, y = f"{path} C{(x + nx) // 2} {y} {(x + nx) // 2} {ny} {nx} {ny}", nx, ny
        shapes.append(f'<path d="{path}" fill="none" stroke="#666" marker-end="url(#tip)"/>')
        for ports, port, at, anchor in (
            (specs[link.source].outputs, link.output, (x1 + 4, y1 - 4), "start"),
            (specs[link.target].inputs, link.input, (x2 - 9, y2 - 4), "end"),
        ):
            if len(ports) > 1:
                shapes.append(_text(*at, port, f'font-size="10" text-anchor="{anchor}"'))
    for name, (x, y) in corner.items():
        fill = "#eef3fb" if specs[name].inputs and specs[name].outputs else "#eef7ee"
        box = f'x="{x}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}"'
        shapes.append(f'<rect {box} rx="6" fill="{fill}" stroke="#666"/>')
        for n, line in enumerate(_caption(specs[name])):
            style = 'font-weight="bold"' if n == 0 else 'font-size="11"'
            shapes.append(
                _text(x + _WIDTH // 2, y + 18 + 16 * n, line, f'{style} text-anchor="middle"')
            )
    width = 20 + max(0, len(rows) * (_WIDTH + _GAP_X) - _GAP_X)
    height = 10 + max(rows.values(), default=0) * (_HEIGHT + _GAP_Y)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13">'
        '<marker id="tip" markerWidth="8" markerHeight="8" refX="8" refY="4" orient="auto">'
        '<path d="M0 0L8 4L0 8z" fill="#666"/></marker>'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(shapes)}</svg>'
    )


def _caption(spec: NodeSpec) -> list[str]:
    return [printable(line) for line in (spec.name, spec.label, repr(spec.strategy))]


def _ports(link: Link, specs: dict[str, NodeSpec]) -> str:
    ends = ((specs[link.source].outputs, link.output), (specs[link.target].inputs, link.input))
    return " → ".join(port for ports, port in ends if len(ports) > 1)


def quoted(*lines: str) -> str:
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"') for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def _height(ports: tuple[str, ...], port: str) -> int:
    return _HEIGHT * (ports.index(port) + 1) // (len(ports) + 1)


def _text(x: int, y: int, text: str, style: str) -> str:
    short = text if len(text) <= _LETTERS else "…" + text[1 - _LETTERS :]
    return f'<text x="{x}" y="{y}" {style}>{escape(printable(short))}</text>'
