"""MATLAB files of version 5 to 7, which SciPy writes, and of version 7.3, which is HDF5."""

import h5py
import numpy as np
import pytest
from scipy.io import savemat

from sfod_lava.errors import InputError
from sfod_lava.events import open_recording
from sfod_lava.events.formats import matlab
from tests.support.recordings import generate_events, read_all_events

EVENTS = generate_events(300)
T, X, Y, P = (field.astype(float) for field in EVENTS)
ONE_BASED = {"x": X + 1, "y": Y + 1, "p": P + 1, "ts": T}


def save_version_73(path, variables):
    """MATLAB stores each matrix transposed, and each struct as a group, after a 512-byte header."""

    def save_struct(group, fields):
        for name, value in fields.items():
            if isinstance(value, dict):
                save_struct(group.create_group(name), value)
            elif not isinstance(value, str):
                group[name] = np.reshape(value, (len(value), -1)).T
                group[name].attrs["MATLAB_class"] = np.bytes_("double")

    with h5py.File(path, "w", userblock_size=512) as file:
        save_struct(file, variables)


@pytest.mark.parametrize(
    "save",
    [savemat, lambda *arguments: savemat(*arguments, do_compression=True, oned_as="column"), save_version_73],
    ids=["rows", "compressed columns", "7.3"],
)
@pytest.mark.parametrize(
    "variables",
    [
        {"x": X, "y": Y, "ts": T, "pol": P},  # ASL-DVS
        {"aedat": {"info": "text", "data": {"polarity": {"x": X, "y": Y, "timeStamp": T, "polarity": P}}}},
        {"TD": ONE_BASED, "EM": ONE_BASED},
        {"TD": {"x": X, "y": Y, "p": 2 * P - 1, "ts": T}},
        {"events": np.stack([T, X, Y, P], 1), "labels": np.ones((3, 4))},
        {"X": X, "Y": Y, "t_ms": T / 1000, "P": P},
    ],
)
def test_event_fields_are_read_exactly(variables, save, tmp_path, monkeypatch):
    monkeypatch.setattr(matlab, "STREAM_CHUNK_SIZE", 70)
    save(tmp_path / "a.mat", variables)
    np.testing.assert_equal(read_all_events(open_recording(tmp_path / "a.mat")), EVENTS)


def test_camera_and_time_unit_apply(tmp_path):
    fields = {"x": X, "y": Y, "t": T / 1e6, "p": P}
    savemat(tmp_path / "a.mat", {"left": fields | {"p": 1 - P}, "right": fields})
    with pytest.raises(InputError, match="--camera"):
        open_recording(tmp_path / "a.mat")
    with pytest.raises(InputError, match="--time-unit"):
        open_recording(tmp_path / "a.mat", camera="right")
    np.testing.assert_equal(read_all_events(open_recording(tmp_path / "a.mat", "s", "right")), EVENTS)


def test_file_without_events_is_rejected(tmp_path):
    savemat(tmp_path / "a.mat", {"image": np.ones((5, 5))})
    with pytest.raises(InputError, match="contains no events"):
        open_recording(tmp_path / "a.mat")
    (tmp_path / "a.mat").write_bytes((tmp_path / "a.mat").read_bytes()[:-9])
    with pytest.raises(InputError, match="truncated, damaged or not MATLAB"):
        open_recording(tmp_path / "a.mat")


def test_matrix_with_one_event_per_column_is_transposed(tmp_path):
    savemat(tmp_path / "a.mat", {"events": np.stack([T, X, Y, P])})
    np.testing.assert_equal(read_all_events(open_recording(tmp_path / "a.mat")), EVENTS)
