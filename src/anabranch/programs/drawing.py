"""Draw a compiled program: as text, as Graphviz source, and as SVG, which needs no Graphviz.

Tasks stand in one column, method by method, and state elements to their right.
"""

from anabranch.base import drawing
from anabranch.base.drawing import Arrow, Box, quoted, quoted_flush_left
from anabranch.base.text import printable
from anabranch.programs.compiled import CompiledMethod, CompiledProgram, TaskElement

_MAX_STATEMENT_LETTERS, _MAX_ACCESS_LETTERS = 84, 40
_TASK_FILL, _STATE_FILL = "#f3f5f9", "#fff8e1"
_ACCESS_COLOURS = {"partitioned": "#1b6ca8", "local": "#2e7d32", "global": "#c25700"}
_ACCESS_COLOURS["atomic"] = "#6a1b9a"


def to_text(program: CompiledProgram) -> str:
    lines = []
    for method in program.methods.values():
        if method.transaction:
            kind = "atomic"
        elif len(method.tasks) > 1 or method.tasks[0].gather:
            kind = f"cut into {len(method.tasks)} tasks, not atomic"
        else:
            kind = "one task, so no call sees half of it"
        takes_turns = method.name in program.guarded and not method.transaction
        lines.append(f"{method.name}: {kind}{'; takes turns with transactions' * takes_turns}")
        accesses = (pair for task in method.tasks for pair in _accesses(task, method))
        lines += [f"  self.{field}: {printable(how)}" for field, how in accesses]
    return "\n".join(lines)


def to_dot(program: CompiledProgram) -> str:
    lines = [f"digraph {quoted(program.cls.__name__)} {{", '  node [fontname="monospace"];']
    for name, element in program.elements.items():
        label = quoted(name, str(element))
        lines.append(f"  {quoted(_state_node(name))} [shape=ellipse, label={label}];")
    for method in program.methods.values():
        for task in method.tasks:
            label = quoted_flush_left(*_caption(task, method))
            lines.append(f"  {quoted(task.name)} [shape=box, label={label}];")
            for field, how in _accesses(task, method):
                style = f'style=dashed, dir=none, color="{_colour(task)}"'
                ends = f"{quoted(task.name)} -> {quoted(_state_node(field))}"
                lines.append(f"  {ends} [label={quoted(how)}, {style}];")
    for source, target, variables in program.dataflows:
        label = quoted(", ".join(variables))
        lines.append(f"  {quoted(source.name)} -> {quoted(target.name)} [label={label}];")
    return "\n".join([*lines, "}"])


def to_svg(program: CompiledProgram) -> str:
    tasks = [
        Box(task.name, _caption(task, method), 0, _TASK_FILL, centred=False)
        for method in program.methods.values()
        for task in method.tasks
    ]
    state = [
        Box(_state_node(name), [name, str(element)], 1, _STATE_FILL, oval=True, floats=True)
        for name, element in program.elements.items()
    ]
    dataflows = [
        Arrow(source.name, target.name, ", ".join(variables))
        for source, target, variables in program.dataflows
    ]
    accesses = [
        _access_arrow(task, field, how)
        for method in program.methods.values()
        for task in method.tasks
        for field, how in _accesses(task, method)
    ]
    return drawing.to_svg(tasks + state, dataflows + accesses)


def _access_arrow(task: TaskElement, element: str, how: str) -> Arrow:
    label = how[:_MAX_ACCESS_LETTERS]
    return Arrow(task.name, _state_node(element), label, colour=_colour(task), dashed=True)


def _state_node(field: str) -> str:
    """The prefix keeps it apart from the tasks' names."""
    return f"self.{field}"


def _caption(task: TaskElement, method: CompiledMethod) -> list[str]:
    """The first task of a method is headed by its parameters too."""
    heading = f"{task.name} ({', '.join(task.live)})" if task is method.tasks[0] else task.name
    heading = f"@atomic {heading}" if method.transaction else heading
    lines = [printable(line) for text in task.statements for line in text.splitlines()]
    return [heading, *map(_shortened, lines)]


def _shortened(line: str) -> str:
    return line if len(line) <= _MAX_STATEMENT_LETTERS else f"{line[: _MAX_STATEMENT_LETTERS - 1]}…"


def _accesses(task: TaskElement, method: CompiledMethod) -> list[tuple[str, str]]:
    """Give each field that the task touches, and how."""
    if method.transaction:
        return [(field, ", ".join(ways)) for field, ways in method.transaction.fields.items()]
    how = f"partitioned by {task.key}" if task.access == "partitioned" else str(task.access)
    return [(task.element, how)] if task.element else []


def _colour(task: TaskElement) -> str:
    return _ACCESS_COLOURS[str(task.access)]
