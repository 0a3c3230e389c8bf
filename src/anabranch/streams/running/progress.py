"""Show a long job's progress on a terminal. A short job shows nothing, and never imports rich."""

import os
import sys
import threading

from anabranch.streams.running.report import JobReport

_DELAY, _REFRESH = 1.0, 0.2
_display = threading.Lock()


class ProgressDisplay:
    """Watches a report from a thread of its own. One job at a time has the terminal."""

    def __init__(self, report: JobReport) -> None:
        self._report, self._over = report, threading.Event()
        self._thread: threading.Thread | None = None
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        if on_terminal and os.environ.get("ANABRANCH_PROGRESS") != "0":
            self._thread = threading.Thread(target=self._watch, daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._over.set()
        if self._thread:
            self._thread.join()

    def _watch(self) -> None:
        if self._over.wait(_DELAY) or not _display.acquire(blocking=False):
            return
        try:
            self._show()
        finally:
            _display.release()

    def _show(self) -> None:
        from rich import progress
        from rich.console import Console

        bars = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("tasks, {task.fields[rows]:,} rows"),
            progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        shown: dict[int, progress.TaskID] = {}
        with bars:
            while True:
                started = [stage for stage in self._report.stages if stage.tasks]
                for stage in started:
                    if stage.number not in shown:
                        text = f"stage {stage.number}/{len(self._report.stages)} on {stage.engine}"
                        shown[stage.number] = bars.add_task(text, rows=0)
                    bars.update(
                        shown[stage.number],
                        total=stage.tasks,
                        completed=stage.tasks_done,
                        rows=stage.rows_in,
                        visible=stage in started[-5:],
                    )
                if self._over.wait(_REFRESH):
                    return
