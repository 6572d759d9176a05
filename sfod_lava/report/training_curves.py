"""Read a training's logs into the curves that the counts file stores for the report."""

import csv
from contextlib import suppress
from pathlib import Path

import numpy as np

from sfod_lava.energy.counts import MAX_CURVE_POINTS, MAX_CURVE_VALUE, TrainingCurves

LOSS_COLUMN = "loss"
VALIDATION_COLUMNS = {"val_accuracy": "accuracy", "val_map50": "mAP@0.5", "val_map": "mAP"}  # with their labels

type Points = list[tuple[float, float]]


def read_training_curves(log_directory: Path) -> TrainingCurves:
    """Return the loss and validation scores from each `version_N/metrics.csv` in `log_directory`.

    A resumed training repeats the steps since its last checkpoint, so a later log replaces the steps from its first on.
    Above MAX_CURVE_POINTS points, each point is the mean of consecutive ones.
    """
    curves: dict[str, Points] = {column: [] for column in (LOSS_COLUMN, *VALIDATION_COLUMNS)}
    paths = sorted(log_directory.glob("version_*/metrics.csv"), key=lambda path: (len(path.parent.name), path))
    for path in paths:
        new_curves = {column: _read_points(path, column) for column in curves}
        first_step = min((points[0][0] for points in new_curves.values() if points), default=np.inf)
        for column, points in curves.items():
            curves[column] = [point for point in points if point[0] < first_step] + new_curves[column]
    return {column: _downsample_points(points) for column, points in curves.items() if points}


def _read_points(path: Path, column: str) -> Points:
    """Return the (step, value) pairs of `column`. An interrupted training can leave a truncated file."""
    points = []
    with suppress(csv.Error), path.open(newline="", encoding="utf-8", errors="replace") as file:
        for row in csv.DictReader(file):
            with suppress(KeyError, TypeError, ValueError):  # a row has values for only some columns
                point = (float(row["step"]), float(row[column]))
                if all(abs(number) <= MAX_CURVE_VALUE for number in point):
                    points.append(point)
    return points


def _downsample_points(points: Points) -> tuple[tuple[float, float], ...]:
    chunks = np.array_split(np.array(points), min(len(points), MAX_CURVE_POINTS))
    return tuple(tuple(chunk.mean(0).tolist()) for chunk in chunks)
