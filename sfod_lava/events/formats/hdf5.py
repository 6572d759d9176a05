"""Events in HDF5: a group with a data set for each field, as DSEC and RVT have, or one data set of rows."""

import re
import shlex
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from sfod_lava.errors import InputError
from sfod_lava.events.formats import columns
from sfod_lava.events.formats.npy import is_four_columns
from sfod_lava.events.formats.prophesee import parse_sensor
from sfod_lava.events.formats.streams import StreamDecoder, select_event_arrays
from sfod_lava.events.formats.time_units import UNIX_MS
from sfod_lava.events.recording import BLOCK_SIZE, Events, Size
from sfod_lava.extras import require_extra
from sfod_lava.files.hdf5 import MALFORMED_TREE_ERRORS, get_declared_bytes, has_external_storage
from sfod_lava.files.isolation import read_in_subprocess, set_read_limits
from sfod_lava.files.limits import check_entry_limit, check_uncompressed_size
from sfod_lava.graph.nodes import Array

PROPHESEE_CODEC = 0x8ECF
MVSEC_EVENTS = re.compile("davis/(left|right)/events")


class _Dataset:
    """An HDF5 data set of events. One row or column is a vector, and MATLAB's transposed matrices are restored."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.dtype = dataset.dtype
        shape: tuple[int, ...] = dataset.shape or ()
        self._is_transposed = len(shape) == 2 and (
            "MATLAB_class" in dataset.attrs or (shape[0] == 1 and shape[1] != len(columns.FIELDS))
        )
        shape = shape[::-1] if self._is_transposed else shape
        self.shape = shape[:1] if shape[1:] == (1,) else shape
        self.ndim = len(self.shape)

    def __getitem__(self, rows: slice) -> Array:
        values = self._dataset[:, rows].T if self._is_transposed else self._dataset[rows]
        return np.asarray(values.reshape(-1, *self.shape[1:]))


class Hdf5Source:
    """The `EventSource` for `camera`'s events in an HDF5 file.

    It reopens the file for each read, because data loaders fork, and a data set can exceed the limit on open files.
    """

    def __init__(self, path: Path, unit: str | None, camera: str | None = None) -> None:
        with suppress(ModuleNotFoundError):  # reading the metadata raises an error if the file needs it
            import hdf5plugin  # noqa: F401 (registers Blosc, with which DSEC and RVT compress)

        self._path = path
        vars(self).update(read_in_subprocess(path, lambda: self._read_metadata(unit, camera)))

    def _read_metadata(self, unit: str | None, camera: str | None) -> dict[str, Any]:
        """Validate the file and return this object's attributes, which the caller copies from the isolated process."""
        path = self._path
        with h5py.File(path, "r") as file:
            datasets = _list_local_datasets(path, file)
            arrays = {name: _Dataset(dataset) for name, dataset in datasets.items()}
            self._dataset_names = select_event_arrays(path, arrays, camera)
            _check_storage(path, [datasets[name] for name in self._dataset_names])
            name = self._dataset_names[0]
            unit = unit or _detect_mvsec_unit(name, arrays[name])
            self._decoder = StreamDecoder(path, {key: arrays[key] for key in self._dataset_names}, unit)
            self.event_count = self._decoder.event_count
            self.unit = self._decoder.unit
            metadata = _collect_metadata(name, datasets)
            self.sensor = _read_sensor(metadata)
            self._time_offset_us = _read_time_offset(path, metadata)
        return vars(self)

    def read_events(self, start: int, stop: int) -> Events:
        try:
            with h5py.File(self._path, "r") as file:
                arrays = {name: _Dataset(file[name]) for name in self._dataset_names}
                events = self._decoder.decode_range(arrays, start, stop)
        except (*MALFORMED_TREE_ERRORS, OSError, RuntimeError) as error:
            raise InputError(f"{self._path} is truncated or corrupted ({error}); copy it again") from None
        return events.add_time_offset(self._time_offset_us)


def _check_storage(path: Path, datasets: list[Any]) -> None:
    """Raise InputError if `datasets` need a missing filter or exceed a limit. Set the limits for reading a chunk."""
    for dataset in datasets:
        if _has_available_filters(dataset):
            continue
        if dataset.id.get_create_plist().get_filter_by_id(PROPHESEE_CODEC):
            raise InputError(
                f"{path} is compressed with Prophesee's ECF codec. Convert it with OpenEB's "
                f"`metavision_file_to_dat -i {shlex.quote(str(path))}`, or set HDF5_PLUGIN_PATH to the directory of "
                "OpenEB's HDF5 plug-in"
            )
        require_extra("hdf5", f"the compression filter of {path}")
    check_uncompressed_size(path, sum(map(get_declared_bytes, datasets)), is_streamed=True)
    set_read_limits(max(prod(dataset.chunks or ()) * dataset.dtype.itemsize for dataset in datasets))


def _detect_mvsec_unit(name: str, rows: _Dataset) -> str | None:
    """Return "s" if `rows` have MVSEC's name, and its Unix seconds with fractions in their third column."""
    if not MVSEC_EVENTS.fullmatch(name) or not is_four_columns(rows):
        return None
    t = rows[:BLOCK_SIZE][:, 2]
    return "s" if (t % 1).any() and UNIX_MS.start <= 1000 * t[0] < UNIX_MS.stop else None


def _has_available_filters(array: Any) -> bool:
    properties = array.id.get_create_plist()
    filter_ids = (properties.get_filter(index)[0] for index in range(properties.get_nfilters()))
    return all(map(h5py.h5z.filter_avail, filter_ids))


def _list_local_datasets(path: Path, file: Any) -> dict[str, Any]:
    """Return the data sets that are stored in `file` itself, by name. Links and external storage are not followed."""
    datasets = {}

    def collect_dataset(name: str, item: Any) -> None:
        set_read_limits(0)
        if isinstance(item, h5py.Dataset) and not has_external_storage(item):
            datasets[name] = item
            check_entry_limit(path, len(datasets))

    file.visititems(collect_dataset)
    return datasets


def _collect_metadata(name: str, datasets: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes and data sets that may describe the data set `name`, by their lower-case base names.

    Where a name repeats, the one nearest to `name` is used. Of other groups, only scalars are included.
    """
    metadata = {key.rpartition("/")[2].lower(): item for key, item in datasets.items() if item.size == 1}
    metadata.pop("t_offset", None)  # it may belong to another camera
    file = datasets[name].file
    parts = name.split("/")
    for depth in range(len(parts) + 1):
        prefix = "".join(f"{part}/" for part in parts[:depth])
        metadata |= {key.removeprefix(prefix).lower(): item for key, item in datasets.items() if key.startswith(prefix)}
        metadata |= {key.lower(): value for key, value in file[f"/{prefix}"].attrs.items()}
    return metadata


def _read_time_offset(path: Path, metadata: dict[str, Any]) -> int:
    """Return `t_offset` in microseconds, or 0. DSEC's label timestamps include it."""
    offset = metadata.get("t_offset", 0)
    if np.size(offset) != 1 or np.asarray(offset).dtype.kind not in "iuf":
        raise InputError(f"{path}: t_offset must be one number of microseconds; correct or remove it")
    return int(np.int64(np.asarray(offset).item()))


def _read_sensor(metadata: dict[str, Any]) -> Size | None:
    """Return the size from `width` and `height`, Prophesee's `geometry`, M3ED's calibration or MVSEC's frames."""
    if all(np.size(metadata.get(dimension, ())) == 1 for dimension in Size._fields):
        size = [np.asarray(metadata[dimension]).item() for dimension in Size._fields]
    elif np.size(metadata.get("geometry", ())) == 1:
        geometry = np.asarray(metadata["geometry"]).item()
        return parse_sensor(f"geometry {geometry.decode('latin-1') if isinstance(geometry, bytes) else geometry}")
    elif np.shape(metadata.get("calib/resolution", ())) == (2,):
        size = list(metadata["calib/resolution"])
    elif np.ndim(metadata.get("image_raw", ())) == 3:
        size = list(metadata["image_raw"].shape[:0:-1])
    else:
        return None
    sensor = Size(*map(int, size))
    return sensor if min(sensor) > 0 else None
