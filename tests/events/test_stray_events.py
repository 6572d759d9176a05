"""Events far from all others, in time or space, and events off the sensor."""

import numpy as np
import pytest

from sfod_lava import api
from sfod_lava.errors import InputError
from sfod_lava.events import Events, Size, open_recording, recording
from sfod_lava.events.voxel import RecordingWindows
from sfod_lava.graph.network import Encoder
from tests.support.recordings import generate_events, join_events, save_events

CUTOUT = Size(50, 40)
MINUTE_US = 60_000_000


def create_events(*rows):
    return Events.from_arrays(*np.array(rows).T)


def encode_recording(path, encoder):
    windows = RecordingWindows(open_recording(path), encoder)
    return np.stack([windows.encode_window(start) for start in windows.starts])


@pytest.mark.parametrize("position", [0, 1500, 3000])
@pytest.mark.parametrize(
    ("start", "stray_times"),
    [
        (MINUTE_US, [0]),
        (MINUTE_US, [0] * 2500),
        (MINUTE_US, [MINUTE_US - 50_000]),
        (MINUTE_US, [0, 5, 30_000_000, 2 * MINUTE_US]),
        (60 * MINUTE_US, [0]),
        (68 * MINUTE_US, [0]),
        (1_700_000_000_000_000, [0]),
    ],
)
def test_stray_timestamps_do_not_change_the_windows(start, stray_times, position, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "BLOCK_SIZE", 128)
    monkeypatch.setattr(recording, "CHUNK_SIZE", 1024)
    inliers = generate_events(3000, sensor=CUTOUT).add_time_offset(start)
    strays = create_events(*[(time, 60, 3, 1) for time in stray_times])
    path = save_events(
        tmp_path / "a.npy",
        join_events(inliers.select_rows(slice(position)), strays, inliers.select_rows(slice(position, None))),
    )
    encoder = Encoder(width=16, height=16, crops=True)
    expected = encode_recording(save_events(tmp_path / "inliers.npy", inliers), encoder)
    np.testing.assert_array_equal(encode_recording(path, encoder), expected)
    assert api.inspect(path)["events_stray_in_time"] == len(stray_times)


@pytest.mark.parametrize("encoder", [Encoder(width=16, height=16, crops=True), Encoder(width=50, height=40)])
@pytest.mark.parametrize("pixels", [[(303, 239)], [(90, 45)], [(3, 200), (5000, 3)], [(303, 239)] * 500])
def test_stray_pixels_do_not_change_the_windows(pixels, encoder, tmp_path):
    inliers = generate_events(3000, sensor=CUTOUT)
    strays = create_events(*[(inliers.t[-1], x, y, 1) for x, y in pixels])
    path = save_events(tmp_path / "a.npy", join_events(inliers, strays))
    expected = encode_recording(save_events(tmp_path / "inliers.npy", inliers), encoder)
    np.testing.assert_array_equal(encode_recording(path, encoder), expected)
    assert api.inspect(path)["events_off_sensor"] == len(pixels)


def test_dense_cluster_far_in_time_and_space_is_not_stray(tmp_path):
    edge = create_events(*[(MINUTE_US + index, 200, index % 40, 1) for index in range(100)])
    opened = open_recording(save_events(tmp_path / "a.npy", join_events(generate_events(3000, sensor=CUTOUT), edge)))
    assert opened.extent == (201, 40)
    assert opened.span[1] == MINUTE_US + 99


def test_simulated_first_frame_at_time_0_is_not_stray(tmp_path):
    events = generate_events(10_000, duration=2_000_000, sensor=CUTOUT)
    path = save_events(tmp_path / "a.npy", events._replace(t=events.t // 50_000 * 50_000))
    assert open_recording(path).span == (0, 1_950_000)


def test_sensor_size_that_excludes_many_events_is_rejected(tmp_path):
    events = generate_events(3000, sensor=CUTOUT)
    encoder = Encoder(width=16, height=16)
    with pytest.raises(InputError, match=r"outside a 25x40 sensor; they span 50x40.*--sensor"):
        RecordingWindows(open_recording(save_events(tmp_path / "a.npy", events)), encoder, Size(25, 40))
    centred = events._replace(x=events.x.astype(int) - 25)
    with pytest.raises(InputError, match="negative coordinates"):
        RecordingWindows(open_recording(save_events(tmp_path / "b.npy", centred)), encoder, CUTOUT)
