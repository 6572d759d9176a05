"""Training, verification, evaluation and simulation of each hybrid network."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from sfod_lava import api, netx
from sfod_lava.errors import InputError
from sfod_lava.hybrid.modulation.tasks import PackedRecordings
from sfod_lava.hybrid.storage import create_seeded_hybrid, load_hybrid_checkpoint
from sfod_lava.training import trainer
from sfod_lava.training.recipe import RECIPE_DIRECTORY
from sfod_lava.training.stage import LossStage
from tests.support.hybrids import SMALL_HYBRIDS, write_video
from tests.support.notebook_runs import run_notebook


def load_small_recipe(name, *changes):
    return api.load_recipe(name, [*SMALL_HYBRIDS[name], *changes])


def read_predictions(directory):
    return json.loads((directory / "answers.json").read_text())


@pytest.fixture(scope="module")
def hybrid_results(tmp_path_factory):
    """The result of `api.run` for each recipe name, from the `hybrid` notebook."""
    return run_notebook("hybrid", OUT=tmp_path_factory.mktemp("hybrids"), CHANGES=SMALL_HYBRIDS)["results"]


@pytest.mark.parametrize("name", SMALL_HYBRIDS)
def test_run_verifies_spikes_and_estimates_spiking_and_host_energy(hybrid_results, name):
    result = hybrid_results[name]
    assert result.verification.passed
    assert not result.verification.silent_layers
    assert result.verification.against == (("model", "stock") if name in ("hsn", "hmn") else ("stock",))
    terms = result.energy.profiles["45nm-fp32"].terms
    assert terms["accumulates"].value > 0
    assert terms["head"].value > 0
    expected_window_us = {"hsn": 30_000 // 6, "hmn": api.load_recipe("hmn").encoder.window_us}.get(name)
    assert result.simulation.counts.description.window_us == expected_window_us
    predictions = read_predictions(result.network.parent)
    assert len(predictions) == result.simulation.counts.windows
    assert len({str([*entry.values()][-1]) for entry in predictions}) > 1
    assert ("Streaming mIoU" if name == "hsn" else "Accuracy") in result.report.read_text()


@pytest.mark.parametrize(("name", "min_accuracy"), [("hybrid-units", 0.7), ("hmn", 0.3), ("hrn", 0.6)])
def test_training_exceeds_a_minimum_accuracy(hybrid_results, name, min_accuracy):
    assert hybrid_results[name].evaluation.scores["accuracy"] > min_accuracy


def test_training_the_sensing_network_improves_tracking(tmp_path):
    recipe = load_small_recipe(
        "hsn",
        "channels=4",
        "head_channels=16",
        "scenes={train=60,test=6}",
        "ann={steps=120,batch_size=16,learning_rate=0.01}",
        "snn={steps=120,batch_size=8,learning_rate=0.01}",
    )
    untrained = create_seeded_hybrid(recipe)
    baseline = untrained.score_graph(untrained.build_graph(), untrained.read_data(None, "test"), "cpu").scores
    api.train(recipe, tmp_path)
    scores = api.evaluate(tmp_path).scores
    assert scores["miou_ann_offline"] > baseline["miou_ann_offline"] + 0.05
    assert scores["miou"] > baseline["miou"] + 0.05
    assert scores["miou"] > scores["miou_ann"] + 0.015  # the SNN compensates for part of the ANN's latency


@pytest.mark.parametrize("name", ["hybrid-units", "hsn", "hrn"])
def test_the_netx_file_reproduces_the_scores_of_the_run(hybrid_results, name, command):
    status, scores = command("evaluate", hybrid_results[name].network)
    assert status == 0
    assert hybrid_results[name].evaluation.scores.items() <= scores.items()


def test_per_window_gate_biases_close_neurons_and_reproduce_the_simulated_predictions(hybrid_results):
    result = hybrid_results["hmn"]
    model = load_hybrid_checkpoint(result.network.parent).model
    graph = netx.load(result.network).graph
    (batch,) = model.create_batches(graph, model.read_data(None, "test"), 256)
    predictions = batch.predict_windows("cpu")
    assert [entry["class"] for entry in read_predictions(result.network.parent)] == predictions
    assert predictions != batch._replace(modulation={}).predict_windows("cpu")
    output_spikes = model.record_spikes(batch)
    for layer, bias in batch.modulation.items():
        assert output_spikes[layer].any()
        assert not (output_spikes[layer].any(1) & (bias < 0)).any()
    scores = result.evaluation.scores
    assert scores["reuse_related"] > 2 * scores["reuse_unrelated"]


def test_a_changed_bias_fails_verification(hybrid_results):
    result = hybrid_results["hmn"]
    network = netx.load(result.network)
    layer = network.graph["output"]
    changed = replace(network, graph=network.graph.replace_layer(replace(layer, bias=layer.bias + 40)))
    verification = api.verify(changed, model=result.network.parent, backends=())
    assert verification.first_difference.layer == "output"


def test_modulation_baselines_receive_gradients_and_are_scored():
    model = create_seeded_hybrid(load_small_recipe("hmn", "baselines=true", "modulator.steps=2", "branch.steps=1"))
    rng = np.random.default_rng(0)
    data = PackedRecordings(rng.integers(256, size=(30, 4, 25), dtype=np.uint8), rng.integers(10, size=30))
    for stage in model.create_stages(data)[:: model.recipe.tasks // 2]:
        stage._compute_loss(*stage._load_batch(0)).backward()
        assert any(weight.grad is not None and weight.grad.any() for weight in stage.trainable_module.parameters())
    assert list(model.score_variants(data)["baselines"]) == ["ANN only", "SNN only", "random gates"]


def test_a_slower_profile_increases_the_latency(hybrid_results):
    fast, slow = (api.evaluate(hybrid_results["hsn"].network, profile=name).scores for name in ("tianjic", "truenorth"))
    assert 0 < fast["latency_seconds"] < slow["latency_seconds"]
    assert fast["miou_ann"] == slow["miou_ann"]
    assert fast["miou"] != slow["miou"]


@pytest.mark.parametrize("interrupted_step", [2, 4, 6])
def test_interrupted_training_resumes_to_the_same_weights(hybrid_results, tmp_path, monkeypatch, interrupted_step):
    training_step = LossStage.training_step

    def run_step_or_exit(stage, batch):
        if stage.checkpoint.step == interrupted_step:
            raise SystemExit
        return training_step(stage, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "SAVE_SECONDS", 0)
        patch.setattr(LossStage, "training_step", run_step_or_exit)
        api.train(load_small_recipe("hsn"), tmp_path)
    assert load_hybrid_checkpoint(tmp_path).step == interrupted_step
    api.train(load_small_recipe("hsn"), tmp_path)
    actual = load_hybrid_checkpoint(tmp_path).model.state_dict()
    expected = load_hybrid_checkpoint(hybrid_results["hsn"].network.parent).model.state_dict()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


def test_training_on_an_image_directory_rejects_different_data_afterwards(tmp_path):
    for split in ("Train", "test"):
        for name, grey_level in (("dark", 20), ("Light", 230)):
            (tmp_path / "data" / split / name).mkdir(parents=True)
            Image.new("RGB", (11, 7), (grey_level,) * 3).save(tmp_path / "data" / split / name / "a.PNG")
    with pytest.raises(InputError, match="set classes=2"):
        api.train(load_small_recipe("hybrid-units"), tmp_path / "run", tmp_path / "data")
    api.train(recipe := load_small_recipe("hybrid-units", "classes=2"), tmp_path / "run", tmp_path / "data")
    assert api.evaluate(tmp_path / "run", tmp_path / "data").scores == {"accuracy": 1}
    with pytest.raises(InputError, match="give a data set"):
        api.evaluate(tmp_path / "run")
    Image.new("L", (8, 8), 90).save(tmp_path / "data/Train/dark/b.png")
    with pytest.raises(InputError, match="other data"):
        api.train(recipe, tmp_path / "run", tmp_path / "data")


def test_commands_reject_mismatched_network_types_and_options(hybrid_results, finished_run, command):
    hybrid = hybrid_results["hsn"].network
    detector = finished_run.network
    for arguments, expected_message in (
        (("train", "hsn", "--out", detector.parent), "detector's or a classifier's training"),
        (("train", "hrn", "--out", hybrid.parent), "another recipe"),
        (("verify", hybrid, "--model", detector.parent), "other layers"),
        (("verify", detector, "--model", hybrid.parent), "other layers"),
        (("evaluate", detector), "only a hybrid network has"),
        (("evaluate", hybrid, "--profile", "45nm-fp32"), "no processor"),
        (("simulate", hybrid, "--video", "a.mp4", "--out", hybrid.parent), "takes no video"),
        (("run", "hsn", "--set", "profile=speck", "--out", hybrid.parent / "new"), "states no timing"),
        (("run", "hrn", "--set", "steps=8", "--set", "scenes.test=1", "--out", hybrid.parent / "new"), "than 8 steps"),
        (("fit", RECIPE_DIRECTORY / "hsn.toml"), "hybrid network's recipe"),
        (("train", "hsn", "--set", "hybrid=other", "--out", hybrid.parent), "no hybrid network 'other'"),
    ):
        status, message = command(*arguments)
        assert status == 2
        assert expected_message in message
    assert not (hybrid.parent / "new").exists()


def test_a_model_with_another_host_fails_verification(hybrid_results):
    with pytest.raises(InputError, match="another host"):
        api.verify(
            hybrid_results["hybrid-units"].network, model=create_seeded_hybrid(load_small_recipe("hybrid-units"))
        )


def test_a_video_with_only_its_first_box_is_tracked_in_source_coordinates(hybrid_results, tmp_path, command):
    video = write_video(tmp_path)
    network = hybrid_results["hsn"].network
    assert command("evaluate", network, "--backend", "cpu", video)[1]["samples"] == 34
    video.with_suffix(".txt").write_text("20,40,40,40")
    assert "only a first box" in command("evaluate", network, video)[1]
    assert command("simulate", network, "--out", tmp_path, video)[0] == 0
    predictions = read_predictions(tmp_path)
    assert [entry["time_us"] for entry in predictions] == list(range(30_000, 200_000, 5000))
    assert predictions[0]["clip"] == "square.avi"
    assert np.median([entry["xywh"][2] for entry in predictions]) > 20


@pytest.mark.parametrize("name", ["hybrid-units-paper", "hsn-paper", "hmn-paper", "hmn-binned", "hrn-paper"])
def test_the_larger_recipes_build(name):
    model = create_seeded_hybrid(api.load_recipe(name))
    weights = [layer.synapse.weight for layer in model.build_graph().layers]
    assert model.compute_host_cost().macs > 0
    if name == "hmn-paper":
        assert [weight.shape for weight in weights] == [(512, 2312), (512, 512), (10, 512)]
    if name == "hsn-paper":
        assert len(weights) == 22 + 2  # ResNet-22 and its two shortcuts
        assert model.host.frames.shape == (512, 16, 24)
