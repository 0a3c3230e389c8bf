"""Draw a graph: as Graphviz source, and as SVG, which needs no Graphviz.

Tasks stand in one column, method by method, and state elements to their right.
"""

from html import escape
from typing import NamedTuple

from anabranch.base.text import printable
from anabranch.flows.drawing import quoted
from anabranch.programs.graph import Graph, TaskElement

_LETTERS, _LETTER, _LINE, _GAP = 84, 7.3, 16, 40
_COLOURS = {"partitioned": "#1b6ca8", "local": "#2e7d32", "global": "#c25700"}


def _access(task: TaskElement) -> str:
    return f"partitioned by {task.key}" if task.access == "partitioned" else str(task.access)


def _lines(task: TaskElement) -> list[str]:
    lines = [printable(line) for text in task.statements for line in text.splitlines()]
    return [line if len(line) <= _LETTERS else f"{line[: _LETTERS - 1]}…" for line in lines]


def _heading(task: TaskElement, first: bool) -> str:
    return f"{task.name} ({', '.join(task.live)})" if first else task.name


def to_dot(graph: Graph) -> str:
    lines = [f"digraph {quoted(graph.cls.__name__)} {{", '  node [fontname="monospace"];']
    for name, element in graph.elements.items():
        lines.append(
            f"  {quoted(f'self.{name}')} [shape=ellipse, label={quoted(name, str(element))}];"
        )
    for method in graph.methods.values():
        for task in method.tasks:
            texts = [_heading(task, task is method.tasks[0]), *_lines(task)]
            label = "".join(f"{quoted(text)[1:-1]}\\l" for text in texts)
            lines.append(f'  {quoted(task.name)} [shape=box, label="{label}"];')
            if task.element:
                style = f'style=dashed, dir=none, color="{_COLOURS[str(task.access)]}"'
                ends = f"{quoted(task.name)} -> {quoted(f'self.{task.element}')}"
                lines.append(f"  {ends} [label={quoted(_access(task))}, {style}];")
    for source, target, variables in graph.dataflows:
        label = quoted(", ".join(variables))
        lines.append(f"  {quoted(source.name)} -> {quoted(target.name)} [label={label}];")
    return "\n".join([*lines, "}"])


class _Box(NamedTuple):
    top: int
    bottom: int


def to_svg(graph: Graph) -> str:
    longest = max(
        len(line) for task in graph.tasks for line in [_heading(task, True), *_lines(task)]
    )
    places = {task.name: n for n, task in enumerate(graph.tasks)}
    around = [f for f in graph.dataflows if places[f.target.name] != places[f.source.name] + 1]
    left, width = 10 + (60 + 8 * min(len(around), 8)) * bool(around), int(longest * _LETTER) + 24
    shapes, boxes, y, right = list[str](), dict[str, _Box](), 10, left + width
    for method in graph.methods.values():
        for task in method.tasks:
            texts = _lines(task)
            boxes[task.name] = box = _Box(y, y + _LINE * (len(texts) + 1) + 14)
            frame = f'x="{left}" y="{y}" width="{width}" height="{box.bottom - y}" rx="6"'
            shapes.append(f'<rect {frame} fill="#f3f5f9" stroke="#555"/>')
            shapes.append(
                _text(
                    left + 10, y + 18, _heading(task, task is method.tasks[0]), 'font-weight="bold"'
                )
            )
            shapes += [
                _text(left + 10, y + 20 + _LINE * n, text) for n, text in enumerate(texts, 1)
            ]
            inward = [
                f for f in around if f.target in method.tasks[method.tasks.index(task) + 1 :][:1]
            ]
            y = box.bottom + _GAP + _LINE * bool(inward) - 14 * (task is method.tasks[-1])
    for flow in graph.dataflows:
        source, target, carried = (
            boxes[flow.source.name],
            boxes[flow.target.name],
            ", ".join(flow.variables),
        )
        if flow in around:
            x = left - 40 - 8 * (around.index(flow) % 8)
            start, end = source.bottom - 8, target.top + 10
            path = f"M{left} {start} C{x} {start} {x} {end} {left} {end}"
        else:
            path = f"M{left + 24} {source.bottom} V{target.top}"
        shapes.append(f'<path d="{path}" fill="none" stroke="#555" marker-end="url(#tip)"/>')
        shapes.append(_text(left + 32, target.top - 15, carried, 'fill="#555" font-style="italic"'))
    reach = 40 + int(_LETTER * max(len(_access(task)[:40]) for task in graph.tasks))
    centre, last = right + reach + 190, -40
    users = {name: [t for t in graph.tasks if t.element == name] for name in graph.elements}
    middles = {task.name: sum(boxes[task.name]) // 2 for task in graph.tasks}
    wanted = {
        name: sum(middles[t.name] for t in own) // max(1, len(own)) for name, own in users.items()
    }
    for name in sorted(wanted, key=wanted.__getitem__):
        last = max(wanted[name], last + 75)
        for task in users[name]:
            at, colour, turn = middles[task.name], _COLOURS[str(task.access)], right + reach
            path = (
                f"M{right} {at} H{turn} C{turn + 45} {at} {turn + 45} {last} {centre - 100} {last}"
            )
            shapes.append(
                f'<path d="{path}" fill="none" stroke="{colour}" stroke-dasharray="5 3"/>'
            )
            shapes.append(_text(right + 8, at - 6, _access(task)[:40], f'fill="{colour}"'))
        shapes.append(
            f'<ellipse cx="{centre}" cy="{last}" rx="100" ry="28" fill="#fff8e1" stroke="#555"/>'
        )
        shapes.append(_text(centre, last - 2, name, 'font-weight="bold" text-anchor="middle"'))
        shapes.append(_text(centre, last + 13, str(graph.elements[name]), 'text-anchor="middle"'))
    size = centre + 110, max(y - 16, last + 40)
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" '
        'font-family="DejaVu Sans Mono, Menlo, monospace" font-size="12">'.format(*size)
        + '<marker id="tip" markerWidth="8" markerHeight="8" refX="8" refY="4" orient="auto">'
        '<path d="M0 0L8 4L0 8z" fill="#555"/></marker>'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _text(x: int, y: int, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" xml:space="preserve" {style}>{escape(printable(text))}</text>'
