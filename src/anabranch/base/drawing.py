"""Draw boxes and arrows as SVG, which needs no Graphviz, and quote text for Graphviz.

The caller puts each box in a column. This module sizes the boxes, stacks them, and routes the
arrows, which lead to a box in the same column or in a later one. All text is escaped here.
"""

from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from anabranch.base.text import printable

_GREY = "#555"
_LETTER_WIDTH, _LINE_HEIGHT = 7.3, 16
_MARGIN, _PADDING, _ROW_GAP, _BEND_WIDTH = 10, 12, 40, 70
_LANES, _LANE_WIDTH = 8, 8
"""Arrows that go around other boxes of their column take turns in lanes to its left."""


class Box(NamedTuple):
    name: str
    lines: Sequence[str]
    """The first is its heading."""
    column: int
    fill: str
    centred: bool = True
    oval: bool = False
    floats: bool = False
    """Whether it moves down to the middle of the boxes of earlier columns that lead to it."""


class Arrow(NamedTuple):
    source: str
    target: str
    label: str = ""
    end_label: str = ""
    start: float = 0.5
    """Between columns: how far down its source's side it starts, from 0 to 1."""
    end: float = 0.5
    colour: str = _GREY
    dashed: bool = False
    """A dashed one has no head."""


def to_svg(boxes: Sequence[Box], arrows: Sequence[Arrow]) -> str:
    layout = _PictureLayout(boxes, arrows)
    shapes = [shape for arrow in arrows for shape in _draw_arrow(arrow, layout)]
    shapes += [shape for box in boxes for shape in _draw_box(box, layout.frames[box.name])]
    size = f'width="{layout.width}" height="{layout.height}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} '
            f'viewBox="0 0 {layout.width} {layout.height}" '
            'font-family="DejaVu Sans Mono, Menlo, monospace" font-size="12">',
            '<marker id="tip" markerWidth="8" markerHeight="8" refX="8" refY="4" orient="auto">'
            f'<path d="M0 0L8 4L0 8z" fill="{_GREY}"/></marker>',
            '<rect width="100%" height="100%" fill="white"/>',
            *dict.fromkeys(shapes),  # arrows that share an end may share a label
            "</svg>\n",
        ]
    )


# Graphviz


def quoted(*lines: str) -> str:
    """Give a Graphviz string. As a label, its lines are centred."""
    return '"' + "\\n".join(map(_escaped_for_dot, lines)) + '"'


def quoted_flush_left(*lines: str) -> str:
    return '"' + "".join(f"{_escaped_for_dot(line)}\\l" for line in lines) + '"'


def _escaped_for_dot(line: str) -> str:
    return line.replace("\\", "\\\\").replace('"', '\\"')


# Layout


class _BoxFrame(NamedTuple):
    column: int
    row: int
    left: int
    top: int
    right: int
    bottom: int

    def y_at(self, share: float) -> int:
        return self.top + round(share * (self.bottom - self.top))


class _PictureLayout:
    """Places the columns from left to right, each as wide as its widest box."""

    def __init__(self, boxes: Sequence[Box], arrows: Sequence[Arrow]) -> None:
        self._arrows = arrows
        self.frames: dict[str, _BoxFrame] = {}
        self.bends: dict[int, tuple[int, int]] = {}
        """For each column: between which two x the arrows that leave it curve."""
        self.detours: list[Arrow] = []
        """The arrows within a column that do not lead to the next box."""
        column_of = {box.name: box.column for box in boxes}
        crossing = [a for a in arrows if column_of[a.source] != column_of[a.target]]
        left = _MARGIN
        for column in range(max(column_of.values(), default=-1) + 1):
            right = self._place_column([box for box in boxes if box.column == column], left)
            labels = [a.label for a in crossing if column_of[a.source] == column]
            end_labels = [a.end_label for a in crossing if column_of[a.target] == column + 1]
            bend = right + _label_room(labels)
            self.bends[column] = bend, bend + _BEND_WIDTH
            left = bend + _BEND_WIDTH + _label_room(end_labels)
        frames = self.frames.values()
        self.width = max((frame.right for frame in frames), default=0) + _MARGIN
        self.height = max((frame.bottom for frame in frames), default=0) + _ROW_GAP // 2 + _MARGIN

    def _place_column(self, boxes: list[Box], left: int) -> int:
        """Give its right edge."""
        boxes = sorted(boxes, key=self._wanted_top)
        rows = {box.name: row for row, box in enumerate(boxes)}
        inside = [a for a in self._arrows if a.source in rows and a.target in rows]
        if detours := [a for a in inside if rows[a.target] != rows[a.source] + 1]:
            self.detours += detours
            left += _ROW_GAP + _LANE_WIDTH * min(len(self.detours), _LANES)
        right = left + max(map(_width_of, boxes), default=0)
        top = _MARGIN
        for row, box in enumerate(boxes):
            top = max(top, self._wanted_top(box))
            bottom = top + _height_of(box)
            self.frames[box.name] = _BoxFrame(box.column, row, left, top, right, bottom)
            top = bottom + _ROW_GAP
        return right

    def _wanted_top(self, box: Box) -> int:
        if not box.floats:
            return 0
        middles = [self.frames[a.source].y_at(0.5) for a in self._arrows if a.target == box.name]
        return sum(middles) // len(middles) - _height_of(box) // 2 if middles else 0


def _text_width(lines: Sequence[str]) -> int:
    return round(_LETTER_WIDTH * max((len(printable(line)) for line in lines), default=0))


def _label_room(labels: Sequence[str]) -> int:
    return _text_width(labels) + _PADDING if any(labels) else 0


def _width_of(box: Box) -> int:
    return _text_width(box.lines) + _PADDING * (5 if box.oval else 2)


def _height_of(box: Box) -> int:
    return _LINE_HEIGHT * len(box.lines) + (24 if box.oval else 14)


# Shapes


def _draw_box(box: Box, frame: _BoxFrame) -> Iterator[str]:
    width, height = frame.right - frame.left, frame.bottom - frame.top
    corners = f'rx="{width // 2}" ry="{height // 2}"' if box.oval else 'rx="6"'
    yield (
        f'<rect x="{frame.left}" y="{frame.top}" width="{width}" height="{height}" {corners} '
        f'fill="{box.fill}" stroke="{_GREY}"/>'
    )
    x, anchor = (frame.left + width // 2, "middle") if box.centred else (frame.left + 10, "start")
    first_baseline = frame.y_at(0.5) - _LINE_HEIGHT * len(box.lines) // 2 + 12
    for number, line in enumerate(box.lines):
        style = f'text-anchor="{anchor}"' + (' font-weight="bold"' if number == 0 else "")
        yield from _text(x, first_baseline + _LINE_HEIGHT * number, line, style)


def _draw_arrow(arrow: Arrow, layout: _PictureLayout) -> Iterator[str]:
    source, target = layout.frames[arrow.source], layout.frames[arrow.target]
    ink = f'fill="{arrow.colour}"'
    if source.column == target.column:
        path = _path_within_column(arrow, source, target, layout)
        # Above its target, where there is room even for the label of a detour.
        yield from _text(
            target.left + 32, target.top - 15, arrow.label, f'{ink} font-style="italic"'
        )
    else:
        start, end = source.y_at(arrow.start), target.y_at(arrow.end)
        path = _path_between_columns(source, start, target, end, layout)
        yield from _text(source.right + 6, start - 5, arrow.label, ink)
        yield from _text(target.left - 10, end - 5, arrow.end_label, f'{ink} text-anchor="end"')
    style = 'stroke-dasharray="5 3"' if arrow.dashed else 'marker-end="url(#tip)"'
    yield f'<path d="{path}" fill="none" stroke="{arrow.colour}" {style}/>'


def _path_within_column(
    arrow: Arrow, source: _BoxFrame, target: _BoxFrame, layout: _PictureLayout
) -> str:
    if target.row == source.row + 1:
        return f"M{source.left + 24} {source.bottom} V{target.top}"
    lane = source.left - _ROW_GAP - _LANE_WIDTH * (layout.detours.index(arrow) % _LANES)
    start, end = source.bottom - 8, target.top + 10
    return f"M{source.left} {start} C{lane} {start} {lane} {end} {target.left} {end}"


def _path_between_columns(
    source: _BoxFrame, start: int, target: _BoxFrame, end: int, layout: _PictureLayout
) -> str:
    first_bend, last_bend = layout.bends[source.column], layout.bends[target.column - 1]
    if target.column == source.column + 1:
        curves = _curve(first_bend, start, end)
    else:  # it passes the columns between in the gap below its source's row
        gap = source.bottom + _ROW_GAP // 2
        curves = f"{_curve(first_bend, start, gap)} {_curve(last_bend, gap, end)}"
    return f"M{source.right} {start} {curves} H{target.left}"


def _curve(bend: tuple[int, int], start: int, end: int) -> str:
    """Go straight on to a bend, and in it change height from `start` to `end`."""
    left, right = bend
    middle = (left + right) // 2
    return f"H{left} C{middle} {start} {middle} {end} {right} {end}"


def _text(x: int, y: int, text: str, style: str) -> Iterator[str]:
    if text:
        yield f'<text x="{x}" y="{y}" xml:space="preserve" {style}>{escape(printable(text))}</text>'
