"""SIGKILL, SIGINT or a full disk loses no data and leaves no partial files; training that cannot learn reports why."""

import os
import resource
import shutil
import signal
import sys
import time

import numpy as np
import pytest
import torch

from sfod_lava import api, netx
from sfod_lava.datasets.samples import DataSet, select_samples
from sfod_lava.errors import InputError, RunError
from sfod_lava.events import Size, open_recording
from sfod_lava.events.formats.dat import write_dat
from sfod_lava.files.locking import reserve_directory
from sfod_lava.graph.network import Encoder
from sfod_lava.report.video import open_video_writer
from sfod_lava.training import losses, transfer
from sfod_lava.training.batches import RecordingBatches
from sfod_lava.training.checkpoint import Checkpoint
from sfod_lava.training.recipe import TrainingSettings
from tests.support.faults import FULL_DISK, has_exited, run_with_fault, wait_until
from tests.support.fuzzing import STORED
from tests.support.hybrids import SMALL_HYBRIDS
from tests.support.recordings import SENSOR, generate_events, read_all_events

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and /dev/shm")
EXPECTED_EXITS = {signal.SIGKILL: (-9, ""), signal.SIGINT: (130, "interrupted"), FULL_DISK: (3, "no room")}
parametrize_faults = pytest.mark.parametrize("fault", EXPECTED_EXITS)
BEFORE_RENAMING = "sfod_lava.files.writing.flush_file"


def read_files(directory):
    """Return the bytes of each file under `directory` by path, except for temporary files."""
    paths = [path for path in directory.rglob("*") if path.is_file() and ".partial" not in str(path)]
    return {path: path.read_bytes() for path in paths}


def inject_fault(arguments, fault, function_path, call_number=1):
    """Run a command with `fault` at that call of `function_path`, and assert that it exits cleanly."""
    shared_memory_names = set(os.listdir("/dev/shm"))
    status, message, group = run_with_fault(arguments, fault, function_path, call_number)
    expected_status, expected_text = EXPECTED_EXITS[fault]
    assert status == expected_status, message
    assert expected_text in message, message
    assert message.count("\n") == bool(expected_text), message
    assert has_exited(group)
    assert wait_until(lambda: set(os.listdir("/dev/shm")) <= shared_memory_names)  # other tests use it briefly


def run_to_completion(command, arguments, directory):
    """Run a command, assert that it succeeds and leaves no temporary file in `directory`, and return its result."""
    status, result = command(*arguments)
    assert status == 0, result
    assert not list(directory.rglob(".partial*")), result
    return result


@parametrize_faults
@pytest.mark.parametrize("stage", ["saving", "caching"])
def test_interrupted_training_resumes_to_the_same_weights(
    stage, fault, finished_run, small_recipe, scenes, tmp_path, command
):
    arguments = ["train", small_recipe, "--data", scenes, "--out", tmp_path]
    if stage == "saving":
        inject_fault(
            [*arguments, "--set", "training.loader_processes=1"],
            fault,
            "sfod_lava.training.stage.Stage.save_checkpoint",
            4,
        )
        assert Checkpoint.load_file(tmp_path).step == 3
    else:
        inject_fault(arguments, fault, "pathlib.Path.replace", 3)
        assert len(read_files(tmp_path / "cache")) >= 2
    assert run_to_completion(command, arguments, tmp_path)["steps"] == 6
    resumed_weights = Checkpoint.load_file(tmp_path).model.state_dict()
    expected_weights = Checkpoint.load_file(finished_run.network.parent).model.state_dict()
    torch.testing.assert_close(resumed_weights, expected_weights, rtol=0, atol=0)


@parametrize_faults
def test_a_partially_cached_recording_is_not_reused(fault, tmp_path, command, monkeypatch):
    monkeypatch.setenv("SFOD_LAVA_CACHE", str(tmp_path / "cache"))
    np.savez(tmp_path / "a.npz", **generate_events(500)._asdict())
    inject_fault(["inspect", tmp_path / "a.npz"], fault, "numpy.rec.fromarrays")
    assert run_to_completion(command, ["inspect", tmp_path / "a.npz"], tmp_path)["events"] == 500


@parametrize_faults
def test_an_interrupted_export_keeps_the_existing_network(fault, finished_run, tmp_path, command):
    shutil.copy(finished_run.network, tmp_path / "a.net")
    arguments = ["export", "cars-nano", "-o", tmp_path / "a.net", "--overwrite"]
    expected_files = read_files(tmp_path)
    inject_fault(arguments, fault, "pathlib.Path.write_bytes" if fault == FULL_DISK else BEFORE_RENAMING)
    assert read_files(tmp_path) == expected_files
    assert run_to_completion(command, arguments, tmp_path)["name"] == "cars-nano"


@parametrize_faults
def test_an_interrupted_simulation_keeps_the_existing_results(fault, finished_run, scenes, tmp_path, command):
    api.simulate(finished_run.network, scenes, tmp_path, max_windows=1, video=tmp_path / "a.mp4")
    arguments = [
        "simulate",
        finished_run.network,
        scenes,
        "--out",
        tmp_path,
        "--overwrite",
        "--video",
        tmp_path / "a.mp4",
    ]
    expected_files = read_files(tmp_path)
    inject_fault(arguments, fault, "sfod_lava.workloads.event_simulation.decode_predictions", 3)
    assert read_files(tmp_path) == expected_files
    assert run_to_completion(command, arguments, tmp_path)["windows"] == 6


@pytest.mark.parametrize(("call", "expected_windows"), [(5, 1), (12, 6)])
def test_a_kill_between_renames_leaves_one_complete_simulation(call, expected_windows, scenes, tmp_path, command):
    api.simulate(STORED / "network-1.net", scenes, tmp_path, max_windows=1)
    arguments = ["simulate", STORED / "network-1.net", scenes, "--out", tmp_path, "--overwrite"]
    inject_fault(arguments, signal.SIGKILL, "pathlib.Path.replace", call)
    assert any(path.is_symlink() for path in tmp_path.rglob("*"))
    assert api.energy(tmp_path).counts.windows == expected_windows
    assert len((tmp_path / "detections.jsonl").read_text().splitlines()) == expected_windows
    assert run_to_completion(command, arguments, tmp_path)["windows"] == 6
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))


def test_a_terminated_loader_process_gives_one_error_line(small_recipe, scenes, tmp_path):
    arguments = ["train", small_recipe, "--data", scenes, "--out", tmp_path, "--set", "training.loader_processes=1"]
    status, message, group = run_with_fault(
        arguments, signal.SIGTERM, "sfod_lava.training.stage.Stage.save_checkpoint", 2
    )
    assert status in (3, 130), message
    assert "resumes" in message, message
    assert message.count("\n") == 1, message
    assert has_exited(group), message


def test_no_command_replaces_other_results_without_overwrite(finished_run, small_recipe, scenes, tmp_path, command):
    network = finished_run.network
    first, second = sorted(scenes.glob("test/*.dat"))
    api.simulate(network, first, tmp_path, full_period=True)
    for name in ("a.net", "a.nir", "a.html", "a.onnx", "a.mp4", "user/answers.json", "old/network.net"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("user data")
    expected_files = read_files(tmp_path)
    expected_run_files = read_files(network.parent)
    rejected_commands = [
        ("simulate", network, second, "--out", tmp_path, "--full-period"),
        ("simulate", "cars-nano", first, "--out", tmp_path),
        ("simulate", network, scenes, "--out", network.parent, "--full-period"),  # which would lose the scores
        ("simulate", network, first, "--out", tmp_path / "user"),
        ("simulate", network, first, "--out", tmp_path / "new", "--video", tmp_path / "a.mp4"),
        ("run", small_recipe, "--out", tmp_path / "old"),
        *(("export", network, "-o", tmp_path / name) for name in ("a.net", "a.nir")),
        ("energy", tmp_path, "-o", tmp_path / "a.html"),
        ("view", network, "-o", tmp_path / "a.onnx"),
    ]
    for arguments in rejected_commands:
        status, message = command(*arguments)
        assert status == 2, arguments
        assert "--overwrite" in message, arguments
    assert (read_files(tmp_path), read_files(network.parent)) == (expected_files, expected_run_files)
    assert command("simulate", network, shutil.copy(first, tmp_path), "--out", tmp_path, "--full-period")[0] == 0
    assert [command(*arguments, "--overwrite")[0] for arguments in rejected_commands[-4:]] == [0] * 4
    time.sleep(1)  # HDF5 stores each group's time in seconds
    assert [command(*arguments)[0] for arguments in rejected_commands[-4:]] == [0] * 4
    assert command("simulate", network, scenes, "--out", tmp_path, "--overwrite")[0] == 0
    assert not (tmp_path / "detections_bbox.npy").exists()
    assert len(list(tmp_path.glob("detections/*"))) == 2


def test_two_trainings_cannot_use_the_same_directory(small_recipe, scenes, tmp_path):
    with reserve_directory(tmp_path), pytest.raises(InputError, match="another training is running"):
        api.train(small_recipe, tmp_path, scenes)


def test_a_cache_is_not_reused_for_other_data_or_settings(tmp_path):
    path = tmp_path / "data/train/a/0.dat"
    path.parent.mkdir(parents=True)
    training = TrainingSettings(epochs=1, batch_size=1, learning_rate=1, flip=False)
    cubes = []
    for seed, sensor, window_us in [
        (0, None, 100_000),
        (1, None, 100_000),
        (1, Size(26, 7), 100_000),
        (1, None, 50_000),
    ]:
        if len(cubes) < 2:  # the same name, size and modification time
            write_dat(path, generate_events(200, seed), SENSOR)
            np.savez(tmp_path / "a.npz", **generate_events(200, seed)._asdict())
            for file in (path, tmp_path / "a.npz"):
                os.utime(file, (0, 0))
            assert (read_all_events(open_recording(tmp_path / "a.npz")).x == generate_events(200, seed).x).all()
        encoder = Encoder(width=13, height=7, window_us=window_us)
        samples = DataSet(tmp_path / "data", sensor).list_samples("train", encoder, ["a"])
        sources = [
            RecordingBatches(samples, encoder, training, 0, cache_directory=cache) for cache in (tmp_path / "c", None)
        ]
        cached, uncached = (batches.prepare_batch(*batches[0]).spikes for batches in sources)
        assert torch.equal(cached, uncached)
        assert not any(torch.equal(uncached, other) for other in cubes)
        cubes.append(uncached)


def test_a_loss_that_is_not_finite_stops_before_it_is_saved(small_recipe, scenes, tmp_path, monkeypatch):
    compute_loss = losses.compute_ssd_loss
    factors = iter([1, 1, np.nan])
    monkeypatch.setattr(losses, "compute_ssd_loss", lambda *arguments: compute_loss(*arguments) * next(factors))
    monkeypatch.setattr("sfod_lava.training.trainer.SAVE_SECONDS", 0)
    with pytest.raises(RunError, match=r"diverged at step 3: the loss \(nan\).*learning rate"):
        api.train(small_recipe, tmp_path, scenes)
    assert all(value.isfinite().all() for value in Checkpoint.load_file(tmp_path).model.state_dict().values())


@pytest.mark.parametrize("rate", [1e4, 1e30])
def test_an_excessive_learning_rate_is_diagnosed(rate, small_recipe, scenes, tmp_path, command):
    changes = ("--set", f"training.learning_rate={rate}", "--set", "training.epochs=30")
    status, message = command("train", small_recipe, "--data", scenes, "--out", tmp_path, *changes)
    assert status == 3, message
    assert "Lower the learning rate" in message, message
    assert message.count("\n") == 1, message


def test_the_error_names_a_silent_layer(small_recipe, scenes, tmp_path, monkeypatch):
    create_model = transfer.create_seeded_model

    def create_silent_model(*arguments):
        model = create_model(*arguments)
        stem = model.circuit.get_block("backbone.stem")
        for parameter, value in ((stem.norm_bias, -1), (stem.norm_weight, 0), (stem.synapse.weight, 0.5)):
            parameter.data.fill_(value)
        return model

    monkeypatch.setattr(transfer, "create_seeded_model", create_silent_model)
    with pytest.raises(RunError, match=r"same output, and layer backbone\.stem is silent"):
        api.train(small_recipe, tmp_path, scenes)


def test_a_silent_hybrid_network_stops(tmp_path):
    changes = [*SMALL_HYBRIDS["hmn"], "thresholds=[50,50,50]", "modulator.steps=2"]
    with pytest.raises(RunError, match=r"Task 1.*silent"):
        api.train(api.load_recipe("hmn", changes), tmp_path)


def test_the_last_step_cannot_leave_weights_that_do_not_export(tmp_path):
    changes = ["training={epochs=1,batch_size=12,average=0,learning_rate=1e6}"]
    with pytest.raises(RunError, match="diverged"):
        api.train(api.load_recipe(STORED / "recipe-1.toml", changes), tmp_path, STORED / "scenes")
    assert not (tmp_path / "checkpoint.npz").exists()


def test_training_resumes_after_a_move_but_not_on_modified_data(tmp_path):
    shutil.copytree(STORED, tmp_path / "a")
    (tmp_path / "a/custom.toml").write_text(
        'base = "recipe-1.toml"\ntraining = {epochs = 1, start_from = "checkpoint-1.npz"}'
    )
    events = generate_events(40_000, sensor=(48, 32))
    write_dat(tmp_path / "a/scenes/train/scene00000_td.dat", events, Size(48, 32))
    assert api.train(tmp_path / "a/custom.toml", tmp_path / "a/out", tmp_path / "a/scenes").metrics
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert not api.train(moved / "custom.toml", moved / "out", moved / "scenes").metrics
    events.x[-1] ^= 1
    write_dat(moved / "scenes/train/scene00000_td.dat", events, Size(48, 32))
    with pytest.raises(InputError, match="other data"):
        api.train(moved / "custom.toml", moved / "out", moved / "scenes")
    with pytest.raises(InputError, match="differs in seed"):
        api.train(api.load_recipe(moved / "custom.toml", "seed = 1"), moved / "out")
    assert not list(moved.glob("out/generated-*"))


def test_a_truncated_video_does_not_replace_the_existing_file(tmp_path):
    network = netx.load(STORED / "network-1.net")
    sample = select_samples(STORED / "scenes/test/scene00000_td.dat", network).samples[0]

    def write_video():
        with open_video_writer(tmp_path / "a.mp4", network, sample.windows.sensor) as write:
            write(sample, 0)

    write_video()
    expected_files = read_files(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(expected_files[tmp_path / "a.mp4"]) - 100, limits[1]))
    try:
        with pytest.raises(RunError, match=r"no room to write .*a\.mp4"):
            write_video()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_files(tmp_path) == expected_files


def test_links_and_special_files_are_not_replaced(tmp_path, command):
    os.mkfifo(tmp_path / "pipe.csv")
    (tmp_path / "link.csv").symlink_to("target.csv")
    statuses = [
        command("energy", STORED / "counts-1.npz", "-o", tmp_path / name)[0] for name in ("pipe.csv", "link.csv")
    ]
    assert statuses == [2, 0]
    assert (tmp_path / "pipe.csv").is_fifo()
    assert (tmp_path / "target.csv").is_file()


@pytest.mark.parametrize(
    "options", [{"max_windows": -1}, {"max_windows": 1.5}, {"sensor": (0, 0)}, {"sensor": "48x32"}]
)
def test_the_api_rejects_the_values_that_the_parser_rejects(options, tmp_path):
    with pytest.raises(InputError, match="positive integer"):
        api.simulate(STORED / "network-1.net", STORED / "scenes", tmp_path, **options)
