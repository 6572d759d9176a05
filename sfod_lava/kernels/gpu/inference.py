"""The inference kernels: int8 spikes and weights on the tensor cores, and the counts of those spikes."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sfod_lava.kernels.gpu import buffers
from sfod_lava.kernels.gpu.convolution import (
    CHANNEL_GROUP,
    accumulate_products,
    compute_output_indices,
    get_program_tile,
    load_geometry,
)
from sfod_lava.kernels.gpu.neuron import integrate_input, is_above_threshold

VECTOR = tl.constexpr(buffers.ROW_ALIGNMENT)


class CountTask(NamedTuple):
    """Pixels of one fan-out class of one producer, and a block of its channels. Addresses count CHANNEL_GROUPs."""

    address: int  # of the block at the first pixel, sample and step, from the start of all buffers
    pixel_stride: int
    image_stride: int
    first_pixel: int  # an index into the list of pixels
    pixel_count: int
    channel_count: int
    first_counter: int


COUNT_TASK_FIELDS = tl.constexpr(len(CountTask._fields))


@triton.jit(do_not_specialize=["decay", "threshold"])
def run_layer(
    input_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    spike_ptr: tl.tensor,
    voltage_ptr: tl.tensor,
    geometry_ptr: tl.tensor,
    decay: int,
    threshold: int,
    STEPS: tl.constexpr,
    STEP_GROUP: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Run a convolution and its neurons for STEPS steps. The weights are half of Loihi's even ones.

    `voltage_ptr` is laid out as one step of the spikes; with None the voltages start at zero and are not stored. With
    OVERLAP, a programmatic dependent launch, the prologue runs while the previous kernel is still running.
    """
    if OVERLAP:
        gdc_launch_dependents()
    geometry = load_geometry(geometry_ptr)
    rows, column = get_program_tile(geometry, BLOCK_M, BLOCK_N)
    index, mask, step_size = compute_output_indices(geometry, rows, column)
    bias = tl.load(bias_ptr + column, column < geometry.output_groups * CHANNEL_GROUP, 0)[None, :]
    voltage = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    if OVERLAP:
        gdc_wait()
    if voltage_ptr is not None:
        voltage = tl.load(voltage_ptr + index, mask, 0)
    for first_step in range(0, STEPS, STEP_GROUP):
        sums = accumulate_products(
            input_ptr, weight_ptr, geometry, rows, column, first_step, STEP_GROUP, BLOCK_K, VECTOR, tl.int32
        )
        for offset in tl.static_range(STEP_GROUP):
            voltage = integrate_input(voltage, sums[offset] * 2, bias, decay)
            spikes = is_above_threshold(voltage, threshold)
            tl.store(spike_ptr + (first_step + offset) * step_size + index, spikes.to(tl.int8), mask)
            voltage = tl.where(spikes, 0, voltage)
    if voltage_ptr is not None:
        tl.store(voltage_ptr + index, voltage, mask)


@triton.jit(do_not_specialize=["first_step", "step_count", "counter_count"])
def count_spikes(
    spike_ptr: tl.tensor,
    task_ptr: tl.tensor,
    pixel_ptr: tl.tensor,
    counter_ptr: tl.tensor,
    first_step: int,
    step_count: int,
    counter_count: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Add the spikes of one `CountTask` and sample to that sample's `counter_count` counters."""
    task = task_ptr + tl.program_id(0) * COUNT_TASK_FIELDS
    sample = tl.program_id(1)
    image_stride = tl.load(task + 2)
    channel_count = tl.load(task + 5)
    row = tl.arange(0, BLOCK_M)
    column = tl.arange(0, BLOCK_N)
    row_mask = row < tl.load(task + 4)
    pixel = tl.load(pixel_ptr + tl.load(task + 3) + row, row_mask, 0)
    address = tl.load(task).to(tl.int64) + pixel * tl.load(task + 1)
    mask = row_mask[:, None] & (column < tl.cdiv(channel_count, CHANNEL_GROUP) * CHANNEL_GROUP)[None, :]
    counts = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for step in range(first_step, first_step + step_count):
        first = (address + (step * tl.num_programs(1) + sample) * image_stride) * CHANNEL_GROUP
        counts += tl.load(spike_ptr + (first[:, None] + column[None, :]), mask, 0)
    counters = counter_ptr + sample * counter_count + tl.load(task + 6) + column
    tl.atomic_add(counters, tl.sum(counts, 0), column < channel_count, sem="relaxed")


@triton.jit(do_not_specialize=["counter_count", "result_count"])
def reduce_counters(
    counter_ptr: tl.tensor,
    index_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    destination_ptr: tl.tensor,
    result_ptr: tl.tensor,
    counter_count: int,
    result_count: int,
    BLOCK: tl.constexpr,
) -> None:
    """Add one block of `counters[index] * weight` to the int64 result that `destination_ptr` names for the block."""
    term = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sample = tl.program_id(1)
    counters = tl.load(counter_ptr + sample * counter_count + tl.load(index_ptr + term))
    total = tl.sum(counters.to(tl.int64) * tl.load(weight_ptr + term))
    tl.atomic_add(
        result_ptr + sample * result_count + tl.load(destination_ptr + tl.program_id(0)), total, sem="relaxed"
    )
