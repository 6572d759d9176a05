"""Kernels for the layers that `inference.run_layer` does not cover: graded spikes, delays, recurrence, current decay.

Synapses and neurons are separate launches, joined by an int64 (steps, N, H, W, C) buffer of synaptic input. Inputs and
weights wider than int8 are split into signed base-256 digits, so their products are still exact on the tensor cores.
"""

import triton
import triton.language as tl

from sfod_lava.graph import nodes
from sfod_lava.kernels.gpu.convolution import CHANNEL_GROUP, accumulate_products, get_program_tile, load_geometry
from sfod_lava.kernels.gpu.inference import VECTOR
from sfod_lava.kernels.gpu.neuron import (
    DECAY_BITS,
    FULL_DECAY,
    STATE_SHIFT,
    clamp_voltage,
    is_above_threshold,
    wrap_current,
)

GRADED_SHIFT = tl.constexpr(nodes.GRADED_SHIFT)
CUBA = tl.constexpr(int(nodes.Dynamics.CUBA))
DELTA = tl.constexpr(int(nodes.Dynamics.DELTA))
SIGMA = tl.constexpr(int(nodes.Dynamics.SIGMA))


@triton.jit(do_not_specialize=["element_count", "channel_count", "padded_channel_count"])
def split_digits(
    value_ptr: tl.tensor,
    digit_ptr: tl.tensor,
    element_count: int,
    channel_count: int,
    padded_channel_count: int,
    DIGITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Split int32 (pixels, channels) into int8 (DIGITS, pixels, padded channels), least significant digit first.

    `element_count` is the size of one digit's array.
    """
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < element_count
    channel = index % padded_channel_count
    source_index = index // padded_channel_count * channel_count + channel
    value = tl.load(value_ptr + source_index, mask & (channel < channel_count), 0)
    for position in tl.static_range(DIGITS):
        digit = value.to(tl.int8)
        tl.store(digit_ptr + position * element_count + index, digit, mask)
        value = (value - digit) >> 8


@triton.jit(
    do_not_specialize=["pixel_count", "channel_count", "step_size", "weight_digits", "weight_shift", "unused_bits"]
)
def add_synaptic_input(
    input_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    delay_ptr: tl.tensor,
    synaptic_input_ptr: tl.tensor,
    geometry_ptr: tl.tensor,
    pixel_count: int,
    channel_count: int,
    step_size: int,
    weight_digits: int,
    weight_shift: int,
    unused_bits: int,
    INPUT_DIGITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Convolve, wrap to 32 - `unused_bits` bits, and add the result `delay_ptr[channel]` steps later.

    The geometry counts steps as samples, and only its first `pixel_count` output pixels are stored. The weights are
    `weight_digits` int8 arrays, most significant first, and are multiplied by 2 ** `weight_shift`.
    """
    geometry = load_geometry(geometry_ptr)
    rows, column = get_program_tile(geometry, BLOCK_M, BLOCK_N)
    weight_count = geometry.output_groups * CHANNEL_GROUP * geometry.tap_count * geometry.input_vectors * VECTOR
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for weight_digit in range(weight_digits):
        # The input's digits are passed as steps, so each weight tile is loaded once for all of them.
        sums = accumulate_products(
            input_ptr,
            weight_ptr + weight_digit * weight_count,
            geometry,
            rows,
            column,
            0,
            INPUT_DIGITS,
            BLOCK_K,
            VECTOR,
            tl.int32,
        )
        total = total << 8
        for position in tl.static_range(INPUT_DIGITS):
            total += sums[position] << 8 * position
    total = total << weight_shift + unused_bits >> unused_bits
    column_mask = column < channel_count
    delay = tl.load(delay_ptr + column, column_mask, 0).to(tl.int64)
    index = (rows.output_pixel.to(tl.int64) * channel_count)[:, None] + (delay * step_size + column)[None, :]
    mask = (rows.mask & (rows.output_pixel < pixel_count))[:, None] & column_mask[None, :]
    tl.store(synaptic_input_ptr + index, tl.load(synaptic_input_ptr + index, mask, 0) + total, mask)


@triton.jit
def apply_decay(value: tl.tensor, decay: tl.tensor) -> tl.tensor:
    """Return int32 `value` times (1 - `decay` / 4096), rounded toward zero, as int64."""
    magnitude = tl.abs(value.to(tl.int64)) * (FULL_DECAY - decay) >> DECAY_BITS
    return tl.where(value < 0, -magnitude, magnitude)


@triton.jit(
    do_not_specialize=[
        "neuron_count",
        "channel_count",
        "first_channel",
        "pixel_stride",
        "first_step",
        "step_count",
        "threshold",
        "shift",
    ]
)
def update_neurons(
    synaptic_input_ptr: tl.tensor,
    current_ptr: tl.tensor,
    voltage_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    spike_ptr: tl.tensor,
    value_ptr: tl.tensor,
    neuron_count: int,
    channel_count: int,
    first_channel: int,
    pixel_stride: int,
    first_step: int,
    step_count: int,
    threshold: int,
    shift: int,
    DYNAMICS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Run `dynamics.update_neurons` on `neuron_count` neurons, whose current, voltage and bias are int32 (N, H, W, C).

    `decay_ptr` holds each channel's current decay, and then its voltage decay. `spike_ptr` is an int8 buffer of
    `pixel_stride` channels, and gets 1 for each nonzero spike. Graded spikes also go to `value_ptr`, as int32.
    """
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < neuron_count
    channel = index % channel_count
    spike_index = index // channel_count * pixel_stride + first_channel + channel
    spike_step_size = neuron_count // channel_count * pixel_stride
    current = tl.load(current_ptr + index, mask, 0)
    voltage = tl.load(voltage_ptr + index, mask, 0)
    bias = tl.load(bias_ptr + index, mask, 0)
    current_decay = tl.load(decay_ptr + channel)
    voltage_decay = tl.load(decay_ptr + channel_count + channel)
    for step in range(first_step, first_step + step_count):
        # Every neuron wraps its current to 32 bits, so the upper bits have no effect.
        synaptic_input = tl.load(synaptic_input_ptr + step * neuron_count + index, mask, 0).to(tl.int32)
        if DYNAMICS == CUBA:
            current = wrap_current(apply_decay(current, current_decay).to(tl.int32) + (synaptic_input << STATE_SHIFT))
            total = apply_decay(voltage, voltage_decay) + current + (bias << STATE_SHIFT)
            voltage = clamp_voltage(total).to(tl.int32)
            spikes = is_above_threshold(voltage, threshold).to(tl.int32)
            voltage = tl.where(spikes != 0, 0, voltage)
        else:
            current = synaptic_input << GRADED_SHIFT if DYNAMICS == DELTA else current + synaptic_input
            if DYNAMICS == SIGMA:
                spikes = current
            else:
                activation = current if DYNAMICS == DELTA else tl.maximum(current + (bias << GRADED_SHIFT), 0)
                delta = activation - voltage
                limit = threshold << STATE_SHIFT + shift
                output = tl.where((delta >= limit) | (delta <= -limit), delta, 0)
                voltage += output
                spikes = output >> shift
            tl.store(value_ptr + step * neuron_count + index, spikes, mask)
        tl.store(spike_ptr + step * spike_step_size + spike_index, (spikes != 0).to(tl.int8), mask)
    tl.store(current_ptr + index, current, mask)
    tl.store(voltage_ptr + index, voltage, mask)
