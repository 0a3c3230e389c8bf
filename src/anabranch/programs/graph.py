"""`ab.compile`, and the graph that it gives, which can be drawn and deployed."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from anabranch.base.errors import UsageError
from anabranch.programs import drawing
from anabranch.programs.compiled import CompiledMethod, CompiledProgram
from anabranch.programs.compiler.pipeline import compile_methods
from anabranch.programs.compiler.source import SourceClass

if TYPE_CHECKING:
    from anabranch.programs.runtime.service import Service
    from anabranch.vats.owner import Owner


class Graph(CompiledProgram):
    """A compiled class. In a notebook it shows as a picture."""

    def __init__(
        self, subject: SourceClass, methods: dict[str, CompiledMethod], deep: set[str]
    ) -> None:
        super().__init__(subject.cls, subject.constants, subject.elements, methods, deep)

    def __repr__(self) -> str:
        return (
            f"<Graph of {self.cls.__name__}: {len(self.tasks)} tasks, {len(self.elements)} fields>"
        )

    def deploy(
        self,
        cluster: "Owner",
        name: str | None = None,
        *,
        workers: int | None = None,
        drop: Iterable[str] = (),
    ) -> "Service":
        """Start the service, or go on with the one of this name, by default the class's.

        `workers` is at first the number of hosts. `drop` names stored fields that are gone.
        """
        # The runtime is slow to import, and compiling and drawing do not need it.
        from anabranch.programs.runtime.deployment import deploy

        return deploy(self, cluster, name or self.cls.__name__, workers, drop)

    def explain(self) -> str:
        """Say of each method whether it is atomic, and what it touches."""
        return drawing.to_text(self)

    def to_dot(self) -> str:
        """Give the graph in Graphviz's language."""
        return drawing.to_dot(self)

    def to_svg(self) -> str:
        return drawing.to_svg(self)

    _repr_svg_ = to_svg


def compile(cls: type, /, *args: Any, **kwargs: Any) -> Graph:
    """Compile each public method. What `__init__` sets from the arguments becomes a constant."""
    if not isinstance(cls, type):
        raise UsageError(f"ab.compile takes a class, not {cls!r:.60}.")
    subject = SourceClass(cls, lambda: getattr(cls(*args, **kwargs), "__dict__", {}))
    methods, deep = compile_methods(subject)
    return Graph(subject, methods, deep)
