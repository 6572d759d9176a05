"""Progress bars on standard error, and the throughput of a simulation."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from rich.progress import Progress

TERMINAL_INTERVAL_SECONDS = 0.1  # between redraws on a terminal
LOG_INTERVAL_SECONDS = 10  # between lines written to a file, a pipe or a notebook
LOG_WIDTH = 1000  # characters, so that Rich truncates none of those lines
SPEED_PERIOD_SECONDS = 300  # over which the rate is averaged; must span several redraws


def _create_display() -> "Progress":
    """Return a Rich display on stderr that starts no thread and leaves `sys.stdout` and `sys.stderr` unchanged.

    Lava forks while a bar is visible, and a child would inherit any lock that a refresh thread held.
    """
    from rich import progress  # slow to import, and most API calls show no progress
    from rich.console import Console

    class StderrConsole(Console):
        def on_broken_pipe(self) -> None:
            self.quiet = True  # Rich's default closes stdout and exits

    console = StderrConsole(stderr=True, force_jupyter=False)  # Rich's notebook mode requires ipywidgets
    if console.is_interactive:
        bar_columns = [progress.BarColumn()]
    else:
        bar_columns = []
        console.width = LOG_WIDTH
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        *bar_columns,
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[rate]}", markup=False),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[metrics]}", markup=False),
        console=console,
        speed_estimate_period=SPEED_PERIOD_SECONDS,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )


class ProgressBar:
    """A context manager that shows progress on stderr. A failed write does not interrupt the work.

    Args:
        description: Label in front of the bar.
        unit: Singular name of one item, such as "window".
        total: Number of items, or None if unknown.
        enabled: Whether to show anything.
        completed: Number of items already complete, for a resumed run.
    """

    def __init__(self, description: str, unit: str, total: int | None, enabled: bool, completed: int = 0) -> None:
        self._description = description
        self._unit = unit
        self._completed = completed
        self._metrics: Mapping[str, object] = {}
        self._display = _create_display() if enabled else None
        if self._display:
            self._task_id = self._display.add_task(description, total=total, completed=completed, rate="", metrics="")

    def __enter__(self) -> Self:
        if self._display:
            with contextlib.suppress(OSError):
                self._display.start()
                self._display.console.show_cursor()  # a killed process could not restore it
            self._redraw(self._display)
        return self

    def __exit__(self, *_: object) -> None:
        if self._display:
            self._update_task(self._display)
            with contextlib.suppress(OSError):
                self._display.stop()

    def update(
        self, count: int = 1, *, description: str | None = None, metrics: Mapping[str, object] | None = None
    ) -> None:
        """Count `count` more items as complete, and optionally replace the label and the metrics behind the bar."""
        self._completed += count
        self._description = description or self._description
        self._metrics = self._metrics if metrics is None else metrics
        if self._display and time.monotonic() >= self._next_redraw_time:
            self._redraw(self._display)

    def _update_task(self, display: "Progress") -> None:
        metrics = ", ".join(
            f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in self._metrics.items()
        )
        display.update(self._task_id, completed=self._completed, description=self._description, metrics=metrics)
        if speed := display.tasks[0].speed:
            display.update(self._task_id, rate=f"{speed:,.2f} {self._unit}/s")

    def _redraw(self, display: "Progress") -> None:
        self._update_task(display)
        with contextlib.suppress(OSError):
            if display.console.is_interactive:
                display.refresh()
            else:
                display.console.print(display)
        interval_seconds = TERMINAL_INTERVAL_SECONDS if display.console.is_interactive else LOG_INTERVAL_SECONDS
        self._next_redraw_time = time.monotonic() + interval_seconds


class ThroughputMeter:
    """Shows the progress of a simulation, and measures its wall-clock time per window.

    Args:
        progress: Whether to show a progress bar.
        pipelined: Whether the first window of each run includes the pipeline's startup, and so is not timed.
    """

    def __init__(self, progress: bool, pipelined: bool) -> None:
        self._show_progress = progress
        self._is_pipelined = pipelined
        self._total_seconds = 0.0
        self._window_count = 0

    def create_progress_bar(self, total: int | None) -> ProgressBar:
        """Return the progress bar for `total` windows (None if unknown). Enter it before `measure_windows`."""
        self._bar = ProgressBar("Simulating", "window", total, self._show_progress)
        return self._bar

    def measure_windows[Result](self, results: Iterable[Result]) -> Iterator[Result]:
        """Yield each window's result of one run, timing it together with the caller's processing of it."""
        timestamps = [time.perf_counter()]
        for result in results:
            yield result
            timestamps.append(time.perf_counter())
            self._bar.update()
        if self._is_pipelined and len(timestamps) > 2:
            del timestamps[0]
        self._total_seconds += timestamps[-1] - timestamps[0]
        self._window_count += len(timestamps) - 1

    @property
    def seconds_per_window(self) -> float:
        """Mean wall-clock seconds per timed window."""
        return self._total_seconds / self._window_count
