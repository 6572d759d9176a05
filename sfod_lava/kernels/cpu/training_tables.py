"""The address tables with which the CPU training kernels run a plan's operations, forward and backward."""

from collections import Counter
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sfod_lava.graph.geometry import compute_tap_positions
from sfod_lava.graph.nodes import Array
from sfod_lava.kernels.cpu.lanes import LANES
from sfod_lava.kernels.cpu.layout import ArenaLayout, Phase, iterate_phases
from sfod_lava.kernels.cpu.tables import build_channelwise_table, build_convolution_tables, split_weight
from sfod_lava.kernels.cpu.training import INT16_BYTES
from sfod_lava.kernels.cpu.weight_gradient import select_tile_size
from sfod_lava.kernels.plan import ExecutionPlan, Operation, OperationKind

NO_WEIGHT = -1


class Addresses(NamedTuple):
    """Each pixel reads at its source offset plus `reads`, and writes the cells at its target offset plus `blocks`."""

    source_offsets: Array  # in cells, for each sample and pixel
    target_offsets: Array
    reads: Array  # in elements of the array that is read
    blocks: Array  # the origin cell of each channel block of the target

    def select_samples(self, sample_count: int, capacity: int) -> "Addresses":
        """Return the addresses of the first `sample_count` of `capacity` samples."""
        pixel_count = len(self.source_offsets) // capacity * sample_count
        return self._replace(
            source_offsets=self.source_offsets[:pixel_count], target_offsets=self.target_offsets[:pixel_count]
        )


class ProductTable(NamedTuple):
    """One phase of a product with a layer's weights."""

    addresses: Addresses
    weight_indices: Array  # for each packed weight, its index in the flat (outputs, inputs, height, width) weight
    tile_size: int = 0  # reads per register tile; only for the weight gradient


class BackwardTables(NamedTuple):
    """One phase of the source's pixels in a layer's backward pass."""

    input_gradient: ProductTable
    weight_gradient: ProductTable


class ChannelwiseTable(NamedTuple):
    """A sum or a max pooling."""

    addresses: Addresses
    source_block_stride: int
    first_valid_taps: Array  # for each pixel of one sample, the first tap inside the image; -1 for a sum


class TrainingTableBuilder:
    """Builds the tables of `layout`'s operations, for windows of `step_count` steps."""

    def __init__(self, layout: ArenaLayout, step_count: int) -> None:
        self._layout = layout
        self._cell_size = step_count * LANES
        self._unique_offsets: dict[bytes, Array] = {}

    def _get_unique_offsets(self, offsets: Array) -> Array:
        """Return one instance for all equal `offsets`. Most layers have the same ones as their neighbours."""
        return self._unique_offsets.setdefault(offsets.tobytes(), offsets)

    def _create_addresses(self, phase: Phase, reads: Array, blocks: Array) -> Addresses:
        source_offsets = self._get_unique_offsets(phase.source_offsets)
        target_offsets = self._get_unique_offsets(phase.target_offsets)
        return Addresses(source_offsets, target_offsets, reads, blocks)

    def compute_block_origins(self, name: str) -> Array:
        """Return the origin cell of each channel block of node `name`."""
        return self._layout.split_channels(name, LANES).cells

    def compute_pixel_offsets(self, name: str) -> Array:
        """Return the offsets in cells of all pixels of the stored node `name`, for every sample."""
        return self._get_unique_offsets(self._layout.tensors[name].compute_pixel_offsets())

    def build_forward_tables(self, operation: Operation) -> list[ProductTable]:
        """Return a table for each phase of a convolution."""
        blocks = self.compute_block_origins(operation.name)
        tables = []
        for table in build_convolution_tables(self._layout, operation, _enumerate_weights(operation), NO_WEIGHT):
            reads = table.read_cells * self._cell_size + table.read_lanes
            tables.append(ProductTable(self._create_addresses(table.phase, reads, blocks), table.weights.ravel()))
        return tables

    def build_backward_tables(self, operation: Operation) -> list[BackwardTables]:
        """Return the tables for each phase of a convolution's source pixels."""
        layout = self._layout
        source = operation.layer.source
        target = layout.tensors[operation.name]
        input_blocks = layout.split_channels(source, LANES)
        output_blocks = self.compute_block_origins(operation.name)
        all_indices = split_weight(_enumerate_weights(operation), input_blocks, NO_WEIGHT)
        tables = []
        for phase in iterate_phases(operation.backward_convolution, target, layout.get_first_tensor(source)):
            reads = ((output_blocks[:, None] + phase.tap_offsets) * self._cell_size).ravel()
            addresses = self._create_addresses(phase, reads, input_blocks.cells)
            # (read of 16 outputs, output lane, input block, input lane)
            indices = all_indices[..., phase.taps].transpose(0, 4, 1, 2, 3)
            indices = indices.reshape(len(reads), LANES, len(input_blocks.cells), LANES)
            input_gradient = _build_input_gradient_table(addresses, indices, target.start * self._cell_size)
            tables.append(BackwardTables(input_gradient, _build_weight_gradient_table(addresses, indices)))
        return tables

    def build_channelwise_table(self, operation: Operation) -> ChannelwiseTable:
        """Return the table of a sum or a max pooling, for both directions."""
        table = build_channelwise_table(self._layout, operation)
        blocks = self.compute_block_origins(operation.name)
        addresses = self._create_addresses(table.phase, table.read_cells * self._cell_size, blocks)
        _, height, width = operation.node.shape
        if operation.kind == OperationKind.SUM:
            return ChannelwiseTable(addresses, table.source_block_stride, np.full(height * width, -1))
        window = operation.convolution
        first_rows = (compute_tap_positions(window, 0, height) >= 0).argmax(1)
        first_columns = (compute_tap_positions(window, 1, width) >= 0).argmax(1)
        first_valid_taps = (first_rows[:, None] * window.weight.shape[3] + first_columns).ravel()
        return ChannelwiseTable(addresses, table.source_block_stride, first_valid_taps)


def _build_input_gradient_table(addresses: Addresses, weight_indices: Array, layer_start: int) -> ProductTable:
    """Return a table that reads pairs of int16 gradients, from an array that starts at the element `layer_start`."""
    pairs = weight_indices.reshape(-1, 2, *weight_indices.shape[2:])
    has_weights = pairs[:, 0, 0, 0] != NO_WEIGHT
    pair_offsets = (addresses.reads[:, None] - layer_start + np.arange(0, LANES, 2)).ravel()
    reads = pair_offsets[has_weights] * INT16_BYTES
    return ProductTable(addresses._replace(reads=reads), pairs[has_weights].transpose(2, 0, 3, 1).ravel())


def _build_weight_gradient_table(addresses: Addresses, weight_indices: Array) -> ProductTable:
    """Return a table whose reads are padded to a multiple of the tile size."""
    reads = addresses.reads
    tile_size = select_tile_size(len(reads))
    padding = -len(reads) % tile_size
    channel_count = len(addresses.blocks) * LANES
    padded_indices = np.pad(weight_indices, [(0, padding), (0, 0), (0, 0), (0, 0)], constant_values=NO_WEIGHT)
    tiled_indices = padded_indices.reshape(-1, tile_size, LANES, channel_count).transpose(0, 3, 1, 2)
    padded_reads = np.concatenate([reads, reads[:1].repeat(padding)])
    return ProductTable(addresses._replace(reads=padded_reads), tiled_indices.ravel(), tile_size)


def find_transient_layers(plan: ExecutionPlan, outputs: Collection[str]) -> list[str]:
    """Return the convolutions that only the next layer reads. Their gradients are short-lived, so can reuse memory."""
    operations = plan.operations.values()
    reader_counts = Counter([*outputs, *(source for operation in operations for source in operation.sources)])
    return [
        operation.name
        for operation, successor in pairwise(operations)
        if operation.kind == OperationKind.CONVOLUTION
        and successor.kind in (OperationKind.CONVOLUTION, OperationKind.MAX_POOL)
        and successor.sources == (operation.name,)
        and reader_counts[operation.name] == 1
    ]


def _enumerate_weights(operation: Operation) -> Array:
    """Return an int32 array of the weight's shape that holds each element's flat index."""
    weight = operation.convolution.weight
    return np.arange(weight.size, dtype=np.int32).reshape(weight.shape)
