"""The arenas of one training batch, and each operation's forward and backward pass. All arrays are NumPy's."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from sfod_lava.graph.nodes import Array
from sfod_lava.kernels.cpu import training as kernels
from sfod_lava.kernels.cpu.inference import write_spikes
from sfod_lava.kernels.cpu.lanes import LANES
from sfod_lava.kernels.cpu.layout import ArenaLayout
from sfod_lava.kernels.cpu.product import allocate_aligned, allocate_scratch, compute_quads_per_pass
from sfod_lava.kernels.cpu.training_tables import Addresses, BackwardTables, TrainingTableBuilder, find_transient_layers
from sfod_lava.kernels.cpu.weight_gradient import accumulate_weight_gradient
from sfod_lava.kernels.plan import ExecutionPlan, OperationKind

INT16_MAX = 32767


class TrainingMemory(NamedTuple):
    step_count: int
    spikes: Array
    spike_gradients: Array  # all zero between batches
    voltages: Array
    current_gradients: Array  # a float32 view of `voltages`, which the backward pass overwrites


def is_supported(plan: ExecutionPlan) -> bool:
    """Return whether the CPU training kernels can run `plan`: every sum and max pooling must read stored tensors."""
    layout = ArenaLayout(plan)
    poolings = plan.select_operations(OperationKind.MAX_POOL)
    return not layout.unstored_sums and all(map(layout.has_stored_sources, poolings))


def _pad_channels(values: Array, dtype: type) -> Array:
    """Return `values` as `dtype`, with the last axis zero-padded to a multiple of LANES."""
    padded: Array = np.zeros((*values.shape[:-1], values.shape[-1] + -values.shape[-1] % LANES), dtype)
    padded[..., : values.shape[-1]] = values
    return padded


class TrainingWorkspace:
    """Runs `plan` on up to `capacity` samples. Its graph supplies only shapes; the weights come with each call.

    `outputs` names the nodes whose rates or spikes the caller reads.
    """

    def __init__(self, plan: ExecutionPlan, outputs: tuple[str, ...], capacity: int, thread_count: int) -> None:
        self.plan = plan
        self.outputs = outputs
        self.capacity = capacity
        self.thread_count = thread_count
        self.has_nonfinite_gradients = False  # they spread to the borders, which no pass clears
        self._graph = plan.graph
        self._sample_count = capacity
        self._layout = ArenaLayout(plan, capacity, backward=True)
        self._allocate_arenas()
        builder = self._table_builder = TrainingTableBuilder(self._layout, plan.graph.steps)
        convolutions = plan.select_operations(OperationKind.CONVOLUTION)
        self._forward_tables = {operation.name: builder.build_forward_tables(operation) for operation in convolutions}
        self._max_inputs = {
            operation.name: self._layout.compute_max_value(operation.layer.source) for operation in convolutions
        }
        self._channelwise_tables = {
            operation.name: builder.build_channelwise_table(operation)
            for operation in plan.select_operations(OperationKind.MAX_POOL, OperationKind.SUM)
        }
        self._block_origins = {name: builder.compute_block_origins(name) for name in self._layout.tensors}
        self._pixel_offsets = {name: builder.compute_pixel_offsets(name) for name in self._layout.tensors}
        max_weights = max(len(table.weight_indices) for tables in self._forward_tables.values() for table in tables)
        self._packed_weights = allocate_aligned(max_weights, np.int8)

    def _allocate_arenas(self) -> None:
        step_count = self._graph.steps
        cell_size = step_count * LANES
        self._spans = {
            name: slice(tensor.start * cell_size, tensor.stop * cell_size)
            for name, tensor in self._layout.tensors.items()
        }
        arena_size = self._layout.cell_count * cell_size
        max_tensor_size = max(span.stop - span.start for span in self._spans.values())
        # Transient gradients alternate between two regions after the arena. Their pages in the arena are never
        # written, so they use no physical memory.
        self._gradient_offsets = {
            name: arena_size + index % 2 * max_tensor_size - self._spans[name].start
            for index, name in enumerate(find_transient_layers(self.plan, self.outputs))
        }
        self._region_owners: dict[int, str] = {}  # by a region's start, the layer whose gradients it holds
        spikes = allocate_aligned(arena_size, np.uint8)
        voltages = allocate_aligned(arena_size, np.int32)
        self._int16_gradients = allocate_aligned(max_tensor_size, np.int16)
        spike_gradients = allocate_aligned(arena_size + 2 * max_tensor_size, np.float32)
        self._memory = TrainingMemory(step_count, spikes, spike_gradients, voltages, voltages.view(np.float32))
        self._forward_scratch = allocate_scratch(step_count, np.int32, self.thread_count)
        self._backward_scratch = allocate_scratch(step_count, np.float32, self.thread_count)

    @cached_property
    def _backward_tables(self) -> dict[str, list[BackwardTables]]:
        operations = self.plan.operations
        return {name: self._table_builder.build_backward_tables(operations[name]) for name in self._forward_tables}

    @cached_property
    def _weight_buffers(self) -> Array:
        """A row of partial weight gradients for each thread, all zero between uses, and a row for packed weights."""
        phases = [phase for tables in self._backward_tables.values() for phase in tables]
        row_size = max(len(table.weight_indices) for phase in phases for table in phase)
        row_count = self.thread_count + 1
        return allocate_aligned(row_count * row_size, np.float32).reshape(row_count, row_size)

    def _select_batch(self, addresses: Addresses) -> Addresses:
        return addresses.select_samples(self._sample_count, self.capacity)

    def _get_memory(self, name: str) -> TrainingMemory:
        """Return the arenas, offset so that the gradients of node `name` have the same indices as its spikes."""
        offset = self._gradient_offsets.get(name, 0)
        return self._memory._replace(spike_gradients=self._memory.spike_gradients[offset:])

    def _acquire_source_memory(self, name: str) -> TrainingMemory:
        """Return the arenas in which node `name` accumulates its first source's gradients.

        Autograd skips a layer whose gradients were not requested, so a reused region may need clearing first.
        """
        source = self.plan.operations[name].sources[0]
        if source in self._gradient_offsets:
            region_start = self._gradient_offsets[source] + self._spans[source].start
            if previous_owner := self._region_owners.get(region_start):
                self._get_memory(previous_owner).spike_gradients[self._spans[previous_owner]] = 0
            self._region_owners[region_start] = source
        return self._get_memory(source)

    def _select_cells(self, name: str, arena: Array) -> Array:
        """Return the (blocks, N, H, W, T, lanes) view of node `name` in `arena`."""
        cells = arena.reshape(-1, self._graph.steps, LANES)
        return self._layout.tensors[name].select_cells(cells)[:, : self._sample_count]

    def count_channel_values(self, name: str) -> int:
        """Return N * T * H * W for node `name` in the current batch."""
        _, height, width = self._graph[name].shape
        return self._sample_count * self._graph.steps * height * width

    def load_input(self, spikes: Array) -> Array:
        """Start a batch with the binary (N, T, C, H, W) `spikes`, and return each channel's spike count."""
        self._sample_count = len(spikes)
        write_spikes(self._select_cells(self._graph.input.name, self._memory.spikes), spikes)
        return np.array([np.count_nonzero(spikes[:, :, channel]) for channel in range(spikes.shape[2])])

    def run_layer_forward(self, name: str, weight: Array, bias: Array, decay: int, threshold: int) -> Array:
        """Run convolution `name`, and return each channel's spike count. `weight` and `bias` hold integer values."""
        padded_bias = _pad_channels(bias, np.int32)
        constants = (padded_bias, decay, threshold, compute_quads_per_pass(self._max_inputs[name]))
        # The extra LANES keep the threads' rows on different cache lines.
        spike_counts = np.zeros((self.thread_count, len(padded_bias) + LANES), np.int32)
        for table in self._forward_tables[name]:
            kernels.pack_weights(weight.ravel(), table.weight_indices, self._packed_weights)
            addresses = self._select_batch(table.addresses)
            kernels.run_layer_forward(
                self._memory, addresses, self._packed_weights, constants, self._forward_scratch, spike_counts
            )
        return spike_counts.sum(0)[: len(bias)]

    def run_layer_backward(
        self, name: str, weight: Array, decay: int, threshold: int, count_gradient: Array, needs_input_gradient: bool
    ) -> tuple[Array, Array, float]:
        """Return the gradients of convolution `name`'s weight, bias and decay.

        `count_gradient` is the (C,) gradient of its spike counts. With `needs_input_gradient`, the gradient of its
        source's spikes is accumulated in the arena.
        """
        blocks = self._block_origins[name]
        pixels = self._pixel_offsets[name]
        pixels = pixels[: len(pixels) // self.capacity * self._sample_count]
        memory = self._get_memory(name)
        totals = np.zeros((self.thread_count, 3, len(blocks) * LANES), np.float32)
        constants = (_pad_channels(count_gradient, np.float32), decay, threshold)
        kernels.run_neuron_backward(memory, blocks, pixels, constants, totals)
        self._region_owners = {start: owner for start, owner in self._region_owners.items() if owner != name}
        self.has_nonfinite_gradients |= not np.isfinite(totals).all()
        # The input gradient is an int16 product, twice as fast as float32, scaled to this layer's largest gradient.
        scale = max(float(totals[:, 2].max()), 1e-30) / INT16_MAX
        if needs_input_gradient:
            kernels.quantise_gradients(memory.current_gradients[self._spans[name]], 1 / scale, self._int16_gradients)
        partial_gradients = self._weight_buffers[:-1]
        packed_weights = self._weight_buffers[-1].view(np.int16)
        operands = (self._int16_gradients.view(np.uint8), packed_weights.view(np.int8), 2 * scale)
        source_memory = self._acquire_source_memory(name)
        weight_gradient = np.zeros(weight.shape, np.float32)
        for input_table, weight_table in self._backward_tables[name]:
            if needs_input_gradient:
                kernels.pack_weights(weight.ravel(), input_table.weight_indices, packed_weights)
                addresses = self._select_batch(input_table.addresses)
                kernels.accumulate_input_gradient(source_memory, addresses, operands, self._backward_scratch)
            addresses = self._select_batch(weight_table.addresses)
            max_input = self._max_inputs[name]
            accumulate_weight_gradient(memory, addresses, max_input, weight_table.tile_size, partial_gradients)
            kernels.unpack_gradients(partial_gradients, weight_table.weight_indices, weight_gradient.reshape(-1))
        bias_gradient, decay_gradients = totals.sum(0)[:2, : len(weight)]
        return weight_gradient, bias_gradient, float(decay_gradients.sum())

    def run_channelwise_forward(self, name: str) -> Array:
        """Run the sum or max pooling `name`, and return the (2, C) sums of its values and of their squares."""
        table = self._channelwise_tables[name]
        sums = np.zeros((self.thread_count, 2, len(table.addresses.blocks) * LANES), np.int32)
        addresses = self._select_batch(table.addresses)
        max_value = self._graph.compute_max_value(name)
        kernels.run_channelwise_forward(self._memory, addresses, table.source_block_stride, max_value, sums)
        return sums.sum(0)[:, : self._graph[name].shape[0]]

    def run_channelwise_backward(self, name: str, sums_gradient: Array) -> None:
        """Propagate the gradients of the sum or max pooling `name`, with the (2, C) `sums_gradient`, to its sources."""
        table = self._channelwise_tables[name]
        if self.plan.operations[name].kind == OperationKind.MAX_POOL:  # a binary spike equals its square
            sums_gradient = np.stack([sums_gradient.sum(0), np.zeros_like(sums_gradient[0])])
        kernels.run_channelwise_backward(
            self._memory,
            self._select_batch(table.addresses),
            table.source_block_stride,
            table.first_valid_taps,
            _pad_channels(sums_gradient, np.float32),
            self._acquire_source_memory(name).spike_gradients,
        )

    def compute_rates(self, name: str) -> Array:
        """Return the float32 (N, H, W, C) firing rates of the stored node `name`."""
        blocks = self._block_origins[name]
        channel_count, height, width = self._graph[name].shape
        rates = np.empty((self._sample_count, height, width, len(blocks) * LANES), np.float32)
        kernels.compute_rates(self._memory, blocks, self._pixel_offsets[name], rates.reshape(-1, rates.shape[3]))
        return rates[..., :channel_count]

    def add_rate_gradient(self, name: str, gradient: Array) -> None:
        """Accumulate the `gradient` of `compute_rates(name)`."""
        padded = _pad_channels(gradient, np.float32)
        pixel_gradients = padded.reshape(-1, padded.shape[3])
        kernels.add_rate_gradient(self._memory, self._block_origins[name], self._pixel_offsets[name], pixel_gradients)

    def read_spikes(self, name: str) -> Array:
        """Return the float32 (N, H, W, C, T) spikes of the stored node `name`."""
        cells = self._select_cells(name, self._memory.spikes).transpose(1, 2, 3, 0, 5, 4).astype(np.float32, order="C")
        return cells.reshape(*cells.shape[:3], -1, self._graph.steps)[..., : self._graph[name].shape[0], :]

    def add_spike_gradient(self, name: str, gradient: Array) -> None:
        """Accumulate the `gradient` of `read_spikes(name)`."""
        padded = _pad_channels(gradient.swapaxes(3, 4), np.float32)
        blocks = padded.reshape(*gradient.shape[:3], self._graph.steps, -1, LANES)
        self._select_cells(name, self._memory.spike_gradients)[:] += np.moveaxis(blocks, 4, 0)

    def clear_gradients(self) -> None:
        """Discard the gradients that an incomplete or non-finite backward pass left in the arena."""
        spike_gradients = allocate_aligned(len(self._memory.spike_gradients), np.float32)
        self._memory = self._memory._replace(spike_gradients=spike_gradients)
        self._weight_buffers[:] = 0
        self._region_owners = {}
        self.has_nonfinite_gradients = False
