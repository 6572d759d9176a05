"""Causal filters for sensor noise: hot pixels and background activity."""

import math

import numpy as np
from numba import njit

from sfod_lava.errors import InputError
from sfod_lava.events.recording import Size
from sfod_lava.graph.nodes import Array

HOT_PIXEL_BURST = 64  # events above the permitted rate, after which a pixel is hot
NEVER_US = -(1 << 62)


class NoiseFilter:
    """Classifies each event from the events before it, so the result does not depend on packet boundaries.

    Args:
        sensor: The sensor's size.
        hot_pixel_hz: A pixel is hot while it is `HOT_PIXEL_BURST` events ahead of this rate. None disables the filter.
        background_us: An event is background activity unless one of the 8 adjacent pixels, hot ones excepted, had an
            event within this many microseconds. None disables the filter.
    """

    def __init__(self, sensor: Size, hot_pixel_hz: float | None, background_us: int | None) -> None:
        for name, value in (("hot_pixel_hz", hot_pixel_hz), ("background_us", background_us)):
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be a positive number or None, got {value!r}")
        self._events_per_us = (hot_pixel_hz or 0) / 1e6
        self._background_us = float(background_us or 0)
        self._last_times = np.full((sensor.height, sensor.width), NEVER_US)
        self._excess_counts = np.zeros((sensor.height, sensor.width))
        self._support_times = np.full((sensor.height + 2, sensor.width + 2), NEVER_US)

    def mark_noise(self, t: Array, x: Array, y: Array) -> Array:
        """Return a boolean mask of the noise among the next events. `t` is in microseconds."""
        state = (self._last_times, self._excess_counts, self._support_times)
        return _mark_noise(t, x, y, *state, self._events_per_us, self._background_us)


@njit(nogil=True, cache=True)
def _mark_noise(
    t: Array,
    x: Array,
    y: Array,
    last_times: Array,
    excess_counts: Array,
    support_times: Array,
    events_per_us: float,
    background_us: float,
) -> Array:
    """Update the per-pixel state. Time differences are absolute, so that a clock restart expires the state."""
    height, width = last_times.shape
    is_noise = np.zeros(len(t), np.bool_)
    for index in range(len(t)):
        time_us = np.int64(t[index])
        column = np.int64(x[index])
        row = np.int64(y[index])
        if not (0 <= column < width and 0 <= row < height):
            continue
        if events_per_us:  # a leaky bucket, capped so that a pixel recovers
            leak = abs(time_us - last_times[row, column]) * events_per_us
            excess_counts[row, column] = min(max(excess_counts[row, column] - leak, 0) + 1, 2 * HOT_PIXEL_BURST)
            last_times[row, column] = time_us
            if excess_counts[row, column] > HOT_PIXEL_BURST:
                is_noise[index] = True
                continue
        if background_us:
            own_support_us = support_times[row + 1, column + 1]
            is_noise[index] = abs(time_us - own_support_us) > background_us
            support_times[row : row + 3, column : column + 3] = time_us
            support_times[row + 1, column + 1] = own_support_us
    return is_noise
