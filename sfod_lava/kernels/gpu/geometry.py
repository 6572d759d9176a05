"""A convolution's geometry as a table of integers, which kernels load at run time.

One compiled kernel therefore serves every layer shape. A transposed convolution has one row for each sub-pixel
phase, and each of those is an ordinary convolution over a subset of the taps.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sfod_lava.graph.nodes import Conv, ConvTranspose
from sfod_lava.kernels.gpu.buffers import CHANNEL_GROUP, ChannelView


class PhaseGeometry(NamedTuple):
    """One phase. Input channels count in 16-byte vectors, and output channels in groups of CHANNEL_GROUP.

    A kernel multiplies those units back in, which proves the alignment of its loads and stores to the compiler.
    """

    sample_count: int  # images for each step
    input_height: int
    input_width: int
    input_stride: int  # vectors from one pixel to the next
    input_offset: int  # the first vector read
    input_vectors: int
    output_height: int
    output_width: int
    output_stride: int
    output_offset: int
    output_groups: int
    tap_count: int  # of the kernel, over all phases
    # The fields of `_AxisGeometry`, for y and then x.
    grid_height: int
    output_y: int
    output_step_y: int
    input_y: int
    input_step_y: int
    tap_rows: int
    tap_step_y: int
    weight_y: int
    weight_step_y: int
    grid_width: int
    output_x: int
    output_step_x: int
    input_x: int
    input_step_x: int
    tap_columns: int
    tap_step_x: int
    weight_x: int
    weight_step_x: int


class _AxisGeometry(NamedTuple):
    """One phase along one axis.

    Grid position g and tap t connect the input `input + g * input_step + t * tap_step` to the output `output + g *
    output_step`, through the kernel element `weight + t * weight_step`.
    """

    grid_size: int
    output: int
    output_step: int
    input: int
    input_step: int
    tap_count: int
    tap_step: int
    weight: int
    weight_step: int


class PhaseTable(NamedTuple):
    """A convolution's geometry on the device, and the sizes that decide its launch grid."""

    table: Tensor  # int32 (phases, fields of PhaseGeometry)
    row_count: int  # output pixels of the largest phase, over all samples
    column_count: int  # output channels, padded to CHANNEL_GROUP
    depth: int  # taps times input channels, of the largest phase

    @property
    def shape_key(self) -> str:
        """A key that is equal for products of the same size."""
        return f"{len(self.table)}x{self.row_count}x{self.column_count}x{self.depth}"

    @property
    def mac_count(self) -> int:
        """An upper bound on one step's multiply-accumulates."""
        return len(self.table) * self.row_count * self.column_count * self.depth


def _list_axis_phases(synapse: Conv | ConvTranspose, axis: int, output_size: int) -> list[_AxisGeometry]:
    kernel_size = synapse.weight.shape[2 + axis]
    element_stride = synapse.weight.shape[3] if axis == 0 else 1
    stride = synapse.stride[axis]
    padding = synapse.padding[axis]
    if isinstance(synapse, Conv):
        return [
            _AxisGeometry(output_size, 0, 1, -padding, stride, kernel_size, synapse.dilation[axis], 0, element_stride)
        ]
    phases = []
    for output in range(min(stride, output_size)):
        first_input, first_tap = divmod(output + padding, stride)
        grid_size = len(range(output, output_size, stride))
        tap_count = len(range(first_tap, kernel_size, stride))
        weight = first_tap * element_stride
        phases.append(
            _AxisGeometry(grid_size, output, stride, first_input, 1, tap_count, -1, weight, stride * element_stride)
        )
    return phases


def describe_phases(
    synapse: Conv | ConvTranspose,
    source: ChannelView,
    target: ChannelView,
    sample_count: int,
    vector_size: int,
    device: torch.device,
) -> PhaseTable:
    """Describe `synapse` from `source` to `target`, for `sample_count` images a step.

    `vector_size` is the number of input channels in 16 bytes. The weights must be laid out as (channels of
    `target.get_span()`, kernel height, kernel width, channels of `source.get_span(vector_size)`).
    """
    inputs = source.get_span(vector_size)
    outputs = target.get_span()
    input_layout = [count // vector_size for count in (source.buffer.channels, inputs.start, len(inputs))]
    output_layout = [count // CHANNEL_GROUP for count in (target.buffer.channels, outputs.start, len(outputs))]
    common = [sample_count, source.buffer.height, source.buffer.width, *input_layout]
    common += [target.buffer.height, target.buffer.width, *output_layout, synapse.weight[0, 0].size]
    phases = [
        PhaseGeometry._make([*common, *vertical, *horizontal])
        for vertical in _list_axis_phases(synapse, 0, target.buffer.height)
        for horizontal in _list_axis_phases(synapse, 1, target.buffer.width)
    ]
    return PhaseTable(
        table=torch.tensor(phases, dtype=torch.int32, device=device),
        row_count=sample_count * max(phase.grid_height * phase.grid_width for phase in phases),
        column_count=len(outputs),
        depth=len(inputs) * max(phase.tap_rows * phase.tap_columns for phase in phases),
    )
