"""Detect integer timestamps that are implausible as microseconds."""

import numpy as np

from sfod_lava.events.recording import Recording
from sfod_lava.graph.nodes import Array

UNIX_MS = range(12 * 10**11, 22 * 10**11)  # the years 2008 to 2039
UNIX_US = range(1000 * UNIX_MS.start, 1000 * UNIX_MS.stop)
MIN_EVENTS = 100
SAMPLE_EVENTS = 1 << 16
RATE_GROUP_EVENTS = 50

# Read as microseconds, real recordings average 0.5 to 40 events per pixel and second, and the upper quartile of the
# intervals between a pixel's events is 165 us to 40 ms. A wrong unit moves both by a factor of 1000.
MIN_PIXEL_RATE_HZ = 0.1
MAX_PIXEL_RATE_HZ = 200
MIN_PIXEL_INTERVAL_US = 50
MAX_PIXEL_INTERVAL_US = 100_000
MIN_SPARSE_DURATION_US = 5_000_000  # a shorter recording would last under 5 ms in nanoseconds


def find_unit_problem(recording: Recording) -> str | None:
    """Return why `recording`'s timestamps look like milliseconds or nanoseconds, or None if they do not."""
    first, last = recording.span
    if first in UNIX_MS:
        return f"its timestamps, such as {first}, could be Unix milliseconds"
    if recording.event_count < MIN_EVENTS or first in UNIX_US or recording.index.has_wrap:
        return None
    if _is_too_dense(recording):
        problem = "denser than a camera's if those are microseconds, so they may be milliseconds"
    elif _is_too_sparse(recording):
        problem = "sparser than a camera's if those are microseconds, so they may be nanoseconds"
    else:
        return None
    return f"{recording.event_count:,} events between the timestamps {first} and {last} are {problem}"


def _compute_pixel_rate(recording: Recording, event_count: int, duration_us: float) -> float:
    """Return the events per pixel and second, for `event_count` events in `duration_us` over the recording's extent."""
    return event_count * 1e6 / max(duration_us, 1) / (recording.extent.width * recording.extent.height)


def _is_too_dense(recording: Recording) -> bool:
    duration = recording.span[1] - recording.span[0]
    if recording.event_count < duration:
        return False
    if _compute_pixel_rate(recording, recording.event_count, duration) >= MAX_PIXEL_RATE_HZ:
        return True
    t, x, y, _ = recording.read_middle(SAMPLE_EVENTS)
    interval = _measure_pixel_interval(t, x, y)
    return interval is not None and interval < MIN_PIXEL_INTERVAL_US


def _is_too_sparse(recording: Recording) -> bool:
    duration = recording.span[1] - recording.span[0]
    if duration < MIN_SPARSE_DURATION_US:
        return False
    if _compute_pixel_rate(recording, recording.event_count, duration) >= MIN_PIXEL_RATE_HZ:
        return False
    t, x, y, _ = recording.read_middle(SAMPLE_EVENTS)
    group_duration = float(np.median(np.diff(np.sort(t)[::RATE_GROUP_EVENTS])))  # robust to pauses
    # Simulators give all events of a frame the same timestamp, so a duration of 0 gives no rate.
    if group_duration and _compute_pixel_rate(recording, RATE_GROUP_EVENTS, group_duration) >= MIN_PIXEL_RATE_HZ:
        return False
    interval = _measure_pixel_interval(t, x, y)
    return interval is None or interval > MAX_PIXEL_INTERVAL_US


def _measure_pixel_interval(t: Array, x: Array, y: Array) -> float | None:
    """Return the upper quartile of the nonzero intervals between a pixel's events; None if there are none."""
    pixels = y.astype(np.int64) << 16 | x
    order = np.lexsort((t, pixels))
    intervals = np.diff(t[order])[np.diff(pixels[order]) == 0]
    intervals = intervals[intervals > 0]
    return float(np.quantile(intervals, 0.75)) if len(intervals) else None
