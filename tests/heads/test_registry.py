"""A head that is defined in one file and registered works in every stage."""

import json

import h5py
import numpy as np
import pytest
import torch

from sfod_lava import api, netx
from sfod_lava.errors import InputError
from sfod_lava.events.generated import generate_windows
from sfod_lava.heads import HEADS
from sfod_lava.inference.decoding import create_predictor
from sfod_lava.models.model import Model
from sfod_lava.training.checkpoint import Checkpoint
from sfod_lava.training.labels import PADDING
from sfod_lava.training.objective import Objective
from sfod_lava.training.prediction import decode_detections
from tests.heads.grid_head import GridHead
from tests.support.chains import SMALL_CHAIN

GRID_CHANGES = [*SMALL_CHAIN, "model.decoder.kind=grid", "training.detection_loss=aligned"]


@pytest.fixture(autouse=True)
def grid_head_registration(monkeypatch):
    monkeypatch.setitem(HEADS, "grid", GridHead)


def test_registered_head_trains_exports_loads_and_evaluates(scenes, tmp_path):
    changes = ["model.decoder.offset_penalty=0.1", "model.decoder.min_score=0"]
    trained = api.train(api.load_recipe("sfod-chain", [*GRID_CHANGES, *changes]), tmp_path, scenes)
    api.export(trained.checkpoint, tmp_path / "grid.net")
    network = netx.load(tmp_path / "grid.net")
    assert network.head.decoder == GridHead(offset_penalty=0.1, min_score=0, nms_iou=0.55)
    # Batch norm and a 1x1 convolution to 4 offsets and 2 logits, on maps of 8x3x4 and 12x2x2.
    assert network.head_macs == (8 * 3 * 4 + 12 * 2 * 2) * (1 + 6)

    windows = generate_windows(network.encoder, 2)
    model = Checkpoint.load_file(trained.checkpoint, use_best=True).model
    expected_detections = decode_detections(model, model(torch.from_numpy(windows).permute(0, 2, 3, 4, 1)))
    actual_detections, _ = create_predictor(network, "cpu")(windows, [(64, 48)] * 2)
    for actual, expected in zip(actual_detections, expected_detections, strict=True):
        assert len(expected.scores) > 3
        np.testing.assert_allclose(actual.scores, expected.scores, rtol=1e-4)
        np.testing.assert_allclose(actual.corners[0], expected.corners[0], atol=1e-3)

    scores = api.evaluate(tmp_path / "grid.net", trained.data).scores
    assert scores == api.evaluate(trained.checkpoint, trained.data).scores
    assert 0 < scores["map50"] <= 1

    del HEADS["grid"]
    with pytest.raises(InputError, match="kind must be one of ssd, got 'grid'"):
        netx.load(tmp_path / "grid.net")


def run_training_step(*changes):
    recipe = api.load_recipe("sfod-chain", [*GRID_CHANGES, *changes])
    torch.manual_seed(0)
    objective = Objective(Model(recipe.model), recipe.training)
    spikes = torch.from_numpy(generate_windows(recipe.model.encoder, 2)).permute(0, 2, 3, 4, 1)
    return objective(spikes, torch.full((2, 8, 5), float(PADDING)))


def test_training_uses_the_loss_of_the_head():
    baseline = run_training_step()
    penalised = run_training_step("model.decoder.offset_penalty=100")
    expected_penalty = 100 * baseline.outputs[1].square().mean()
    assert expected_penalty > 0.01
    torch.testing.assert_close(penalised.loss, baseline.loss + expected_penalty)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.decoder.kind=other", "model.decoder: kind must be one of ssd, grid, got 'other'"),
        ("model.decoder.level=2", "model.decoder.level: unknown key"),
        ("model.decoder.levels=3", "decoder has 3 levels, but the backbone has 2"),
        ("training.detection_loss=ssd", "GridHead has no encode_boxes"),
    ],
)
def test_invalid_head_settings_are_rejected(change, message):
    with pytest.raises(InputError, match=message):
        run_training_step(change)


def test_ssd_files_store_no_kind(tmp_path):
    netx.save(Model(api.load_recipe("sfod-chain", SMALL_CHAIN).model).export_network(), tmp_path / "ssd.net")
    with h5py.File(tmp_path / "ssd.net") as file:
        decoder = json.loads(file["sfod_lava/description"][()])["head"]["decoder"]
    assert list(decoder) == [
        "aspect_ratios",
        "scales",
        "box_weights",
        "min_score",
        "candidates",
        "nms_iou",
        "max_boxes",
    ]
