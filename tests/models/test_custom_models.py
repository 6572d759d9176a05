"""A user's backbone, head or model trains, evaluates, exports and runs as a detector."""

import pkgutil

import numpy as np
import pytest
import torch

from sfod_lava import api
from sfod_lava.api.exporting import load_model
from sfod_lava.errors import InputError, SfodError
from sfod_lava.events.generated import generate_windows
from sfod_lava.models.untrained import create_untrained_model
from sfod_lava.training.batches import convert_to_spike_tensor
from sfod_lava.training.checkpoint import Checkpoint
from sfod_lava.training.recipe import load_recipe
from sfod_lava.training.transfer import attach_module, create_initial_model
from tests.support import custom_modules
from tests.support.chains import SMALL_CHAIN

BACKBONE = "model.backbone=tests.support.custom_modules:Backbone"
HEAD = "model.head=tests.support.custom_modules:Head"


def load_small_recipe(*changes):
    return load_recipe("sfod-chain", [*SMALL_CHAIN, "training.loader_processes=0", *changes])


@pytest.mark.parametrize("changes", [[BACKBONE, HEAD], [HEAD]], ids=["backbone and head", "head"])
def test_named_modules_train_and_their_checkpoint_imports_nothing(changes, scenes, tmp_path, monkeypatch):
    checkpoint = api.train(load_small_recipe(*changes), tmp_path, scenes).checkpoint
    resolve_name = pkgutil.resolve_name
    monkeypatch.setattr(pkgutil, "resolve_name", lambda name: 1 / 0 if "custom" in name else resolve_name(name))
    network = api.export(checkpoint, tmp_path / "a.net")
    assert [level.source for level in network.head_levels] == ["head.towers.0", "head.towers.1"]
    assert "map50" in api.evaluate(tmp_path / "a.net", scenes).scores
    result = api.verify(tmp_path / "a.net", scenes, checkpoint, backends=("stock",) if BACKBONE in changes else ())
    assert (result.mismatches, result.silent_layers) == (0, ())


def test_checkpoint_with_an_untraced_import_path_is_rejected(tmp_path):
    recipe = load_small_recipe(BACKBONE)
    untraced = recipe.model_copy(update={"model": recipe.model.model_copy(update={"topology": None})})
    Checkpoint(untraced, create_initial_model(recipe), "data", "digest").save_file(tmp_path / "checkpoint.npz")
    with pytest.raises(InputError, match="has not been traced"):
        Checkpoint.load_file(tmp_path)


def test_module_keeps_its_initial_weights_and_receives_the_trained_ones(scenes, tmp_path):
    module = custom_modules.Backbone()
    recipe = load_small_recipe()
    initial_weight = module.stem.synapse.weight.detach().clone()
    initial_model = create_initial_model(attach_module(recipe, module), module=module)
    assert initial_model.circuit.get_block("backbone.stem").synapse.weight.equal(initial_weight)
    model, _ = load_model(api.train(recipe, tmp_path, scenes, model=module).checkpoint)
    assert not module.stem.synapse.weight.equal(initial_weight)
    windows = generate_windows(recipe.model.encoder, 2)
    actual = module.eval()(convert_to_spike_tensor(windows).float())[1].detach().permute(0, 4, 1, 2, 3)
    assert actual.any()
    np.testing.assert_array_equal(actual, model.record_spikes(windows)["backbone.down"])


def test_model_argument_overrides_the_architecture_of_the_recipe(scenes, tmp_path):
    model = create_untrained_model(load_small_recipe("model.branches=[[], [[4, 2]]]").model)
    checkpoint = Checkpoint.load_file(api.train(load_small_recipe(), tmp_path, scenes, model=model).checkpoint)
    assert checkpoint.recipe.model == model.architecture
    torch.testing.assert_close(model.state_dict(), checkpoint.model.state_dict())


@pytest.mark.parametrize(
    ("import_path", "message"),
    [
        ("tests.support.custom_modules.Backbone", "package.module:Class"),
        ("tests.support.custom_modules:Missing", "cannot import"),
        ("builtins:dict", "must return a torch.nn.Module"),
        ("torch.nn:Linear", "cannot call"),
        ("torch.nn:Identity", "returns its input"),
        ("tests.support.custom_modules:SharedWeights", "'backbone.residual' is called twice"),
        ("tests.support.custom_modules:Scaled", "mul .* cannot be lowered"),
        ("tests.support.custom_modules:create_stock_backbone", "stock SLAYER block"),
        ("tests.support.custom_modules:create_single_level_backbone", "head's 1 levels"),
        ("tests.support.custom_modules:create_two_channel_backbone", r"fails on .* \(1, 4, 48, 64, 4\)"),
    ],
)
def test_unusable_backbone_is_rejected_with_the_cause(import_path, message):
    with pytest.raises(SfodError, match=message):
        load_small_recipe(f"model.backbone={import_path}")
