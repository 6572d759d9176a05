"""The alignment of a clip in its window, and the window duration that is inferred from a data set of clips."""

import tarfile

import numpy as np
import pytest

from sfod_lava import api
from sfod_lava.api.training import create_event_job
from sfod_lava.datasets.samples import DataSet, ModelInterface, select_samples
from sfod_lava.events import Size
from sfod_lava.events.formats.dat import write_dat
from sfod_lava.graph.network import Encoder
from sfod_lava.training.checkpoint import Checkpoint
from tests.support.recordings import generate_events

SENSOR = Size(128, 96)


def write_clips(directory, duration_us, is_detection=True):
    for split_index, split in enumerate(("train", "test")):
        clip_directory = directory / split / ("" if is_detection else "car")
        clip_directory.mkdir(parents=True)
        for index in range(4):
            events = generate_events(3000, 4 * split_index + index, duration_us, SENSOR).add_time_offset(7_000_000)
            write_dat(clip_directory / f"{index}.dat", events, SENSOR)
            if is_detection:
                (clip_directory / f"{index}.txt").write_text("0 .5 .5 .4 .4\n")
    (directory / "classes.txt").write_text("car\n")
    return directory


@pytest.mark.parametrize(("task", "active_steps"), [("detection", [3, 4]), ("classification", [0, 1])])
def test_short_clip_has_the_same_cube_as_a_file_and_in_a_dataset(task, active_steps, tmp_path):
    network = ModelInterface(task, Encoder(width=128, height=96), ["car"])
    for sample in select_samples(write_clips(tmp_path, 40_000, task == "detection"), network).samples:
        (file_sample,) = select_samples(sample.windows.recording.path, network).samples
        np.testing.assert_array_equal(file_sample.encode_cube(), sample.encode_cube())
        assert np.flatnonzero(sample.encode_cube().any((1, 2, 3))).tolist() == active_steps


def test_clip_with_an_inclusive_end_time_is_one_window(real_data):
    data = DataSet(real_data / "pedro")
    network = ModelInterface("detection", Encoder(width=346, height=260, window_us=40_000), data.classes)
    for sample in data.list_samples("train", network.encoder, data.classes):
        (file_sample,) = select_samples(sample.windows.recording.path, network).samples
        assert file_sample.start == sample.start


@pytest.mark.parametrize(("changes", "expected_us"), [([], 40_000), (["model.encoder.window_us=100000"], 100_000)])
def test_window_defaults_to_the_clip_duration_unless_the_recipe_sets_it(changes, expected_us, small_recipe, tmp_path):
    data = write_clips(tmp_path / "data", 40_000)
    for source in (small_recipe, api.load_recipe(small_recipe)):
        training = create_event_job(api.load_recipe(source, changes), tmp_path / "run", data, "cpu")
        assert training.recipe.model.encoder.window_us == expected_us


def test_resumed_training_and_student_use_the_checkpoint_window(small_recipe, tmp_path):
    data = write_clips(tmp_path / "data", 40_000)
    recipe = api.load_recipe(small_recipe, ["training.epochs=1", "model.encoder.window_us=100000"])
    api.train(recipe, tmp_path / "run", data)
    resumed = api.train(small_recipe, tmp_path / "run", data)
    assert resumed.steps == 2
    assert Checkpoint.load_file(resumed.checkpoint).encoder.window_us == 100_000
    student = api.load_recipe(small_recipe, [f"training.teacher={tmp_path / 'run'}"])
    assert create_event_job(student, tmp_path / "student", data, "cpu").recipe.model.encoder.window_us == 100_000


def test_measured_duration_of_real_clips_is_the_nominal_one(real_data, tmp_path):
    with tarfile.open(real_data / "ncars-sample.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert DataSet(tmp_path).measure_clip_duration() == 100_000
    assert DataSet(real_data / "pedro").measure_clip_duration() == 40_000
