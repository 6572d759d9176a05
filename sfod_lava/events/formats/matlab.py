"""MATLAB files up to version 7, through SciPy. Version 7.3 is HDF5."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sfod_lava.events.formats import columns
from sfod_lava.events.formats.streams import StreamDecoder, select_event_arrays
from sfod_lava.events.recording import STREAM_CHUNK_SIZE, DecodedStream
from sfod_lava.files.isolation import read_in_subprocess, set_read_limits
from sfod_lava.files.limits import MAX_COMPRESSION_RATIO, MAX_UNCOMPRESSED_BYTES
from sfod_lava.graph.nodes import Array


def decode_matlab(path: Path, unit: str | None, camera: str | None) -> DecodedStream:
    """Return no sensor size, and the chunks of `camera`'s events. SciPy loads the file completely."""
    arrays = _load_event_arrays(path, camera)
    decoder = StreamDecoder(path, arrays, unit)
    starts = range(0, decoder.event_count, STREAM_CHUNK_SIZE)
    return None, (decoder.decode_range(arrays, start, start + STREAM_CHUNK_SIZE) for start in starts)


def read_unit(path: Path, camera: str | None) -> str | None:
    """Return the unit in the name of the time variable, if there is one."""
    return StreamDecoder(path, _load_event_arrays(path, camera), None).unit


def _load_event_arrays(path: Path, camera: str | None) -> dict[str, Array]:
    """Return the arrays that `select_event_arrays` names. SciPy can crash on a corrupted file, so it is isolated."""
    from scipy.io import loadmat

    def load_arrays() -> dict[str, Array]:
        set_read_limits(min(MAX_COMPRESSION_RATIO * path.stat().st_size, MAX_UNCOMPRESSED_BYTES))
        with path.open("rb") as file:
            variables = loadmat(file, spmatrix=False)
        arrays = dict(item for name, value in variables.items() for item in _list_arrays(name, value))
        return {name: arrays[name] for name in select_event_arrays(path, arrays, camera)}

    return read_in_subprocess(path, load_arrays, "MATLAB")


def _list_arrays(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """Yield the numeric arrays in a variable or a nested struct, by names such as "TD/x".

    Vectors become 1-D, and a matrix with one event per column is transposed.
    """
    if not isinstance(value, np.ndarray) or name.startswith("__"):
        return
    if value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            yield from _list_arrays(f"{name}/{field}", value[field].item())
    elif value.dtype.kind in "biuf":
        if value.ndim == 2 and min(value.shape) <= 1:
            value = value.ravel()
        elif value.ndim == 2 and value.shape[0] == len(columns.FIELDS) < value.shape[1]:
            value = value.T
        yield name, value
