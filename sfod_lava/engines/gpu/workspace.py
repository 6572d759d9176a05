"""A graph's buffers on the GPU, and the launches that fill them."""

import functools
import itertools
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from sfod_lava.graph.fanout import Fanout
from sfod_lava.graph.nodes import Array, Direct
from sfod_lava.kernels.dynamics import LayerState
from sfod_lava.kernels.gpu import pooling, tiles
from sfod_lava.kernels.gpu.buffers import CHANNEL_GROUP, SpikeBuffer, assign_buffers, is_int8_readable
from sfod_lava.kernels.gpu.counting import SpikeCounter
from sfod_lava.kernels.gpu.geometry import describe_phases
from sfod_lava.kernels.gpu.inference_layer import InferenceLayer
from sfod_lava.kernels.gpu.replay import Replay
from sfod_lava.kernels.gpu.stepwise_layer import StepwiseLayer
from sfod_lava.kernels.gpu.tuning import MIN_TUNED_MACS, select_fastest_tiles
from sfod_lava.kernels.plan import ExecutionPlan, Operation, OperationKind


class GpuWorkspace:
    """Runs `plan` on `sample_count` samples of up to `step_count` steps."""

    def __init__(
        self, fanout: Fanout, plan: ExecutionPlan, sample_count: int, step_count: int, device: torch.device
    ) -> None:
        self._plan = plan
        self._graph = plan.graph
        self._device = device
        self._views = assign_buffers(plan)
        buffers = list(dict.fromkeys(view.buffer for view in self._views.values()))
        sizes = [step_count * sample_count * buffer.image_size for buffer in buffers]
        memory = torch.zeros(sum(sizes), dtype=torch.int8, device=device)
        self._spikes = {
            buffer: part.view(step_count, sample_count, buffer.height, buffer.width, buffer.channels)
            for buffer, part in zip(buffers, memory.split(sizes), strict=True)
        }
        offsets = dict(zip(buffers, itertools.accumulate(sizes, initial=0), strict=False))
        self._counter = SpikeCounter(fanout, self._views, offsets, memory, sample_count)
        self._scattered_channels = {
            name: torch.tensor(view.channels, device=device)
            for name, view in self._views.items()
            if not view.is_contiguous
        }
        self._voltages: dict[SpikeBuffer, Tensor] = {}
        self._carries_state = False
        self._layers: dict[str, InferenceLayer] = {}
        self._poolings: dict[str, Callable[[], None]] = {}
        self._stepwise_layers: dict[str, StepwiseLayer] = {}
        self._graded_spikes: dict[str, Tensor] = {}  # int32; the buffers store only whether each is nonzero
        self._modulated_layers: set[str] = set()
        if self._graph.input.graded:
            name = self._graph.input.name
            self._graded_spikes[name] = memory.new_zeros(self.get_spikes(name).shape, dtype=torch.int32)
        for operation in plan.layer_operations:
            if operation.kind == OperationKind.STEPWISE:
                self._prepare_stepwise_layer(operation)
            else:
                self._prepare_fused_layer(operation)
        self._replays: dict[tuple[int, int, bool], Replay[Tensor]] = {}
        step_macs = sum(layer.phases.mac_count for layer in self._layers.values())
        if device.type == "cuda" and step_count * step_macs >= MIN_TUNED_MACS:
            self._select_tiles(min(step_count, self._graph.steps))

    def _prepare_fused_layer(self, operation: Operation) -> None:
        layer = operation.layer
        synapse = operation.convolution
        source = self._views[layer.source]
        target = self._views[layer.name]
        source_buffer = self._spikes[source.buffer]
        target_buffer = self._spikes[target.buffer]
        is_pooling = operation.kind == OperationKind.MAX_POOL
        if is_pooling and source.is_contiguous and self._graph.compute_max_value(layer.source) == 1:
            image_count = len(target_buffer.flatten(0, 1))
            phases = describe_phases(synapse, source, target, image_count, CHANNEL_GROUP, self._device)
            grid, options = tiles.select_pointwise_tile(phases)
            self._poolings[layer.name] = functools.partial(
                pooling.run_pool_forward[grid], source_buffer, target_buffer, None, None, phases.table, **options
            )
        else:
            self._layers[layer.name] = InferenceLayer(layer, synapse, source, source_buffer, target, target_buffer)

    def _prepare_stepwise_layer(self, operation: Operation) -> None:
        layer = operation.layer
        has_synapses = not isinstance(layer.synapse, Direct)
        reads_buffer = has_synapses and is_int8_readable(self._plan, layer.source, self._views)
        source = self._views[layer.source] if reads_buffer else None
        target = self._views[layer.name]
        stepwise_layer = StepwiseLayer(operation, source, target, self._spikes[target.buffer])
        self._stepwise_layers[layer.name] = stepwise_layer
        if stepwise_layer.values is not None:
            self._graded_spikes[layer.name] = stepwise_layer.values

    def _select_tiles(self, step_count: int) -> None:
        layers = self._layers.values()
        launches = {
            layer.phases.shape_key: functools.partial(layer.launch_kernel, step_count, None) for layer in layers
        }
        fastest = select_fastest_tiles(f"inference, {step_count} steps", launches, tiles.INFERENCE_CANDIDATES)
        for layer in layers:
            layer.tile = fastest[layer.phases.shape_key]

    def _select_channels(self, tensors: dict[SpikeBuffer, Tensor], name: str) -> Tensor:
        view = self._views[name]
        if name in self._scattered_channels:
            return tensors[view.buffer].index_select(-1, self._scattered_channels[name])
        return tensors[view.buffer].narrow(-1, int(view.channels[0]), len(view.channels))

    def get_spikes(self, name: str) -> Tensor:
        """Return a node's int8 (T, N, H, W, C) spikes on the device, or its int32 ones if it is a graded producer.

        For a producer the result is a view, not a copy.
        """
        if name in self._graded_spikes:
            return self._graded_spikes[name]
        return self._select_channels(self._spikes, name)

    def _gather_values(self, name: str) -> Tensor:
        """Return any node's contiguous int32 (T, N, H, W, C) values, as `reference.gather_spikes` does."""
        if name in self._graded_spikes:
            return self._graded_spikes[name]
        buffer = self._spikes[self._views[name].buffer]
        values = buffer.new_zeros((*buffer.shape[:-1], self._graph[name].shape[0]), dtype=torch.int32)
        for producer, channels in self._graph.resolve_producers(name):
            values[..., channels].add_(self.get_spikes(producer))
        return values

    def write_input(self, spikes: Array | Tensor) -> None:
        """Store the (N, T, C, H, W) input: binary uint8, or int32 if it is graded."""
        name = self._graph.input.name
        values = spikes if isinstance(spikes, Tensor) else torch.tensor(np.ascontiguousarray(spikes))
        values = values.to(self._device).permute(1, 0, 3, 4, 2)
        self.get_spikes(name)[: len(values)].copy_(values)
        if self._graph.input.graded:
            self._select_channels(self._spikes, name)[: len(values)].copy_(values != 0)

    def read_spikes(self, name: str, output: Array) -> None:
        """Fill the (N, T, C, H, W) `output` with a producer's first T steps."""
        destination = torch.from_numpy(output)
        spikes = self.get_spikes(name)[: output.shape[1]]
        destination.copy_(spikes.permute(1, 0, 4, 2, 3).contiguous().view(destination.dtype))

    def clear_state(self, carries_state: bool) -> None:
        """Zero every layer's state and restore its bias. Unless `carries_state`, fused layers store no voltage."""
        self._carries_state = carries_state
        if carries_state and not self._voltages:  # allocated once, because replays hold their addresses
            self._voltages = {
                buffer: torch.empty_like(spikes[0], dtype=torch.int32) for buffer, spikes in self._spikes.items()
            }
        while self._modulated_layers:
            stepwise_layer = self._stepwise_layers[self._modulated_layers.pop()]
            stepwise_layer.write_bias(stepwise_layer.layer.bias)
        self._clear_neurons(self._stepwise_layers.values())
        for stepwise_layer in self._stepwise_layers.values():
            stepwise_layer.in_flight.zero_()

    def reset_neurons(self) -> None:
        """Apply the periodic reset, which affects neither graded neurons nor spikes in flight."""
        self._clear_neurons(
            stepwise_layer for stepwise_layer in self._stepwise_layers.values() if not stepwise_layer.layer.graded
        )

    def _clear_neurons(self, stepwise_layers: Iterable[StepwiseLayer]) -> None:
        tensors = [
            tensor for stepwise_layer in stepwise_layers for tensor in (stepwise_layer.current, stepwise_layer.voltage)
        ]
        if self._carries_state:
            tensors += self._voltages.values()
        if tensors:
            torch._foreach_zero_(tensors)

    def write_bias(self, name: str, bias: Array) -> None:
        """Replace a stepwise layer's bias by (C,), (C, H, W) or (N, C, H, W) integers, until `clear_state`."""
        self._modulated_layers.add(name)
        self._stepwise_layers[name].write_bias(bias)

    def _list_state_pairs(self, name: str, state: LayerState) -> list[tuple[Tensor, Array]]:
        """Pair each of a layer's state tensors on the device with its array in `state`, in the same axis order."""
        if name not in self._stepwise_layers:
            return [(self._select_channels(self._voltages, name).movedim(-1, 1), state.voltage)]
        stepwise_layer = self._stepwise_layers[name]
        return [
            (stepwise_layer.current.movedim(-1, 1), state.current),
            (stepwise_layer.voltage.movedim(-1, 1), state.voltage),
            (stepwise_layer.in_flight.permute(1, 0, 4, 2, 3), state.in_flight),
        ]

    def write_state(self, name: str, state: LayerState) -> None:
        """Upload a layer's state. `clear_state` must have been called with `carries_state`."""
        for tensor, array in self._list_state_pairs(name, state):
            tensor.copy_(torch.tensor(array))

    def read_state(self, name: str, output: LayerState) -> None:
        """Download a layer's state. A fused layer's current decays fully, so only its voltage is written."""
        for tensor, array in self._list_state_pairs(name, output):
            array[:] = tensor.cpu().numpy()

    def run_steps(self, step_count: int, active_step_count: int) -> Tensor:
        """Enqueue `step_count` steps of every node. Those after the first `active_step_count` count as idle.

        Returns the int64 (N, 2, 3, producers) counts, which the next call overwrites.
        """
        arguments = (step_count, active_step_count, self._carries_state)
        if arguments not in self._replays:
            self._replays[arguments] = Replay(functools.partial(self._launch_kernels, *arguments), self._device)
        return self._replays[arguments]()

    def _launch_kernels(self, step_count: int, active_step_count: int, carries_state: bool) -> Tensor:
        for operation in self._plan.computed_operations:
            name = operation.name
            if name in self._layers:
                voltages = self._voltages[self._views[name].buffer] if carries_state else None
                self._layers[name].launch_kernel(step_count, voltages)
            elif operation.kind == OperationKind.MAX_POOL:
                self._poolings[name]()
            elif operation.kind == OperationKind.STEPWISE:
                stepwise_layer = self._stepwise_layers[name]
                source = operation.layer.source
                buffer = self._spikes[self._views[source].buffer]
                stepwise_layer.launch_kernels(
                    self._gather_values(source) if stepwise_layer.reads_values else buffer, step_count
                )
            elif operation.kind == OperationKind.SUM and not self._graph.is_graded(name):
                total = self.get_spikes(name)
                partial_sum, *addends = map(self.get_spikes, operation.sources)
                for addend in addends:
                    partial_sum = torch.add(partial_sum, addend, out=total)
                total.copy_(partial_sum)  # a no-op, unless the sum has one source
        step_ranges = (range(active_step_count), range(active_step_count, step_count))
        return torch.stack([self._counter.count_spikes(step_range) for step_range in step_ranges], 1)
