"""A 32-bit clock of microseconds, which wraps every 71.6 minutes."""

import numpy as np

from sfod_lava.events.outliers import MAX_STRAY_EVENTS
from sfod_lava.graph.nodes import Array

CLOCK_PERIOD_US = 1 << 32
MAX_WRAP_GAP_US = 1 << 30  # the longest gap between events across which a wrap is still detected
MAX_DELAY_US = 1 << 28  # the longest delay with which an event from before a wrap may be stored after it


def has_wrap(deltas: Array) -> bool:
    """Return whether `deltas`, the differences between consecutive timestamps, include a wrap.

    A positive delta is never a wrap. Nor is a jump back to a few stray timestamps, after which the clock resumes.
    """
    back_indices = np.flatnonzero(deltas < MAX_WRAP_GAP_US - CLOCK_PERIOD_US)
    if not len(back_indices):
        return False
    resume_indices = np.flatnonzero(
        (deltas > CLOCK_PERIOD_US - MAX_WRAP_GAP_US) & (deltas <= CLOCK_PERIOD_US - MAX_DELAY_US)
    )
    resume_counts = np.diff(np.searchsorted(resume_indices, [back_indices, back_indices + MAX_STRAY_EVENTS]), axis=0)
    return not resume_counts.all()


def unwrap_times(times: Array, previous_time: int) -> Array:
    """Return `times` with their wraps undone, continuing from `previous_time`, which is already unwrapped."""
    initial_wrap_count, remainder = divmod(previous_time - times[0] + CLOCK_PERIOD_US // 2, CLOCK_PERIOD_US)
    deltas = np.diff(times, prepend=times[0] + remainder - CLOCK_PERIOD_US // 2)
    wrap_counts = np.cumsum(
        (deltas < MAX_WRAP_GAP_US - CLOCK_PERIOD_US).astype(np.int64) - (deltas > CLOCK_PERIOD_US - MAX_DELAY_US)
    )
    return times + CLOCK_PERIOD_US * (wrap_counts + initial_wrap_count)
