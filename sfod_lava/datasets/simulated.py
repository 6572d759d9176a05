"""Convert simulated windows to samples for evaluation, or write them to disk as recordings."""

from collections.abc import Iterable, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sfod_lava.datasets.directories import IGNORE_SUFFIX
from sfod_lava.datasets.protocols import EvaluationProtocol
from sfod_lava.datasets.samples import Sample
from sfod_lava.events.bitmasks import list_events, unpack_bitmasks
from sfod_lava.events.boxes import IGNORE, IGNORE_CLASS_BASE, Boxes, create_box_records
from sfod_lava.events.formats.dat import write_dat
from sfod_lava.events.recording import Events, Size
from sfod_lava.events.voxel import RecordingWindows
from sfod_lava.graph.network import Encoder
from sfod_lava.graph.nodes import Array

WINDOWS_PER_RECORDING = 200
DAT_CLOCK_US = 1 << 32


class SimulatedWindow(NamedTuple):
    bitmasks: Array  # (2, H, W), as `events/bitmasks.py` defines them
    labels: Array  # (rows, 5): corners in pixels, then the class column

    def extract_objects(self) -> Boxes:
        """Return the boxes of the label rows that have a class id."""
        rows = self.labels[self.labels[:, 4] >= 0]
        return _make_boxes(rows, rows[:, 4])

    def extract_ignore_regions(self, class_count: int) -> Boxes:
        """Return the ignore regions. One that applies to all classes is repeated for each of `class_count` classes."""
        codes = self.labels[:, 4:]
        indices, classes = np.nonzero((codes == IGNORE) | (codes == IGNORE_CLASS_BASE - np.arange(class_count)))
        return _make_boxes(self.labels[indices], classes)


def _make_boxes(rows: Array, classes: Array) -> Boxes:
    return Boxes(rows[:, :4], classes.astype(np.int64), np.ones(len(rows), np.float32))


class _InMemoryWindows(RecordingWindows):
    """Windows in memory, without a recording. A window's start is its index."""

    def __init__(self, windows: Sequence[SimulatedWindow], encoder: Encoder) -> None:
        self._windows = windows
        self.encoder = encoder
        self.sensor = Size(encoder.width, encoder.height)
        self.starts = range(len(windows))

    def encode_window(self, start: int) -> Array:
        encoder = self.encoder
        bins = unpack_bitmasks(self._windows[start].bitmasks, encoder.steps * encoder.micro_bins)
        return bins.reshape(encoder.steps, *encoder.shape)


def make_samples(
    windows: Sequence[SimulatedWindow], encoder: Encoder, classes: Sequence[str], protocol: EvaluationProtocol
) -> list[Sample]:
    """Return a sample for each of `windows`, with its boxes and ignore regions as indices into `classes`."""
    stored = _InMemoryWindows(windows, encoder)
    return [
        Sample(stored, index, window.extract_objects(), protocol, window.extract_ignore_regions(len(classes)), classes)
        for index, window in enumerate(windows)
    ]


def write_recordings(prefix: Path, windows: Iterable[SimulatedWindow], encoder: Encoder, class_count: int) -> None:
    """Write consecutive `windows` in GEN1's layout, to files whose paths start with `prefix`.

    Each file has at most `WINDOWS_PER_RECORDING` windows, and ends before the DAT format's 32-bit clock wraps.
    """
    window_us = encoder.window_us
    for file_index, group in enumerate(batched(windows, max(1, min(WINDOWS_PER_RECORDING, DAT_CLOCK_US // window_us)))):
        events = []
        objects = []
        regions = []
        for index, window in enumerate(group):
            end_us = (index + 1) * window_us
            events.append(
                list_events(window.bitmasks, end_us - window_us, window_us, encoder.steps * encoder.micro_bins)
            )
            objects += _list_records(window.extract_objects(), end_us)
            # An empty region marks the time as labelled, even if it has no object.
            regions += _list_records(window.extract_ignore_regions(class_count), end_us) or [
                (end_us, 0, 0, 0, 0, 0, 0, 1)
            ]
        stem = f"{prefix}-{file_index:04}"
        all_events = Events(*map(np.concatenate, zip(*events, strict=True)))
        sensor = Size(encoder.width, encoder.height)
        write_dat(Path(f"{stem}_td.dat"), all_events, sensor, "Events simulated from images, not a recording")
        np.save(f"{stem}_bbox.npy", create_box_records(objects))
        np.save(stem + IGNORE_SUFFIX, create_box_records(regions))


def _list_records(boxes: Boxes, time_us: int) -> list[tuple[float, ...]]:
    rows = enumerate(zip(boxes.xywh.tolist(), boxes.classes.tolist(), strict=True))
    return [(time_us, *box, class_id, track_id, 1) for track_id, (box, class_id) in rows]
