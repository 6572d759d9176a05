"""One batch's forward and backward pass through an execution plan on the GPU, with no host synchronisation."""

import itertools
from collections.abc import Mapping

import torch
import triton
from torch import Tensor

from sfod_lava.graph import Layer
from sfod_lava.kernels.gpu import pooling, tiles, training
from sfod_lava.kernels.gpu.buffers import SpikeBuffer, round_up
from sfod_lava.kernels.gpu.folded_layer import BlockParameters, BlockTensors, FoldedLayer, IntegerGradients
from sfod_lava.kernels.gpu.geometry import PhaseTable
from sfod_lava.kernels.gpu.training_layout import TrainingLayout
from sfod_lava.kernels.gpu.training_products import (
    FORWARD,
    INPUT_GRADIENT,
    PRODUCTS,
    WEIGHT_GRADIENT,
    ProductKernel,
    ProductLaunch,
)
from sfod_lava.kernels.gpu.tuning import MIN_TUNED_MACS, select_fastest_tiles
from sfod_lava.kernels.plan import Operation, OperationKind

FLOATS_IN_VECTOR = 4  # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes


class TrainingPass:
    """Construction runs the forward pass on uint8 (N, T, C, H, W) `windows`, and `run_backward` follows at most once.

    `statistics` is the table that `folding` describes. With `distributed`, it covers every process's windows.
    With `recorded`, the matrix products are appended to that list instead of run.
    """

    def __init__(
        self,
        layout: TrainingLayout,
        blocks: Mapping[str, BlockTensors],
        windows: Tensor,
        distributed: bool,
        recorded: list[ProductLaunch] | None = None,
    ) -> None:
        self._layout = layout
        self._recorded = recorded
        self._distributed = distributed
        self._dtype = torch.float32 if triton.knobs.runtime.interpret else torch.bfloat16  # the interpreter has none
        self._spikes = {buffer: self._allocate_images(buffer) for buffer in layout.buffers}
        self._gradients: dict[SpikeBuffer, Tensor] = {}
        self._saved: dict[str, Tensor] = {}  # a block's normalised voltages, or a pooling's argmax taps
        self._folded: dict[str, FoldedLayer] = {}
        self.statistics = torch.zeros((2, layout.statistics_size), device=layout.device)
        self.sample_count = torch.full((), float(layout.sample_count), device=layout.device)
        if distributed:
            torch.distributed.all_reduce(self.sample_count)
        for operation in layout.plan.computed_operations:
            if operation.kind == OperationKind.INPUT:
                self._load_windows(windows)
            elif operation.kind == OperationKind.SUM:
                self._run_sum(operation)
            elif operation.kind == OperationKind.MAX_POOL:
                self._run_pool(operation.layer)
            else:
                self._run_block(operation.layer, blocks[operation.name])
            self._reduce_across_processes(self.statistics, operation.name)

    def get_spikes(self, name: str) -> Tensor:
        """Return a (T, N, H, W, C) view of a node that is not a concatenation."""
        return self._select_channels(self._spikes[self._layout.views[name].buffer], name)

    def add_spike_gradient(self, name: str, gradient: Tensor) -> None:
        """Add `gradient`, which broadcasts to `get_spikes(name)`, before the backward pass."""
        buffer = self._layout.views[name].buffer
        if buffer not in self._gradients:
            self._gradients[buffer] = self._allocate_images(buffer).zero_()
        self._select_channels(self._gradients[buffer], name).add_(gradient.to(self._dtype))

    def run_backward(self, statistics_gradient: Tensor) -> dict[str, BlockParameters]:
        """Return each block's gradients. `statistics_gradient`, shaped as `statistics`, is overwritten."""
        accumulators = self._allocate_accumulators()
        for operation in reversed(self._layout.plan.computed_operations[1:]):
            name = operation.name
            view = self._layout.views[name]
            buffer = view.buffer
            self._reduce_across_processes(statistics_gradient, name)
            if buffer not in self._gradients:
                self._gradients[buffer] = self._allocate_images(buffer).zero_()
            if operation.kind == OperationKind.SUM:
                self._run_sum_backward(operation, statistics_gradient)
            elif operation.kind == OperationKind.MAX_POOL:
                self._run_pool_backward(operation.layer, statistics_gradient)
            else:
                self._run_block_backward(operation.layer, *accumulators[name], statistics_gradient)
            if view.get_span().start == 0:  # every other node in the buffer is done
                del self._gradients[buffer], self._spikes[buffer]
        return {name: parameters for name, (_, parameters) in accumulators.items()}

    def _allocate_images(self, buffer: SpikeBuffer) -> Tensor:
        shape = (self._layout.graph.steps, self._layout.sample_count, buffer.height, buffer.width, buffer.channels)
        return torch.empty(shape, dtype=self._dtype, device=self._layout.device)

    def _allocate_saved(self, layer: Layer, dtype: torch.dtype) -> Tensor:
        shape = (self._layout.image_count, *layer.shape[1:], self._layout.layers[layer.name].forward.column_count)
        self._saved[layer.name] = torch.empty(shape, dtype=dtype, device=self._layout.device)
        return self._saved[layer.name]

    def _allocate_accumulators(self) -> dict[str, tuple[IntegerGradients, BlockParameters]]:
        """Return each block's zeroed gradients, as slices of one tensor so that one launch clears them."""
        sizes = [size for folded in self._folded.values() for size in folded.list_gradient_sizes()]
        padded_sizes = [round_up(size, FLOATS_IN_VECTOR) for size in sizes]
        parts = iter(self.statistics.new_zeros(sum(padded_sizes)).split(padded_sizes))
        accumulators = {}
        for name, folded in self._folded.items():
            integers = IntegerGradients._make(itertools.islice(parts, len(IntegerGradients._fields)))
            parameters = [next(parts).as_strided(tensor.shape, tensor.stride()) for tensor in folded.block.parameters]
            accumulators[name] = (integers, BlockParameters._make(parameters))
        return accumulators

    def _select_channels(self, images: Tensor, name: str, padded: bool = False) -> Tensor:
        view = self._layout.views[name]
        span = view.get_span()
        return images.narrow(-1, span.start, len(span) if padded else len(view.channels))

    def _get_buffer(self, tensors: Mapping[SpikeBuffer, Tensor], name: str) -> Tensor:
        return tensors[self._layout.views[name].buffer]

    def _get_sums(self, table: Tensor, name: str) -> Tensor:
        return table[0, self._layout.get_statistics_span(name)]

    def _reduce_across_processes(self, table: Tensor, name: str) -> None:
        """Sum the columns of node `name` in the statistics `table` over all processes, in place."""
        if self._distributed:
            columns = table[:, self._layout.get_statistics_span(name)]
            total = columns.contiguous()
            torch.distributed.all_reduce(total)
            columns.copy_(total)

    def _prepare_source_gradient(self, layer: Layer) -> tuple[Tensor, int]:
        """Return the buffer of the gradient of `layer`'s source, and whether it holds values to add to."""
        view = self._layout.views[layer.source]
        if view.buffer in self._gradients:
            return self._gradients[view.buffer], 1
        gradient = self._gradients[view.buffer] = self._allocate_images(view.buffer)
        if len(view.get_span()) < view.buffer.used_channels:
            gradient.zero_()
        return gradient, 0

    def _load_windows(self, windows: Tensor) -> None:
        name = self._layout.graph.input.name
        grid, options = tiles.select_pointwise_tile(self._layout.input)
        training.load_windows[grid](
            windows,
            self._get_buffer(self._spikes, name),
            self._get_sums(self.statistics, name),
            self._layout.input.table,
            windows.shape[2],
            self._layout.graph.steps,
            **options,
        )

    def _run_sum(self, operation: Operation) -> None:
        first, second, *others, total = (
            self._select_channels(self._get_buffer(self._spikes, name), name, padded=True)
            for name in (*operation.sources, operation.name)
        )
        torch.add(first, second, out=total)
        for other in others:
            total.add_(other)
        sums, excess = self.statistics[:, self._layout.get_statistics_span(operation.name)]
        torch.sum(total, (0, 1, 2, 3), dtype=torch.float32, out=sums)
        torch.sum(total.square(), (0, 1, 2, 3), dtype=torch.float32, out=excess)
        excess.sub_(sums)

    def _run_sum_backward(self, operation: Operation, statistics_gradient: Tensor) -> None:
        indices = self._layout.statistics_indices[operation.name]
        sum_gradient, excess_gradient = statistics_gradient.index_select(1, indices)
        gradient = self._select_channels(self._get_buffer(self._gradients, operation.name), operation.name)
        offset = (sum_gradient - excess_gradient).to(self._dtype)
        slope = (2 * excess_gradient).to(self._dtype)
        gradient.add_(torch.addcmul(offset, self.get_spikes(operation.name), slope))
        for source in operation.sources:
            self.add_spike_gradient(source, gradient)

    def _run_pool(self, layer: Layer) -> None:
        phases = self._layout.layers[layer.name].forward
        grid, options = tiles.select_pointwise_tile(phases)
        pooling.run_pool_forward[grid](
            self._get_buffer(self._spikes, layer.source),
            self._get_buffer(self._spikes, layer.name),
            self._allocate_saved(layer, torch.uint8),
            self._get_sums(self.statistics, layer.name),
            phases.table,
            **options,
        )

    def _run_pool_backward(self, layer: Layer, statistics_gradient: Tensor) -> None:
        phases = self._layout.layers[layer.name].input_gradient
        grid, options = tiles.select_pointwise_tile(phases)
        source_gradient, accumulate = self._prepare_source_gradient(layer)
        pooling.run_pool_backward[grid](
            self._get_buffer(self._gradients, layer.name),
            self._get_sums(statistics_gradient, layer.name),
            self._saved.pop(layer.name),
            source_gradient,
            phases.table,
            accumulate,
            **options,
        )

    def _run_block(self, layer: Layer, block: BlockTensors) -> None:
        folded = FoldedLayer(self._layout, layer, block, self.statistics, self.sample_count, self._dtype)
        self._folded[layer.name] = folded
        phases = self._layout.layers[layer.name].forward
        self._launch_product(
            FORWARD,
            phases,
            self._get_buffer(self._spikes, layer.source),
            folded.forward_weight,
            folded.bias,
            folded.neuron,
            self._get_buffer(self._spikes, layer.name),
            self._allocate_saved(layer, self._dtype),
            self._get_sums(self.statistics, layer.name),
            phases.table,
        )

    def _run_block_backward(
        self, layer: Layer, integers: IntegerGradients, parameters: BlockParameters, statistics_gradient: Tensor
    ) -> None:
        folded = self._folded[layer.name]
        geometry = self._layout.layers[layer.name]
        current_gradient = self._saved.pop(layer.name)
        grid, options = tiles.select_pointwise_tile(geometry.forward)
        training.run_neuron_backward[grid](
            self._get_buffer(self._gradients, layer.name),
            self._get_sums(statistics_gradient, layer.name),
            current_gradient,
            folded.neuron,
            integers.bias,
            integers.decay,
            geometry.forward.table,
            self._layout.graph.steps,
            **options,
        )
        phases = geometry.weight_gradient
        inputs = self._get_buffer(self._spikes, layer.source)
        self._launch_product(WEIGHT_GRADIENT, phases, inputs, current_gradient, integers.weight, phases.table)
        folded.propagate_gradients(integers, parameters, statistics_gradient)
        if layer.source != self._layout.graph.input.name:
            phases = geometry.input_gradient
            source_gradient, accumulate = self._prepare_source_gradient(layer)
            weight = folded.backward_weight
            self._launch_product(
                INPUT_GRADIENT, phases, current_gradient, weight, source_gradient, phases.table, accumulate
            )

    def _launch_product(self, product: ProductKernel, phases: PhaseTable, *arguments: Tensor | int) -> None:
        launch = ProductLaunch(product, phases, self._layout.graph.steps, arguments)
        if self._recorded is not None:
            self._recorded.append(launch)
        else:
            launch(self._layout.tiles.get(product.name, {}).get(phases.shape_key, tiles.DEFAULT_TILE))


def select_training_tiles(layout: TrainingLayout, blocks: Mapping[str, BlockTensors], windows: Tensor) -> None:
    """Fill `layout.tiles` once, if the batch is large enough. No parameter or running statistic changes."""
    step_macs = sum(layout.layers[name].forward.mac_count for name in blocks)
    if layout.tiles or not windows.is_cuda or len(PRODUCTS) * layout.graph.steps * step_macs < MIN_TUNED_MACS:
        return
    recorded: list[ProductLaunch] = []
    frozen_blocks = {name: block._replace(training=False) for name, block in blocks.items()}
    dry_run = TrainingPass(layout, frozen_blocks, windows, distributed=False, recorded=recorded)
    dry_run.run_backward(torch.zeros_like(dry_run.statistics))
    for product in PRODUCTS:
        launches = {launch.phases.shape_key: launch for launch in recorded if launch.product is product}
        name = f"{product.name}, {layout.graph.steps} steps"
        layout.tiles[product.name] = select_fastest_tiles(name, launches, product.candidates)
