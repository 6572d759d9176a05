"""Receive events from a pipe or a UDP socket, in the formats that faery sends."""

import io
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from urllib.parse import urlsplit

import numpy as np

from sfod_lava.errors import InputError
from sfod_lava.events.formats import columns
from sfod_lava.events.recording import RECORD, Size
from sfod_lava.graph.nodes import Array

DEFAULT_BINARY_FORMAT = "t64_x16_y16_on8"
BINARY_FORMATS = {
    DEFAULT_BINARY_FORMAT: np.dtype([("t", "<i8"), ("x", "<u2"), ("y", "<u2"), ("on", "u1")]),
    "t32_x16_y15_on1": np.dtype([("t", "<u4"), ("x", "<u2"), ("y_on", "<u2")]),
}
LOOPBACK_HOST = "127.0.0.1"
READ_BYTES = 1 << 16  # also the limit on a datagram and on a line
SOCKET_BUFFER_BYTES = 1 << 24  # holds the datagrams that arrive while a window runs; the kernel may grant less


def decode_records(data: bytes, format_name: str) -> Array:
    """Return the events in `data`, which holds records of one of `BINARY_FORMATS`."""
    dtype = BINARY_FORMATS[format_name]
    if len(data) % dtype.itemsize:
        raise InputError(
            f"received {len(data)} bytes, but a {format_name} event has {dtype.itemsize}; "
            "the input is truncated, or --format is wrong"
        )
    records = np.frombuffer(data, dtype)
    if format_name == DEFAULT_BINARY_FORMAT:
        return records
    return np.rec.fromarrays([records["t"], records["x"], records["y_on"] >> 1, records["y_on"] & 1], RECORD)


def read_binary_packets(pipe: io.BufferedIOBase, format_name: str) -> Iterator[Array]:
    """Yield the events of `pipe` as they arrive, for one of `BINARY_FORMATS`."""
    while data := pipe.read1(READ_BYTES):
        yield decode_records(data + pipe.read(-len(data) % BINARY_FORMATS[format_name].itemsize), format_name)


def read_csv_packets(pipe: io.BufferedIOBase) -> tuple[Size | None, Iterator[Array]]:
    """Return the sensor size in a header such as `t,x@304,y@240,on`, if any, and the events as they arrive.

    Without a header, the columns are t, x, y and polarity.
    """
    first_line = pipe.readline(READ_BYTES)
    header = first_line.decode("utf-8-sig", "replace").strip()
    names = header.split(",")
    indices = columns.find_fields(names)
    if indices is None:
        return None, _parse_csv_lines(pipe, first_line, ["t", "x", "y", "p"], [0, 1, 2, 3])
    names = [names[index] for index in indices]
    lengths = [int(length) for name in names[1:3] for length in re.findall(r"@(\d+)", name)]
    return Size(*lengths) if len(lengths) == 2 else None, _parse_csv_lines(pipe, b"", names, indices)


def _parse_csv_lines(
    pipe: io.BufferedIOBase, first_line: bytes, names: list[str], indices: list[int]
) -> Iterator[Array]:
    dtype = np.dtype([(name, float) for name in names])
    for data in chain([first_line], iter(lambda: pipe.read1(READ_BYTES), b"")):
        lines = data if data.endswith(b"\n") or not data else data + pipe.readline(READ_BYTES)
        if not lines.strip():
            continue
        try:
            yield np.loadtxt(io.BytesIO(lines), dtype, delimiter=",", usecols=indices, ndmin=1, encoding="utf-8-sig")
        except ValueError as error:
            raise InputError(f"the input is not comma-separated t, x, y and p ({error}); check --format") from None


@contextmanager
def open_udp_socket(url: str) -> Iterator[socket.socket]:
    """Yield a socket that is bound to `url`: `udp://HOST:PORT`, or `udp://:PORT` for the loopback interface."""
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        port = None
    if port is None:
        raise InputError(f"{url} has no valid port; give udp://:PORT or udp://HOST:PORT")
    host = parts.hostname or LOOPBACK_HOST
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as receiver:
        receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SOCKET_BUFFER_BYTES)
        try:
            receiver.bind((host, port))
        except OSError as error:
            raise InputError(f"cannot listen on {url} ({error}); choose another address or port") from None
        yield receiver


def receive_packets(receiver: socket.socket, format_name: str, timeout_seconds: float | None) -> Iterator[Array]:
    """Yield the events of each datagram, until none arrives for `timeout_seconds`.

    faery's own receiver has an unbounded queue, and discards every packet after a clock restart.
    """
    receiver.settimeout(timeout_seconds)
    with suppress(TimeoutError):
        while True:
            yield decode_records(receiver.recv(READ_BYTES), format_name)
