"""Determine the clock of a RAW file's labels: the sensor's, or Metavision's, which is shifted to start near 0."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from sfod_lava.errors import InputError
from sfod_lava.events.recording import Recording
from sfod_lava.files import read_text
from sfod_lava.graph.nodes import Array

CLOCK_FILE = "label_clock.txt"
CLOCKS = ("sensor", "metavision")
MIN_SHIFT_US = 10_000  # with a smaller shift, the two clocks are treated as identical
MARGIN_US = 100_000  # how far a label may lie outside its recording's time span


def has_two_clocks(recording: Recording) -> bool:
    """Return whether Metavision's clock for `recording` differs from the sensor's by `MIN_SHIFT_US` or more."""
    return recording.time_shift_us >= MIN_SHIFT_US


def find_clock_offsets(directory: Path, label_times: Mapping[Recording, Array]) -> dict[Recording, int]:
    """Return the microseconds to add to each recording's `label_times`, for the data set in `directory`.

    Labels are on the clock that puts more of them inside their recording. Where both clocks fit, they follow the data
    set's other recordings, if those agree. A `CLOCK_FILE` in `directory` overrides this.
    """
    stated_clock = _read_stated_clock(directory / CLOCK_FILE)
    clocks = {recording: stated_clock or _infer_clock(recording, times) for recording, times in label_times.items()}
    inferred_clocks = set(clocks.values()) - {None}
    offsets = {}
    for recording, clock in clocks.items():
        if clock is None and len(inferred_clocks) != 1 and _count_times_in_span(recording, label_times[recording]):
            raise InputError(
                f"the labels of {recording.path} fit both the sensor's clock and Metavision's, which is "
                f"{recording.time_shift_us} us behind; write `sensor` or `metavision` in {directory / CLOCK_FILE}"
            )
        is_shifted = clock == "metavision" or (clock is None and inferred_clocks == {"metavision"})
        offsets[recording] = recording.time_shift_us if is_shifted else 0
    return offsets


def _read_stated_clock(path: Path) -> str | None:
    if not path.is_file():
        return None
    if (clock := read_text(path).strip().lower()) not in CLOCKS:
        raise InputError(f"{path} must contain `sensor` or `metavision`, got '{clock[:40]}'")
    return clock


def _infer_clock(recording: Recording, times: Array) -> str | None:
    """Return the clock that puts more of the label `times` inside `recording`, or None for a tie."""
    sensor_count = _count_times_in_span(recording, times)
    shifted_count = _count_times_in_span(recording, times + recording.time_shift_us)
    if sensor_count == shifted_count:
        return None
    return "sensor" if sensor_count > shifted_count else "metavision"


def _count_times_in_span(recording: Recording, times: Array) -> int:
    first_us, last_us = recording.span
    return int(np.count_nonzero((times >= first_us - MARGIN_US) & (times <= last_us + MARGIN_US)))
