"""Recorded cut-outs, such as N-CARS's cars and background, ready to paste into simulated windows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sfod_lava.datasets.collage import BACKGROUND
from sfod_lava.datasets.samples import DataSet
from sfod_lava.errors import InputError
from sfod_lava.events.bitmasks import pack_events
from sfod_lava.events.boxes import PADDING
from sfod_lava.events.recording import Size
from sfod_lava.graph.network import Encoder
from sfod_lava.graph.nodes import Array

MAX_CUTOUT_SIZE = 256
# Each recording gives one window per factor of the encoder's duration. A longer window simulates faster motion.
# The second window is at the recording's end, and the others are at its start.
DURATION_FACTORS = (1, 1, 2)


class Cutouts(NamedTuple):
    bitmasks: Array  # (n, 2, H, W), each cut-out at the top left
    sizes: Array  # float32 (n, 2): width and height
    classes: Array  # float32 (n,): the network's class, or PADDING for background
    background_indices: Array  # int64
    absent_classes: Array  # float32: the network's classes that no cut-out has, so background may show them


def load_cutouts(
    directories: Sequence[Path], encoder: Encoder, classes: Sequence[str], aliases: Mapping[str, str]
) -> Cutouts:
    """Read the train split of each classification data set in `directories`, as bitmasks of the `encoder`'s time bins.

    `aliases` maps a directory's class name to one of the network's `classes`, or to `BACKGROUND`.
    """
    class_ids = {BACKGROUND: PADDING} | {name.lower(): index for index, name in enumerate(classes)}
    recordings = []
    for directory in directories:
        dataset = DataSet(directory)
        for entry in dataset.entries.get("train", []):
            name = aliases.get(entry.class_name or "", entry.class_name)
            if name not in class_ids:
                raise InputError(
                    f"{entry.events_path.parent} has the class '{name}', which is none of {', '.join(class_ids)}; "
                    "map its name in the recipe's images.aliases, or move it out"
                )
            recording = dataset.get_recording(entry)
            if max(recording.extent) > MAX_CUTOUT_SIZE:
                raise InputError(
                    f"{entry.events_path} spans {recording.extent} pixels; the limit for a cut-out is {MAX_CUTOUT_SIZE}"
                )
            if recording.event_count:
                recordings.append((recording, class_ids[name]))
    if not recordings:
        raise InputError(f"{directories[0]} has no train split with events to paste; add one, or move it out")
    sizes = np.array([recording.extent for recording, _ in recordings])
    canvas = Size(*sizes.max(0).tolist())
    bitmasks = []
    for recording, _ in recordings:
        first_us, last_us = recording.span
        events = recording.between(first_us, last_us + 1)
        events = events.select_rows(events.is_inside(recording.extent))
        for index, factor in enumerate(DURATION_FACTORS):
            duration_us = min(round(encoder.window_us * factor), last_us + 1 - first_us)
            start_us = last_us + 1 - duration_us if index % 2 else first_us
            bitmasks.append(pack_events(events, start_us, duration_us, encoder.steps * encoder.micro_bins, canvas))
    variant_count = len(DURATION_FACTORS)
    cutout_classes = np.array([class_id for _, class_id in recordings], np.float32).repeat(variant_count)
    return Cutouts(
        np.stack(bitmasks),
        sizes.repeat(variant_count, 0).astype(np.float32),
        cutout_classes,
        np.flatnonzero(cutout_classes == PADDING),
        np.setdiff1d(np.arange(len(classes), dtype=np.float32), cutout_classes),
    )
