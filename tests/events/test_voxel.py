"""The voxel cube, and the sensor size that it is encoded for."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sfod_lava.errors import InputError
from sfod_lava.events import Size, open_recording
from sfod_lava.events.voxel import RecordingWindows, encode_voxel_cube
from sfod_lava.graph.network import Encoder
from tests.support.recordings import SENSOR, generate_events


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(0, 99), st.integers(-50, 900), st.integers(1, 700), st.integers(1, 7), st.integers(1, 3))
def test_voxel_cube_matches_a_reference_implementation(seed, start, window_us, steps, micro_bins):
    events = generate_events(200, seed, duration=1_000)
    events = events.select_rows(np.random.default_rng(seed).permutation(200) if seed % 2 else slice(None))
    encoder = Encoder(width=12, height=6, window_us=window_us, steps=steps, micro_bins=micro_bins)
    expected = np.zeros((steps, 2 * micro_bins, 6, 12), np.uint8)
    for t, x, y, on in zip(*(field.tolist() for field in events), strict=True):
        if start <= t < start + window_us and x < 12 and y < 6:
            step, micro_bin = divmod((t - start) * steps * micro_bins // window_us, micro_bins)
            expected[step, 2 * micro_bin + on, y, x] = 1
    np.testing.assert_array_equal(encode_voxel_cube(events, start, encoder, Size(12, 6)), expected)


def test_nearest_resize_matches_torch_interpolate():
    import torch

    events = generate_events(900, duration=100_000)
    native, resized = (
        encode_voxel_cube(events, 0, Encoder(width=w, height=h, resize="nearest"), SENSOR) for w, h in (SENSOR, (8, 16))
    )
    np.testing.assert_array_equal(resized, torch.nn.functional.interpolate(torch.from_numpy(native), (16, 8)))


@pytest.mark.parametrize("input_size", [8, 32])
def test_unknown_sensor_size_is_rejected_unless_events_cover_the_network_input(input_size, tmp_path):
    np.save(tmp_path / "a.npy", np.rec.fromarrays(generate_events(500), names="t,x,y,p"))
    with pytest.raises(InputError, match=r"13x7.*--sensor"):
        RecordingWindows(open_recording(tmp_path / "a.npy"), Encoder(width=input_size, height=input_size))
