"""The GPU engine."""

import functools
import math
from typing import TYPE_CHECKING

from torch import Tensor

from sfod_lava.compiler.schedule import count_memory_steps
from sfod_lava.engines.arena import MAX_RANGE_STEPS, ArenaEngine, KernelRun
from sfod_lava.engines.gpu import get_gpu_device
from sfod_lava.errors import InputError
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import Array
from sfod_lava.kernels.gpu.buffers import MAX_BUFFER_ELEMENTS, ROW_ALIGNMENT, assign_buffers, is_int8_readable, round_up
from sfod_lava.kernels.plan import ExecutionPlan, OperationKind

if TYPE_CHECKING:
    from sfod_lava.engines.gpu.workspace import GpuWorkspace

MAX_BATCH_SIZE = 256


class GpuEngine(ArenaEngine):
    """Runs every layer on `device`, in batches whose spikes take at most about 2 GB."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.device = get_gpu_device()
        from sfod_lava.engines.gpu.workspace import GpuWorkspace  # Triton may be missing where there is no GPU

        buffers = {view.buffer for view in assign_buffers(self.plan).values()}
        self._image_bytes = sum(buffer.image_size for buffer in buffers)
        # Cache two, because a data set's last batch is shorter.
        self._get_workspace = functools.lru_cache(2)(functools.partial(GpuWorkspace, self.fanout, device=self.device))

    def _create_plan(self) -> ExecutionPlan:
        """Return a plan in which the layers whose source does not fit an int8 buffer also run stepwise."""
        plan = super()._create_plan()
        views = assign_buffers(plan)
        wide_layers = {layer.name for layer in self.graph.layers if not is_int8_readable(plan, layer.source, views)}
        return plan if wide_layers <= plan.stepwise_layers else ExecutionPlan(self.graph, wide_layers)

    def _compute_batch_size(self, plan: ExecutionPlan, step_count: int) -> int:
        """Return the batch size that takes about 2 GB, or 0 if one sample exceeds the kernels' 32-bit indices."""
        indexed_bytes = step_count * self._image_bytes
        total_bytes = indexed_bytes
        for operation in plan.select_operations(OperationKind.STEPWISE):
            channel_count, height, width = operation.source_shape
            input_bytes = 4 * step_count * height * width * round_up(channel_count, ROW_ALIGNMENT)
            indexed_bytes = max(indexed_bytes, input_bytes)
            # For each neuron: int32 spikes, int64 synaptic input, two copies of the input in flight, and the state.
            neuron_bytes = (4 + 8) * step_count + 2 * 8 * count_memory_steps(operation.layer) + 3 * 4
            total_bytes += 2 * input_bytes + neuron_bytes * math.prod(operation.node.shape)
        if indexed_bytes > MAX_BUFFER_ELEMENTS:
            return 0
        return min(MAX_BATCH_SIZE, max(1, MAX_BUFFER_ELEMENTS // total_bytes))

    def _run_kernels(self, run: KernelRun) -> None:
        step_count = max(run.max_range_steps, min(self.graph.steps, MAX_RANGE_STEPS))
        batch_size = self._compute_batch_size(run.plan, step_count)
        if not batch_size:
            raise InputError(
                f"{step_count} steps of this network have more than 2 GB of spikes, the limit of gpu; use cpu"
            )
        for first in range(0, len(run.spikes), batch_size):
            samples = slice(first, min(first + batch_size, len(run.spikes)))
            self._run_samples(run, samples, self._get_workspace(run.plan, samples.stop - first, step_count))

    def _run_samples(self, run: KernelRun, samples: slice, workspace: "GpuWorkspace") -> None:
        workspace.clear_state(run.carries_state)
        for name, state in run.initial_state.layers.items():
            workspace.write_state(name, state.select_samples(samples))
        for layer in self.graph.layers:
            if layer.name in run.bias:
                workspace.write_bias(layer.name, run.get_bias(layer, samples))
        for step_range in run.step_ranges:
            if step_range.starts_with_reset:
                workspace.reset_neurons()
            workspace.write_input(run.spikes[samples, step_range.steps])
            counts = workspace.run_steps(step_range.step_count, step_range.active_step_count)
            run.counts[samples] += counts.cpu().numpy()
            for name, spikes in run.recorded_spikes.items():
                workspace.read_spikes(name, spikes[samples, step_range.steps])
        for name, state in run.final_states.items():
            workspace.read_state(name, state.select_samples(samples))

    @functools.cached_property
    def max_resident_windows(self) -> int:
        """The largest batch for `run_resident_batch`; 0 if windows depend on each other or the input is graded."""
        if self.graph.input.graded or not self._has_independent_windows or self.graph.steps > MAX_RANGE_STEPS:
            return 0
        return self._compute_batch_size(self.plan, self.graph.steps)

    def run_resident_batch(self, windows: Array | Tensor) -> tuple["GpuWorkspace", Tensor]:
        """Run binary uint8 (N, steps, C, H, W) `windows` from a zero state, and leave the results on the device.

        Returns the workspace that holds the spikes, and the int64 (N, 2, 3, producers) counts. The next run
        overwrites both.
        """
        graph = self.graph
        expected_shape = (graph.steps, *graph.input.shape)
        if tuple(windows.shape[1:]) != expected_shape or not 0 < len(windows) <= self.max_resident_windows:
            raise InputError(
                f"expected at most {self.max_resident_windows} windows of shape {expected_shape}, "
                f"got {tuple(windows.shape)}"
            )
        workspace = self._get_workspace(self.plan, len(windows), graph.steps)
        workspace.clear_state(carries_state=False)
        workspace.write_input(windows)
        return workspace, workspace.run_steps(graph.steps, graph.steps)
