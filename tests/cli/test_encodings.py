"""File names that are not UTF-8, and a standard output whose encoding is not UTF-8."""

import io
import os
import shutil
import sys

import faery
import numpy as np
import pytest

from sfod_lava import api, cli
from sfod_lava.events.video_reader import VideoReader
from tests.support.fuzzing import STORED, write_slayer_netx

LATIN1_NAME = os.fsdecode(b"caf\xe9")
ESCAPED_NAME = r"caf\udce9"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such file names")


@linux_only
def test_a_recording_with_a_latin1_name_is_simulated_and_reported(tmp_path):
    stem = tmp_path / LATIN1_NAME
    recording = shutil.copy(STORED / "scenes/test/scene00000_td.dat", stem.with_suffix(".dat"))
    counts = api.simulate(STORED / "network-1.net", recording, stem, video=stem.with_suffix(".mp4")).counts
    assert api.energy(stem).counts.description.source == f"{ESCAPED_NAME}.dat"
    api.save_report(api.energy(counts), stem.with_suffix(".html"))
    assert f"{ESCAPED_NAME}.dat" in stem.with_suffix(".html").read_text("utf-8")
    assert VideoReader(stem.with_suffix(".mp4")).frame_us == 100_000


@linux_only
def test_a_recipe_data_set_and_output_directory_with_latin1_names_train_and_export(tmp_path):
    recipe_path = shutil.copy(STORED / "recipe-1.toml", tmp_path / f"{LATIN1_NAME}.toml")
    recipe = api.load_recipe(recipe_path, ["training={epochs=1,batch_size=12}"])
    data = shutil.copytree(STORED / "scenes", tmp_path / LATIN1_NAME)
    trained = api.train(recipe, tmp_path / f"{LATIN1_NAME}-out", data)
    api.export(trained.checkpoint, tmp_path / "a.net")
    description = api.inspect(tmp_path / "a.net")
    assert (description["name"], description["trained_on"]) == (ESCAPED_NAME, ESCAPED_NAME)


@linux_only
@pytest.mark.parametrize("suffix", [".aedat4", ".es"])
def test_faerys_formats_are_read_under_a_latin1_name(suffix, tmp_path):
    events = np.array([(10, 1, 1, True), (2000, 2, 2, False)], faery.EVENTS_DTYPE)
    path = tmp_path / f"a{suffix}"
    faery.events_stream_from_array(events, (4, 4)).to_file(path)
    assert api.inspect(path.rename(path.with_stem(LATIN1_NAME)))["events"] == 2


@linux_only
def test_a_network_with_a_latin1_name_is_drawn(tmp_path):
    write_slayer_netx(tmp_path / f"{LATIN1_NAME}.net")
    assert ESCAPED_NAME.encode() in api.draw(tmp_path / f"{LATIN1_NAME}.net", tmp_path / "a.onnx").read_bytes()


def test_a_library_that_cannot_encode_a_path_gives_one_message(command, monkeypatch):
    monkeypatch.setattr(api, "inspect", lambda path, **_: path.encode())
    assert command("inspect", LATIN1_NAME) == (
        2,
        f"sfod-lava: '{ESCAPED_NAME}' cannot be encoded as utf-8; rename it\n",
    )


def print_energy(encoding, monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr(sys, "stdout", stdout)
    assert cli.main(["energy", str(STORED / "counts-1.npz"), "--all", "--quiet"]) == 0
    return stdout.buffer.getvalue().decode(encoding)


@pytest.mark.parametrize(("encoding", "micro_sign"), [("ascii", "u"), ("latin-1", "\N{MICRO SIGN}")])
def test_tables_are_printed_in_the_encoding_of_stdout(encoding, micro_sign, monkeypatch):
    expected = print_energy("utf-8", monkeypatch)
    assert "\N{MICRO SIGN}J" in expected
    assert print_energy(encoding, monkeypatch) == expected.replace("\N{MICRO SIGN}", micro_sign)
