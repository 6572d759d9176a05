"""The CPU training backend against the reference backend, and the choice between them."""

import copy

import pytest
import torch

from sfod_lava.errors import InputError, SfodError
from sfod_lava.events.generated import generate_windows
from sfod_lava.models.backends.cpu import CpuBackend
from sfod_lava.models.backends.reference import ReferenceBackend
from sfod_lava.models.connectivity import TopologyBuilder
from sfod_lava.models.spiking_module import SpikingModule
from sfod_lava.models.untrained import create_untrained_model
from tests.support.graphs import FAMILIES, create_narrow_architecture

BFLOAT16_STEP = 2**-7  # over all layers, the int16 product may lose no more precision than one bfloat16 value
BACKENDS = ("cpu", "reference")


def create_spikes(model, sample_count, seed=0):
    return torch.from_numpy(generate_windows(model.architecture.encoder, sample_count, seed)).permute(0, 2, 3, 4, 1)


def compute_rates(model, spikes, backend):
    with model.circuit.use_backend(backend):
        return model.circuit.compute_rates(spikes, model.feature_nodes)[0]


def compute_weighted_sum(rates):
    weights = [torch.randn(level.shape, generator=torch.Generator().manual_seed(1)) for level in rates]
    return sum((level * weight).sum() for level, weight in zip(rates, weights, strict=True))


def compute_loss(model, spikes, backend="cpu"):
    return compute_weighted_sum(compute_rates(model, spikes, backend))


def assert_gradients_match(model, actual_loss, expected_loss):
    parameters = {name: value for name, value in model.circuit.named_parameters() if value.requires_grad}
    actual_gradients = torch.autograd.grad(actual_loss, list(parameters.values()))
    expected_gradients = torch.autograd.grad(expected_loss, list(parameters.values()))
    # A leak's gradient is a sum whose terms cancel, so it is compared on the scale of the largest one.
    leak_scale = max(abs(gradient) for gradient in expected_gradients if not gradient.ndim)
    for name, actual, expected in zip(parameters, actual_gradients, expected_gradients, strict=True):
        scale = expected.abs().max() if expected.ndim else leak_scale
        assert scale > 0, name
        assert (actual - expected).abs().max() < BFLOAT16_STEP * scale, name


@pytest.mark.parametrize("name", FAMILIES)
def test_kernels_match_the_reference_spikes_and_gradients(name):
    model = create_untrained_model(create_narrow_architecture(name, growth=10)).train()
    for sample_count in (3, 2):  # the second batch reuses the first one's arenas
        spikes = create_spikes(model, sample_count, seed=sample_count)
        actual = compute_rates(model, spikes, "cpu")
        expected = compute_rates(model, spikes, "reference")
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)
        assert_gradients_match(model, compute_weighted_sum(actual), compute_weighted_sum(expected))


def test_forward_passes_may_overlap_and_backward_passes_may_be_partial():
    model = create_untrained_model(create_narrow_architecture("sfod-r", growth=4)).train()
    first = create_spikes(model, 2)
    second = create_spikes(model, 2, seed=1)
    torch.autograd.grad(
        compute_loss(model, first), model.circuit.get_block("pyramid.stage1.conv").leak
    )  # stops halfway
    losses = [compute_loss(model, first, backend) + compute_loss(model, second, backend) for backend in BACKENDS]
    assert_gradients_match(model, *losses)
    loss = compute_loss(copy.deepcopy(model), first)
    loss.backward(retain_graph=True)
    with pytest.raises(SfodError, match="only once"):
        loss.backward()


def test_a_skipped_or_infinite_gradient_does_not_corrupt_later_passes():
    model = create_untrained_model(create_narrow_architecture("sfod-b4", growth=4)).train()
    spikes = create_spikes(model, 2)
    (compute_loss(model, spikes) * torch.inf).backward()
    weights = [model.circuit.get_block(name).synapse.weight for name in ("fusion.tap2.squeeze", "fusion.tap4.upsample")]
    actual, expected = (torch.autograd.grad(compute_loss(model, spikes, backend), weights)[0] for backend in BACKENDS)
    assert (actual - expected).abs().max() < BFLOAT16_STEP * expected.abs().max()
    assert_gradients_match(model, *(compute_loss(model, spikes, backend) for backend in BACKENDS))


def create_module(neurons="loihi", pools_concatenation=False):
    builder = TopologyBuilder((2, 4, 4))
    source = builder.add_conv("stem", builder.input, 3)
    if pools_concatenation:
        source = builder.add_concat("joined", [builder.input, source])
    builder.add_conv("output", builder.add_downsampling("pool", source, kernel=2), 3)
    return SpikingModule(builder, neurons)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_binary_cpu_input_selects_the_cpu_backend(dtype):
    backend = create_module().select_backend(torch.ones(1, 2, 4, 4, 3, dtype=dtype), ["output"])
    assert isinstance(backend, CpuBackend)


@pytest.mark.parametrize(
    ("options", "spikes"),
    [
        ({"neurons": "float"}, torch.ones(1, 2, 4, 4, 3, dtype=torch.uint8)),
        ({"pools_concatenation": True}, torch.ones(1, 2, 4, 4, 3, dtype=torch.uint8)),
        ({}, torch.full((1, 2, 4, 4, 3), 2, dtype=torch.uint8)),
        ({}, torch.full((1, 2, 4, 4, 3), 0.5)),
        ({}, torch.ones(1, 2, 4, 4, 3, requires_grad=True)),
    ],
)
def test_an_unsupported_module_or_input_selects_the_reference_backend(options, spikes):
    module = create_module(**options)
    with pytest.raises(InputError, match="the cpu training backend needs"), module.use_backend("cpu"):
        module.compute_rates(spikes, ["output"])
    assert isinstance(module.select_backend(spikes, ["output"]), ReferenceBackend)
    assert module.compute_rates(spikes, ["output"])[0][0].shape == (1, 3, 2, 2)
