"""What `inlining` and `iteration` need of the flattener, which calls them and is called back."""

import abc
import ast

from anabranch.programs.compiler.accesses import Accesses
from anabranch.programs.compiler.trees import assign, at, load


class Emitter(abc.ABC):
    """Collects flattened statements."""

    def __init__(self, accesses: Accesses) -> None:
        self.accesses, self.unit = accesses, accesses.unit
        self.out: list[ast.stmt] = []
        """The block that is being built."""

    @abc.abstractmethod
    def statement(self, node: ast.stmt) -> None:
        """Flatten it, and add the statements that result to `out`."""

    @abc.abstractmethod
    def atom(self, node: ast.expr, *, copy_name: bool = False) -> ast.expr:
        """Evaluate it now, and give an expression for the result that touches no state."""

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Flatten them into a block of their own."""
        outer, self.out = self.out, []
        for statement in statements:
            self.statement(statement)
        inner, self.out = self.out, outer
        return inner

    def temporary(self, value: ast.expr, origin: ast.AST) -> ast.Name:
        """Assign the value to a new variable, and give that."""
        name = self.unit.fresh()
        self.out.append(assign(name, value, origin))
        return at(load(name), origin)
