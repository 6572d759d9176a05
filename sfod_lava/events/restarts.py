"""Distinguish a clock restart, as in two concatenated recordings, from events that are only out of order."""

from typing import TYPE_CHECKING

import numpy as np

from sfod_lava.graph.nodes import Array

if TYPE_CHECKING:
    from sfod_lava.events.recording import Events

MIN_JUMP_US = 10_000  # a smaller backward jump is read-out jitter
MIN_RUN_EVENTS = 32
MIN_OVERLAP_EVENTS = 8
MAX_CANDIDATES = 16


def select_candidates(backward_jumps: Array, event_count: int) -> list[tuple[int, int, int]]:
    """Return (start index, stop index, backward jump in us) for each run of events that may follow a restart.

    `backward_jumps` is (n, 2): the event index and the size of every backward jump in time over `MIN_JUMP_US`. Only the
    runs after the `MAX_CANDIDATES` largest jumps are returned.
    """
    starts, sizes = backward_jumps.T
    stops = np.append(starts[1:], event_count)[: len(starts)]
    runs = np.stack([starts, stops, sizes], 1)[stops - starts >= MIN_RUN_EVENTS]
    largest_runs = runs[np.argsort(-runs[:, 2], kind="stable")[:MAX_CANDIDATES]]
    return sorted(map(tuple, largest_runs.tolist()))


def is_restart(previous: "Events", run: "Events", jump_us: int) -> bool:
    """Return whether `run`, which follows a backward jump of `jump_us`, repeats times that `previous` events cover."""
    forward_jumps = np.flatnonzero(np.diff(run.t) >= jump_us / 2)
    if len(forward_jumps):
        run = run.select_rows(np.arange(forward_jumps[0] + 1))
        if len(run.t) < MIN_RUN_EVENTS or np.ptp(run.t) < MIN_JUMP_US:
            return False  # a few wrong timestamps, after which the clock resumes
    previous = previous.select_rows((previous.t > run.t.min()) & (previous.t < run.t.max()))
    if len(previous.t) < MIN_OVERLAP_EVENTS:
        return False  # a delayed packet, which fills a gap
    run = run.select_rows(run.t <= previous.t.max())  # later events may belong to the next frame of a simulator
    key_pairs = zip(_compute_sort_keys(previous), _compute_sort_keys(run), strict=True)
    return not any(
        previous_keys.max() < run_keys.min() or run_keys.max() < previous_keys.min()
        for previous_keys, run_keys in key_pairs
    )


def _compute_sort_keys(events: "Events") -> list[Array]:
    """Return the keys that may take precedence over time in a sorted file: pixel by row or column, and polarity."""
    x, y, on = (field.astype(np.int64) for field in events[1:])
    pixel_keys = (y << 16 | x, x << 16 | y)
    return [key for pixel in pixel_keys for key in (pixel << 1 | on, on << 32 | pixel, (1 - on) << 32 | pixel)]
