"""The CPU engine: fused int8 kernels compiled by Numba, with the stepwise layers run between them."""

import os

import numba
import numpy as np

from sfod_lava.distributed import DistributedContext
from sfod_lava.engines.arena import ArenaEngine, KernelRun
from sfod_lava.engines.reference import gather_spikes
from sfod_lava.engines.timing import StepRange
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import Array, Layer
from sfod_lava.kernels.cpu.inference_workspace import CpuWorkspace
from sfod_lava.kernels.cpu.program import InferenceProgram
from sfod_lava.kernels.cpu.threads import run_in_threads
from sfod_lava.kernels.dynamics import LayerState
from sfod_lava.kernels.plan import ExecutionPlan, OperationKind


def _get_default_thread_count() -> int:
    """Return OMP_NUM_THREADS, or else the cores per process on this node, limited by the CPU affinity."""
    world = DistributedContext.read_environment()
    setting = os.environ.get("OMP_NUM_THREADS", "")
    thread_count = int(setting) if setting.isdecimal() else (os.cpu_count() or 1) * world.node_count // world.size
    return max(1, min(numba.config.NUMBA_NUM_THREADS, thread_count))


class CpuEngine(ArenaEngine):
    """Gives each thread an equal number of a batch's samples. All threads then cooperate on each remaining sample."""

    supports_long_ranges = True

    def __init__(self, graph: Graph, threads: int | None = None) -> None:
        super().__init__(graph)
        self.thread_count = threads or _get_default_thread_count()
        self._compile_plan(self.plan)

    def _compile_plan(self, plan: ExecutionPlan) -> None:
        self._program = InferenceProgram(plan, self.fanout, self.thread_count)
        self._stepwise_layers = [operation.layer for operation in plan.select_operations(OperationKind.STEPWISE)]
        self._workspaces: dict[int, CpuWorkspace] = {}

    def _run_kernels(self, run: KernelRun) -> None:
        if run.plan is not self._program.plan:
            self._compile_plan(run.plan)
        divisible_count = len(run.spikes) // self.thread_count * self.thread_count

        def run_worker(worker_index: int) -> None:
            self._run_samples(run, range(worker_index, divisible_count, self.thread_count), worker_index, 1)

        if divisible_count:
            run_in_threads(run_worker, self.thread_count)
        self._run_samples(run, range(divisible_count, len(run.spikes)), 0, self.thread_count)

    def _run_samples(self, run: KernelRun, sample_indices: range, worker_index: int, thread_count: int) -> None:
        """Run the samples one after another in the workspace of `worker_index`, each on `thread_count` threads."""
        workspace = self._workspaces.get(worker_index)
        if workspace is None or workspace.max_steps < run.max_range_steps:
            workspace = self._workspaces[worker_index] = CpuWorkspace(self._program, run.max_range_steps)
        workspace.thread_count = thread_count
        for index in sample_indices:
            self._run_sample(run, slice(index, index + 1), workspace)

    def _run_sample(self, run: KernelRun, sample: slice, workspace: CpuWorkspace) -> None:
        initial_state = run.initial_state
        stepwise_states = {
            layer.name: initial_state.get_layer_state(layer, len(run.spikes)).select_samples(sample)
            for layer in self._stepwise_layers
        }
        workspace.clear_voltages(run.carries_state)
        for name in initial_state.layers.keys() - stepwise_states.keys():
            workspace.write_voltage(name, initial_state.layers[name].voltage[sample])
        for step_range in run.step_ranges:
            self._run_step_range(run, sample, step_range, workspace, stepwise_states)
        for name, final_state in run.final_states.items():
            if name in stepwise_states:
                final_state.assign_samples(sample, stepwise_states[name])
            else:
                final_state.voltage[sample] = workspace.read_voltage(name)

    def _run_step_range(
        self,
        run: KernelRun,
        sample: slice,
        step_range: StepRange,
        workspace: CpuWorkspace,
        stepwise_states: dict[str, LayerState],
    ) -> None:
        """Run the fused kernels in `workspace` and the stepwise layers between them, updating `stepwise_states`."""
        if step_range.starts_with_reset:
            workspace.clear_voltages(run.carries_state)
        step_counts = (step_range.step_count, step_range.active_step_count)
        next_node = self.graph.input.name  # the first node whose tasks have not run
        # The arena stores only whether a graded spike is nonzero, so the values are held here.
        spikes = {next_node: run.spikes[sample, step_range.steps]}
        workspace.write_spikes(next_node, spikes[next_node])
        for layer in self._stepwise_layers:
            if not all(producer in spikes for producer, _ in self.graph.resolve_producers(layer.source)):
                run.counts[sample] += workspace.run_nodes(next_node, layer.name, *step_counts)
                next_node = layer.name
            inputs = self._gather_source(layer, spikes, workspace)
            spikes[layer.name], stepwise_states[layer.name] = self._run_layer(
                layer, inputs, stepwise_states[layer.name], step_range.reset_mask, run.get_bias(layer, sample)
            )
            workspace.write_spikes(layer.name, spikes[layer.name])
        run.counts[sample] += workspace.run_nodes(next_node, None, *step_counts)
        for name, recorded in run.recorded_spikes.items():
            if name in spikes:
                recorded[sample, step_range.steps] = spikes[name]
            else:
                workspace.read_spikes(name, recorded[sample, step_range.steps])

    def _gather_source(self, layer: Layer, spikes: dict[str, Array], workspace: CpuWorkspace) -> Array:
        """Return the input of `layer`. Producers that are missing from `spikes` are read from `workspace` into it."""
        for producer, _ in self.graph.resolve_producers(layer.source):
            if producer not in spikes:
                leading_shape = spikes[self.graph.input.name].shape[:2]
                spikes[producer] = np.empty((*leading_shape, *self.graph[producer].shape), np.uint8)
                workspace.read_spikes(producer, spikes[producer])
        return gather_spikes(self.graph, layer.source, spikes)
