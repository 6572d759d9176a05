"""Evaluation protocols: the boxes and times that a benchmark includes. mAP depends on them, so each has a name."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from sfod_lava.datasets.class_names import MPX_CLASSES
from sfod_lava.errors import InputError
from sfod_lava.events.boxes import Boxes
from sfod_lava.events.recording import Size

SIZE_TOLERANCE = 2e-4  # pixels; a size computed from float32 corners is rounded
GRID_START_US = 100_000
GRID_JITTER_US = 2000


def clip_boxes(boxes: Boxes, sensor: Size, margin: int = 0) -> Boxes:
    """Return `boxes` clipped to [0, `sensor` - `margin`], without those that become empty."""
    clipped = boxes._replace(corners=boxes.corners.clip(0, np.tile(sensor, 2) - margin).astype(np.float32))
    return clipped.select_rows(clipped.xywh[:, 2:].min(1) > 0)


def filter_by_size(boxes: Boxes, min_size: int, min_diagonal: int) -> Boxes:
    """Return the `boxes` whose width and height are at least `min_size`, and diagonal `min_diagonal`, in pixels."""
    sizes = boxes.xywh[:, 2:]
    padded = sizes + SIZE_TOLERANCE
    return boxes.select_rows((sizes.min(1) > 0) & (padded.min(1) >= min_size) & (np.hypot(*padded.T) >= min_diagonal))


class LabelGrid(NamedTuple):
    """RVT's labelled times: the first after 0.1 s, then each an integer number of periods after the previous one."""

    period_us: int
    min_size: int  # only times with a box of at least this size are considered
    min_diagonal: int = 0
    follows_labels: bool = False  # whether the period is rounded to a multiple of the labels' median interval

    def select_times(self, labels: Mapping[int, Boxes], sensor: Size) -> set[int]:
        """Return the times of `labels`, which are in ascending order, that lie on the grid."""
        times = [
            time
            for time, boxes in labels.items()
            if len(filter_by_size(clip_boxes(boxes, sensor, 1), self.min_size, self.min_diagonal).classes)
        ]
        period = self.period_us
        if self.follows_labels and len(times) > 1:
            interval = float(np.median(np.diff(times)))
            period = int(max(1, round(period / interval)) * interval)
        selected = [time for time in times if time >= GRID_START_US][:1]
        if not selected:
            return set()
        for time in times:
            elapsed = time - selected[-1]
            period_count = round(elapsed / period)
            if period_count > 0 and abs(elapsed - period_count * period) <= GRID_JITTER_US:
                selected.append(time)
        return set(selected)


class EvaluationProtocol(NamedTuple):
    """A benchmark's rules for filtering labels and detections."""

    name: str
    min_size: int = 0  # pixels
    min_diagonal: int = 0
    skip_us: int = 0  # labels up to this time on the labels' clock are dropped
    clip_margin: int | None = 0  # labels are clipped to the sensor size minus this; None disables clipping
    needs_events: bool = False  # windows without events are dropped
    has_unique_tracks: bool = False  # of the boxes with one time and track id, only the last counts
    filters_scores_only: bool = False  # the size limits remove no time, and do not apply to training
    grid: LabelGrid | None = None
    excluded_classes: tuple[str, ...] = ()

    def derive_training_protocol(self) -> "EvaluationProtocol":
        """Return the rules for training, which uses labels at any rate, and clips boxes to the sensor."""
        protocol = self._replace(clip_margin=0, grid=None, excluded_classes=())
        return protocol._replace(min_size=0, min_diagonal=0) if self.filters_scores_only else protocol

    def filter_detections(self, boxes: Boxes) -> Boxes:
        """Return the `boxes` that reach the protocol's minimum size."""
        return filter_by_size(boxes, self.min_size, self.min_diagonal)

    def filter_labels(self, boxes: Boxes, sensor: Size) -> Boxes:
        """Return the labelled `boxes` that reach the minimum size, after the protocol's clipping to `sensor`."""
        clipped = boxes if self.clip_margin is None else clip_boxes(boxes, sensor, self.clip_margin)
        return filter_by_size(clipped, self.min_size, self.min_diagonal)

    def select_labels(
        self, labels: Mapping[int, Boxes], sensor: Size, empty_times: Collection[int]
    ) -> dict[int, Boxes]:
        """Return the times of one recording's `labels` that the protocol includes, each with its filtered boxes.

        Times are in microseconds on the labels' clock, in ascending order. A time is included only if it retains a box,
        or is in `empty_times`.
        """
        grid_times = self.grid.select_times(labels, sensor) if self.grid else labels
        selected = {}
        for time, boxes in labels.items():
            if time not in grid_times or (self.skip_us and time <= self.skip_us):
                continue
            filtered = self.filter_labels(boxes, sensor)
            remaining = clip_boxes(boxes, sensor) if self.filters_scores_only else filtered
            if len(remaining.classes) or time in empty_times:
                selected[time] = filtered
        return selected


PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        EvaluationProtocol("sfod-paper", 10, 30),
        EvaluationProtocol("rvt", 10, 30, 500_000, clip_margin=1, grid=LabelGrid(250_000, 10, 30)),
        EvaluationProtocol("sfod-code", 20, 30, needs_events=True, has_unique_tracks=True, filters_scores_only=True),
        EvaluationProtocol("prophesee", 20, 30, 100_000, clip_margin=None),
        EvaluationProtocol("1mpx", 20, 60, 500_000),
        EvaluationProtocol("all"),
    )
}
# The same projects' rules for a 1280x720 sensor. RVT clips to size - 1 at half the resolution.
MPX_PROTOCOLS = PROTOCOLS | {
    "rvt": PROTOCOLS["rvt"]._replace(
        min_size=20,
        min_diagonal=60,
        clip_margin=2,
        grid=LabelGrid(100_000, 5, follows_labels=True),
        excluded_classes=MPX_CLASSES[3:],
    ),
    "prophesee": PROTOCOLS["prophesee"]._replace(min_size=10, min_diagonal=60),
}


def get_protocol(name: str, is_1mpx: bool = False) -> EvaluationProtocol:
    """Return the protocol `name`; with `is_1mpx`, its rules for a 1280x720 sensor."""
    if name.lower() not in PROTOCOLS:
        raise InputError(f"unknown protocol '{name}'; choose one of: {', '.join(PROTOCOLS)}")
    return (MPX_PROTOCOLS if is_1mpx else PROTOCOLS)[name.lower()]
