"""Starting from an exported network or a checkpoint, freezing, and continuing a finished training."""

import shutil

import numpy as np
import pytest
import torch

from sfod_lava import api, netx
from sfod_lava.errors import InputError
from sfod_lava.events.generated import generate_windows
from sfod_lava.models.untrained import create_untrained_model
from sfod_lava.training.batches import convert_to_spike_tensor
from sfod_lava.training.checkpoint import Checkpoint
from sfod_lava.training.recipe import load_recipe
from sfod_lava.training.transfer import create_initial_model
from tests.support.chains import SMALL_CHAIN


def load_small_recipe(start, *changes):
    return load_recipe("chain", [*SMALL_CHAIN, f"training.start_from={start}", *changes])


def list_integers(graph):
    return {layer.name: (layer.neuron, layer.bias.tolist(), layer.synapse.weight.tobytes()) for layer in graph.layers}


@pytest.fixture(scope="module")
def source_run(scenes, tmp_path_factory):
    """A directory with a checkpoint and its export, `network.net`."""
    directory = tmp_path_factory.mktemp("source")
    api.export(api.train(load_small_recipe("false"), directory, scenes).checkpoint, directory / "network.net")
    return directory


@pytest.mark.parametrize("name", ["cars-nano", "ncars"])
def test_shipped_network_unfolds_to_the_same_integers(name):
    expected = netx.load(name)
    model = create_initial_model(
        load_recipe(name, [f"training.start_from={name}", f"model.classes={list(expected.classes)}"])
    )
    assert list_integers(model.export_network().graph) == list_integers(expected.graph)


@pytest.mark.parametrize("decoding", ["rate", "count", "membrane", "learnable"])
def test_unfolded_model_gives_the_same_outputs_in_both_modes(decoding, tmp_path):
    recipe = load_small_recipe(tmp_path / "source.net", f"model.decoding={decoding}")
    source = create_untrained_model(recipe.model, seed=1)
    api.export(source.export_network(), tmp_path / "source.net")
    model = create_initial_model(recipe)
    spikes = convert_to_spike_tensor(generate_windows(recipe.model.encoder, 4, recipe.seed))
    expected = source(spikes)
    assert expected[0].std(0).mean() > 0.01
    torch.testing.assert_close(model.eval()(spikes), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(model.train()(spikes), expected, atol=1e-2, rtol=0)


@pytest.mark.parametrize("file_name", ["network.net", "checkpoint.npz"])
def test_new_classes_and_input_size_keep_the_layers_and_the_remaining_rows(file_name, source_run):
    changes = ["model.classes=['dog', 'Pedestrian', 'cat']", "model.encoder={width=96, height=64}"]
    actual = create_initial_model(load_small_recipe(source_run / file_name, *changes)).export_network()
    expected = netx.load(source_run / "network.net")
    assert list_integers(actual.graph) == list_integers(expected.graph)
    for actual_level, expected_level in zip(actual.head_levels, expected.head_levels, strict=True):
        actual_rows = actual_level.weight.reshape(4, 7, -1)
        expected_rows = expected_level.weight.reshape(4, 6, -1)
        np.testing.assert_array_equal(actual_rows[:, [0, 1, 2, 3, 5]], expected_rows[:, [0, 1, 2, 3, 5]])
        assert not np.allclose(actual_rows[:, 4], expected_rows[:, 4])
        np.testing.assert_allclose(actual_level.bias.reshape(4, 7)[:, [4, 6]], np.log(0.01 / 0.99), rtol=1e-5)


@pytest.mark.parametrize("chain", ["[[4, 2], [8, 2], [8, 2]]", "[[4, 2], [8, 2], [8, 2], [6, 2]]"])
@pytest.mark.parametrize("file_name", ["network.net", "checkpoint.npz"])
def test_another_backbone_is_rejected(file_name, chain, source_run):
    with pytest.raises(InputError, match="another backbone"):
        create_initial_model(load_small_recipe(source_run / file_name, f"model.chain={chain}"))


def test_freeze_keeps_the_backbones_integers_and_trains_the_rest(source_run, scenes, tmp_path):
    recipe = load_small_recipe(source_run / "network.net", "training={freeze=true, average=0.5}")
    actual = list_integers(api.export(api.train(recipe, tmp_path, scenes).checkpoint, tmp_path / "a.net").graph)
    expected = list_integers(netx.load(source_run / "network.net").graph)
    assert {name for name in actual if actual[name] != expected[name]} == {"branch1.layer1", "branch2.layer1"}


def test_shipped_name_is_loaded_instead_of_trained(scenes, tmp_path):
    changes = ["training={start_from='cars-nano', teacher=false, epochs=1, batch_size=12, freeze=true, average=0}"]
    recipe = load_recipe("cars-nano", [*changes, "model.encoder={width=96, height=64}"])
    network = api.export(api.train(recipe, tmp_path, scenes).checkpoint, tmp_path / "a.net")
    assert list_integers(network.graph)["backbone.stem"] == list_integers(netx.load("cars-nano").graph)["backbone.stem"]


def test_more_epochs_continue_a_finished_training_and_fewer_are_rejected(source_run, scenes, tmp_path):
    directory = shutil.copytree(source_run, tmp_path / "run")
    previous = Checkpoint.load_file(directory)
    result = api.train(load_small_recipe("false", "training.epochs=4"), directory, scenes)
    assert result.steps == 2 * previous.step
    assert list(result.validation) == [1, 2, 3, 4]
    with pytest.raises(InputError, match=r"differs in training\.epochs"):
        api.train(load_small_recipe("false"), directory, scenes)
