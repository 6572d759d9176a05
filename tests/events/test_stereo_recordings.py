"""HDF5 files in the layouts of MVSEC, M3ED, DSEC and Metavision, and the selection of a camera."""

from pathlib import Path

import h5py
import numpy as np
import pytest

from sfod_lava.errors import InputError
from sfod_lava.events import open_recording
from sfod_lava.events.cameras import select_camera
from sfod_lava.events.formats.hdf5 import PROPHESEE_CODEC
from tests.support.recordings import SENSOR, generate_events, read_all_events

EVENTS = {"left": generate_events(300, seed=1), "right": generate_events(200, seed=2)}
OFFSETS_US = {"left": 1_504_645_177_000_000, "right": 1_504_645_178_000_000}
TOPICS = ["/dvs/events", "/dvs/events_filtered", "/cam_left/events", "/cam1/events", "/cam10/events"]


def write_mvsec(directory):
    with h5py.File(directory / "a.hdf5", "w") as file:
        for camera, (t, x, y, on) in EVENTS.items():
            file[f"davis/{camera}/events"] = np.stack([x, y, (t + OFFSETS_US[camera]) / 1e6, np.where(on, 1, -1)], 1)
            file[f"davis/{camera}/image_raw"] = np.zeros((2, SENSOR.height, SENSOR.width), np.uint8)
            file[f"davis/{camera}/image_raw_event_inds"] = [0, 100]
    return directory / "a.hdf5"


def write_m3ed(directory):
    with h5py.File(directory / "a.h5", "w") as file:
        file["ovc/left/calib/resolution"] = 1280, 800
        for camera, events in EVENTS.items():
            group = file.create_group(f"prophesee/{camera}")
            group.update(zip("txyp", events.add_time_offset(OFFSETS_US[camera]), strict=True))
            group["calib/resolution"] = SENSOR
    return directory / "a.h5"


def write_groups_with_offsets(directory):
    with h5py.File(directory / "a.h5", "w") as file:
        file.attrs["geometry"] = np.bytes_(str(SENSOR))
        for camera, events in EVENTS.items():
            file.create_group(f"{camera}/events").update(zip("txyp", events, strict=True))
            file[f"{camera}/events/t_offset"] = OFFSETS_US[camera]
    return directory / "a.h5"


def write_dsec(directory):
    for camera, events in EVENTS.items():
        (directory / "events" / camera).mkdir(parents=True)
        with h5py.File(directory / "events" / camera / "events.h5", "w") as file:
            file.create_group("events").update(zip("txyp", events, strict=True))
            file["t_offset"] = OFFSETS_US[camera]
    return directory


@pytest.mark.parametrize("write_recording", [write_mvsec, write_m3ed, write_groups_with_offsets, write_dsec])
def test_camera_selects_the_events_and_their_time_offset(write_recording, tmp_path):
    path = write_recording(tmp_path)
    for camera, events in EVENTS.items():
        recording = open_recording(path, camera=camera.upper())
        np.testing.assert_equal(read_all_events(recording), events.add_time_offset(OFFSETS_US[camera]))
        assert recording.sensor == (None if write_recording is write_dsec else SENSOR)
    with pytest.raises(InputError, match=r"several event streams .*left.*right.*--camera"):
        open_recording(path)
    with pytest.raises(InputError, match="no event stream that matches the camera 'rear'"):
        open_recording(path, camera="rear")


def test_file_of_the_other_camera_is_rejected(tmp_path):
    with pytest.raises(InputError, match="matches the camera 'right'; it contains left/events"):
        open_recording(write_dsec(tmp_path) / "events/left/events.h5", camera="right")


@pytest.mark.parametrize(("camera", "index"), [("dvs/events", 0), ("filtered", 1), ("Left", 2), ("cam1", 3)])
def test_camera_matches_a_full_name_or_complete_words(camera, index):
    assert select_camera(Path("a.bag"), TOPICS, camera) == TOPICS[index]


def test_metavision_file_states_its_geometry(tmp_path):
    t, x, y, on = EVENTS["left"]
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file["CD/events"] = np.rec.fromarrays([x, y, on.astype("i2"), t], names="x,y,p,t")
        file["EXT_TRIGGER/events"] = np.rec.fromarrays([[1], [5], [0]], names="p,t,id")
        file.attrs["geometry"] = "640x480"
    recording = open_recording(tmp_path / "a.hdf5", camera="left")
    np.testing.assert_equal(read_all_events(recording), EVENTS["left"])
    assert recording.sensor == (640, 480)


def test_missing_ecf_codec_gives_the_conversion_command(tmp_path):
    dtype = [(name, "i8") for name in "xypt"]
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.create_dataset("CD/events", (9,), dtype, compression=PROPHESEE_CODEC, allow_unknown_filter=True)
    with pytest.raises(InputError, match=r"`metavision_file_to_dat -i \S+a\.hdf5`"):
        open_recording(tmp_path / "a.hdf5")


@pytest.mark.parametrize("offset", ["late", [1, 2]])
def test_invalid_time_offset_is_named(offset, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(zip("txyp", EVENTS["left"], strict=True), t_offset=offset)
    with pytest.raises(InputError, match="t_offset must be one number"):
        open_recording(tmp_path / "a.h5")
