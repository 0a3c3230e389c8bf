"""How a source gives its records in columns. They must equal those that it gives as rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from anabranch.base.errors import ReadError
from anabranch.columns.functions.expressions import Expression
from anabranch.columns.library import integer, pc, row_numbers
from anabranch.columns.records import Columns
from anabranch.columns.unused_fields import ORIGIN
from anabranch.columns.values import Column, Kind, Value, dict_of
from anabranch.connectors.source import Place, SourceBatch, batch_of


class Wanted(NamedTuple):
    """What a stage needs of one partition."""

    fields: list[str] | None
    """None for all."""
    filters: Sequence[Expression]
    """The stage's first steps. What they are sure to drop may be left out."""
    first_origin: int

    def has(self, name: str) -> bool:
        return self.fields is None or name in self.fields

    def batch(
        self, fields: dict[Any, Value], rows: range, locate: Callable[[int], Place | None]
    ) -> SourceBatch:
        """`rows` are the records' indexes in the partition, counting those left out."""

        def origins() -> Any:
            return pc.add(row_numbers(len(rows)), integer(self.first_origin + rows.start))

        kept = {name: value for name, value in fields.items() if self.has(name)}
        origin = {} if self.fields is None else {ORIGIN: Column(Kind.INT, origins)}
        return batch_of(Columns(dict_of(kept | origin), len(rows)), locate)


class ColumnReader(ABC):
    checks_unused_fields = True
    """Whether it finds every bad record, even if the fault is in a field that is not wanted."""

    def obstacle(self, fields: list[str] | None) -> str | None:
        """Say why it cannot give these fields in columns, if so."""
        return None

    def parse_text(self, lines: list[str], fields: list[str]) -> Columns | None:
        """For a live job: give these fields of a `TextBatch`, or None if a line may be bad."""
        return None

    def whole_table(self) -> Any:
        """Give all the records as one Arrow table, if the source has a schema of its own."""
        return None

    @abstractmethod
    def batches(self, partition: Any, wanted: Wanted) -> Iterator[SourceBatch | ReadError]:
        """Like `Source.batches`. Any of them may be a `ColumnBatch`."""
