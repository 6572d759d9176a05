"""A window as one integer for each polarity and pixel, whose bit b is set if time bin b holds an event."""

import numpy as np

from sfod_lava.errors import InputError
from sfod_lava.events.recording import Events, Size
from sfod_lava.graph.nodes import Array

BIN_CAPACITIES = {"uint8": 8, "int16": 15, "int32": 31, "int64": 63}  # time bins per dtype that torch can shift


def select_dtype(bin_count: int) -> str:
    """Return the name of the smallest dtype that holds `bin_count` time bins."""
    for name, capacity in BIN_CAPACITIES.items():
        if bin_count <= capacity:
            return name
    raise InputError(
        f"simulating events from images needs steps * micro_bins <= {max(BIN_CAPACITIES.values())}, got {bin_count}"
    )


def pack_events(events: Events, start_us: int, duration_us: int, bin_count: int, size: Size) -> Array:
    """Return the (2, H, W) bitmasks of the `duration_us` from `start_us`. All events must lie inside `size`."""
    events = events.select_rows((events.t >= start_us) & (events.t < start_us + duration_us))
    bitmasks = np.zeros((2, size.height, size.width), select_dtype(bin_count))
    bits = 1 << (events.t - start_us) * bin_count // duration_us
    np.bitwise_or.at(bitmasks, (events.on.astype(np.intp), events.y, events.x), bits.astype(bitmasks.dtype))
    return bitmasks


def unpack_bitmasks(bitmasks: Array, bin_count: int) -> Array:
    """Return binary uint8 (bin_count, 2, H, W) from (2, H, W) bitmasks."""
    shifts = np.arange(bin_count, dtype=bitmasks.dtype)[:, None, None, None]
    return (bitmasks >> shifts & 1).astype(np.uint8, copy=False)


def list_events(bitmasks: Array, start_us: int, duration_us: int, bin_count: int) -> Events:
    """Return one event at the centre of each time bin that is set in the (2, H, W) `bitmasks`, sorted by time."""
    bins, polarity, y, x = np.nonzero(unpack_bitmasks(bitmasks, bin_count))
    return Events.from_arrays(start_us + (2 * bins + 1) * duration_us // (2 * bin_count), x, y, polarity)
