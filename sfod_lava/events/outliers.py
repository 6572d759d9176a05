"""Stray events: outliers so far from all other events that they must not determine a recording's span or extent."""

from collections.abc import Iterable

import numpy as np

from sfod_lava.graph.nodes import Array

MAX_STRAY_EVENTS = 64  # at each end of a recording
EVENTS_PER_STRAY = 50
MIN_GAP_US = 20_000
MIN_GAP_INTERVALS = 100  # mean intervals between the other events
MIN_UNSET_GAP_US = 1_000_000  # a timestamp of 0 this far before all others is unset, as in zero-padded rows
MAX_STRAY_PIXELS = 8
MIN_GAP_PIXELS = 32
MIN_GAP_SPACINGS = 20  # mean distances between the other occupied rows or columns


def select_extreme_times(times: Array) -> Array:
    """Return the sorted `MAX_STRAY_EVENTS + 1` earliest and as many latest of `times`, as `find_span` needs them."""
    count = MAX_STRAY_EVENTS + 1
    sorted_times = np.sort(times) if (times[1:] < times[:-1]).any() else times
    return np.concatenate([sorted_times[:count], sorted_times[count:][-count:]])


def add_zero_times(extreme_times: Array, zero_count: int) -> Array:
    """Return the nonzero `extreme_times` with `zero_count` times of 0. Unset times, however many, count as one."""
    are_unset = len(extreme_times) > 0 and extreme_times[0] > MIN_UNSET_GAP_US
    zeros = np.zeros(min(zero_count, 1) if are_unset else zero_count, np.int64)
    return select_extreme_times(np.concatenate([zeros, extreme_times]))


def find_span(extreme_times: Array, event_count: int) -> tuple[int, int]:
    """Return the first and last timestamp of `event_count` events, excluding stray ones.

    `extreme_times` is the result of `select_extreme_times`.
    """
    max_stray_count = min(MAX_STRAY_EVENTS, event_count // EVENTS_PER_STRAY, (len(extreme_times) - 1) // 2)
    earliest = extreme_times[: max_stray_count + 1]
    latest = extreme_times[-max_stray_count - 1 :]
    min_gap = max(MIN_GAP_US, MIN_GAP_INTERVALS * int(latest[0] - earliest[-1]) / event_count)
    first_index = (np.flatnonzero(np.diff(earliest) > min_gap) + 1).max(initial=0)
    last_index = np.flatnonzero(np.diff(latest) > min_gap).min(initial=max_stray_count)
    return int(earliest[first_index]), int(latest[last_index])


def find_coordinate_limit(occupied: Array) -> int:
    """Return the exclusive upper bound of one axis's sorted `occupied` coordinates, excluding a few beyond a gap."""
    for inlier_count in range(max(len(occupied) - MAX_STRAY_PIXELS, 2 * MAX_STRAY_PIXELS), len(occupied)):
        end = int(occupied[inlier_count - 1]) + 1
        spacing = (end - occupied[0]) / inlier_count
        if occupied[inlier_count] - end >= max(MIN_GAP_PIXELS, MIN_GAP_SPACINGS * spacing):
            return end
    return int(occupied.max(initial=0)) + 1


def measure_extent(coordinates: Iterable[tuple[Array, Array]], limits: Array) -> Array:
    """Return the (width, height) that contains all chunks of (x, y) `coordinates`.

    Pixels beyond the (width, height) `limits` are excluded, unless there are more than `MAX_STRAY_PIXELS` of them.
    """
    inner_extent = np.ones(2, int)
    full_extent = np.ones(2, int)
    stray_pixels = np.zeros((0, 2), int)
    for x, y in coordinates:
        pixels = np.stack([x, y], 1).astype(int)
        is_inside = (pixels < limits).all(1)
        inner_extent = np.maximum(inner_extent, pixels[is_inside].max(0, initial=0) + 1)
        full_extent = np.maximum(full_extent, pixels.max(0, initial=0) + 1)
        if len(stray_pixels) <= MAX_STRAY_PIXELS:
            stray_pixels = np.unique(np.concatenate([stray_pixels, pixels[~is_inside]]), axis=0)
    return inner_extent if len(stray_pixels) <= MAX_STRAY_PIXELS else full_extent
