"""Hybrid units, and SFOD's decoders as those units."""

import numpy as np
import pytest
import torch

from sfod_lava import api, netx
from sfod_lava.engines import create_engine
from sfod_lava.errors import InputError
from sfod_lava.events import Size
from sfod_lava.inference.decoding import decode_predictions
from sfod_lava.models.presets import PRESETS
from sfod_lava.models.units import spike_decoder, spike_encoder
from sfod_lava.models.untrained import create_untrained_model
from sfod_lava.training.prediction import decode_detections

CODES = ("rate", "first-spike", "interval")


@pytest.mark.parametrize(
    ("code", "expected"),
    [("rate", [0.6, 0.2, 0]), ("count", [3, 1, 0]), ("first-spike", [0.2, 0.4, 1]), ("interval", [0.4, 0, 0])],
)
def test_fixed_decoders_decode_each_window(code, expected):
    spikes = torch.tensor([0, 1, 0, 1, 1] + [0, 0, 1, 0, 0] + [0] * 5)
    assert spike_decoder(code, 5)(spikes).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("code", CODES)
def test_fixed_code_round_trips_within_two_steps(code):
    values = torch.linspace(0, 1, 256)
    spikes = spike_encoder(code, 100)(values)
    assert spikes.unique().tolist() == [0, 1]
    assert (spike_decoder(code, 100)(spikes) - values).abs().max() <= 0.02


@pytest.mark.parametrize("code", [*CODES, "learnable"])
def test_the_learnable_decoder_learns_any_code(code):
    torch.manual_seed(0)
    units = torch.nn.Sequential(spike_encoder(code, 30), spike_decoder("learnable", 30))
    optimizer = torch.optim.Adam(units.parameters(), 0.01)
    values = torch.rand(200)
    for _ in range(200):
        optimizer.zero_grad()
        loss = (units(values) - values).square().mean()
        loss.backward()
        optimizer.step()
    assert loss < 0.01 * values.var()
    assert all(weight.grad.any() for weight in units.parameters())


@pytest.mark.parametrize("create_unit", [spike_encoder, spike_decoder])
def test_an_unknown_code_is_rejected(create_unit):
    with pytest.raises(InputError, match="first-spike"):
        create_unit("first_spike", 10)


def create_learnable_case(preset, **changes):
    changes |= {"decoding": "learnable", "growth": 2, "dense_layers": (1, 1, 1, 1)}
    model = create_untrained_model(PRESETS[preset].model_copy(update=changes))
    encoder = model.architecture.encoder
    return model, (np.random.default_rng(0).random((4, encoder.steps, *encoder.shape)) < 0.05).astype(np.uint8)


def test_the_fused_pass_gives_a_learnable_decoder_the_reference_gradients():
    model, windows = create_learnable_case("sfod-tiny")
    spikes = torch.from_numpy(windows).permute(0, 2, 3, 4, 1)
    gradients = []
    for backend in ("cpu", "reference"):
        model.train().zero_grad()
        with model.circuit.use_backend(backend):
            sum(output.square().mean() for output in model(spikes)).backward()
        gradients.append(
            {name: values.grad.clone() for name, values in model.named_parameters() if values.grad is not None}
        )
    for name in ("predictors.0.unit.kernel", "circuit.blocks.backbone/stem.synapse.weight"):
        fused, reference = (values[name] for values in gradients)
        assert reference.norm() > 0
        assert (fused - reference).norm() < 0.02 * reference.norm()


def test_trained_unit_is_exported_and_counted(tmp_path):
    model, windows = create_learnable_case("sfod-tiny")
    torch.nn.init.normal_(model.predictors[0].unit.kernel)
    netx.save(model.export_network(), tmp_path / "a.net")
    network = netx.load(tmp_path / "a.net")
    size = Size(128, 96)
    actual = decode_predictions(network, create_engine(network.graph).run(windows).spikes, [size] * len(windows))
    with torch.no_grad():
        expected = decode_detections(model, model.eval()(torch.from_numpy(windows).permute(0, 2, 3, 4, 1)))
    for actual_boxes, expected_boxes in zip(actual, expected, strict=True):
        assert len(actual_boxes.scores) > 0
        np.testing.assert_allclose(actual_boxes.scores, expected_boxes.scores, rtol=1e-4)
    rate_network = create_untrained_model(model.architecture.model_copy(update={"decoding": "rate"})).export_network()
    assert network.head_macs > rate_network.head_macs


def test_a_classifier_can_have_a_trained_unit():
    model, windows = create_learnable_case("densenet121-16", classes=tuple("abcdefgh"))
    network = model.export_network()
    with torch.no_grad():
        expected = model.eval()(torch.from_numpy(windows).permute(0, 2, 3, 4, 1)).argmax(1).tolist()
    assert decode_predictions(network, create_engine(network.graph).run(windows).spikes, []) == expected


def test_streaming_score_shifts_windows_back_by_the_latency(finished_run, scenes, monkeypatch):
    from sfod_lava.events.voxel import RecordingWindows

    starts = []
    original_method = RecordingWindows.encode_window
    monkeypatch.setattr(
        RecordingWindows, "encode_window", lambda self, start: starts.append(start) or original_method(self, start)
    )
    scores = api.evaluate(finished_run.network, scenes, profile="loihi2").scores
    offline_starts, streaming_starts = np.split(np.array(starts), 2)
    assert set(offline_starts - streaming_starts) == {round(scores["latency_seconds"] * 1e6)} != {0}
    assert scores["map50"] == finished_run.evaluation.scores["map50"]
    assert "streaming_map50" in scores
