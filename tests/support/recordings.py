"""Small recordings for the tests."""

import numpy as np

from sfod_lava.events import Events, Size

SENSOR = Size(13, 7)


def generate_events(count, seed=0, duration=300_000, sensor=SENSOR):
    rng = np.random.default_rng(seed)
    t = np.sort(rng.integers(0, duration, count))
    return Events.from_arrays(t, *(rng.integers(0, limit, count) for limit in (*sensor, 2)))


def read_all_events(recording):
    return recording.between(-(1 << 62), 1 << 62)


def save_events(path, events):
    np.save(path, np.rec.fromarrays(events, names="t,x,y,p"))
    return path


def join_events(*parts):
    return Events(*map(np.concatenate, zip(*parts, strict=True)))
