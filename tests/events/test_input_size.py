"""SLAYER files without an Input block, which do not state their input size."""

import numpy as np
import pytest
import torch

from sfod_lava import api, netx
from sfod_lava.errors import InputError
from sfod_lava.events import Events, Size
from sfod_lava.events.frames import open_frames
from sfod_lava.events.recording import Recording
from tests.support.recordings import generate_events, save_events
from tests.support.slayers import cuba, export_slayer_blocks

NEURON = {"threshold": 1.0, "current_decay": 0.25, "voltage_decay": 0.1}
STEPS = 12


def export_blocks(path, height, width, *blocks):
    """Return the (C, H, W, T) input and the last block's (T, C, H, W) spikes."""
    spikes = (torch.rand(1, 2, height, width, STEPS, generator=torch.Generator().manual_seed(0)) < 0.3).float()
    expected, _ = export_slayer_blocks(torch.nn.Sequential(*blocks), path, spikes)[len(blocks) - 1]
    assert 0 < expected.mean() < 1
    return spikes[0].numpy(), expected


def create_convolution():
    torch.manual_seed(0)
    return cuba.Conv(NEURON, 2, 4, 5, stride=4, weight_scale=3, delay_shift=False)


def create_pool():
    return cuba.Pool(NEURON, 2, delay_shift=False)


def write_recording(path, spikes):
    polarity, y, x, step = np.nonzero(spikes)
    order = np.argsort(step)
    np.savez(path, t=1000 * step[order], x=x[order], y=y[order], p=polarity[order])
    return path


@pytest.mark.parametrize(
    ("create_block", "height", "width"),
    [(create_convolution, 16, 16), (create_convolution, 13, 18), (create_pool, 8, 6), (create_pool, 7, 5)],
)
def test_original_input_size_reproduces_slayer_spikes(create_block, height, width, tmp_path):
    spikes, expected = export_blocks(tmp_path / "slayer.net", height, width, create_block())
    api.export(tmp_path / "slayer.net", tmp_path / "copy.net")
    recording = write_recording(tmp_path / "events.npz", spikes)
    for name, source, options in (
        ("slayer", spikes, {}),
        ("copy", recording, {"sensor": Size(width, height), "time_unit": "us"}),
    ):
        result = api.simulate(tmp_path / f"{name}.net", source, tmp_path / name, **options)
        (actual,) = result.outputs.values()
        np.testing.assert_array_equal(actual, expected)
        assert result.counts.description.structure.layers[0].shape == (2, height, width)


def test_unsupported_size_is_rejected_with_the_supported_range(tmp_path, command):
    spikes, _ = export_blocks(tmp_path / "a.net", 16, 16, create_convolution())
    assert api.inspect(tmp_path / "a.net")["input_sizes"] == "13x13 to 16x16"
    with pytest.raises(InputError, match="any size from 13x13 to 16x16"):
        open_frames(netx.load(tmp_path / "a.net"), spikes[:, :12])

    recording = write_recording(tmp_path / "events.npz", spikes.repeat(2, 1).repeat(2, 2))
    arguments = ("simulate", tmp_path / "a.net", recording, "--out", tmp_path / "out", "--sensor", "32x32")
    arguments += ("--time-unit", "us")
    assert "--input-size" in command(*arguments)[1]
    assert "accepts input of 13x13 to 16x16, not 17x16" in command(*arguments, "--input-size", "17x16")[1]
    assert command(*arguments, "--input-size", "16x16")[0] == 0


def test_network_that_starts_with_flatten_accepts_unflattened_input(tmp_path):
    torch.manual_seed(0)
    blocks = (cuba.Flatten(), cuba.Dense(NEURON, 2 * 5 * 7, 6, 3, delay_shift=False))
    spikes, expected = export_blocks(tmp_path / "a.net", 5, 7, *blocks)
    time_first = np.moveaxis(spikes, -1, 0)
    for index, (tensor, layout) in enumerate([(spikes, None), (time_first, None), (spikes.T, "twhc")]):
        options = api.TensorOptions(layout=layout)
        (actual,) = api.simulate(tmp_path / "a.net", tensor, tmp_path / str(index), tensors=options).outputs.values()
        np.testing.assert_array_equal(actual, expected)


def open_pool_frames(directory, events):
    """Return the frames of a 32x32 sensor's `events` for an 8x8 network whose window is one step."""
    export_blocks(directory / "a.net", 8, 8, create_pool())
    network = netx.load(directory / "a.net").resize_input(8, 8)
    return open_frames(network, save_events(directory / "a.npy", events), sensor=Size(32, 32))


def test_every_sensor_pixel_contributes_when_the_window_is_one_step(tmp_path):
    step, y, x = np.mgrid[:320, :32:4, :32:4].reshape(3, -1)
    frames = open_pool_frames(tmp_path, Events.from_arrays(1000 * step, x, y, np.ones(len(step))))
    np.testing.assert_allclose(frames[:].sum((0, 1))[1], 320 / 16, atol=2)


def test_event_off_the_sensor_does_not_cause_a_file_scan_per_window(tmp_path, monkeypatch):
    events = generate_events(500, sensor=Size(32, 32))
    events.x[0] = 40
    frames = open_pool_frames(tmp_path, events)
    monkeypatch.delattr(Recording, "_read_chunks")
    assert frames[:].any()


def test_dropped_events_are_reported_for_a_network_without_an_encoder(tmp_path, caplog):
    events = generate_events(500, sensor=Size(32, 32))
    events.x[0] = 40
    events.t[-1] += 60_000_000
    open_pool_frames(tmp_path, events)
    assert "1 of 500 events lie off the sensor" in caplog.text
    assert "1 of 500 events lie far from all others in time" in caplog.text
