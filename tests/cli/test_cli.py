"""The commands end to end: their results, exit statuses, error messages and imports."""

import json
import shutil
import signal
import subprocess
import sys

import h5py
import numpy as np
import pytest

from sfod_lava import api, cli
from sfod_lava.training.checkpoint import Checkpoint
from sfod_lava.training.module import TrainingModule
from tests.support.fuzzing import STORED


def test_run_reports_a_verified_network(finished_run, small_recipe, command):
    status, result = command("run", small_recipe, "--out", finished_run.report.parent)
    assert (status, result["mismatches"], result["silent_layers"]) == (0, 0, [])
    assert result["compared"] > 100_000
    assert 0 <= result["map50"] <= 1
    assert finished_run.report.read_text().count("data:image/png") == 6 == result["samples"]


def test_each_stage_runs_as_a_separate_command(finished_run, scenes, tmp_path, command):
    network = tmp_path / "new/a.net"
    recording = scenes / "test/scene00000_td.dat"
    assert command("export", finished_run.network.parent, "-o", network)[1]["trained"]
    assert command("inspect", network)[1]["parameters"] > 1_000
    assert command("inspect", recording)[1]["events"] < command("inspect", scenes)[1]["events"]
    assert command("evaluate", network, scenes)[1].items() >= finished_run.evaluation.scores.items()
    detections = {}
    profiles = {}
    for backend in ("cpu", "stock"):
        out = tmp_path / backend
        status, result = command("simulate", network, recording, "--backend", backend, "--full-period", "--out", out)
        assert (status, result["windows"]) == (0, 3)
        assert result["seconds_per_window"] > 0
        detections[backend] = (out / "detections.jsonl").read_text().splitlines()
        profiles[backend] = command("energy", out, "--profile", "loihi2")[1]["profiles"]
    assert detections["cpu"] == detections["stock"]
    assert profiles["cpu"] == profiles["stock"]
    assert profiles["cpu"]["loihi2"]["joules_per_window"] > 0
    first_us = api.inspect(recording)["first_us"]
    assert [json.loads(line)["end_us"] - first_us for line in detections["cpu"]] == [100_000, 200_000, 300_000]


def test_a_preset_exports_untrained_and_takes_another_sensor(tmp_path, real_data, command):
    assert not command("export", "SFOD-tiny", "-o", tmp_path / "a.net")[1]["trained"]
    recording = real_data / "gen1/street.npy"
    _, result = command("simulate", tmp_path / "a.net", recording, "--out", tmp_path, "--sensor", "304x240")
    assert result["windows"] == 5
    lines = map(json.loads, (tmp_path / "detections.jsonl").read_text().splitlines())
    assert 128 < max(box["xywh"][0] for line in lines for box in line["boxes"]) < 304


def test_doctor_passes(command):
    assert command("doctor")[1]["passed"]


def test_text_is_the_default_output(finished_run, capsys):
    assert cli.main(["energy", str(finished_run.report.parent)]) == 0
    assert "3. Deployed" in capsys.readouterr().out


# For each kind of input file, the commands that read it. {} is its path.
COMMAND_TEMPLATES = {
    "network.net": ["simulate {} {recording} --out {out}", "inspect {}", "verify {}", "evaluate {} {scenes}", "fit {}"],
    "a.dat": ["simulate {network} {} --out {out}", "verify {network} {}", "inspect {}"],
    "a.npy": ["simulate {network} {} --out {out}"],
    "checkpoint.npz": ["export {} -o {out}/a.net", "verify {network} --model {}"],
    "counts.npz": ["energy {}"],
    "recipe.toml": ["run {} --out {out}", "energy {run} --profile {}"],
}


@pytest.mark.parametrize("fault", ["missing", "empty", "truncated", "wrong kind"])
@pytest.mark.parametrize("name", COMMAND_TEMPLATES)
def test_an_invalid_file_gives_one_error_line_and_no_output(
    name, fault, finished_run, small_recipe, scenes, tmp_path, command
):
    run_directory = finished_run.network.parent
    recording = scenes / "test/scene00000_td.dat"
    np.save(tmp_path / "events.npy", np.zeros(99, [(field, int) for field in "txyp"]))
    valid_paths = {"a.dat": recording, "a.npy": tmp_path / "events.npy", "recipe.toml": small_recipe}
    valid_bytes = valid_paths.get(name, run_directory / name).read_bytes()
    other_kind_path = run_directory / ("checkpoint.npz" if name == "counts.npz" else "counts.npz")
    invalid_bytes = {
        "empty": b"",
        "truncated": valid_bytes[: -(len(valid_bytes) // 2 | 1)],
        "wrong kind": other_kind_path.read_bytes(),
    }
    invalid_path = tmp_path / name
    if fault != "missing":
        invalid_path.write_bytes(invalid_bytes[fault])
    paths = {"network": finished_run.network, "recording": recording, "scenes": scenes, "run": run_directory}
    for template in COMMAND_TEMPLATES[name]:
        arguments = [word.format(invalid_path, out=tmp_path / "out", **paths) for word in template.split()]
        status, message = command(*arguments)
        assert status == 2, (template, message)
        assert str(invalid_path) in message, (template, message)
        assert message.count("\n") == 1, (template, message)
        assert not (tmp_path / "out").exists()


def test_interrupted_training_exits_with_130_and_a_resume_hint(small_recipe, scenes, tmp_path, command, monkeypatch):
    monkeypatch.setattr(TrainingModule, "training_step", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    status, message = command("train", small_recipe, "--data", scenes, "--out", tmp_path)
    assert status == 130
    assert "resumes" in message


def test_export_does_not_overwrite_another_kind_of_file(finished_run, tmp_path, command):
    checkpoint = shutil.copy(finished_run.network.with_name("checkpoint.npz"), tmp_path)
    with h5py.File(tmp_path / "events.h5", "w") as file:
        file["t"] = [1]
    for existing_path in (checkpoint, tmp_path / "events.h5"):
        assert command("export", checkpoint, "-o", existing_path)[0] == 2
    assert command("export", checkpoint, "-o", checkpoint, "--overwrite")[0] == 2
    assert command("export", checkpoint, "-o", tmp_path / "a.net")[0] == 0
    assert command("export", checkpoint, "-o", tmp_path / "a.net")[0] == 0


@pytest.mark.parametrize("command_name", cli.parser.create_parsers()[1])
def test_every_command_has_help(command_name, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command_name, "--help"])
    assert f"usage: sfod-lava {command_name}" in capsys.readouterr().out


def test_train_stores_sensor_and_time_unit_in_the_recipe(small_recipe, scenes, tmp_path, command):
    options = ["--sensor", "304x240", "--time-unit", "\N{MICRO SIGN}s"]
    assert command("train", small_recipe, "--data", scenes, "--out", tmp_path, *options)[0] == 0
    recipe = Checkpoint.load_file(tmp_path).recipe
    assert (recipe.sensor, recipe.time_unit) == ((304, 240), "us")


def list_imported_packages(*arguments):
    """Run a command in a new interpreter, and return the top-level packages that it imports."""
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "sfod_lava", *arguments], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-1000:]
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in process.stderr.splitlines()}
    assert "sfod_lava" in packages
    return packages


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["inspect", STORED / "network-1.net"],
        ["energy", STORED / "counts-2.npz"],
        ["fit", "sfod-nano"],
        ["profiles"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_commands_that_run_no_network_import_neither_torch_nor_lava(arguments):
    assert not list_imported_packages(*arguments) & {"torch", "lava"}


@pytest.mark.parametrize("network", [STORED / "network-1.net", "ncars"], ids=["detector", "classifier"])
def test_simulate_on_cpu_imports_no_training_library(network, tmp_path):
    packages = list_imported_packages("simulate", network, STORED / "scenes/test/scene00000_td.dat", "--out", tmp_path)
    assert (tmp_path / "detections.jsonl").stat().st_size
    assert not packages & {"torch", "torchvision", "lightning", "lava"}  # SLAYER is lava.lib.dl.slayer
