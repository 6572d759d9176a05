"""Clocks that restart or have gaps, and timestamps in units other than microseconds."""

import h5py
import numpy as np
import pytest

from sfod_lava import api
from sfod_lava.errors import InputError
from sfod_lava.events import Size, open_recording, recording
from sfod_lava.events.generated import generate_scene
from tests.support.recordings import generate_events, join_events, read_all_events, save_events

GEN1 = Size(304, 240)
MINUTE_US = 60_000_000


@pytest.fixture(params=["one chunk", "many chunks"])
def chunking(request, monkeypatch):
    if request.param == "many chunks":
        monkeypatch.setattr(recording, "BLOCK_SIZE", 125)
        monkeypatch.setattr(recording, "CHUNK_SIZE", 500)


def create_events(seed, duration=500_000, count=2000):
    return generate_events(count, seed, duration, GEN1)


@pytest.mark.parametrize(
    ("first_us", "second_us", "offset_us"),
    [(500_000, 500_000, 0), (40_000, 900_000, 0), (900_000, 40_000, 0), (500_000, 500_000, 300_000)],
)
def test_concatenated_recordings_are_rejected(first_us, second_us, offset_us, chunking, tmp_path):
    events = join_events(create_events(1, first_us), create_events(2, second_us).add_time_offset(offset_us))
    with pytest.raises(InputError, match="clock restarts after 2,000 events"):
        api.inspect(save_events(tmp_path / "a.npy", events))


def test_concatenated_csv_files_are_rejected(tmp_path):
    with (tmp_path / "a.csv").open("w") as file:
        for seed in (1, 2):
            np.savetxt(file, np.stack(create_events(seed), 1), "%d", ",", header="t,x,y,p", comments="")
    with pytest.raises(InputError, match="clock restarts after 2,000 events"):
        api.inspect(tmp_path / "a.csv")


ORDERS = {
    "by polarity": lambda events: np.argsort(events.on, kind="stable"),
    "ON first": lambda events: np.argsort(~events.on, kind="stable"),
    "by frame and polarity": lambda events: np.lexsort((events.on, events.t // 33_333)),
    "by row": lambda events: np.argsort(events.y, kind="stable"),
    "by pixel": lambda events: np.lexsort((events.y, events.x)),
    "by polarity and pixel": lambda events: np.lexsort((events.x, events.y, events.on)),
    "halves swapped": lambda _: np.roll(np.arange(9000), 4500),
    "delayed packet": lambda _: np.r_[:1000, 2000:4000, 1000:2000, 4000:9000],
    "reversed": lambda _: np.arange(9000)[::-1],
}


@pytest.mark.parametrize("order", ORDERS)
def test_reordered_recording_is_not_a_restart(order, chunking, tmp_path):
    events = generate_events(9000)
    path = save_events(tmp_path / "a.npy", events.select_rows(ORDERS[order](events)))
    np.testing.assert_array_equal(np.sort(read_all_events(open_recording(path)).t), events.t)


def test_transient_clock_error_is_not_a_restart(chunking, tmp_path):
    events = create_events(1, count=20_000)
    events.t[10_000:10_150] -= 70_000
    assert api.inspect(save_events(tmp_path / "a.npy", events))["events_out_of_order"] == 1


@pytest.mark.parametrize("minutes", [30, 40, 66, 68, 71, 72, 200])
def test_gap_in_time_is_not_a_wrap(minutes, chunking, tmp_path):
    events = join_events(create_events(1, 50_000), create_events(2, 50_000).add_time_offset(minutes * MINUTE_US))
    opened = open_recording(save_events(tmp_path / "a.npy", events))
    np.testing.assert_array_equal(read_all_events(opened).t, events.t)
    assert opened.span == (events.t[0], events.t[-1])


def test_wrap_after_a_gap_is_unwrapped(chunking, tmp_path):
    segments = [create_events(minutes).add_time_offset(minutes * MINUTE_US) for minutes in (0, 60, 75)]
    events = join_events(*segments)
    path = save_events(tmp_path / "a.npy", events._replace(t=events.t.astype(np.uint32)))
    np.testing.assert_array_equal(read_all_events(open_recording(path)).t, events.t)


@pytest.fixture(scope="module")
def events_by_source():
    return {
        "dense noise": generate_events(500_000, duration=5_000_000, sensor=GEN1),
        "sparse noise": generate_events(60_000, duration=300_000, sensor=GEN1),
        "scene": generate_scene(Size(128, 96), 300_000, np.random.default_rng(0))[0],
    }


def assert_unit_is_required(events, path):
    assert open_recording(save_events(path, events)).span == (events.t.min(), events.t.max())
    for unit, name, times in [("ms", "milliseconds", events.t // 1000), ("ns", "nanoseconds", events.t * 1000)]:
        save_events(path, events._replace(t=times))
        with pytest.raises(InputError, match=f"may be {name}.*--time-unit"):
            open_recording(path)
        assert open_recording(path, unit).span[1] // 1000 == events.t.max() // 1000


@pytest.mark.parametrize("source", ["dense noise", "sparse noise", "scene"])
def test_milliseconds_and_nanoseconds_from_zero_are_not_read_as_microseconds(source, events_by_source, tmp_path):
    assert_unit_is_required(events_by_source[source], tmp_path / "a.npy")


@pytest.mark.parametrize(
    "name", ["gen1/street.npy", "formats/evt2.raw", "formats/evt3.raw", "formats/davis346.aedat4", "formats/nmnist.bin"]
)
def test_unit_of_real_recordings_is_recognised(name, real_data, tmp_path):
    events = read_all_events(open_recording(real_data / name))
    assert_unit_is_required(events.add_time_offset(-events.t.min()), tmp_path / "a.npy")


def save_fields(path, names, events):
    rows = np.rec.fromarrays(events, names=names)
    if path.suffix == ".csv":
        np.savetxt(path, np.stack(events, 1), "%d", ",", header=",".join(names), comments="")
    elif path.suffix == ".npy":
        np.save(path, rows)
    else:
        arrays = {"events": rows} if path.stem == "rows" else dict(zip(names, events, strict=True))
        if path.suffix == ".npz":
            np.savez(path, **arrays)
        else:
            with h5py.File(path, "w") as file:
                file.update(arrays)
    return path


@pytest.mark.parametrize("name", ["rows.csv", "rows.npy", "rows.npz", "fields.npz", "rows.h5", "fields.h5"])
def test_stated_time_unit_skips_the_plausibility_check(name, tmp_path):
    events = create_events(0, duration=40_000_000)
    with pytest.raises(InputError, match="nanoseconds"):
        open_recording(save_fields(tmp_path / name, ["t", "x", "y", "p"], events))
    opened = open_recording(save_fields(tmp_path / name, ["t_us", "x", "y", "p"], events))
    np.testing.assert_equal(read_all_events(opened), events)


def test_faery_csv_header_implies_microseconds(tmp_path):
    events = create_events(0, duration=40_000_000)
    opened = open_recording(save_fields(tmp_path / "a.csv", ["t", "x@304", "y@240", "on"], events))
    np.testing.assert_equal(read_all_events(opened), events)
