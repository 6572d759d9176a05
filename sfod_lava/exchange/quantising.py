"""Scale and round a floating-point layer to Loihi's integers."""

import math
from typing import NamedTuple

import numpy as np

from sfod_lava.errors import GraphError
from sfod_lava.exchange.dynamics import COMPLETE_DECAY
from sfod_lava.exchange.folding import FloatLayer
from sfod_lava.exchange.state_range import StateBounds, compute_bounds
from sfod_lava.graph.checks import MAX_EXPONENT, find_weight_exponent
from sfod_lava.graph.nodes import (
    FULL_DECAY,
    MAX_BIAS,
    MAX_THRESHOLD,
    MAX_WEIGHT,
    NO_THRESHOLD,
    Array,
    Neuron,
    normalize_decay,
)

STATE_RANGE = MAX_THRESHOLD  # the magnitude of Lava's 24-bit current and voltage, in units of a weight
MIN_RANGE_THRESHOLDS = 8  # the state's range is never traded for precision below this many thresholds
HORIZON_STEPS = 256  # the run length for which the range is sized
UNBOUNDED_STEPS = 1e12
FLOAT32_TOLERANCE = 1e-6  # the relative error of float32 parameters
THRESHOLD_MARGIN = 0.02  # `export_nir_graph` writes a threshold slightly above its integer
SMALL_WEIGHT = 64  # below this, the precision of odd weights justifies their slower kernels
SAMPLED_CHANNELS = 32
CANDIDATE_COUNT = 48


class QuantisedLayer(NamedTuple):
    neuron: Neuron
    weight: Array
    recurrent: Array | None
    bias: Array
    bias_weight: Array | None  # (C, K): synapses from K neurons that fire at every step
    scale: float  # the integer weight that represents a real weight of 1
    notes: list[str]  # what rounding changed; empty if the layer was already in Loihi's integers


def quantise_layer(
    layer: FloatLayer,
    input_range: tuple[float, float],
    *,
    at_threshold: bool,
    bias_as_synapses: bool,
    keep_integers: bool,
    weight_tolerance: float,
) -> QuantisedLayer:
    """Return `layer` in Loihi's integers, for inputs between the two values of `input_range`.

    With `at_threshold` a neuron also fires on equality. With `bias_as_synapses`, `current_bias` becomes
    `bias_weight`. With `keep_integers`, a layer that is in Loihi's integers is never scaled. `weight_tolerance` is
    the relative rounding error that is accepted in exchange for a wider state range.
    """
    # Lava's bias bypasses the current, so it must equal the steady-state value of that current.
    steady_state_gain = (1 / np.maximum(layer.current_decay, 1e-9))[:, None, None]
    bias = layer.voltage_bias + layer.current_bias[:, None, None] * steady_state_gain
    decays = np.array([layer.voltage_decay, layer.current_decay])
    integer_decays = np.rint(decays * FULL_DECAY)
    notes = []
    decay_error = np.abs(integer_decays / FULL_DECAY - decays).max()
    if decay_error > 2e-5:
        notes.append(f"a decay moved by {decay_error:.1g}")
    bias_weight = None
    if not (at_threshold or bias_as_synapses) and _is_integer(layer, bias, keep_integers):
        scale = 1.0
        weight = np.rint(layer.weight)
        recurrent = None if layer.recurrent is None else np.rint(layer.recurrent)
    else:
        bounds = compute_bounds(layer, input_range, HORIZON_STEPS)
        _check_can_fire(layer, bounds)
        largest_bias = np.abs(bias).max()
        if bias_as_synapses:
            largest_bias = np.abs(layer.voltage_bias).max() + np.abs(layer.current_bias).max()
        scale = _select_scale(layer, largest_bias, bounds, weight_tolerance)
        step = _select_rounding_step(np.abs(layer.weight).max() * scale)
        weight = round_preserving_sums(layer.weight * scale / step) * step
        recurrent = None if layer.recurrent is None else _round_recurrent(layer.recurrent * scale)
        if bias_as_synapses:
            bias_weight = _split_bias(layer.current_bias * scale, step)
            bias = bias - bias_weight.sum(1)[:, None, None] / scale * steady_state_gain
        notes += _describe_rounding(layer, weight, recurrent, scale, bounds)
    if not at_threshold and _is_threshold_reachable_exactly(layer) and not keep_integers:
        notes.append("it fires only above its threshold, which its input can meet; SpikingJelly's need --at-threshold")
    if layer.current_bias.any() and layer.current_decay.min() < COMPLETE_DECAY and not bias_as_synapses:
        notes.append("its bias starts at its settled value, where NIR's rises with the current")
    threshold = NO_THRESHOLD if layer.threshold is None else max(0, round(layer.threshold * scale) - at_threshold)
    neuron = Neuron(threshold, normalize_decay(integer_decays[0]), normalize_decay(integer_decays[1]))
    bias = np.rint(bias * scale).clip(-MAX_BIAS - 1, MAX_BIAS)
    bias = bias[:, 0, 0] if (bias == bias[:, :1, :1]).all() else bias
    return QuantisedLayer(neuron, weight, recurrent, bias, bias_weight, scale, notes)


def round_preserving_sums(values: Array) -> Array:
    """Round each value up or down so that each row keeps its positive and its negative sum.

    A neuron integrates the error of those sums at every step, whereas errors of single weights average out.
    """
    rows = values.reshape(len(values), -1)
    rounded = np.zeros_like(rows)
    for sign in (1, -1):
        fractions, floors = np.modf((sign * rows).clip(min=0) * (1 + FLOAT32_TOLERANCE))
        ranks = np.argsort(np.argsort(-fractions, axis=1, kind="stable"), axis=1)
        is_rounded_up = ranks < np.rint((sign * rows).clip(min=0).sum(1) - floors.sum(1))[:, None]
        # The largest weight must not be rounded out of range by its own representation error.
        rounded += sign * (floors + (is_rounded_up & (fractions > 2 * FLOAT32_TOLERANCE * floors)))
    return rounded.reshape(values.shape)


def _list_matrices(layer: FloatLayer) -> list[Array]:
    return [layer.weight] if layer.recurrent is None else [layer.weight, layer.recurrent]


def _is_integer(layer: FloatLayer, bias: Array, keep_integers: bool) -> bool:
    """Return whether `layer`, with the combined `bias`, is valid in Loihi's integers without scaling."""
    matrices = _list_matrices(layer)
    if not all(
        np.allclose(values, np.rint(values), rtol=10 * FLOAT32_TOLERANCE, atol=FLOAT32_TOLERANCE)
        for values in (*matrices, bias)
    ):
        return False
    threshold = layer.threshold or 0
    if (
        not -FLOAT32_TOLERANCE * threshold <= threshold - round(threshold) < THRESHOLD_MARGIN
        or threshold >= MAX_THRESHOLD
    ):
        return False
    if not -MAX_BIAS - 1.5 < bias.min() <= bias.max() < MAX_BIAS + 0.5:
        return False
    if any(find_weight_exponent(np.rint(matrix).astype(np.int64)) is None for matrix in matrices):
        return False
    # Lava truncates a decaying state to 1/64 of a weight, which is too coarse for small integers.
    decays = np.array([layer.current_decay, layer.voltage_decay])
    has_partial_decay = ((decays > 1 - COMPLETE_DECAY) & (decays < COMPLETE_DECAY)).any()
    return keep_integers or not has_partial_decay or np.abs(layer.weight).max() >= SMALL_WEIGHT


def _check_can_fire(layer: FloatLayer, bounds: StateBounds) -> None:
    peak_voltage = bounds.compute_peak_voltage(16 * HORIZON_STEPS)
    if layer.threshold and peak_voltage < layer.threshold * (1 - FLOAT32_TOLERANCE):
        raise GraphError(
            f"its neurons cannot fire: with every excitatory input active for {16 * HORIZON_STEPS} steps, their "
            f"voltage reaches {peak_voltage / layer.threshold:.1g} of the threshold. Check --dt (a graph from Sinabs "
            "needs --dt 1), and give --real-input if its input is not binary"
        )


def _select_rounding_step(largest_weight: float) -> int:
    """Return the multiple to which weights are rounded. With mixed signs, Loihi's weights lose their lowest bit."""
    return 1 if largest_weight < SMALL_WEIGHT else 2


def _select_scale(layer: FloatLayer, largest_bias: float, bounds: StateBounds, weight_tolerance: float) -> float:
    """Return the scale that balances the weights' precision against the range of the state.

    Scales at which the weights are exact come first. Then the range is widened towards what `HORIZON_STEPS` steps
    can need, for as long as the weights stay within `weight_tolerance`.
    """
    threshold = layer.threshold or 0
    required_range = min(bounds.compute_range(UNBOUNDED_STEPS), MIN_RANGE_THRESHOLDS * threshold)
    largest_scale = 1 / max(
        np.abs(layer.weight).max() / MAX_WEIGHT,
        0 if layer.recurrent is None else np.abs(layer.recurrent).max() / (MAX_WEIGHT << MAX_EXPONENT),
        largest_bias / MAX_BIAS,
        max(threshold, required_range) / (STATE_RANGE - 1),
        1e-30,
    )
    if threshold and largest_scale * threshold < 1:
        raise GraphError(
            f"its weights or bias are too large relative to its threshold of {threshold:g} for Loihi's integers"
        )
    safe_scale = min(largest_scale, STATE_RANGE / max(bounds.compute_range(HORIZON_STEPS), 1e-30))
    scales = np.geomspace(largest_scale, safe_scale, CANDIDATE_COUNT)
    grid_scales = _list_grid_scales(layer, safe_scale / 2, largest_scale)
    if threshold:  # the scaled threshold must be an integer
        scales = np.floor(scales * threshold * (1 + FLOAT32_TOLERANCE / 2)).clip(min=1) / threshold
        grid_scales = np.rint(grid_scales * threshold).clip(min=1) / threshold
    scales = np.union1d(scales, grid_scales[grid_scales <= scales[0]])
    errors = _estimate_errors(layer, scales)
    max_error = FLOAT32_TOLERANCE if errors.min() <= FLOAT32_TOLERANCE else max(weight_tolerance, errors[-1])
    scales = scales[errors <= max_error]
    safe_scales = scales[scales <= safe_scale]
    return float(safe_scales[-1] if len(safe_scales) else scales[0])


def _list_grid_scales(layer: FloatLayer, smallest: float, largest: float) -> Array:
    """Return scales between `smallest` and `largest` at which weights on a regular grid would be integers."""
    magnitudes = np.unique(np.append(np.abs(layer.weight[0]), [0, layer.threshold or 1]))
    gaps = np.diff(magnitudes)
    spacings = (layer.threshold or 1, gaps[gaps > FLOAT32_TOLERANCE * magnitudes[-1]].min())
    scales = []
    for spacing in spacings:
        exponents = np.arange(
            math.ceil(math.log2(smallest * spacing)), math.log2(largest * spacing) + FLOAT32_TOLERANCE
        )
        scales.append(2.0**exponents / spacing)
    return np.concatenate(scales)


def _estimate_errors(layer: FloatLayer, scales: Array) -> Array:
    """Return the relative rounding error of the weights and the bias at each of `scales`, on sampled channels."""
    channels = slice(None, None, math.ceil(len(layer.weight) / SAMPLED_CHANNELS))
    weight = layer.weight[channels].ravel()
    bias = (layer.voltage_bias.mean((1, 2)) + layer.current_bias)[channels]
    largest_weight = np.abs(layer.weight).max()
    weight_norm = max(float(np.linalg.norm(weight)), 1e-30)
    total_norm = math.hypot(weight_norm, np.linalg.norm(bias))
    errors = []
    for scale in scales:
        resolution = _select_rounding_step(largest_weight * scale) / scale
        weight_error = np.linalg.norm(np.rint(weight / resolution) * resolution - weight)
        bias_error = np.linalg.norm(np.rint(bias * scale) / scale - bias)
        errors.append(math.hypot(weight_error / weight_norm, bias_error / total_norm))
    return np.array(errors)


def _round_recurrent(recurrent: Array) -> Array:
    """Round the scaled `recurrent` weights, which have a separate weight exponent."""
    largest = np.abs(recurrent).max() * (1 - FLOAT32_TOLERANCE)
    step = _select_rounding_step(largest) * 2 ** math.ceil(math.log2(max(1, largest / MAX_WEIGHT)))
    return round_preserving_sums(recurrent / step) * step


def _split_bias(bias: Array, step: int) -> Array:
    """Return (C, K) weights in the range of multiples of `step`, whose rows sum to `bias`."""
    limit = MAX_WEIGHT * step // 2
    count = max(1, math.ceil(np.abs(bias).max() / limit))
    return round_preserving_sums(np.repeat(bias[:, None] / (count * step), count, axis=1)) * step


def _describe_rounding(
    layer: FloatLayer, weight: Array, recurrent: Array | None, scale: float, bounds: StateBounds
) -> list[str]:
    """Return notes on the rounding error and the state range, or raise GraphError if all weights became 0."""
    real = np.concatenate(_list_matrices(layer), axis=None)
    rounded = weight.ravel() if recurrent is None else np.concatenate([weight, recurrent], axis=None)
    if real.any() and not rounded.any():
        raise GraphError(
            f"all its weights round to 0: the largest is {np.abs(real).max():.1g}, and its threshold and bias leave a "
            f"resolution of {1 / scale:.1g}; check --dt"
        )
    error = np.linalg.norm(rounded / scale - real) / max(float(np.linalg.norm(real)), 1e-30)
    zeroed_count = np.count_nonzero(real) - np.count_nonzero(rounded)
    notes = [
        f"scaled by {scale:.4g}",
        f"rounding moved its weights by {error:.2%}, and {zeroed_count:,} of {real.size:,} became 0",
    ]
    if bounds.compute_range(UNBOUNDED_STEPS) * scale > STATE_RANGE:
        notes.append(f"Lava's 24 bits limit its state to a magnitude of {STATE_RANGE / scale:.3g}")
    return notes


def _is_threshold_reachable_exactly(layer: FloatLayer) -> bool:
    """Return whether integer numbers of spikes reach the threshold exactly, as after pooling."""
    weights = np.abs(layer.weight[layer.weight != 0])
    if layer.threshold is None or not len(weights):
        return False
    spike_counts = layer.threshold / weights
    return np.allclose(spike_counts, np.rint(spike_counts), atol=1e-6, rtol=0)
