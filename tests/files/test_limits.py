"""Untrusted files execute no code, and a file that exceeds a limit is rejected before it uses the resources."""

import json
import pickle
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

from sfod_lava import api, netx
from sfod_lava.errors import GraphError, InputError
from sfod_lava.events.formats.dat import write_dat
from sfod_lava.files.isolation import read_in_subprocess
from sfod_lava.graph import Conv, GraphBuilder, Neuron
from tests.support.fuzzing import DETECTOR, STORED, VOC, write_slayer_netx
from tests.support.recordings import SENSOR, generate_events

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickled_files_are_rejected_without_being_unpickled(tmp_path, command):
    payload = np.array([Payload(tmp_path / "ran")], object)
    np.save(tmp_path / "a.npy", payload)
    np.savez(tmp_path / "a.npz", events=payload)
    np.savez(tmp_path / "b.npz", version=1, description=payload)
    (tmp_path / "a.pt").write_bytes(pickle.dumps(payload))
    for name in ("a.npy", "a.npz", "b.npz", "a.pt"):
        for operation in (["inspect"], ["energy"], ["export", "-o", tmp_path / "a.net"], ["evaluate"]):
            assert command(*operation, tmp_path / name)[0] == 2
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["link", "virtual", "external"])
def test_hdf5_references_to_other_files_are_rejected(kind, tmp_path, command):
    with h5py.File(other := tmp_path / "other.h5", "w") as file:
        file["secret"] = np.arange(9)
    write_slayer_netx(tmp_path / "a.net")
    for name, key in (("a.net", "layer/0/bias"), ("a.nir", "node/weight"), ("a.h5", "t")):
        with h5py.File(tmp_path / name, "a") as file:
            file.update(dict.fromkeys("xyp", np.ones(9, int)))
            if kind == "link":
                file[key] = h5py.ExternalLink(str(other), "secret")
            elif kind == "virtual":
                layout = h5py.VirtualLayout((9,), int)
                layout[:] = h5py.VirtualSource(other, "secret", (9,))
                file.create_virtual_dataset(key, layout)
            else:
                file.create_dataset(key, (9,), int, external=str(other))
    for name in ("a.net", "a.nir"):
        assert "is a link" in command("export", tmp_path / name, "-o", tmp_path / "b.net")[1]
    assert "no events" in command("inspect", tmp_path / "a.h5")[1]


def generate_oversized_inputs(directory):
    """Write small files that declare excessive sizes, and yield the command-line arguments that read each."""

    def write_network(name, **fields):
        """Write a NetX file with `fields` replaced by a value, or by what a callable creates."""
        write_slayer_netx(path := directory / f"{name}.net")
        with h5py.File(path, "r+") as file:
            for key, value in fields.items():
                file.pop(key, None)
                if callable(value):
                    value(file, key)
                else:
                    file[key] = value
        return ["inspect", path]

    def write_text(name, contents):
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(contents)
        return path

    def create_empty_dataset(file, key):
        file.create_dataset(key, (1 << 34,), "i8", chunks=(1024,))

    yield write_network("unwritten", **{"layer/3/weight": create_empty_dataset})
    yield write_network("wide", **{"layer/0/shape": (1, 1 << 20, 1 << 20)})
    yield write_network("dilated", **{"layer/2/dilation": (1 << 30, 1)})
    yield write_network("long", **{"simulation/tSample": 1e15})
    yield write_network("scaled", **{"layer/1/neuron/wgtExp": 1 << 40})
    yield write_network("loop", **{"layer/0/again": lambda file, key: file.update({key: file["layer"]})})
    with h5py.File(directory / "events.h5", "w") as file:
        for key in "txyp":
            create_empty_dataset(file, key)
    yield ["inspect", directory / "events.h5"]
    with zipfile.ZipFile(directory / "bomb.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("events.npy", bytes(70 << 20))
    yield ["inspect", directory / "bomb.npz"]
    yield ["energy", directory / "bomb.npz"]
    yield ["inspect", write_text("header.dat", "% a\n" * 2000)]
    yield ["inspect", write_text("line.csv", "1" * 100_000)]
    yield ["energy", STORED / "counts-1.npz", "--profile", write_text("large.toml", "#" * 5_000_000)]
    yield ["fit", write_text("deep.toml", f"a = {'[' * 99}{']' * 99}")]
    yield ["fit", write_text("number.toml", f"seed = {1 << 70}")]
    yield ["fit", write_text("heavy.toml", 'base = "gen1"\nmodel = {growth = 8000}')]
    yield ["fit", write_text("cube.toml", 'base = "gen1"\nmodel.encoder.steps = 1_000_000')]
    for number in range(40):
        write_text(f"base{number}.toml", f'base = "base{number + 1}.toml"')
    yield ["fit", directory / "base0.toml"]
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    write_text("voc/test/a.xml", f'<!DOCTYPE a [<!ENTITY e0 "ha">{entities}]>{VOC.replace("car", "&e9;")}')
    write_dat(directory / "voc/test/a.dat", generate_events(9), SENSOR)
    yield ["inspect", directory / "voc"]


RESOURCE_LIMITED_SCRIPT = """
import contextlib, io, json, resource, sys
from sfod_lava import cli

resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for arguments in json.load(sys.stdin):
    with contextlib.redirect_stderr(errors := io.StringIO()):
        print(json.dumps([cli.main([*arguments, "--quiet"]), errors.getvalue()]))
"""


def test_oversized_inputs_are_rejected_within_memory_and_cpu_limits(tmp_path):
    commands = list(generate_oversized_inputs(tmp_path))
    output = subprocess.check_output(
        [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT], input=json.dumps(commands, default=str), text=True
    )
    for arguments, line in zip(commands, output.splitlines(), strict=True):
        status, message = json.loads(line)
        assert status == 2, (arguments, message)
        assert "limit" in message, (arguments, message)
        assert str(tmp_path) in message, (arguments, message)


def test_nested_sums_are_rejected_before_they_are_resolved():
    builder = GraphBuilder((1, 1, 1))
    last_node = "input"
    for depth in range(60):
        last_node = builder.add_sum(f"sum{depth}", [last_node, last_node])
    with pytest.raises(GraphError, match="connections between layers"):
        builder.create_graph([builder.add_layer("out", last_node, Conv(np.ones((1, 1, 1, 1))), Neuron(1))], 1)


@pytest.mark.parametrize("fault", ["import ctypes; ctypes.string_at(0)", "while True: pass", "bytearray(1 << 33)"])
def test_a_reader_that_crashes_hangs_or_exhausts_memory_raises_input_error(fault):
    with pytest.raises(InputError, match=r"a\.net is truncated, damaged"):
        read_in_subprocess(Path("a.net"), lambda: exec(fault))


def test_a_corrupted_threshold_is_detected(tmp_path):
    layer = DETECTOR.graph["a"]
    modified_graph = DETECTOR.graph.replace_layer(replace(layer, neuron=Neuron(0x1ABCD)))
    netx.save(replace(DETECTOR, graph=modified_graph), path := tmp_path / "a.net")
    path.write_bytes(path.read_bytes().replace(b"\xcd\xab\x01\x00", b"\xce\xab\x01\x00"))
    with pytest.raises(InputError, match="damaged"):
        netx.load(path)


@pytest.mark.parametrize(
    ("name", "labels"),
    [("a.xml", VOC.replace(">9<", ">1e300<")), ("a.txt", "inf 0.5 0.5 0.1 0.1"), ("a.txt", "0 nan 0 0 0")],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_non_finite_box_labels_are_rejected(name, labels, tmp_path, command):
    (tmp_path / "test").mkdir()
    write_dat(tmp_path / "test/a.dat", generate_events(9), SENSOR)
    (tmp_path / "test" / name).write_text(labels)
    status, message = command("inspect", tmp_path)
    assert status == 2
    assert name in message


def test_a_constant_too_small_to_divide_by_is_rejected(tmp_path, command):
    (tmp_path / "a.toml").write_text((STORED / "profile-1.toml").read_text().replace("value = ", "value = 1e-300 #"))
    assert "value" in command("energy", STORED / "counts-1.npz", "--profile", tmp_path / "a.toml")[1]


def test_an_overlong_file_name_is_reported_as_missing(tmp_path):
    (tmp_path / "a.toml").write_text((STORED / "profile-1.toml").read_text().replace("jetson-orin-nano", "a" * 300))
    (tmp_path / "b.toml").write_text(f'base = "{"a" * 300}"')
    for operation in (
        lambda: api.energy(STORED / "counts-1.npz", tmp_path / "a.toml"),
        lambda: api.fit(tmp_path / "b.toml"),
    ):
        with pytest.raises(InputError, match="does not exist"):
            operation()


@pytest.mark.parametrize(
    ("old", "new"),
    [('"map50"', '"other"'), ('"weights":64', f'"weights":{1 << 62}'), ('"kernel":[4', f'"kernel":[{1 << 62}')],
)
def test_counts_with_an_invalid_description_are_rejected(old, new, tmp_path):
    arrays = dict(np.load(STORED / "counts-1.npz"))
    np.savez(tmp_path / "counts.npz", **arrays | {"description": arrays["description"].item().replace(old, new)})
    with pytest.raises(InputError, match=r"counts\.npz"):
        api.energy(tmp_path)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("optimizer/0/exp_avg", np.ones(1)),
        ("optimizer/0/other", np.ones(1)),
        ("optimizer/a", np.ones(1)),
        ("averaged/predictors.0.conv.bias", np.ones(3)),
    ],
)
def test_a_checkpoint_with_mismatched_tensors_does_not_resume(name, value, tmp_path):
    arrays = dict(np.load(STORED / "checkpoint-1.npz"))
    unfinished = json.dumps(json.loads(arrays["description"].item()) | {"step": 1})
    np.savez(tmp_path / "checkpoint.npz", **arrays | {"description": unfinished, name: value})
    with pytest.raises(InputError, match=r"does not fit|damaged"):
        api.train(STORED / "recipe-1.toml", tmp_path, STORED / "scenes")


def test_a_short_fuzzing_run_raises_only_sfod_errors():
    run = subprocess.run([sys.executable, "-m", "tests.support.fuzzing", "100"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert all(outcomes.keys() == {"read", "refused"} for outcomes in json.loads(run.stdout).values())
