"""The CPU training kernels. Each thread has a fixed range of the pixels, so the results are deterministic.

Spikes, voltages and gradients are three arenas with the same indexing: (cell * step_count + step) * 16 + lane.
A layer's backward pass overwrites its voltages with its current gradients, and clears its spike gradients.
Throughout, `memory` is a `TrainingMemory` and `addresses` is an `Addresses`.
"""

from typing import Any

import numpy as np
from numba import prange

from sfod_lava.graph.nodes import Array
from sfod_lava.kernels.cpu import lanes
from sfod_lava.kernels.cpu.jit import inlined, parallel
from sfod_lava.kernels.cpu.lanes import LANES
from sfod_lava.kernels.cpu.neuron import apply_threshold, compute_step_gradients, integrate_input
from sfod_lava.kernels.cpu.product import (
    GROUP_PIXELS,
    PASS_QUADS,
    SUMS_PER_ROW,
    TILE_BLOCKS,
    fill_row_addresses,
    multiply_gradients,
    multiply_spikes,
)
from sfod_lava.kernels.cpu.threads import compute_thread_range

INT16_BYTES = 2


@parallel
def pack_weights(weights: Array, indices: Array, packed: Array) -> None:
    """Set `packed[i]` to half of the even `weights[indices[i]]`, which fits int8, or to 0 for a negative index."""
    for position in prange(len(indices)):
        packed[position] = weights[np.uintp(indices[position])] * np.float32(0.5) if indices[position] >= 0 else 0


@parallel
def unpack_gradients(partial_gradients: Array, indices: Array, gradient: Array) -> None:
    """Add the threads' packed `partial_gradients` to `gradient` at `indices`, and clear them."""
    for position in prange(len(indices)):
        total = np.float32(0)
        for thread in range(len(partial_gradients)):
            total += partial_gradients[thread, position]
            partial_gradients[thread, position] = 0
        if indices[position] >= 0:
            gradient[np.uintp(indices[position])] += total


@parallel
def run_layer_forward(
    memory: Any, addresses: Any, weights: Array, constants: Any, scratch: Any, spike_counts: Array
) -> None:
    """Run one phase of a convolution and its neurons, and add to the (threads, channels) `spike_counts`.

    `constants` is (biases, decay, threshold, quads per pass).
    """
    for thread in prange(len(spike_counts)):
        rows = scratch[0][thread]
        sums = scratch[1][thread]
        _run_forward_thread(memory, addresses, weights, constants, rows, sums, spike_counts, np.intp(thread))


@inlined
def _run_forward_thread(
    memory: Any,
    addresses: Any,
    weights: Array,
    constants: Any,
    rows: Array,
    sums: Array,
    spike_counts: Array,
    thread: int,
) -> None:
    biases, decay, threshold, quads_per_pass = constants
    step_count = memory.step_count
    first_pixel, stop_pixel = compute_thread_range(len(addresses.source_offsets), thread, len(spike_counts))
    for start in range(first_pixel, stop_pixel, GROUP_PIXELS):
        stop = min(stop_pixel, start + GROUP_PIXELS)
        cells = addresses.source_offsets[start:stop]
        group_rows = rows[: fill_row_addresses(rows, cells, step_count, step_count * LANES, LANES)]
        for tile in range(0, len(addresses.blocks), TILE_BLOCKS):
            block_count = min(TILE_BLOCKS, len(addresses.blocks) - tile)
            multiply_spikes(
                memory.spikes, group_rows, addresses.reads, weights, sums, tile, block_count, quads_per_pass
            )
            for block in range(tile, tile + block_count):
                bias = lanes.load_vector(biases, block * LANES)
                spike_count = lanes.load_vector(spike_counts[thread], block * LANES)
                sum_index = (block - tile) * LANES
                for pixel in range(start, stop):
                    index = (addresses.blocks[block] + addresses.target_offsets[pixel]) * step_count * LANES
                    voltage = lanes.create_zeros()
                    for _ in range(step_count):
                        synaptic_input = lanes.load_vector(sums, sum_index) << 1  # the weights were halved
                        voltage_before_reset = integrate_input(voltage, synaptic_input, bias, decay)
                        spikes, voltage = apply_threshold(voltage_before_reset, threshold)
                        lanes.store_vector(memory.spikes, index, spikes)
                        lanes.store_vector(memory.voltages, index, voltage_before_reset)
                        spike_count = spike_count + spikes
                        index = index + LANES
                        sum_index = sum_index + SUMS_PER_ROW
                lanes.store_vector(spike_counts[thread], block * LANES, spike_count)


@parallel
def run_neuron_backward(memory: Any, blocks: Array, pixels: Array, constants: Any, totals: Array) -> None:
    """Backpropagate a layer's spike gradients through time, to its current gradients.

    `constants` is (gradient of each channel's spike count, decay, threshold). The (threads, 3, channels) `totals`
    receives the bias gradient, the decay gradient, and the largest magnitude of a current gradient.
    """
    for thread in prange(len(totals)):
        first_pixel, stop_pixel = compute_thread_range(len(pixels), np.intp(thread), len(totals))
        _run_backward_thread(memory, blocks, pixels[first_pixel:stop_pixel], constants, totals[thread])


@inlined
def _run_backward_thread(memory: Any, blocks: Array, pixels: Array, constants: Any, totals: Array) -> None:
    count_gradients, decay, threshold = constants
    cell_size = memory.step_count * LANES
    for block in range(len(blocks)):
        count_gradient = lanes.load_vector(count_gradients, block * LANES)
        bias_gradient = lanes.create_float_zeros()
        decay_gradient = lanes.create_float_zeros()
        max_magnitude = lanes.create_float_zeros()
        for pixel in pixels:
            index = (blocks[block] + pixel + 1) * cell_size
            current_gradient = lanes.create_float_zeros()
            for _ in range(memory.step_count):
                index -= LANES
                spike_gradient = lanes.load_vector(memory.spike_gradients, index) + count_gradient
                voltage = lanes.load_vector(memory.voltages, index)
                current_gradient, step_decay_gradient = compute_step_gradients(
                    spike_gradient, current_gradient, voltage, decay, threshold
                )
                lanes.store_vector(memory.current_gradients, index, current_gradient)
                lanes.store_vector(memory.spike_gradients, index, lanes.create_float_zeros())
                bias_gradient = bias_gradient + current_gradient
                decay_gradient = decay_gradient + step_decay_gradient
                max_magnitude = lanes.maximum(max_magnitude, lanes.maximum(current_gradient, 0 - current_gradient))
        lanes.store_vector(totals[0], block * LANES, bias_gradient)
        lanes.store_vector(totals[1], block * LANES, decay_gradient)
        lanes.store_vector(totals[2], block * LANES, max_magnitude)


@parallel
def quantise_gradients(gradients: Array, scale: float, output: Array) -> None:
    """Fill the int16 `output` with the float32 `gradients` times `scale`, rounded."""
    for row in prange(len(gradients) // LANES):
        scaled = lanes.load_vector(gradients, row * LANES) * scale
        lanes.store_vector(output, row * LANES, lanes.round_to_integers(scaled))


@parallel
def accumulate_input_gradient(memory: Any, addresses: Any, operands: Any, scratch: Any) -> None:
    """Add one phase of the backward convolution to the source's spike gradients.

    `operands` is (bytes of the int16 gradients, bytes of the int16 weights, scale of their product).
    """
    for thread in prange(len(scratch[0])):
        first_pixel, stop_pixel = compute_thread_range(len(addresses.source_offsets), np.intp(thread), len(scratch[0]))
        rows = scratch[0][thread]
        sums = scratch[1][thread]
        _run_input_gradient_thread(memory, addresses, operands, rows, sums, first_pixel, stop_pixel)


@inlined
def _run_input_gradient_thread(
    memory: Any, addresses: Any, operands: Any, rows: Array, sums: Array, first_pixel: int, stop_pixel: int
) -> None:
    gradients, weights, scale = operands
    step_count = memory.step_count
    row_bytes = LANES * INT16_BYTES
    for start in range(first_pixel, stop_pixel, GROUP_PIXELS):
        stop = min(stop_pixel, start + GROUP_PIXELS)
        cells = addresses.source_offsets[start:stop]
        group_rows = rows[: fill_row_addresses(rows, cells, step_count, step_count * row_bytes, row_bytes)]
        for tile in range(0, len(addresses.blocks), TILE_BLOCKS):
            block_count = min(TILE_BLOCKS, len(addresses.blocks) - tile)
            multiply_gradients(gradients, group_rows, addresses.reads, weights, sums, tile, block_count, PASS_QUADS)
            for block in range(tile, tile + block_count):
                sum_index = (block - tile) * LANES
                for pixel in range(start, stop):
                    index = (addresses.blocks[block] + addresses.target_offsets[pixel]) * step_count * LANES
                    for _ in range(step_count):
                        previous = lanes.load_vector(memory.spike_gradients, index)
                        total = previous + lanes.load_vector(sums, sum_index) * scale
                        lanes.store_vector(memory.spike_gradients, index, total)
                        index = index + LANES
                        sum_index = sum_index + SUMS_PER_ROW


@parallel
def compute_rates(memory: Any, blocks: Array, pixels: Array, rates: Array) -> None:
    """Fill the (pixels, channels) `rates` with the mean of the spikes over the steps."""
    for pixel in prange(len(rates)):
        for block in range(len(blocks)):
            first_row = (blocks[block] + pixels[pixel]) * memory.step_count
            spike_count = lanes.create_zeros()
            for row in range(first_row, first_row + memory.step_count):
                spike_count = spike_count + lanes.load_vector(memory.spikes, row * LANES)
            lanes.store_vector(rates[pixel], block * LANES, lanes.convert_to_floats(spike_count) / memory.step_count)


@parallel
def add_rate_gradient(memory: Any, blocks: Array, pixels: Array, rate_gradient: Array) -> None:
    """Add the (pixels, channels) gradient of `compute_rates` to the spike gradients."""
    for pixel in prange(len(rate_gradient)):
        for block in range(len(blocks)):
            first_row = (blocks[block] + pixels[pixel]) * memory.step_count
            step_gradient = lanes.load_vector(rate_gradient[pixel], block * LANES) / memory.step_count
            for row in range(first_row, first_row + memory.step_count):
                total = lanes.load_vector(memory.spike_gradients, row * LANES) + step_gradient
                lanes.store_vector(memory.spike_gradients, row * LANES, total)


@parallel
def run_channelwise_forward(memory: Any, addresses: Any, source_block_stride: int, max_value: int, sums: Array) -> None:
    """Sum the reads and clamp to `max_value`, which is 1 for max pooling.

    The (threads, 2, channels) `sums` receives the sums of the values and of their squares.
    """
    cell_size = memory.step_count * LANES
    for thread in prange(len(sums)):
        first_pixel, stop_pixel = compute_thread_range(len(addresses.source_offsets), np.intp(thread), len(sums))
        for block in range(len(addresses.blocks)):
            value_sum = lanes.create_zeros()
            square_sum = lanes.create_zeros()
            for pixel in range(first_pixel, stop_pixel):
                source = (addresses.source_offsets[pixel] + block * source_block_stride) * cell_size
                target = (addresses.target_offsets[pixel] + addresses.blocks[block]) * cell_size
                for offset in range(0, cell_size, LANES):
                    value = lanes.create_zeros()
                    for read in range(len(addresses.reads)):
                        value = value + lanes.load_vector(memory.spikes, source + addresses.reads[read] + offset)
                    value = lanes.minimum(value, max_value)
                    lanes.store_vector(memory.spikes, target + offset, value)
                    value_sum = value_sum + value
                    square_sum = square_sum + value * value
            lanes.store_vector(sums[thread, 0], block * LANES, value_sum)
            lanes.store_vector(sums[thread, 1], block * LANES, square_sum)


@parallel
def run_channelwise_backward(
    memory: Any,
    addresses: Any,
    source_block_stride: int,
    first_valid_taps: Array,
    sums_gradient: Array,
    source_gradients: Array,
) -> None:
    """Add the gradients of a sum or a max pooling to `source_gradients`, and clear its own.

    A sum's gradient goes to every read. A maximum's goes, as in torch, to the first spike, or if there is none to the
    pixel's entry in `first_valid_taps`. Those entries are negative for a sum.
    """
    cell_size = memory.step_count * LANES
    pixel_count = len(first_valid_taps)
    block_count = len(addresses.blocks)
    # Pooling windows overlap, so only samples and blocks can run in parallel.
    for task in prange(len(addresses.source_offsets) // pixel_count * block_count):
        sample, block = divmod(np.intp(task), block_count)
        value_gradient = lanes.load_vector(sums_gradient[0], block * LANES)
        square_gradient = lanes.load_vector(sums_gradient[1], block * LANES)
        for pixel in range(pixel_count):
            source = (addresses.source_offsets[sample * pixel_count + pixel] + block * source_block_stride) * cell_size
            target = (addresses.target_offsets[sample * pixel_count + pixel] + addresses.blocks[block]) * cell_size
            for offset in range(0, cell_size, LANES):
                value = lanes.load_vector(memory.spikes, target + offset)
                spike_gradient = lanes.load_vector(memory.spike_gradients, target + offset)
                remaining_gradient = spike_gradient + value_gradient + square_gradient * (value << 1)
                lanes.store_vector(memory.spike_gradients, target + offset, lanes.create_float_zeros())
                for read in range(len(addresses.reads)):
                    index = source + addresses.reads[read] + offset
                    gradient = remaining_gradient
                    if first_valid_taps[pixel] >= 0:
                        has_spike = lanes.minimum(lanes.load_vector(memory.spikes, index), 1)
                        gradient = remaining_gradient * (has_spike + (1 - value) * (read == first_valid_taps[pixel]))
                        remaining_gradient = remaining_gradient - gradient
                    lanes.store_vector(source_gradients, index, lanes.load_vector(source_gradients, index) + gradient)
