"""The chain of convolutions, and its distillation from a pretrained teacher."""

import sys

import pytest
import timm
import torch

from sfod_lava import api
from sfod_lava.errors import InputError
from sfod_lava.models.presets import PRESETS
from sfod_lava.models.untrained import create_untrained_model
from sfod_lava.training import trainer
from sfod_lava.training.batches import RecordingBatches
from sfod_lava.training.checkpoint import Checkpoint
from sfod_lava.training.recipe import load_recipe
from sfod_lava.training.transfer import create_initial_model
from tests.support.chains import SMALL_CHAIN

SMALL_TEACHER = [*SMALL_CHAIN, "model.backbone=timm/test_resnet"]


@pytest.fixture(scope="module")
def mock_timm_hub():
    """Replace the download by seeded weights. Yield the `pretrained` argument of each call to timm."""
    create_model = timm.create_model
    calls = []

    def create_seeded_model(name, pretrained=False, **options):
        calls.append(pretrained)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(pretrained)
            return create_model(name, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm, "create_model", create_seeded_model)
        yield calls


@pytest.fixture(scope="module")
def teacher(mock_timm_hub, scenes, tmp_path_factory):
    return api.train(
        load_recipe("street-teacher", SMALL_TEACHER), tmp_path_factory.mktemp("teacher"), scenes
    ).checkpoint


def test_preset_fits_one_loihi2_with_known_shapes_and_no_relays():
    fit = api.fit("sfod-chain")
    assert (fit.chips, fit.broken, fit.unproven) == (1, [], [])
    assert not any(layer.relay_cores for layer in fit.layers)
    assert load_recipe("street-chain").model.chain == PRESETS["sfod-chain"].chain


@pytest.mark.parametrize("branches", ["[[[8, 1]], [[12, 2]]]", "[[], [[12, 2], [8, 1]]]"])
def test_small_chain_gives_the_same_spikes_in_slayer_on_cpu_and_on_stock(branches):
    model = create_untrained_model(load_recipe("sfod-chain", [*SMALL_CHAIN, f"model.branches={branches}"]).model)
    result = api.verify(model.export_network(), model=model, windows=3)
    assert (result.mismatches, result.silent_layers, result.layer_by_layer) == (0, (), False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.branches=[[]]", "head's 1 levels"),
        ("model.pyramid=[8, 8]", "not a pyramid"),
        ("model.chain=[]", "branches need a chain"),
        ("model.backbone=timm/resnet18", "set neurons = 'relu'"),
        ("model.backbone=timm/hf-hub:user/model", "backbone must be"),
    ],
)
def test_invalid_architecture_is_rejected(change, message):
    with pytest.raises(InputError, match=message):
        load_recipe("sfod-chain", [change])


def test_a_teacher_without_the_timm_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"pip install '\.\[timm\]'"):
        create_initial_model(load_recipe("street-teacher", SMALL_TEACHER))


def test_first_filter_is_the_pretrained_grey_filter_signed_by_polarity(mock_timm_hub):
    body = create_initial_model(load_recipe("street-teacher", SMALL_TEACHER)).circuit.body
    pretrained = timm.create_model("test_resnet", pretrained=True)
    grey = pretrained.conv1[0].weight.sum(1) / 8**0.5
    torch.testing.assert_close(body.conv1[0].weight, torch.stack([-grey, grey] * 8, 1))
    torch.testing.assert_close(body.layer4.state_dict(), pretrained.layer4.state_dict())


def test_teacher_evaluates_without_a_download_and_is_not_exported(teacher, mock_timm_hub, scenes, tmp_path):
    mock_timm_hub.clear()
    assert "map50" in api.evaluate(teacher, scenes).scores
    assert set(mock_timm_hub) == {False}
    with pytest.raises(InputError, match="no integers"):
        api.export(teacher, tmp_path / "teacher.net")


def test_feature_distillation_resumes_to_the_same_weights(teacher, scenes, tmp_path, monkeypatch):
    changes = [*SMALL_CHAIN, f"training.teacher={teacher}", "training.start_from=false"]
    recipe = load_recipe("street-chain-distilled", changes)
    expected = Checkpoint.load_file(api.train(recipe, tmp_path / "uninterrupted", scenes).checkpoint)
    get_batch = RecordingBatches.__getitem__
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(trainer, "SAVE_SECONDS", 0)
        patch.setattr(
            RecordingBatches, "__getitem__", lambda batches, step: 1 / 0 if step == 4 else get_batch(batches, step)
        )
        api.train(recipe, tmp_path / "resumed", scenes)
    assert 0 < Checkpoint.load_file(tmp_path / "resumed").step < expected.step
    actual = Checkpoint.load_file(api.train(recipe, tmp_path / "resumed", scenes).checkpoint)
    assert [bool(values.any()) for values in actual.adapters.values()] == [True] * 4
    torch.testing.assert_close(actual.adapters, expected.adapters, rtol=0, atol=0)
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)


def test_one_call_trains_a_shared_teacher_once_and_then_its_dependents(mock_timm_hub, scenes, tmp_path):
    def write_recipe(name, *lines):
        text = "\n".join([f'base = "street-{name}"', *SMALL_CHAIN[:-1], "training.batch_size = 12", *lines])
        path = tmp_path / f"small-{name}.toml"
        path.write_text(f"{text}\ntraining.epochs = 1")
        return path

    teacher_line = 'training.teacher = "small-teacher.toml"'
    write_recipe("teacher", 'model.backbone = "timm/test_resnet"')
    write_recipe("chain-relu", teacher_line)
    recipe = write_recipe("chain-distilled", teacher_line, 'training.start_from = "small-chain-relu.toml"')
    api.train(recipe, tmp_path / "run", scenes)
    directories = {path.parent.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("checkpoint.npz")}
    assert directories == {"run", "run/small-teacher", "run/small-chain-relu"}


def test_recipe_that_depends_on_itself_is_rejected(scenes, tmp_path):
    (tmp_path / "loop.toml").write_text(
        "\n".join(['base = "sfod-chain"', *SMALL_CHAIN[:-1], 'training.teacher = "loop.toml"'])
    )
    with pytest.raises(InputError, match="depends on itself"):
        api.train(tmp_path / "loop.toml", tmp_path / "run", scenes)
