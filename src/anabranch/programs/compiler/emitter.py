"""What `inlining` and `iteration` need of the flattener, which calls them and is called back."""

import ast
from typing import NoReturn

from anabranch.cutting.flattening import BaseFlattener
from anabranch.programs.compiler.accesses import Accesses


class Emitter(BaseFlattener):
    """A cut is needed between two places, and not around what touches no state."""

    def __init__(self, accesses: Accesses) -> None:
        super().__init__()
        self.accesses, self.unit = accesses, accesses.unit

    def stays(self, node: ast.AST) -> bool:
        return self.accesses.stays(node)

    def is_plain(self, node: ast.AST) -> bool:
        return self.accesses.is_stateless(node)

    def fresh(self, origin: ast.AST, like: str = "") -> str:
        return self.unit.fresh(like)

    def refuse_guard(self, node: ast.Match) -> NoReturn:
        self.unit.refuse(node, "touches state in the guard of a case.\nRead it before.")
