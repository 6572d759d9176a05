"""Convert an exported network's integers to trainable weights: the inverse of export.

Export folds batch norm into the weights, so the statistics are lost. They are measured again on sample windows and
factored out. That leaves evaluation mode unchanged, and keeps training mode, with its batch statistics, close to it.
"""

import logging
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sfod_lava.graph import Layer
from sfod_lava.graph.network import HeadLevel, Network
from sfod_lava.graph.nodes import FULL_DECAY
from sfod_lava.kernels.constants import VARIANCE_FLOOR
from sfod_lava.models.blocks import FoldedBlock
from sfod_lava.models.model import Model
from sfod_lava.models.moments import Moments
from sfod_lava.models.predictor import Predictor

WEIGHT_TOLERANCE = 0.95  # weights round to even integers, so anything within 1 gives the same one
BIAS_TOLERANCE = 0.45
RIDGE_STRENGTHS = tuple(10.0**-exponent for exponent in range(9))  # relative to the mean squared tap sum
PROJECTION_COUNT = 30
log = logging.getLogger(__name__)


@torch.no_grad()
def load_exported_weights(network: Network, model: Model, spikes: Tensor) -> set[str]:
    """Load into `model` each layer and head level of `network` that has the same name and geometry there.

    `spikes` are (N, C, H, W, T) training windows. Returns the names of the modules of `model` that were loaded.
    """
    loaded = []
    with ExitStack() as hooks:
        for layer in network.graph.layers:
            if (block := model.circuit.get_block(layer.name)) and _is_block_compatible(layer, block):
                hooks.enter_context(block.register_forward_pre_hook(partial(_restore_block, layer)))
                loaded.append(block)
        for level, predictor, source in zip(network.head_levels, model.predictors, model.feature_nodes, strict=False):
            if level.source == source and _is_predictor_compatible(level, predictor):
                if level.unit:
                    predictor.unit.load_state_dict(_convert_arrays(level.unit._asdict()))
                hooks.enter_context(
                    predictor.norm.register_forward_pre_hook(partial(_restore_predictor, level, predictor))
                )
                loaded.append(predictor)
        with model.circuit.use_backend("reference"):  # the only backend that calls the blocks' hooks
            model.eval()(spikes)
    return {name for name, module in model.named_modules() if module in loaded}


def _convert_arrays(arrays: dict[str, Any]) -> dict[str, Tensor]:
    return {name: torch.tensor(values) for name, values in arrays.items()}


def _is_block_compatible(layer: Layer, block: Any) -> bool:
    synapse: Any = layer.synapse
    decay = layer.neuron.voltage_decay
    return (
        type(synapse) is type(block.create_graph_synapse(synapse.weight))
        and synapse.weight.shape == block.get_float_weight().shape
        and (synapse.stride, synapse.padding) == (block.stride, block.padding)
        and layer.bias.ndim == 1
        and isinstance(decay, int)
        and decay > 0
    )


def _is_predictor_compatible(level: HeadLevel, predictor: Predictor) -> bool:
    return level.weight.shape == predictor.conv.weight.shape and bool(level.unit) == predictor.unit.learnable


def _restore_predictor(level: HeadLevel, predictor: Predictor, norm: Any, inputs: tuple[Tensor, ...]) -> None:
    """Set the parameters of `predictor` so that it equals `level`, with batch norm statistics measured on `inputs`."""
    mean, variance = Moments.compute_from_values(inputs[0][..., None])
    # With identity parameters, `export_level` returns the decoding's input gain and output gain.
    norm.reset_parameters()
    predictor.conv.bias.fill_(1)  # type: ignore[union-attr]
    identity = predictor.export_level(level.source)
    input_gain = torch.tensor(identity.scale) * (1 + norm.eps) ** 0.5
    output_gain = float(identity.bias[0])
    scale = torch.tensor(level.scale) / input_gain
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance.clamp(min=0))
    norm.weight.copy_(scale * (norm.running_var + norm.eps).sqrt())
    norm.bias.copy_(torch.tensor(level.shift) + scale * mean)
    convolution = {"weight": level.weight / output_gain, "bias": level.bias / output_gain}
    predictor.conv.load_state_dict(_convert_arrays(convolution))


def _restore_block(layer: Layer, block: FoldedBlock, inputs: tuple[Tensor, ...]) -> None:
    """Find float parameters whose folding and rounding give the layer's weights, bias and threshold.

    The block has no bias parameter: its bias is the weights' response to a shift of each input channel. The threshold
    follows from the weights' magnitude. Both are met by moving the weights within their rounding intervals.
    """
    mean, variance = Moments.compute_from_values(inputs[0])
    gain = variance.clamp(min=VARIANCE_FLOOR).rsqrt()
    target_weight = torch.tensor(layer.synapse.weight, dtype=torch.float32)
    target_bias = torch.tensor(layer.bias, dtype=torch.float32)
    threshold = layer.neuron.threshold
    leak = torch.tensor(layer.neuron.voltage_decay) / FULL_DECAY
    shift = _estimate_input_shift(
        target_weight * block.get_tap_fraction(), target_bias, -mean, block.get_tap_fraction()
    )
    block.running_mean.copy_(mean)
    block.running_variance.copy_(variance)
    block.norm_weight.fill_(1)
    block.norm_bias.copy_(gain * (shift + mean))
    block.leak.copy_(leak.logit(eps=1e-5))
    weight = target_weight
    bias = target_bias
    for _ in range(PROJECTION_COUNT):
        weight = _fit_weights_to_bias(weight, bias, shift * block.get_tap_fraction())
        weight = weight.clamp(target_weight - WEIGHT_TOLERANCE, target_weight + WEIGHT_TOLERANCE)
        block.get_float_weight().copy_(weight / (threshold * leak * gain[:, None, None]))
        actual = block.quantise_parameters()
        if actual.threshold == threshold and actual.weight.equal(target_weight) and actual.bias.equal(target_bias):
            return
        correction = (actual.threshold + 0.5) / (threshold + 0.5)
        weight = weight * correction
        bias = (bias * correction).clamp(target_bias - BIAS_TOLERANCE, target_bias + BIAS_TOLERANCE)
    log.warning("%s cannot start from exactly its exported integers, so some of its spikes will differ", layer.name)


def _estimate_input_shift(weight: Tensor, bias: Tensor, prior: Tensor, tap_fraction: float) -> Tensor:
    """Return the shift of each input channel nearest to `prior` whose response is `bias`, up to weight rounding.

    An exact solution would be ill-conditioned: small updates of the weights would then change the bias a lot.
    """
    tap_sums = weight.sum((2, 3)).double()
    tap_count = weight[0, 0].numel() * tap_fraction
    eigenvalues, eigenvectors = torch.linalg.eigh(tap_sums.T @ tap_sums)
    projected = eigenvectors.T @ tap_sums.T @ (bias - tap_sums @ prior.double())
    for strength in RIDGE_STRENGTHS:
        shift = prior + eigenvectors @ (projected / (eigenvalues + strength * eigenvalues.mean().clamp(min=1)))
        if (bias - tap_sums @ shift).abs().max() <= WEIGHT_TOLERANCE / 2 * tap_count * shift.abs().sum():
            break
    return shift.float()


def _fit_weights_to_bias(weight: Tensor, bias: Tensor, shift: Tensor) -> Tensor:
    """Return `weight`, with the smallest change per element after which its response to `shift` is `bias`."""
    residual = bias - weight.sum((2, 3)) @ shift
    step = residual / (weight[0, 0].numel() * shift.abs().sum()).clamp(min=1e-12)
    return weight + step.outer(shift.sign())[..., None, None]
