"""Collect a recording's statistics in one pass over its events, in file order."""

import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from sfod_lava.events import clock, outliers, restarts
from sfod_lava.graph.nodes import Array

if TYPE_CHECKING:
    from sfod_lava.events.recording import Events

COORDINATE_COUNT = 1 << 16


class EventScan:
    """Statistics of `event_count` events in `chunks`. All chunks but the last are multiples of `block_size` events.

    Attributes:
        block_times: (3, n), each block's first, minimum and maximum timestamp.
        extreme_times: the earliest and latest timestamps, for `outliers.find_span`.
        is_occupied: (2, 65536), whether each x and each y occurs.
        backward_jumps: (n, 2), the event index and size in us of each large backward jump in time. Empty for a shuffled
            file.
    """

    def __init__(self, chunks: Iterable["Events"], block_size: int, event_count: int) -> None:
        self._nonzero_extreme_times: Array = np.zeros(0, np.int64)
        self._zero_time_count = 0
        self.is_occupied: Array = np.zeros((2, COORDINATE_COUNT), bool)
        self.has_wrap = False
        self.out_of_order_count = 0
        self.on_count = 0
        self.checksum = 0
        block_times: list[Array] = [np.zeros((3, 0), np.int64)]
        jumps: list[Array] = [np.zeros((0, 2), np.int64)]
        jump_count = 0
        max_jump_count = event_count // restarts.MIN_RUN_EVENTS
        position = 0
        previous_time = None
        for events in chunks:
            t = events.t
            starts = np.arange(0, len(t), block_size)
            block_times.append(np.stack([t[starts], np.minimum.reduceat(t, starts), np.maximum.reduceat(t, starts)]))
            deltas = np.diff(t, prepend=t[0] if previous_time is None else previous_time)
            self._accumulate_totals(events, deltas)
            indices = np.flatnonzero(deltas < -restarts.MIN_JUMP_US)
            jump_count += len(indices)
            if jump_count <= max_jump_count:
                jumps.append(np.stack([position + indices, -deltas[indices]], 1))
            position += len(t)
            previous_time = t[-1]
        self.extreme_times = outliers.add_zero_times(self._nonzero_extreme_times, self._zero_time_count)
        self.block_times: Array = np.concatenate(block_times, 1)
        self.backward_jumps: Array = np.concatenate(jumps) if jump_count <= max_jump_count else jumps[0]

    def _accumulate_totals(self, events: "Events", deltas: Array) -> None:
        t, x, y, on = events
        nonzero_times = t if t.all() else t[t != 0]
        self._zero_time_count += len(t) - len(nonzero_times)
        extreme_times = np.concatenate([self._nonzero_extreme_times, outliers.select_extreme_times(nonzero_times)])
        self._nonzero_extreme_times = outliers.select_extreme_times(extreme_times)
        self.is_occupied[0, x] = True
        self.is_occupied[1, y] = True
        self.has_wrap |= clock.has_wrap(deltas)
        self.out_of_order_count += int(np.count_nonzero(deltas < 0))
        self.on_count += int(np.count_nonzero(on))
        for field in (t.sum(keepdims=True), x, y, on):
            self.checksum = zlib.crc32(np.ascontiguousarray(field).data, self.checksum)

    @property
    def bounds(self) -> Array:
        """The (width, height) that contains every event."""
        return np.array([np.flatnonzero(axis).max(initial=0) + 1 for axis in self.is_occupied])

    def is_within(self, start_us: int, stop_us: int) -> bool:
        """Return whether every event has start_us <= t < stop_us."""
        return bool(((self.extreme_times >= start_us) & (self.extreme_times < stop_us)).all())
