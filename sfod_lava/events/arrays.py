"""Events in memory: the arrays of camera libraries, read in place where their dtype permits."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from sfod_lava.errors import InputError
from sfod_lava.events.formats import columns
from sfod_lava.events.formats.npy import RowDecoder, find_field_names
from sfod_lava.events.recording import RECORD, Events
from sfod_lava.graph.nodes import Array

PACKET_NAME = Path("the packet")  # replaces the file name in error messages

type Packet = Any  # a structured or (n, 4) array, `Events`, or an object whose `numpy()` returns such an array


def is_packet(value: object) -> bool:
    """Return whether `value` is one packet of events, as opposed to a path or an iterable of packets."""
    return isinstance(value, np.ndarray | Events) or hasattr(value, "numpy")


def convert_to_array(packet: Packet) -> Array:
    """Return `packet` as an array with one row per event."""
    if not is_packet(packet):
        raise InputError(f"a packet must be an array with the fields t, x, y and p, got a {type(packet).__name__}")
    if isinstance(packet, Events):
        return np.asarray(np.rec.fromarrays(list(packet), RECORD))
    return np.atleast_1d(np.asarray(packet if isinstance(packet, np.ndarray) else packet.numpy()))


def find_native_fields(rows: Array, time_unit: str | None) -> list[str] | None:
    """Return the names of t, x, y and polarity in `rows`, or None unless all are native integers with t in us."""
    if rows.dtype.names is None or rows.dtype.hasobject:
        return None
    names = find_field_names(PACKET_NAME, rows, columns.FIELDS, "events")
    is_native = all(rows.dtype[name].kind in "biu" and rows.dtype[name].isnative for name in names)
    is_in_microseconds = columns.resolve_time_unit(PACKET_NAME, names[0], time_unit) in (None, "us")
    return names if is_native and is_in_microseconds else None


class PacketDecoder:
    """Validates and converts the packets of one stream, whose times are in `time_unit`.

    The order of unnamed columns is inferred from the first packet, because a later one may be too short to show it.
    """

    def __init__(self, time_unit: str | None) -> None:
        self.time_unit = columns.normalise_time_unit(time_unit)
        self._row_decoders: dict[object, RowDecoder] = {}

    def decode_rows(self, rows: Array) -> Events:
        """Return the non-empty array `rows` as events."""
        layout = (rows.dtype, rows.shape[1:])
        if layout not in self._row_decoders:
            self._row_decoders[layout] = RowDecoder(PACKET_NAME, rows, self.time_unit)
        return self._row_decoders[layout].decode_rows(rows)


def write_packets(path: Path, packets: Iterable[Packet], time_unit: str | None, max_span_us: int | None) -> None:
    """Write `packets` to the `.npy` file `path`, one at a time, with their times in microseconds.

    With `max_span_us`, stop at the first packet that lies more than that after the first.
    """
    decoder = PacketDecoder(time_unit)
    header = {"descr": RECORD.descr, "fortran_order": False}
    event_count = 0
    first_us = None
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header | {"shape": (0,)})  # NumPy pads it, so the shape can grow
        for rows in filter(len, map(convert_to_array, packets)):
            events = decoder.decode_rows(rows)
            first_us = int(events.t.max()) if first_us is None else first_us
            if max_span_us is not None and events.t.min() > first_us + max_span_us:
                break
            file.write(convert_to_array(events).tobytes())
            event_count += len(rows)
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (event_count,)})
    if not event_count:
        raise InputError("source contains no events; give a non-empty array or iterable of packets")
