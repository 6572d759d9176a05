"""The `sweep` command."""

from pathlib import Path

import pytest

from sfod_lava import api
from sfod_lava.errors import InputError
from sfod_lava.events.generated import generate_dataset
from sfod_lava.report.sweep_results import SweepPoint, find_pareto_front

SMALL_CHAIN = [
    "model={chain=[[4,2],[8,2]],branches=[[],[]],encoder={width=32,height=24}}",
    "training={epochs=1,batch_size=4}",
]


def test_a_sweep_needs_no_test_split_and_extends_without_retraining(command, tmp_path):
    data = tmp_path / "data"
    generate_dataset(data, {"train": 2, "val": 1}, api.Size(128, 96), seed=0)
    overrides = [argument for change in SMALL_CHAIN for argument in ("--set", change)]
    arguments = ["sweep", "chain", "--data", data, "--out", tmp_path / "sweep", "--rate", 25, *overrides]
    status, first = command(*arguments, "--vary", "width=1")
    assert status == 0
    checkpoint = Path(first["best"]) / "checkpoint.npz"
    modification_time = checkpoint.stat().st_mtime_ns

    status, second = command(*arguments, "--vary", "width=1.0,4")
    assert status == 0
    assert checkpoint.stat().st_mtime_ns == modification_time
    narrow, wide = second["points"]
    assert narrow == first["points"][0]
    assert narrow["windows_per_second"] == 25
    assert 0 < narrow["watts"] < wide["watts"]
    assert wide["watts_range"][0] < wide["watts"] < wide["watts_range"][1]
    assert wide["cores"] == api.fit(Path(wide["directory"]) / "network.net").cores
    assert api.load_recipe(Path(wide["directory"]) / "recipe.toml").model.chain == ((16, 2), (32, 2))
    assert "width=4" in Path(second["table"]).read_text()
    assert Path(second["figure"]).read_bytes().startswith(b"\x89PNG")


def test_the_pareto_front_omits_dominated_points_and_those_that_do_not_keep_up():
    rows = [(0.5, 10, 1.0, True), (0.4, 10, 0.5, True), (0.5, 20, 2.0, True), (0.9, 30, 0.1, False)]
    points = [SweepPoint({}, Path(), score, cores, watts, None, 25, keeps_up) for score, cores, watts, keeps_up in rows]
    assert find_pareto_front(points, "cores") == [points[0], points[3]]
    assert find_pareto_front(points, "watts") == [points[1], points[0]]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"width": [1, 0]}, "positive factor"),
        ({"steps": [4, -1]}, "model.encoder.steps"),
        ({"steps": [4, 4]}, "repeats a value"),
        ({"steps": 4}, "list of one or more"),
        ({"epochs": [1]}, "unknown key"),
        ({"training.holdout": [0.1, 0.2]}, "not be comparable"),
        ({"seed": range(1000)}, "past the limit"),
    ],
)
def test_an_invalid_grid_is_rejected_before_any_training(grid, message, tmp_path):
    with pytest.raises(InputError, match=message):
        api.sweep("sfod-tiny", tmp_path / "sweep", grid=grid)
    assert not (tmp_path / "sweep").exists()
