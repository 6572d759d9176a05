"""The recording cache: invalidation, its size limit, and truncated entries."""

import os
import time

import numpy as np
import pytest

from sfod_lava.errors import InputError
from sfod_lava.events import Events, cache, open_recording, recording
from sfod_lava.events.formats.dat import DatSource, write_dat
from tests.support.recordings import SENSOR, generate_events, read_all_events

EVENTS = generate_events(1000)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SFOD_LAVA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def save_archive(path):
    np.savez(path, **EVENTS._asdict())
    return path


def list_keys(directory):
    return {path.stem for path in directory.glob("*/*.events")}


def test_changed_file_replaces_its_entries(cache_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "BLOCK_SIZE", 16)
    monkeypatch.setattr(recording, "CHUNK_SIZE", 64)
    path = save_archive(tmp_path / "a.npz")
    for seconds in range(3):
        os.utime(path, (seconds, seconds))
        key = open_recording(path).key
        assert {entry.name for entry in cache_directory.glob("*/*")} == {f"{key}.events", f"{key}.npz"}


@pytest.mark.parametrize("size", [0, 10, 100, 16 + 13 * 50])
@pytest.mark.parametrize("suffix", ["events", "npz"])
def test_truncated_entry_is_rebuilt(suffix, size, cache_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "BLOCK_SIZE", 16)
    monkeypatch.setattr(recording, "CHUNK_SIZE", 64)
    path = save_archive(tmp_path / "a.npz")
    opened = open_recording(path)
    (entry,) = cache_directory.glob(f"*/*.{suffix}")
    os.truncate(entry, size)
    np.testing.assert_equal(read_all_events(opened), EVENTS)
    os.truncate(entry, size)
    np.testing.assert_equal(read_all_events(open_recording(path)), EVENTS)


def test_least_recently_used_entries_of_previous_processes_are_evicted(cache_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("SFOD_LAVA_CACHE_GB", "0.00004")  # three entries
    recordings = [open_recording(save_archive(tmp_path / f"{index}.npz")) for index in range(5)]
    assert len(list_keys(cache_directory)) == 5
    foreign_file = cache_directory / recordings[0].key[:2] / "notes.txt"
    foreign_file.write_text("not an entry")
    os.utime(foreign_file, (0, 0))
    read_all_events(recordings[0])
    monkeypatch.setattr(cache, "_start_time_ns", time.time_ns())
    newest = open_recording(save_archive(tmp_path / "new.npz"))
    assert list_keys(cache_directory) == {recordings[0].key, recordings[4].key, newest.key}
    assert foreign_file.exists()
    np.testing.assert_equal(read_all_events(recordings[1]), EVENTS)


def test_invalid_size_limit_raises_an_error_that_names_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("SFOD_LAVA_CACHE_GB", "20 GB")
    with pytest.raises(InputError, match="SFOD_LAVA_CACHE_GB"):
        open_recording(save_archive(tmp_path / "a.npz"))


def test_index_is_cached_until_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "CHUNK_SIZE", recording.BLOCK_SIZE)
    path = tmp_path / "a.dat"
    events = generate_events(40_000)
    write_dat(path, events, SENSOR)
    span = open_recording(path).span
    with monkeypatch.context() as patch:
        patch.delattr(DatSource, "read_events")
        assert open_recording(path).span == span
    write_dat(path, Events(events.t + 7, *events[1:]), SENSOR)
    assert open_recording(path).span == (span[0] + 7, span[1] + 7)
