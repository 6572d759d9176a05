"""The kernels of a spiking layer's forward and backward pass.

Spikes, weights and gradients are bfloat16, which holds spikes and Loihi's even weights exactly. Products accumulate
in float32 and feed directly into the integer neuron, so the forward pass is exact.
"""

import triton
import triton.language as tl

from sfod_lava.kernels.gpu.convolution import (
    CHANNEL_GROUP,
    accumulate_products,
    compute_input_indices,
    compute_output_indices,
    get_program_tile,
    load_geometry,
    map_positions_to_taps,
    map_rows_to_pixels,
)
from sfod_lava.kernels.gpu.neuron import compute_step_gradients, integrate_input, is_above_threshold, normalise_voltage


@triton.jit(do_not_specialize=["channel_count"])
def load_windows(
    window_ptr: tl.tensor,
    spike_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    geometry_ptr: tl.tensor,
    channel_count: int,
    STEPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Copy contiguous (N, T, C, H, W) windows into the input's buffer, and add each channel's spike count."""
    geometry = load_geometry(geometry_ptr)
    rows, column = get_program_tile(geometry, BLOCK_M, BLOCK_N)
    output_index, mask, step_size = compute_output_indices(geometry, rows, column)
    plane_size = geometry.output_height * geometry.output_width
    first = rows.output_pixel // plane_size * (STEPS * channel_count * plane_size) + rows.output_pixel % plane_size
    window_index = first[:, None] + column[None, :] * plane_size
    window_mask = mask & (column < channel_count)[None, :]
    counts = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in tl.static_range(STEPS):
        spikes = tl.load(window_ptr + window_index + step * channel_count * plane_size, window_mask, 0).to(tl.float32)
        tl.store(spike_ptr + output_index + step * step_size, spikes, mask)
        counts += spikes
    tl.atomic_add(sum_ptr + column, tl.sum(counts, 0), column < channel_count, sem="relaxed")


@triton.jit
def run_layer_forward(
    input_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    neuron_ptr: tl.tensor,
    spike_ptr: tl.tensor,
    distance_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    geometry_ptr: tl.tensor,
    STEPS: tl.constexpr,
    STEP_GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Run a convolution and its neurons from a zero state. `neuron_ptr` holds the decay and the threshold.

    Stores the spikes, adds each channel's spike count, and stores the normalised voltages for the backward pass as
    contiguous (steps * samples, H, W, C).
    """
    geometry = load_geometry(geometry_ptr)
    rows, column = get_program_tile(geometry, BLOCK_M, BLOCK_N)
    channel_count = geometry.output_groups * CHANNEL_GROUP
    plane_size = geometry.sample_count * geometry.output_height * geometry.output_width * channel_count
    bias = tl.load(bias_ptr + column, column < channel_count, 0)[None, :]
    decay = tl.load(neuron_ptr)
    threshold = tl.load(neuron_ptr + 1)
    voltage = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    counts = tl.zeros((BLOCK_N,), tl.float32)
    for first_step in range(0, STEPS, STEP_GROUP):
        sums = accumulate_products(
            input_ptr, weight_ptr, geometry, rows, column, first_step, STEP_GROUP, BLOCK_K, CHANNEL_GROUP, tl.float32
        )
        spike_index, mask, step_size = compute_output_indices(geometry, rows, column)
        distance_index = (rows.output_pixel * channel_count)[:, None] + column[None, :]
        spike_counts = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for offset in tl.static_range(STEP_GROUP):
            voltage = integrate_input(voltage, sums[offset].to(tl.int32), bias, decay)
            spikes = is_above_threshold(voltage, threshold)
            distance = normalise_voltage(voltage, threshold)
            tl.store(distance_ptr + (distance_index + (first_step + offset) * plane_size), distance, mask)
            tl.store(spike_ptr + (spike_index + (first_step + offset) * step_size), spikes.to(tl.float32), mask)
            spike_counts += spikes.to(tl.float32)
            voltage = tl.where(spikes, 0, voltage)
        counts += tl.sum(tl.where(rows.mask[:, None], spike_counts, 0.0), 0)
    tl.atomic_add(sum_ptr + column, counts, column < channel_count, sem="relaxed")


@triton.jit
def run_neuron_backward(
    spike_gradient_ptr: tl.tensor,
    sum_gradient_ptr: tl.tensor,
    distance_ptr: tl.tensor,
    neuron_ptr: tl.tensor,
    bias_gradient_ptr: tl.tensor,
    decay_gradient_ptr: tl.tensor,
    geometry_ptr: tl.tensor,
    STEPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Backpropagate through time: overwrite the distances with the synaptic input's gradient.

    Also accumulates the gradients of the bias and of the decay.
    """
    geometry = load_geometry(geometry_ptr)
    rows, column = get_program_tile(geometry, BLOCK_M, BLOCK_N)
    spike_index, mask, step_size = compute_output_indices(geometry, rows, column)
    pixel_count = geometry.sample_count * geometry.output_height * geometry.output_width
    channel_count = geometry.output_groups * CHANNEL_GROUP
    sum_gradient = tl.load(sum_gradient_ptr + column, column < channel_count, 0)[None, :]
    decay = tl.load(neuron_ptr)
    threshold = tl.load(neuron_ptr + 1)
    gradient = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    bias_gradient = gradient
    decay_gradient = gradient
    for step in tl.static_range(STEPS - 1, -1, -1):
        distance_index = ((rows.output_pixel + step * pixel_count) * channel_count)[:, None] + column[None, :]
        distance = tl.load(distance_ptr + distance_index, mask, 0).to(tl.float32)
        spike_gradient = tl.load(spike_gradient_ptr + (spike_index + step * step_size), mask, 0).to(tl.float32)
        spike_gradient = tl.where(mask, spike_gradient + sum_gradient, 0.0)
        gradient, decay_term = compute_step_gradients(spike_gradient, gradient, distance, decay, threshold)
        bias_gradient += gradient
        decay_gradient += decay_term
        tl.store(distance_ptr + distance_index, gradient, mask)
    tl.atomic_add(bias_gradient_ptr + column, tl.sum(bias_gradient, 0), column < channel_count, sem="relaxed")
    tl.atomic_add(decay_gradient_ptr, tl.sum(decay_gradient), sem="relaxed")


@triton.jit(do_not_specialize=["accumulate"])
def compute_input_gradient(
    current_gradient_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    input_gradient_ptr: tl.tensor,
    geometry_ptr: tl.tensor,
    accumulate: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Apply the adjoint convolution, with steps counted as samples. With `accumulate`, add to what is stored."""
    geometry = load_geometry(geometry_ptr)
    rows, column = get_program_tile(geometry, BLOCK_M, BLOCK_N)
    sums = accumulate_products(
        current_gradient_ptr, weight_ptr, geometry, rows, column, 0, 1, BLOCK_K, CHANNEL_GROUP, tl.float32
    )
    index, mask, _ = compute_output_indices(geometry, rows, column)
    total = sums[0]
    if accumulate:
        total += tl.load(input_gradient_ptr + index, mask, 0).to(tl.float32)
    tl.store(input_gradient_ptr + index, total, mask)


@triton.jit
def compute_weight_gradient(
    input_ptr: tl.tensor,
    current_gradient_ptr: tl.tensor,
    weight_gradient_ptr: tl.tensor,
    geometry_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Add to a (BLOCK_K, BLOCK_N) tile of the float32 weight gradient. The grid's third axis splits the pixels."""
    geometry = load_geometry(geometry_ptr)
    channel_count = geometry.output_groups * CHANNEL_GROUP
    column_blocks = tl.cdiv(channel_count, BLOCK_N)
    column = tl.program_id(0) % column_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    position = tl.program_id(0) // column_blocks * BLOCK_K + tl.arange(0, BLOCK_K)
    taps = map_positions_to_taps(geometry, position, CHANNEL_GROUP)
    row_blocks = tl.cdiv(geometry.sample_count * geometry.grid_height * geometry.grid_width, BLOCK_M)
    total = tl.zeros((BLOCK_K, BLOCK_N), tl.float32)
    for block in range(tl.program_id(2), row_blocks, tl.num_programs(2)):
        rows = map_rows_to_pixels(geometry, block * BLOCK_M + tl.arange(0, BLOCK_M))
        input_index, input_mask = compute_input_indices(geometry, rows, taps, CHANNEL_GROUP)
        output_index, output_mask, _ = compute_output_indices(geometry, rows, column)
        inputs = tl.load(input_ptr + input_index, input_mask, 0)
        gradient = tl.load(current_gradient_ptr + output_index, output_mask, 0)
        total = tl.dot(tl.trans(inputs), gradient, total)
    weight_offset = column * geometry.tap_count * geometry.input_vectors * CHANNEL_GROUP
    mask = taps.mask[:, None] & (column < channel_count)[None, :]
    tl.atomic_add(
        weight_gradient_ptr + (taps.weight_index[:, None] + weight_offset[None, :]), total, mask, sem="relaxed"
    )
