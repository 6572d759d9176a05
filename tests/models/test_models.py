"""SLAYER blocks, presets, and the export of a model."""

import gc
import math
import weakref

import numpy as np
import pytest
import torch

from sfod_lava import api
from sfod_lava.api.inspection import describe_network
from sfod_lava.engines import create_engine
from sfod_lava.errors import SfodError
from sfod_lava.events.generated import generate_windows
from sfod_lava.inference.decoding import decode_predictions
from sfod_lava.models import blocks
from sfod_lava.models.model import Model
from sfod_lava.models.moments import Moments
from sfod_lava.models.presets import PRESETS
from sfod_lava.models.slayer import cuba
from sfod_lava.models.tensor_layout import convert_to_images
from sfod_lava.models.untrained import create_untrained_model
from sfod_lava.training.prediction import decode_detections
from tests.support.graphs import FAMILIES, create_narrow_architecture


def make_block(kind):
    torch.manual_seed(0)
    if kind == "Conv":
        block = blocks.Conv(5, 7, (3, 3), (2, 1), (1, 1))
    else:
        block = blocks.ConvT(5, 7, (4, 4), (2, 2), (1, 1), size=(18, 22))
    with torch.no_grad():
        block.leak.fill_(-0.4)
        block.norm_bias.normal_(0, 0.3)
    return block, (torch.rand(3, 5, 9, 11, 6) < 0.3).float()


@pytest.mark.parametrize("kind", ["Conv", "ConvT"])
def test_unmodified_slayer_blocks_give_the_same_spikes_from_the_same_integers(kind):
    block, spikes = make_block(kind)
    block(spikes)
    weight, bias, decay, threshold = block.eval().quantise_parameters()
    neuron = {"threshold": threshold / 64, "current_decay": 1, "voltage_decay": decay.item() / 4096}
    slayer = getattr(cuba, kind)(neuron, 5, 7, tuple(weight.shape[2:]), block.stride, block.padding, delay_shift=False)
    slayer.synapse.weight.data = (weight if kind == "Conv" else weight.transpose(0, 1))[..., None].detach() / 64
    slayer.neuron.norm = lambda current: current + bias.view(-1, 1, 1, 1) / 64  # SLAYER's synapses have no bias
    with torch.no_grad():
        actual = block(spikes)
        assert isinstance(block, getattr(cuba, kind))
        assert 0.02 < actual.mean() < 0.5
        assert torch.equal(actual, slayer(spikes))


def compute_reference_spikes(block, spikes):
    """Evaluate the block's equations in float64, one step at a time, with ordinary autograd."""
    mean = spikes.mean((0, 2, 3, 4))
    weight, bias, decay, threshold = block.quantise_parameters(
        Moments(mean, spikes.square().mean((0, 2, 3, 4)) - mean**2)
    )
    voltage = 0
    output_spikes = []
    for step in spikes.double().unbind(-1):
        if isinstance(block, blocks.Conv):
            synaptic_input = torch.conv2d(step, weight.double(), bias.double(), block.stride, block.padding)
        else:
            synaptic_input = torch.conv_transpose2d(
                step, weight.double().transpose(0, 1), bias.double(), block.stride, 1
            )
        decayed_voltage = voltage * (1 - decay.double() / 4096)
        voltage = decayed_voltage + (decayed_voltage.trunc() - decayed_voltage).detach() + 64 * synaptic_input
        surrogate = torch.atan(math.pi * (voltage / (64 * threshold) - 1)) / math.pi
        is_spike = (voltage > 64 * threshold).double()
        output_spikes.append(is_spike + (surrogate - surrogate.detach()))
        voltage = voltage * (1 - is_spike)
    return torch.stack(output_spikes, -1)


@pytest.mark.parametrize("kind", ["Conv", "ConvT"])
def test_gradients_match_the_reference_implementation(kind):
    block, spikes = make_block(kind)
    differentiable_inputs = [
        spikes.requires_grad_(),
        block.synapse.weight,
        block.norm_weight,
        block.norm_bias,
        block.leak,
    ]
    actual_spikes = block(spikes)
    expected_spikes = compute_reference_spikes(block, spikes)
    assert actual_spikes.any()
    assert torch.equal(actual_spikes, expected_spikes.float())
    output_gradient = torch.randn(actual_spikes.shape)
    actual_gradients = torch.autograd.grad((actual_spikes * output_gradient).sum(), differentiable_inputs)
    expected_gradients = torch.autograd.grad((expected_spikes * output_gradient).sum(), differentiable_inputs)
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert expected.abs().max() > 0
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item())


def test_folding_equals_batch_norm_then_convolution():
    block, spikes = make_block("Conv")
    weight, bias, decay, threshold = block.quantise_parameters(Moments.compute_from_values(spikes))
    images = convert_to_images(spikes)
    normalised = torch.nn.functional.batch_norm(images, None, None, block.norm_weight, block.norm_bias, training=True)
    expected = torch.conv2d(normalised, block.synapse.weight[..., 0]) * decay / 4096
    torch.testing.assert_close(torch.conv2d(images, weight, bias) / threshold, expected, rtol=0, atol=0.03)
    assert weight.abs().max() >= 250


def test_activations_are_freed_without_the_garbage_collector():
    """Activations take gigabytes per step, and their size does not trigger a collection."""
    spiking_module = Model(create_narrow_architecture("sfod-r")).circuit
    gc.disable()
    try:
        stem = weakref.ref(spiking_module(torch.ones(2, 4, 54, 75, 5))["backbone.stem"])
        assert stem() is None
    finally:
        gc.enable()


def test_export_hdf5_of_a_block_is_rejected():
    with pytest.raises(SfodError, match=r"api\.export"):
        make_block("Conv")[0].export_hdf5(None)


@pytest.mark.parametrize(
    ("name", "millions"),
    {
        "sfod-r": "11.86",
        "densenet121-16": "1.76",
        "sfod-b": "9.9",
        "sfod-d": "11.3",
        "sfod-b4": "15.0",
        "densenet121-16-ssd": "5.0",
        "densenet121-24-ssd": "8.2",
        "densenet169-16-ssd": "7.7",
    }.items(),
)
def test_presets_have_the_papers_parameter_counts(name, millions):
    decimal_count = len(millions.split(".")[1])
    assert f"{Model(PRESETS[name]).parameter_count / 1e6:.{decimal_count}f}" == millions


@pytest.mark.parametrize("name", FAMILIES)
def test_narrowed_presets_give_the_same_spikes_in_slayer_on_cpu_and_on_stock(name):
    model = create_untrained_model(create_narrow_architecture(name))
    result = api.verify(model.export_network(), model=model, windows=3)
    assert (result.mismatches, result.silent_layers, result.layer_by_layer) == (0, (), False)


def test_presets_at_full_size_fire_in_every_layer_and_cannot_overflow():
    model = create_untrained_model(PRESETS["sfod-r"])
    network = model.export_network()
    windows = generate_windows(PRESETS["sfod-r"].encoder, 1, seed=5)
    expected = model.record_spikes(windows)
    actual = create_engine(network.graph).run(windows, record=list(expected)).spikes
    assert all(spikes.any() for spikes in expected.values())
    assert all(np.array_equal(spikes, actual[name]) for name, spikes in expected.items())
    assert describe_network(network)["headroom_bits"] >= 0
    assert max(layer.neuron.threshold for layer in network.graph.layers) < 4096


@pytest.mark.parametrize("name", ["sfod-r", "densenet121-24-ssd"])
def test_exported_head_detects_the_same_boxes_as_the_model(name):
    model = create_untrained_model(create_narrow_architecture(name))
    windows = generate_windows(model.architecture.encoder, 2)
    spikes = torch.from_numpy(windows).permute(0, 2, 3, 4, 1)
    with torch.no_grad():
        model.train()(spikes)  # updates the running statistics of the head's batch norm
        expected = decode_detections(model, model.eval()(spikes))
    network = model.export_network()
    actual = decode_predictions(network, create_engine(network.graph).run(windows).spikes, [(75, 54)] * 2)
    for actual_boxes, expected_boxes in zip(actual, expected, strict=True):
        assert len(expected_boxes.scores) > 5
        np.testing.assert_allclose(actual_boxes.scores[:5], expected_boxes.scores[:5], rtol=1e-4)
        np.testing.assert_allclose(actual_boxes.corners[0], expected_boxes.corners[0], atol=1e-3)
