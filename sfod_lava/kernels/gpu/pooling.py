"""Max pooling of spikes, with steps counted as samples."""

import triton
import triton.language as tl

from sfod_lava.kernels.gpu.convolution import (
    CHANNEL_GROUP,
    compute_input_indices,
    compute_output_indices,
    get_program_tile,
    load_geometry,
    map_positions_to_taps,
)


@triton.jit
def run_pool_forward(
    input_ptr: tl.tensor,
    spike_ptr: tl.tensor,
    argmax_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    geometry_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Store each window's maximum.

    In training `argmax_ptr` gets the first tap that holds it, as in torch, and `sum_ptr` each channel's spike count.
    In inference both are None.
    """
    geometry = load_geometry(geometry_ptr)
    rows, column = get_program_tile(geometry, BLOCK_M, BLOCK_N)
    index, mask, _ = compute_output_indices(geometry, rows, column)
    channel_count = geometry.output_groups * CHANNEL_GROUP
    maximum = tl.full((BLOCK_M, BLOCK_N), -1, tl.float32)
    argmax_tap = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for tap in range(geometry.tap_count):
        taps = map_positions_to_taps(geometry, tap * channel_count + column, CHANNEL_GROUP)
        input_index, is_inside = compute_input_indices(geometry, rows, taps, CHANNEL_GROUP)
        spikes = tl.load(input_ptr + input_index, is_inside & mask, 0).to(tl.float32)
        is_larger = is_inside & (spikes > maximum)
        argmax_tap = tl.where(is_larger, tap, argmax_tap)
        maximum = tl.where(is_larger, spikes, maximum)
    tl.store(spike_ptr + index, maximum, mask)
    if argmax_ptr is not None:
        argmax_index = (rows.output_pixel * channel_count)[:, None] + column[None, :]
        tl.store(argmax_ptr + argmax_index, argmax_tap.to(tl.uint8), mask)
        tl.atomic_add(sum_ptr + column, tl.sum(tl.where(mask, maximum, 0.0), 0), column < channel_count, sem="relaxed")


@triton.jit(do_not_specialize=["accumulate"])
def run_pool_backward(
    spike_gradient_ptr: tl.tensor,
    sum_gradient_ptr: tl.tensor,
    argmax_ptr: tl.tensor,
    input_gradient_ptr: tl.tensor,
    geometry_ptr: tl.tensor,
    accumulate: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Gather each input's gradient from the windows whose argmax it is. The geometry is the pooling's adjoint."""
    geometry = load_geometry(geometry_ptr)
    rows, column = get_program_tile(geometry, BLOCK_M, BLOCK_N)
    index, mask, _ = compute_output_indices(geometry, rows, column)
    channel_count = geometry.output_groups * CHANNEL_GROUP
    sum_gradient = tl.load(sum_gradient_ptr + column, column < channel_count, 0)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if accumulate:
        total = tl.load(input_gradient_ptr + index, mask, 0).to(tl.float32)
    for tap in range(geometry.tap_rows * geometry.tap_columns):
        taps = map_positions_to_taps(geometry, tap * channel_count + column, CHANNEL_GROUP)
        window_index, is_inside = compute_input_indices(geometry, rows, taps, CHANNEL_GROUP)
        is_inside &= mask
        window = rows.input_pixel[:, None] + (taps.shift_y * geometry.input_width + taps.shift_x)[None, :]
        argmax_tap = tl.load(argmax_ptr + (window * channel_count + column[None, :]), is_inside, 0)
        gradient = tl.load(spike_gradient_ptr + window_index, is_inside, 0).to(tl.float32) + sum_gradient
        total += tl.where(is_inside & (argmax_tap == (taps.weight_index // channel_count)[None, :]), gradient, 0.0)
    tl.store(input_gradient_ptr + index, total, mask)
