"""Checking a network against a budget of cores, and scaling a recipe to one."""

import pytest

from sfod_lava import api, cli
from sfod_lava.errors import InputError
from sfod_lava.events.generated import generate_dataset
from sfod_lava.models import scaling
from sfod_lava.models.presets import PRESETS

SMALL_CHAIN = [
    "model.chain=[[8,2],[16,2],[16,1],[32,2]]",
    "model.branches=[[[32,1]],[[32,2]]]",
]


@pytest.mark.parametrize(("name", "budget"), [("sfod-chain", 40), ("sfod-nano", 64), ("nmnist", 12)])
def test_a_fitted_recipe_uses_most_of_the_budget_and_loads_unchanged(name, budget, tmp_path):
    path = tmp_path / "fitted.toml"
    result = api.fit_recipe(name, path, cores=budget)
    assert 0.8 * budget <= result.fit.cores <= budget
    assert api.load_recipe(path) == result.recipe
    assert api.fit(path) == result.fit
    assert not result.fit.broken


def test_recordings_and_a_preset_give_a_trained_network_within_the_budget(command, tmp_path):
    data = tmp_path / "data"
    generate_dataset(data, {"train": 2, "test": 1}, api.Size(346, 260), seed=0)
    path = tmp_path / "fitted.toml"
    status, result = command("fit", "sfod-chain", "--cores", 12, "--data", data, "-o", path)
    assert (status, result["fits"], result["sensor"]) == (0, True, "346x260")
    recipe = api.load_recipe(path, ["training.epochs=1"])
    assert list(recipe.model.classes) == api.inspect(data)["classes"]
    assert recipe.training.optimizer == api.load_recipe("chain").training.optimizer
    trained = api.train(recipe, tmp_path / "run", data)
    network = api.export(trained.checkpoint, tmp_path / "network.net")
    assert api.fit(network).cores == api.fit(tmp_path / "run").cores == result["cores"]
    assert api.fit(tmp_path / "run", changes=["model.encoder={width=346,height=260}"]).cores > result["cores"]


def test_the_search_keeps_overridden_keys_and_the_sensors_aspect_ratio():
    changes = [*SMALL_CHAIN, "model.encoder.steps=3"]
    result = api.fit_recipe("sfod-chain", changes=changes, cores=20, sensor=api.Size(1280, 720))
    model = result.recipe.model
    assert model.chain == api.load_recipe("sfod-chain", changes).model.chain
    assert model.encoder.steps == 3
    assert model.encoder.width / model.encoder.height == pytest.approx(1280 / 720, rel=0.05)


def test_dependencies_of_the_unscaled_network_are_removed_with_a_note():
    result = api.fit_recipe("cars-nano", cores=70)
    training = result.recipe.training
    assert (training.start_from, training.teacher, training.epochs) == (None, None, 20)
    assert len(result.notes) == 2


@pytest.mark.parametrize("budget", [100, 12])
def test_each_suggested_change_meets_the_budget(budget):
    result = api.check_budget("sfod-chain", cores=budget)
    assert not result.fits
    assert result.suggestions
    for suggestion in result.suggestions:
        assert api.fit("sfod-chain", changes=suggestion.changes).cores == suggestion.cores <= budget


def test_the_text_output_says_that_a_large_network_does_not_fit(capfd):
    assert cli.main(["fit", "sfod-chain", "--set", "model.encoder={width=346,height=260}"]) == 0
    text = " ".join(capfd.readouterr().out.split())
    assert "fits no: " in text
    assert "runs only on " in text
    assert "Costliest layers Layer Cores Relay cores Of all cores backbone.layer" in text
    assert "the smallest change that fits" in text


@pytest.mark.parametrize("factor", [0.1, 0.5, 1.5, 3])
def test_scaling_the_depth_keeps_the_strides_and_equal_branches(factor):
    values = scaling.scale_depth(PRESETS["sfod-chain"].model_dump(mode="json"), factor)
    assert [stride for _, stride in values["chain"] if stride > 1] == [2] * 4
    assert len(values["branches"][0]) == len(values["branches"][1])
    assert (scaling.count_layers(values) > 10) == (factor > 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cores": 2}, "no size of sfod-chain fits 2 cores"),
        ({"cores": 0}, "cores is 0"),
        ({"cores": 64, "chips": 1}, "give chips or cores"),
        ({"output": "fitted.net"}, "must end in .toml"),
    ],
)
def test_an_invalid_budget_or_output_is_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        api.fit_recipe("sfod-chain", **arguments)


def test_an_existing_recipe_is_not_replaced(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text("seed = 1")
    with pytest.raises(InputError, match="--overwrite"):
        api.fit_recipe("sfod-chain", path, changes=SMALL_CHAIN, cores=10)
    assert path.read_text() == "seed = 1"
