"""What a job did, stage by stage, across all its engines."""

import threading
from dataclasses import dataclass, field

from anabranch.base.sizes import format_size

_latest = threading.local()


@dataclass
class StageReport:
    """`bytes_out` counts what was pickled for a later stage or the client."""

    number: int
    engine: str
    description: str
    tasks: int = 0
    tasks_done: int = 0
    rows_in: int = 0
    rows_out: int = 0
    bytes_out: int = 0
    bytes_spilled: int = 0
    diverted: int = 0
    seconds: float = 0.0
    rows_in_columns: int = 0
    """Of `rows_in`, those that went through all the steps that `explain` marks `columns`."""


@dataclass
class JobReport:
    stages: list[StageReport] = field(default_factory=list)
    seconds: float = 0.0

    def __str__(self) -> str:
        rows = [("stage", "engine", "tasks", "rows in", "rows out", "sent", "spilled", "seconds")]
        rows += [
            (
                str(stage.number),
                stage.engine,
                str(stage.tasks_done),
                f"{stage.rows_in:,}",
                f"{stage.rows_out:,}",
                format_size(stage.bytes_out),
                format_size(stage.bytes_spilled),
                f"{stage.seconds:.2f}",
            )
            for stage in self.stages
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        return "\n".join([*lines, f"{self.seconds:.2f} seconds in all"])


def last_report() -> JobReport | None:
    """Give the report of the job that this thread finished last, whether or not it succeeded."""
    return getattr(_latest, "report", None)


def publish(report: JobReport) -> None:
    _latest.report = report
