"""The results of a sweep: their Pareto fronts, table and figure. Matplotlib is imported on demand."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sfod_lava.report.table import FRACTION, INTEGER, TEXT, Cell, ReportTable

type Cost = Literal["watts", "cores"]
COST_LABELS: dict[Cost, str] = {"watts": "estimated power (W)", "cores": "cores"}
FIGURE_INCHES = (10, 4.2)
MAX_TICKS = 4
METRIC_LABELS = {"map": "mAP"}
FRONT_COLOR = "#3465c8"
POINT_COLOR = "#8a93a3"


@dataclass(frozen=True)
class SweepPoint:
    """One trained network. `score` and the spikes behind `watts` come from the validation split."""

    settings: dict[str, object]
    directory: Path
    score: float
    cores: int
    watts: float | None  # an estimate; None if the profile lacks the data
    watts_range: tuple[float, float] | None  # over the ranges of the profile's constants
    windows_per_second: float | None  # at which `watts` applies
    keeps_up: bool | None  # with the requested rate; None if that is unknown

    @property
    def label(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.settings.items())


def find_pareto_front(points: Sequence[SweepPoint], cost: Cost) -> list[SweepPoint]:
    """Return the `points` that score higher than every point of lower or equal `cost`, by ascending cost.

    A network that does not keep up has its power at a lower rate, so it is not on the front for "watts".
    """
    if cost == "watts":
        points = [point for point in points if point.watts is not None and point.keeps_up is not False]
    front: list[SweepPoint] = []
    for point in sorted(points, key=lambda point: (getattr(point, cost), -point.score)):
        if not front or point.score > front[-1].score:
            front.append(point)
    return front


def build_sweep_table(points: Sequence[SweepPoint], metric: str) -> ReportTable:
    """Return one row for each of `points`, whose scores are of `metric`, numbered as in the figure."""
    fronts = {"power": find_pareto_front(points, "watts"), "cores": find_pareto_front(points, "cores")}
    rows: list[list[Cell]] = []
    for number, point in enumerate(points, start=1):
        front_names = ", ".join(name for name, front in fronts.items() if point in front)
        power = [point.watts, *(point.watts_range or (None, None)), point.windows_per_second]
        rows.append([number, point.label, point.score, *power, point.cores, front_names])
    columns = {
        "Run": INTEGER,
        "Settings": TEXT,
        f"Validation {METRIC_LABELS.get(metric, metric)}": FRACTION,
        "Estimated power": "W",
        "Low": "W",
        "High": "W",
        "Windows a second": "",
        "Cores": INTEGER,
        "Pareto front": TEXT,
    }
    return ReportTable("Sweep", columns, rows)


def plot_sweep(points: Sequence[SweepPoint], metric: str) -> bytes:
    """Return a PNG image of the score against power and against cores, each with its Pareto front."""
    import matplotlib.style
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    buffer = io.BytesIO()
    with matplotlib.style.context(["default", {"text.parse_math": False}]):
        figure = Figure(FIGURE_INCHES, dpi=150, layout="constrained")
        all_axes = figure.subplots(1, len(COST_LABELS), sharey=True)
        for axes, (cost, cost_label) in zip(all_axes, COST_LABELS.items(), strict=True):
            for number, point in enumerate(points, start=1):
                if (value := getattr(point, cost)) is not None:
                    label = f"{number}: {point.label}"
                    axes.plot(value, 100 * point.score, "o", color=POINT_COLOR, label=label)
                    axes.annotate(str(number), (value, 100 * point.score), (5, -10), textcoords="offset points")
            front = find_pareto_front(points, cost)
            costs = [getattr(point, cost) for point in front]
            scores = [100 * point.score for point in front]
            axes.step(costs, scores, "o-", where="post", color=FRONT_COLOR, label="Pareto front")
            axes.set_xlabel(cost_label)
            axes.xaxis.set_major_locator(MaxNLocator(MAX_TICKS, integer=cost == "cores", min_n_ticks=1))
            axes.margins(0.1)
            axes.grid(alpha=0.3)
        all_axes[0].set_ylabel(f"validation {METRIC_LABELS.get(metric, metric)} (%)")
        all_axes[-1].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
        figure.savefig(buffer, format="png", bbox_inches="tight")
    return buffer.getvalue()
