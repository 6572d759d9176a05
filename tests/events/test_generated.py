"""The simulated event camera, and generated street scenes."""

import numpy as np
import pytest

from sfod_lava.events import Size
from sfod_lava.events.camera import EventCamera
from sfod_lava.events.generated import generate_scene


def test_mean_event_count_is_log_brightness_change_divided_by_threshold():
    before, after = np.full((2, 40, 40), 0.18)
    after[:20] = 0.78
    after[20:30] = 0.08  # including LOG_OFFSET, these are 4 times and half as bright
    camera = EventCamera(threshold=0.1, noise_hz=0)
    events = camera.simulate_events([before, after], 1_000, np.random.default_rng(0))
    assert (events.on == (events.y < 20)).all()
    assert events.y.max() < 30
    assert events.t.max() < 1_000
    assert events.on.sum() / 800 == pytest.approx(np.log(4) / 0.1, rel=0.03)


def test_scenes_are_deterministic_and_events_are_denser_inside_boxes():
    events, boxes = generate_scene(Size(128, 96), 100_000, np.random.default_rng(3))
    repeated_events, _ = generate_scene(Size(128, 96), 100_000, np.random.default_rng(3))
    np.testing.assert_equal(events, repeated_events)
    density = np.zeros((96, 128))
    np.add.at(density, (events.y, events.x), 1)
    for _, x, y, w, h, *_ in boxes.tolist():
        assert density[int(y) : int(y + h), int(x) : int(x + w)].mean() > 1.5 * density.mean()
