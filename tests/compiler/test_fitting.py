"""Core mapping, and the `fit` command."""

import pytest

from sfod_lava import api, netx
from sfod_lava.compiler.fitting import fit_structure
from sfod_lava.compiler.structure import compute_structure
from sfod_lava.energy import load_profile
from sfod_lava.errors import InputError
from sfod_lava.training.recipe import RECIPE_DIRECTORY
from tests.support.graphs import build_pilotnet, build_zero_weight_chain

YOLO_KP = [  # the (channels, kernel, stride) of each convolution
    (16, 3, 2),
    (32, 3, 2),
    (64, 3, 2),
    (128, 3, 2),
    (256, 3, 1),
    (256, 3, 2),
    (512, 3, 1),
    (256, 1, 1),
    (512, 3, 1),
    (48, 1, 1),
]
GRAPHS_BY_CORE_COUNT = {
    574: lambda: build_zero_weight_chain(
        (3, 448, 448), [(channels, kernel, (stride, stride), kernel // 2) for channels, kernel, stride in YOLO_KP]
    ),
    74: lambda: build_pilotnet(input_neurons=True),
    61: lambda: build_pilotnet(input_neurons=False),
}


def fit_on_loihi2(graph):
    return fit_structure(compute_structure(graph), load_profile("loihi2").limits)


@pytest.mark.parametrize("cores", GRAPHS_BY_CORE_COUNT)
def test_one_rule_gives_the_core_counts_of_intels_compiler(cores):
    fit = fit_on_loihi2(GRAPHS_BY_CORE_COUNT[cores]())
    assert fit.cores == pytest.approx(cores, rel=0.15)
    assert not fit.broken
    assert not fit.unproven


def test_sfod_nano_fits_one_loihi2_before_training(command):
    status, fit = command("fit", "sfod-nano")
    assert (status, fit["chips"], fit["runs"]) == (0, 1, True)
    assert fit["cores"] == sum(layer["cores"] + layer["relay_cores"] for layer in fit["layers"])
    assert {"fusion.tap3.upsample", "backbone.pool"} <= {finding["layer"] for finding in fit["unproven"]}


def test_a_recipe_fits_as_its_trained_network_does(small_recipe, finished_run):
    assert api.fit(small_recipe) == api.fit(finished_run.network) == finished_run.energy.profiles["loihi2"].fit


@pytest.mark.parametrize(
    ("profile", "layer", "limit"),
    [
        ("truenorth", "backbone.block1.layer1.conv", "fan-in"),
        ("truenorth", "backbone.stem", "weight bits"),
        ("truenorth", "fusion.tap1.squeeze", "delay"),
        ("odin", "(network)", "cores"),
        ("odin", "(network)", "state bits"),
        ("speck", "backbone.stem", "neuron model"),
        ("speck", "backbone.pool", "destinations"),
        ("speck", "(network)", "input size"),
        ("loihi1", "fusion.tap3.upsample", "fan-in"),
    ],
)
def test_a_violated_limit_is_named_with_its_layer(profile, layer, limit):
    fit = api.fit("sfod-r", profile)
    assert (layer, limit) in {(finding.layer, finding.limit) for finding in fit.broken}
    assert fit.verdict.startswith("cannot run")
    assert limit in fit.verdict


def test_a_tile_reads_no_more_inputs_than_a_core_has():
    graph = build_zero_weight_chain((32, 24, 32), [(8, 3, (1, 1), 1)])
    _, height, width = fit_structure(compute_structure(graph), load_profile("loihi1").limits).layers[1].tile
    assert 2_048 < 32 * (height + 2) * (width + 2) <= 4_096


def test_a_recipe_object_and_a_graph_fit_like_their_network():
    expected = api.fit("cars-nano")
    assert api.fit(netx.load("cars-nano").graph) == expected
    assert api.fit(api.load_recipe("cars-nano")).layers == expected.layers


def test_a_shipped_recipe_fits_by_name(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pedro").mkdir()  # a data set of that name does not hide the recipe
    status, result = command("fit", "pedro")
    assert status == 0
    assert result["cores"] == api.fit(RECIPE_DIRECTORY / "pedro.toml").cores


@pytest.mark.parametrize(
    ("network", "message"),
    [("hsn", "hybrid network's recipe"), ("x" * 5000, "does not exist"), (list(range(5000)), "got a list")],
    ids=["hybrid recipe", "long name", "wrong type"],
)
def test_an_argument_that_cannot_be_fitted_is_rejected_with_its_cause(network, message):
    with pytest.raises(InputError, match=message):
        api.fit(network)


@pytest.mark.parametrize(
    "arguments", ["simulate pedro a.dat --out a", "evaluate pedro .", "verify pedro", "export pedro -o a.net"]
)
def test_commands_that_need_weights_identify_a_recipe(arguments, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, message = command(*arguments.split())
    assert status == 2
    assert "pedro names a recipe" in message


def test_a_profile_without_limits_is_rejected(command):
    status, message = command("fit", "sfod-nano", "--profile", "a40")
    assert status == 2
    assert "loihi2" in message
