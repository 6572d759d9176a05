"""The layout of spikes in the CPU kernels' arena, and the addresses that each output pixel reads.

A cell holds one pixel of one block of 16 channels, for every step. A tensor is (blocks, samples, height, width)
cells, with a border of zeros around each image. Tensors of the same size get the same border, so one pixel offset
is valid for all the sources of a concatenation, and concatenating copies nothing.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sfod_lava.graph.fanout import CHANNEL_BLOCK
from sfod_lava.graph.geometry import NO_TAP, compute_tap_positions
from sfod_lava.graph.nodes import Array, Conv, ConvTranspose, Shape
from sfod_lava.kernels.plan import ChannelSlice, ExecutionPlan, Operation, OperationKind

MAX_STORED_VALUE = 127


@dataclass(frozen=True)
class ArenaTensor:
    """The position of one node's spikes in the arena. All offsets and strides are in cells."""

    start: int
    shape: Shape
    border: tuple[int, int]  # rows, columns
    sample_count: int

    @property
    def block_count(self) -> int:
        return -(-self.shape[0] // CHANNEL_BLOCK)

    @property
    def row_stride(self) -> int:
        return self.shape[2] + 2 * self.border[1]

    @property
    def sample_stride(self) -> int:
        return (self.shape[1] + 2 * self.border[0]) * self.row_stride

    @property
    def block_stride(self) -> int:
        """An odd number, so that blocks do not map to the same cache sets."""
        return self.sample_count * self.sample_stride | 1

    @property
    def stop(self) -> int:
        return self.start + self.block_count * self.block_stride

    @property
    def origin(self) -> int:
        """The cell of the first pixel inside the border."""
        return self.start + self.border[0] * self.row_stride + self.border[1]

    def compute_offsets(self, rows: Array, columns: Array) -> Array:
        """Return the offsets from `origin` of the pixels `rows` x `columns` of every sample, flattened."""
        sample_offsets = np.arange(self.sample_count)[:, None, None] * self.sample_stride
        return (sample_offsets + rows[:, None] * self.row_stride + columns).ravel()

    def compute_pixel_offsets(self) -> Array:
        """Return the offsets from `origin` of all pixels of every sample, flattened."""
        return self.compute_offsets(np.arange(self.shape[1]), np.arange(self.shape[2]))

    def select_cells(self, arena: Array) -> Array:
        """Return this tensor's (blocks, samples, H, W, ...) view of `arena`, whose first axis indexes cells."""
        cell_shape = arena.shape[1:]
        _, height, width = self.shape
        top, left = self.border
        blocks = arena[self.start : self.stop].reshape(self.block_count, self.block_stride, *cell_shape)
        images = blocks[:, : self.sample_count * self.sample_stride]
        images = images.reshape(self.block_count, self.sample_count, -1, self.row_stride, *cell_shape)
        return images[:, :, top : top + height, left : left + width]


class Phase(NamedTuple):
    """Output pixels that use the same kernel taps: all of a convolution's, or one sub-pixel of a transposed one's."""

    rows: Array
    columns: Array
    source_offsets: Array  # for each sample and pixel, from the source's origin to its first read
    target_offsets: Array  # for each sample and pixel, from the target's origin
    taps: Array  # indices into the flattened kernel
    tap_offsets: Array  # for each tap, from the first read


def iterate_phases(synapse: Conv | ConvTranspose, source: ArenaTensor, target: ArenaTensor) -> Iterator[Phase]:
    """Yield the phases of `synapse`, which reads `source` and writes `target`."""
    axes = (_iterate_axis_phases(synapse, axis, target.shape[1 + axis]) for axis in (0, 1))
    for (rows, y_taps, y_reads, y_offsets), (columns, x_taps, x_reads, x_offsets) in itertools.product(*axes):
        taps = y_taps[:, None] * synapse.weight.shape[3] + x_taps
        tap_offsets = y_offsets[:, None] * source.row_stride + x_offsets
        source_offsets = source.compute_offsets(y_reads, x_reads)
        target_offsets = target.compute_offsets(rows, columns)
        yield Phase(rows, columns, source_offsets, target_offsets, taps.ravel(), tap_offsets.ravel())


def _iterate_axis_phases(synapse: Conv | ConvTranspose, axis: int, output_size: int) -> Iterator[tuple[Array, ...]]:
    """Yield each phase's output positions, taps, first input positions, and tap offsets along `axis`."""
    positions = compute_tap_positions(synapse, axis, output_size)
    phase_count = synapse.stride[axis] if isinstance(synapse, ConvTranspose) else 1
    for first in range(min(phase_count, output_size)):
        taps = np.flatnonzero(positions[first] != NO_TAP)
        reads = positions[first::phase_count][:, taps]
        first_reads = reads[:, 0] if len(taps) else np.zeros(len(reads), int)
        yield np.arange(first, output_size, phase_count), taps, first_reads, reads[0] - first_reads[0]


class ChannelGroups(NamedTuple):
    """A node's channels, in groups of adjacent lanes."""

    cells: Array  # the cell of each group's first pixel
    lanes: Array  # each group's first lane
    channels: Array  # (groups, group size); a padding lane holds the node's channel count


class ArenaLayout:
    """Assigns each stored node of `plan` its cells, for `sample_count` samples.

    With `backward`, the borders are also wide enough for the backward convolution of every layer.
    """

    def __init__(self, plan: ExecutionPlan, sample_count: int = 1, backward: bool = False) -> None:
        self.plan = plan
        self.graph = plan.graph
        self._borders: dict[tuple[int, ...], list[int]] = defaultdict(lambda: [0, 0])
        for operation in plan.layer_operations:
            self._extend_border(operation.convolution, operation.source_shape, operation.node.shape)
            if backward:
                self._extend_border(operation.backward_convolution, operation.node.shape, operation.source_shape)
        self.tensors: dict[str, ArenaTensor] = {}
        self.unstored_sums: set[str] = set()
        self.cell_count = 0
        for operation in plan.computed_operations:
            if operation.kind == OperationKind.SUM and not self._should_store_sum(operation):
                self.unstored_sums.add(operation.name)
                continue
            top, left = self._borders[operation.node.shape[1:]]
            tensor = ArenaTensor(self.cell_count, operation.node.shape, (top, left), sample_count)
            self.tensors[operation.name] = tensor
            self.cell_count = tensor.stop

    def _extend_border(self, synapse: Conv | ConvTranspose, source_shape: Shape, target_shape: Shape) -> None:
        """Widen the border of the tensors of `source_shape`'s size to cover every position that `synapse` reads."""
        border = self._borders[source_shape[1:]]
        for axis in (0, 1):
            positions = compute_tap_positions(synapse, axis, target_shape[1 + axis])
            positions = positions[positions != NO_TAP]
            overhangs = np.maximum(-positions, positions + 1 - source_shape[1 + axis])
            border[axis] = int(overhangs.max(initial=border[axis]))

    def _should_store_sum(self, operation: Operation) -> bool:
        """Return whether the sum can be stored, which halves the products of the layer that reads it."""
        return self.graph.compute_max_value(operation.name) <= MAX_STORED_VALUE and self.has_stored_sources(operation)

    def has_stored_sources(self, operation: Operation) -> bool:
        """Return whether each source is one tensor, as the kernels for sums and max pooling require."""
        return all(source in self.tensors for source in operation.sources)

    def list_slices(self, name: str) -> list[ChannelSlice]:
        """Return the stored tensors that make up node `name`."""
        return self.plan.list_slices(name, self.unstored_sums)

    def get_first_tensor(self, name: str) -> ArenaTensor:
        """Return the first tensor of node `name`. Its pixel offsets are valid for all the node's tensors."""
        return self.tensors[self.list_slices(name)[0].name]

    def compute_max_value(self, name: str) -> int:
        """Return the largest value that any one tensor of node `name` can hold."""
        return max(self.graph.compute_max_value(stored_name) for stored_name, _ in self.list_slices(name))

    def split_channels(self, name: str, group_size: int) -> ChannelGroups:
        """Split the channels of node `name` into groups of `group_size` lanes, padding each tensor's last group."""
        cells = []
        lanes = []
        channels = []
        for stored_name, first_channel in self.list_slices(name):
            tensor = self.tensors[stored_name]
            indices = np.arange(tensor.shape[0] + -tensor.shape[0] % group_size)
            cells.append(tensor.origin + indices[::group_size] // CHANNEL_BLOCK * tensor.block_stride)
            lanes.append(indices[::group_size] % CHANNEL_BLOCK)
            channels.append(np.where(indices < tensor.shape[0], first_channel + indices, self.graph[name].shape[0]))
        grouped_channels = np.concatenate(channels).reshape(-1, group_size)
        return ChannelGroups(np.concatenate(cells), np.concatenate(lanes), grouped_channels)
