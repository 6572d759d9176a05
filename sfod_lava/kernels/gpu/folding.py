"""Fold batch norm and the leak into Loihi's integers on the device, and propagate gradients back through the folding.

`FoldedBlock` defines the arithmetic. In torch it costs about 80 launches and two host synchronisations for
each layer; here it costs three launches.

`statistics_ptr` is (2, `statistics_size`): each buffer channel's sum, and the excess of its sum of squares over that,
which is 0 for binary spikes. `index_ptr` maps a block's input channels to that table.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sfod_lava.graph import nodes
from sfod_lava.kernels import constants
from sfod_lava.kernels.gpu.neuron import FULL_DECAY

MAX_WEIGHT = tl.constexpr(nodes.MAX_WEIGHT)
MAX_BIAS = tl.constexpr(nodes.MAX_BIAS)
MAX_THRESHOLD = tl.constexpr(constants.MAX_THRESHOLD)
VOLTAGE_BUDGET = tl.constexpr(constants.VOLTAGE_BUDGET)
VARIANCE_FLOOR = tl.constexpr(constants.VARIANCE_FLOOR)
MOMENTUM = tl.constexpr(constants.MOMENTUM)
CHANNEL_TABLE_ROWS = 5  # gain, shift, mean, reciprocal deviation, and the gain's derivative by the variance
ROW_TABLE_ROWS = 3  # bias, largest possible input, largest weight
UNSPECIALISED_ARGUMENTS = [
    "output_count",
    "input_count",
    "tap_count",
    "output_stride",
    "input_stride",
    "span_size",
    "padded_output_count",
    "statistics_size",
    "training",
]


class Normalisation(NamedTuple):
    mean: tl.tensor
    variance: tl.tensor
    reciprocal_deviation: tl.tensor
    gain: tl.tensor
    shift: tl.tensor


@triton.jit
def round_half_to_even(values: tl.tensor) -> tl.tensor:
    nearest = tl.floor(values + 0.5)
    is_odd_tie = (nearest - values == 0.5) & (nearest % 2 != 0)
    return tl.where(is_odd_tie, nearest - 1, nearest)


@triton.jit
def normalise_channels(
    norm_ptrs: tl.tuple,
    statistics_ptr: tl.tensor,
    index_ptr: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    element_count: tl.tensor,
    statistics_size: int,
    training: int,
) -> Normalisation:
    """Return batch norm's terms for the input channels `channel`, from the batch's or the running statistics.

    `norm_ptrs` point to batch norm's weight, bias, running mean and running variance.
    """
    if training:
        index = tl.load(index_ptr + channel, mask, 0)
        total = tl.load(statistics_ptr + index)
        mean = total / element_count
        variance = (total + tl.load(statistics_ptr + statistics_size + index)) / element_count - mean * mean
    else:
        mean = tl.load(norm_ptrs[2] + channel, mask, 0)
        variance = tl.load(norm_ptrs[3] + channel, mask, 0)
    reciprocal_deviation = 1 / tl.sqrt_rn(tl.maximum(variance, VARIANCE_FLOOR))
    gain = tl.load(norm_ptrs[0] + channel, mask, 0) * reciprocal_deviation
    shift = tl.load(norm_ptrs[1] + channel, mask, 0) - gain * mean
    return Normalisation(mean, variance, reciprocal_deviation, gain, shift)


@triton.jit(do_not_specialize=UNSPECIALISED_ARGUMENTS)
def measure_weights(
    weight_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    running_mean_ptr: tl.tensor,
    running_variance_ptr: tl.tensor,
    batch_count_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    index_ptr: tl.tensor,
    sample_count_ptr: tl.tensor,
    channel_table_ptr: tl.tensor,
    row_table_ptr: tl.tensor,
    output_count: int,
    input_count: int,
    tap_count: int,
    output_stride: int,
    input_stride: int,
    statistics_size: int,
    training: int,
    elements_per_sample: float,
    tap_fraction: float,
    BLOCK: tl.constexpr,
) -> None:
    """Fill one output channel's column of the row table.

    An extra, last program fills the channel table and, in training, updates the running statistics.
    """
    output = tl.program_id(0)
    norm_ptrs = (norm_weight_ptr, norm_bias_ptr, running_mean_ptr, running_variance_ptr)
    element_count = tl.load(sample_count_ptr) * elements_per_sample
    if output < output_count:
        bias = tl.zeros((BLOCK,), tl.float32)
        weight_sum = bias
        magnitude = bias
        max_weight = bias
        for first in range(0, input_count * tap_count, BLOCK):
            position = first + tl.arange(0, BLOCK)
            channel = position // tap_count
            mask = channel < input_count
            norm = normalise_channels(
                norm_ptrs, statistics_ptr, index_ptr, channel, mask, element_count, statistics_size, training
            )
            float_weight = tl.load(
                weight_ptr + output * output_stride + channel * input_stride + position % tap_count, mask, 0
            )
            bias += float_weight * norm.shift
            weight_sum += float_weight * norm.gain
            magnitude += tl.abs(float_weight * norm.gain)
            max_weight = tl.maximum(max_weight, tl.abs(float_weight * norm.gain))
        tl.store(row_table_ptr + output, tl.sum(bias) * tap_fraction)
        tl.store(row_table_ptr + output_count + output, (tl.sum(magnitude) + tl.abs(tl.sum(weight_sum))) / 2)
        tl.store(row_table_ptr + 2 * output_count + output, tl.max(max_weight))
    else:
        batch_count = tl.load(batch_count_ptr) + 1
        momentum = tl.maximum(1 / batch_count, MOMENTUM)
        for first in range(0, input_count, BLOCK):
            channel = first + tl.arange(0, BLOCK)
            mask = channel < input_count
            norm = normalise_channels(
                norm_ptrs, statistics_ptr, index_ptr, channel, mask, element_count, statistics_size, training
            )
            derivative = -0.5 * norm.gain * norm.reciprocal_deviation * norm.reciprocal_deviation
            derivative = tl.where(norm.variance >= VARIANCE_FLOOR, derivative, 0.0)
            table_rows = (norm.gain, norm.shift, norm.mean, norm.reciprocal_deviation, derivative)
            for row in tl.static_range(len(table_rows)):
                tl.store(channel_table_ptr + row * input_count + channel, table_rows[row], mask)
            if training:
                mean = tl.load(running_mean_ptr + channel, mask, 0)
                variance = tl.load(running_variance_ptr + channel, mask, 0)
                tl.store(running_mean_ptr + channel, mean * (1 - momentum) + norm.mean * momentum, mask)
                tl.store(running_variance_ptr + channel, variance * (1 - momentum) + norm.variance * momentum, mask)
        tl.debug_barrier()  # every warp has read the batch count
        tl.store(batch_count_ptr, batch_count, training != 0)


@triton.jit
def select_threshold(row_table_ptr: tl.tensor, output_count: int, leak: tl.tensor, largest_input: float) -> tl.tensor:
    """Return the scale that fills the weights' range, unless the bias or the worst voltage would overflow first."""
    BLOCK: tl.constexpr = 256
    bias = tl.zeros((BLOCK,), tl.float32)
    max_input = bias
    weight = bias
    for first in range(0, output_count, BLOCK):
        output = first + tl.arange(0, BLOCK)
        mask = output < output_count
        bias = tl.maximum(bias, tl.abs(tl.load(row_table_ptr + output, mask, 0)))
        max_input = tl.maximum(max_input, tl.load(row_table_ptr + output_count + output, mask, 0))
        weight = tl.maximum(weight, tl.load(row_table_ptr + 2 * output_count + output, mask, 0))
    largest_bias = tl.max(bias)
    range_fraction = tl.maximum(leak * tl.max(weight) / MAX_WEIGHT, leak * largest_bias / MAX_BIAS)
    range_fraction = tl.maximum(range_fraction, (tl.max(max_input) * largest_input + largest_bias) / VOLTAGE_BUDGET)
    return tl.maximum(tl.minimum(tl.floor(1 / range_fraction), MAX_THRESHOLD), 1)


@triton.jit(do_not_specialize=UNSPECIALISED_ARGUMENTS)
def quantise_weights(
    weight_ptr: tl.tensor,
    leak_ptr: tl.tensor,
    channel_table_ptr: tl.tensor,
    row_table_ptr: tl.tensor,
    channel_map_ptr: tl.tensor,
    forward_weight_ptr: tl.tensor,
    backward_weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    neuron_ptr: tl.tensor,
    output_count: int,
    input_count: int,
    tap_count: int,
    output_stride: int,
    input_stride: int,
    span_size: int,
    padded_output_count: int,
    largest_input: float,
    BLOCK: tl.constexpr,
) -> None:
    """Write the integer weights as (outputs, taps, span) and as (span, taps, outputs), the bias and the neuron.

    `channel_map_ptr` gives the block's input channel for each channel of the span, or -1. The grid is (output
    blocks, span blocks, taps).
    """
    output = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    position = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tap = tl.program_id(2)
    channel = tl.load(channel_map_ptr + position, position < span_size, -1)
    float_index = output[:, None] * output_stride + channel[None, :] * input_stride + tap
    float_weight = tl.load(weight_ptr + float_index, (output < output_count)[:, None] & (channel >= 0)[None, :], 0)
    gain = tl.load(channel_table_ptr + channel, channel >= 0, 0)
    decay = tl.maximum(round_half_to_even(tl.sigmoid(tl.load(leak_ptr)) * FULL_DECAY), 1)
    threshold = select_threshold(row_table_ptr, output_count, decay / FULL_DECAY, largest_input)
    scale = decay * (threshold / FULL_DECAY)
    weight = round_half_to_even(float_weight * (gain * scale)[None, :] * 0.5) * 2
    mask = (output < padded_output_count)[:, None] & (position < span_size)[None, :]
    tl.store(forward_weight_ptr + (output[:, None] * tap_count + tap) * span_size + position[None, :], weight, mask)
    backward_index = (position[None, :] * tap_count + tap) * padded_output_count + output[:, None]
    tl.store(backward_weight_ptr + backward_index, weight, mask)
    if (tl.program_id(1) == 0) & (tap == 0):
        bias = round_half_to_even(tl.load(row_table_ptr + output, output < output_count, 0) * scale)
        tl.store(bias_ptr + output, bias.to(tl.int32), output < padded_output_count)
        if tl.program_id(0) == 0:
            tl.store(neuron_ptr, decay.to(tl.int32))
            tl.store(neuron_ptr + 1, threshold.to(tl.int32))


@triton.jit(do_not_specialize=UNSPECIALISED_ARGUMENTS)
def propagate_gradients(
    weight_ptr: tl.tensor,
    leak_ptr: tl.tensor,
    channel_table_ptr: tl.tensor,
    neuron_ptr: tl.tensor,
    channel_map_ptr: tl.tensor,
    index_ptr: tl.tensor,
    sample_count_ptr: tl.tensor,
    integer_weight_gradient_ptr: tl.tensor,
    bias_gradient_ptr: tl.tensor,
    decay_gradient_ptr: tl.tensor,
    weight_gradient_ptr: tl.tensor,
    norm_weight_gradient_ptr: tl.tensor,
    norm_bias_gradient_ptr: tl.tensor,
    leak_gradient_ptr: tl.tensor,
    statistics_gradient_ptr: tl.tensor,
    output_count: int,
    input_count: int,
    tap_count: int,
    output_stride: int,
    input_stride: int,
    span_size: int,
    statistics_size: int,
    training: int,
    elements_per_sample: float,
    tap_fraction: float,
    BLOCK: tl.constexpr,
) -> None:
    """Compute the gradients of the parameters and statistics from the integers', with a straight-through estimator.

    The grid is that of `quantise_weights`. Every gradient but the weight's is linear in the tile's sums, so each
    program adds its part.
    """
    output = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    position = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tap = tl.program_id(2)
    channel = tl.load(channel_map_ptr + position, position < span_size, -1)
    is_used = channel >= 0
    mask = (output < output_count)[:, None] & is_used[None, :]
    gain = tl.load(channel_table_ptr + channel, is_used, 0)
    shift = tl.load(channel_table_ptr + input_count + channel, is_used, 0)
    mean = tl.load(channel_table_ptr + 2 * input_count + channel, is_used, 0)
    threshold_fraction = tl.load(neuron_ptr + 1).to(tl.float32) / FULL_DECAY
    scale = tl.load(neuron_ptr).to(tl.float32) * threshold_fraction

    float_index = output[:, None] * output_stride + channel[None, :] * input_stride + tap
    float_weight = tl.load(weight_ptr + float_index, mask, 0)
    integer_index = (output[:, None] * tap_count + tap) * span_size + position[None, :]
    integer_gradient = tl.load(integer_weight_gradient_ptr + integer_index, mask, 0)
    bias_gradient = tl.load(bias_gradient_ptr + output, output < output_count, 0)[:, None] * tap_fraction
    float_gradient = (integer_gradient * gain[None, :] + bias_gradient * shift[None, :]) * scale
    tl.store(weight_gradient_ptr + float_index, float_gradient, mask)

    weight_term = tl.sum(integer_gradient * float_weight, 0)
    bias_term = tl.sum(bias_gradient * float_weight, 0)
    shift_gradient = bias_term * scale
    gain_gradient = weight_term * scale - mean * shift_gradient
    reciprocal_deviation = tl.load(channel_table_ptr + 3 * input_count + channel, is_used, 0)
    tl.atomic_add(norm_weight_gradient_ptr + channel, gain_gradient * reciprocal_deviation, is_used, sem="relaxed")
    tl.atomic_add(norm_bias_gradient_ptr + channel, shift_gradient, is_used, sem="relaxed")

    is_first = (tl.program_id(0) == 0) & (tl.program_id(1) == 0) & (tap == 0)
    decay_gradient = tl.sum(gain * weight_term + shift * bias_term) * threshold_fraction
    decay_gradient += tl.load(decay_gradient_ptr, is_first, 0)
    leak = tl.sigmoid(tl.load(leak_ptr))
    is_clamped = leak * FULL_DECAY <= 0.5
    leak_gradient = tl.where(is_clamped, 0.0, decay_gradient * FULL_DECAY * leak * (1 - leak))
    tl.atomic_add(leak_gradient_ptr, leak_gradient, sem="relaxed")

    if training:
        element_count = tl.load(sample_count_ptr) * elements_per_sample
        index = tl.load(index_ptr + channel, is_used, 0)
        variance_gradient = gain_gradient * tl.load(channel_table_ptr + 4 * input_count + channel, is_used, 0)
        sum_gradient = (variance_gradient * (1 - 2 * mean) - gain * shift_gradient) / element_count
        tl.atomic_add(statistics_gradient_ptr + index, sum_gradient, is_used, sem="relaxed")
        excess_gradient = variance_gradient / element_count
        tl.atomic_add(statistics_gradient_ptr + statistics_size + index, excess_gradient, is_used, sem="relaxed")
