"""`stored/` has a file of each kind and format version. They are never rewritten: a new version adds new files.

`scenes/` is the generated data of the stored detector.
"""

import hashlib
import json
import shutil

import h5py
import numpy as np
import pytest

from sfod_lava import api, netx
from sfod_lava.energy import counts, profiles
from sfod_lava.engines import create_engine
from sfod_lava.files.hdf5 import flatten_tree
from sfod_lava.netx import schema
from sfod_lava.training import checkpoint, recipe
from tests.support.fuzzing import STORED

EXPECTED = json.loads((STORED / "expected.json").read_text())
FORMAT_MODULES = {"network": schema, "checkpoint": checkpoint, "counts": counts, "recipe": recipe, "profile": profiles}


def compute_spike_digest(network):
    """Return the count and the digest of all layers' spikes, on input that depends on no random generator."""
    graph = network.graph
    shape = (2, graph.steps, *graph.input.shape)
    noise = np.frombuffer(hashlib.shake_128(b"input").digest(int(np.prod(shape))), np.uint8).reshape(shape)
    thresholds = np.reshape([20, 110], (2, 1, 1, 1, 1))  # one sparse window and one dense window
    layer_names = [layer.name for layer in graph.layers]
    layer_spikes = create_engine(graph).run((noise < thresholds).astype(np.uint8), record=layer_names).spikes
    spikes = np.concatenate([layer_spikes[name].ravel() for name in layer_names]).astype(np.uint8)
    return [int(spikes.sum()), hashlib.sha256(spikes).hexdigest()[:16]]


def estimate_joules(counts_path, rate=None):
    return api.energy(counts_path, [STORED / "profile-1.toml"], rate).profiles["profile-1"].joules_per_window


@pytest.mark.parametrize("kind", FORMAT_MODULES)
def test_every_format_version_has_a_stored_file(kind):
    versions = {path.stem for path in STORED.glob(f"{kind}-*")}
    assert versions == {f"{kind}-{version + 1}" for version in range(FORMAT_MODULES[kind].FORMAT_VERSION)}


@pytest.mark.parametrize("kind", ["", "hybrid-"])
def test_networks_and_checkpoints_give_the_same_spikes_and_recipes_the_same_settings(kind, tmp_path):
    checkpoint_path = STORED / f"{kind}checkpoint-1.npz"
    for network in (netx.load(STORED / f"{kind}network-1.net"), api.export(checkpoint_path, tmp_path / "a.net")):
        assert compute_spike_digest(network) == EXPECTED[f"{kind}spikes"]
    with checkpoint.open_checkpoint(checkpoint_path) as (description, _):
        recipe = api.load_recipe(STORED / f"{kind}recipe-1.toml")
        if not kind:
            recipe = recipe.resolve_window(None)  # as training on box files does, before it stores the recipe
        assert flatten_tree(recipe.model_dump(mode="json")).items() >= flatten_tree(description.recipe).items()
        assert type(recipe).model_validate(description.recipe) == recipe  # keys added since then take their defaults


def test_the_head_and_the_host_give_the_same_scores(tmp_path):
    shutil.copy(STORED / "checkpoint-1.npz", tmp_path / "checkpoint.npz")
    resumed = api.train(STORED / "recipe-1.toml", tmp_path, STORED / "scenes")
    assert not resumed.metrics, "nothing was left to train"
    scores = api.evaluate(STORED / "network-1.net", resumed.data, protocol="all").scores
    assert {name: scores[name] for name in EXPECTED["scores"]} == pytest.approx(EXPECTED["scores"], abs=1e-3)
    accuracy = api.evaluate(STORED / "hybrid-network-1.net").scores["accuracy"]
    assert accuracy == pytest.approx(EXPECTED["accuracy"], abs=0.02)


def test_counts_and_a_profile_give_the_same_joules(tmp_path):
    assert estimate_joules(STORED / "counts-1.npz", "max") == pytest.approx(EXPECTED["joules"], rel=1e-9, abs=0)
    api.save_report(api.energy(STORED / "counts-1.npz"), tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count("data:image/png") == 3


def test_version_2_counts_give_the_same_joules_at_both_rates():
    assert estimate_joules(STORED / "counts-2.npz") == pytest.approx(EXPECTED["counts-2"]["sensor"], rel=1e-9, abs=0)
    assert estimate_joules(STORED / "counts-2.npz", "max") == pytest.approx(
        EXPECTED["counts-2"]["max"], rel=1e-9, abs=0
    )


def test_version_3_counts_keep_their_curves(tmp_path):
    api.save_report(api.energy(STORED / "counts-3.npz", "loihi2"), tmp_path / "report.html")
    for title in ("Training loss", "Validation score", "Precision at IoU 0.5"):
        assert title in (tmp_path / "report.html").read_text()


def test_version_1_counts_take_the_sensors_rate_from_their_detections(tmp_path):
    shutil.copy(STORED / "counts-1.npz", tmp_path / "counts.npz")
    assert api.energy(tmp_path, "loihi2").rate.source == "unknown"
    (tmp_path / "detections.jsonl").write_text('{"recording": "a.dat", "start_us": 7, "end_us": 40007, "boxes": []}\n')
    assert api.energy(tmp_path, "loihi2").profiles["loihi2"].terms["static power"].value == pytest.approx(0.232 * 0.04)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("network-1.net", ["inspect"]),
        ("checkpoint-1.npz", ["export", "-o", "a.net"]),
        ("counts-1.npz", ["energy"]),
        ("recipe-1.toml", ["fit"]),
        ("profile-1.toml", ["fit", "sfod-nano", "--profile"]),
    ],
)
def test_a_newer_format_version_is_rejected_with_its_number(name, arguments, tmp_path, command):
    path = shutil.copy(STORED / name, tmp_path / name)
    if path.suffix == ".net":
        with h5py.File(path, "r+") as file:
            file["sfod_lava/version"][()] = 99
    elif path.suffix == ".npz":
        np.savez(path, version=99)
    else:
        path.write_text(path.read_text().replace("version = 1", "version = 99\nnew_key = 1"))
    status, message = command(*arguments, path)
    assert status == 2
    assert f"{path} has format version 99" in message
    assert "upgrade" in message


def test_a_released_checkpoint_keeps_nearest_neighbour_on_its_training_sensor(tmp_path):
    arrays = dict(np.load(STORED / "checkpoint-1.npz"))
    description = json.loads(str(arrays["description"]))
    description["recipe"]["sensor"] = [96, 64]
    np.savez(tmp_path / "checkpoint.npz", **arrays | {"description": json.dumps(description)})
    encoder = api.export(tmp_path / "checkpoint.npz", tmp_path / "network.net").encoder
    assert encoder.select_resize((96, 64)) == "nearest"
    assert encoder.select_resize((192, 128)) == "area"
