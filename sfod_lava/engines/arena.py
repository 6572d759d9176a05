"""What the CPU and GPU engines share: the execution plan, a run's step ranges, and the arrays for its results."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np

from sfod_lava.engines.engine import Engine, RunOutput, State
from sfod_lava.engines.timing import StepRange, split_steps
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import Array, Layer
from sfod_lava.kernels.dynamics import LayerState
from sfod_lava.kernels.plan import ExecutionPlan

if TYPE_CHECKING:
    from sfod_lava.kernels.cpu.event_driven import EventDrivenLayer

MAX_RANGE_STEPS = 16  # bounds the arena's size for long runs
# In a graph of at most SMALL_GRAPH_NEURONS, the overhead per step range would dominate, so ranges may be longer.
SMALL_GRAPH_NEURONS = 1 << 13
SMALL_GRAPH_RANGE_STEPS = 256


@dataclass(frozen=True)
class KernelRun:
    """The inputs of one `Engine.run` call, and the arrays that the kernels fill for it."""

    plan: ExecutionPlan
    spikes: Array  # (N, T, C, H, W)
    initial_state: State
    bias: Mapping[str, Array]
    step_ranges: list[StepRange]
    recorded_spikes: dict[str, Array]
    counts: Array  # (N, 2, 3, producers)
    final_states: dict[str, LayerState]  # empty if the caller does not need them

    @property
    def max_range_steps(self) -> int:
        return max(step_range.step_count for step_range in self.step_ranges)

    @property
    def carries_state(self) -> bool:
        """Whether voltages must be stored. If not, the only step range starts from zero."""
        return bool(self.final_states or self.initial_state.layers) or len(self.step_ranges) > 1

    def get_bias(self, layer: Layer, samples: slice) -> Array:
        """Return `layer`'s bias in this run, as (C,), (C, H, W) or the (N, C, H, W) of `samples`."""
        bias = self.bias.get(layer.name, layer.bias)
        return bias[samples] if bias.ndim == 4 else bias


class ArenaEngine(Engine, ABC):
    """An engine that runs `plan` on compiled kernels, a bounded range of steps at a time."""

    supports_long_ranges = False
    thread_count = 1

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.plan = self._create_plan()
        self._plans = {self.plan.stepwise_layers: self.plan}
        self._lock = Lock()
        self._event_layers: dict[str, EventDrivenLayer] = {}
        is_small = sum(math.prod(node.shape) for node in graph.producers) <= SMALL_GRAPH_NEURONS
        self._max_range_steps = SMALL_GRAPH_RANGE_STEPS if is_small and self.supports_long_ranges else MAX_RANGE_STEPS

    def _create_plan(self) -> ExecutionPlan:
        return ExecutionPlan(self.graph)

    def _get_plan(self, modulated_layers: Collection[str]) -> ExecutionPlan:
        """Return the plan in which `modulated_layers` run stepwise, because the fused kernels have a fixed bias."""
        stepwise_layers = self.plan.stepwise_layers.union(modulated_layers)
        if stepwise_layers not in self._plans:
            self._plans[stepwise_layers] = ExecutionPlan(self.graph, stepwise_layers)
        return self._plans[stepwise_layers]

    @abstractmethod
    def _run_kernels(self, run: KernelRun) -> None:
        """Fill the recorded spikes, the counts and the final states of `run`."""

    def _run_steps(
        self, spikes: Array, state: State, record: Collection[str], bias: Mapping[str, Array], keep_state: bool
    ) -> RunOutput:
        graph = self.graph
        sample_count, step_count = spikes.shape[:2]
        run = KernelRun(
            plan=self._get_plan(bias),
            spikes=spikes,
            initial_state=state,
            bias=bias,
            step_ranges=list(split_steps(graph, state.step, step_count, self._max_range_steps)),
            recorded_spikes={
                name: np.empty((sample_count, step_count, *graph[name].shape), graph.get_spike_dtype(name))
                for name in record
                if name != graph.input.name
            },
            counts=np.zeros((sample_count, 2, 3, len(graph.producers)), np.int64),
            final_states={
                layer.name: LayerState.create_zeros(layer, sample_count) for layer in graph.layers if keep_state
            },
        )
        with self._lock:
            self._run_kernels(run)
        recorded_spikes = {name: run.recorded_spikes.get(name, spikes) for name in record}
        return recorded_spikes, run.counts, State(state.step + step_count, run.final_states)

    def _run_layer(
        self, layer: Layer, inputs: Array, state: LayerState, reset_mask: Array, bias: Array
    ) -> tuple[Array, LayerState]:
        from sfod_lava.kernels.cpu import event_driven  # Numba is slow to import

        if layer.name not in self._event_layers:
            if not event_driven.is_supported(layer):
                return super()._run_layer(layer, inputs, state, reset_mask, bias)
            source_shape = self.graph[layer.source].shape
            self._event_layers[layer.name] = event_driven.EventDrivenLayer(layer, source_shape, self.thread_count)
        return self._event_layers[layer.name](inputs, state, reset_mask, bias)
