"""The engine interface, implemented by the reference engine whose results define it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sfod_lava.compiler.schedule import compute_depths, compute_latency, has_independent_windows
from sfod_lava.engines.reference import gather_spikes, run_layer
from sfod_lava.engines.timing import compute_idle_mask, compute_reset_mask
from sfod_lava.errors import InputError
from sfod_lava.graph.checks import check_bias
from sfod_lava.graph.fanout import Activity, Fanout
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import Array, Layer
from sfod_lava.kernels.dynamics import LayerState

type Spikes = Mapping[str, Array]  # (N, T, C, H, W), by layer name


@dataclass(frozen=True)
class State:
    """The index of the next step, and each layer's state before it. A layer that is not listed is all zero."""

    step: int
    layers: Mapping[str, LayerState]

    def get_layer_state(self, layer: Layer, sample_count: int) -> LayerState:
        """Return the state of `layer`, or a zero state of `sample_count` samples if it is not listed."""
        return self.layers.get(layer.name) or LayerState.create_zeros(layer, sample_count)


@dataclass(frozen=True)
class Result:
    """What `Engine.run` returns."""

    spikes: dict[str, Array]  # (N, T, C, H, W) for the outputs and the recorded layers
    activity: Activity  # (N, 2, producers): a window's ACTIVE steps, and the IDLE steps after it
    state: State | None  # None unless the caller passed a state


type RunOutput = tuple[dict[str, Array], Array, State]  # recorded spikes, (N, 2, 3, producers) counts, final state


class Engine:
    """Runs any graph step by step in NumPy. Subclasses compute the same integers faster."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.fanout = Fanout(graph)
        self._depths = compute_depths(graph)
        self._has_independent_windows = has_independent_windows(graph)

    def run(
        self,
        spikes: Array,
        state: State | None = None,
        record: Collection[str] = (),
        bias: Mapping[str, Array] | None = None,
    ) -> Result:
        """Run N independent samples for T steps.

        Args:
            spikes: The (N, T, C, H, W) input.
            state: The result of `initial_state` or the state after a previous run. Without it the samples start at
                step 0, and the result has no state.
            record: Layers whose spikes to return in addition to the outputs.
            bias: Replaces the named layers' biases for this run: per channel (C,), per neuron (C, H, W), or per
                sample and neuron (N, C, H, W).
        """
        spikes = validate_input(self.graph, spikes)
        sample_count = len(spikes)
        recorded_names = list(dict.fromkeys((*self.graph.outputs, *record)))
        for name in recorded_names:
            if self.graph[name] not in self.graph.producers:
                raise InputError(f"cannot record '{name}': a concatenation or sum has no neurons; record its sources")
        biases = {name: self._validate_bias(name, values, sample_count) for name, values in (bias or {}).items()}
        if state:
            _check_sample_count(state, sample_count)
        initial_state = state or self.initial_state(sample_count)
        recorded, counts, final_state = self._run_steps(
            spikes, initial_state, recorded_names, biases, keep_state=state is not None
        )
        return Result(recorded, Activity.unpack_counts(counts), final_state if state else None)

    def initial_state(self, batch: int = 1) -> State:
        """Return the state at step 0 of `batch` samples."""
        if self._has_independent_windows:
            return State(0, {})
        return State(0, {name: state.copy_to_batch(batch) for name, state in self._initial_layer_states.items()})

    @cached_property
    def _initial_layer_states(self) -> Mapping[str, LayerState]:
        """One sample's state at step 0, which depends only on the graph."""
        return self.run_startup_steps()[1].layers

    def run_startup_steps(self, batch: int = 1, record: Collection[str] = ()) -> tuple[dict[str, Array], State]:
        """Run `batch` samples through the steps before step 0, and return the spikes in `record` and the final state.

        Lava starts all layers together, so a layer at depth d runs on its bias alone for d steps before the first
        input reaches it.
        """
        step_count = max(compute_latency(self.graph), *self._depths.values())
        zero_input = np.zeros((batch, step_count, *self.graph.input.shape), np.uint8)
        spikes, _, state = Engine._run_steps(self, zero_input, State(-step_count, {}), record, {}, keep_state=True)
        return spikes, state

    def _run_steps(
        self, spikes: Array, state: State, record: Collection[str], bias: Mapping[str, Array], keep_state: bool
    ) -> RunOutput:
        """Run validated arguments. Unless `keep_state`, a subclass may omit the layers from the final state."""
        graph = self.graph
        sample_count, step_count = spikes.shape[:2]
        step_indices = state.step + np.arange(step_count)
        reset_mask = compute_reset_mask(graph, state.step, step_count)
        all_spikes = {graph.input.name: spikes}
        final_states = {}
        for layer in graph.layers:
            is_running = step_indices >= -self._depths[layer.name]
            inputs = gather_spikes(graph, layer.source, all_spikes)[:, is_running]
            layer_spikes: Array = np.zeros((sample_count, step_count, *layer.shape), graph.get_spike_dtype(layer.name))
            layer_spikes[:, is_running], final_states[layer.name] = self._run_layer(
                layer,
                inputs,
                state.get_layer_state(layer, sample_count),
                reset_mask[is_running],
                bias.get(layer.name, layer.bias),
            )
            all_spikes[layer.name] = layer_spikes
        counts = count_active_and_idle(self.fanout, all_spikes, state.step)
        return {name: all_spikes[name] for name in record}, counts, State(state.step + step_count, final_states)

    def _run_layer(
        self, layer: Layer, inputs: Array, state: LayerState, reset_mask: Array, bias: Array
    ) -> tuple[Array, LayerState]:
        return run_layer(layer, inputs, state, reset_mask, bias)

    def _validate_bias(self, name: str, values: Array, sample_count: int) -> Array:
        layer = self.graph[name]
        bias = np.asarray(values)
        if not isinstance(layer, Layer):
            raise InputError(f"cannot set a bias for '{name}': it is not a layer of neurons")
        shapes = (layer.shape[:1], layer.shape, (sample_count, *layer.shape))
        if bias.shape not in shapes or bias.dtype.kind not in "iu":
            raise InputError(
                f"the bias for '{name}' must be integers with a shape in {shapes}, got {bias.dtype} {bias.shape}"
            )
        check_bias(bias)
        return bias


def _check_sample_count(state: State, sample_count: int) -> None:
    for layer_state in state.layers.values():
        if len(layer_state.voltage) != sample_count:
            raise InputError(f"state has {len(layer_state.voltage)} samples, but spikes has {sample_count}")


def count_active_and_idle(fanout: Fanout, spikes: Mapping[str, Array], first_step: int = 0) -> Array:
    """Return the (N, 2, 3, producers) counts of the active and of the idle steps.

    `spikes` holds every producer's (N, T, C, H, W) spikes, starting at the step index `first_step`.
    """
    graph = fanout.graph
    idle_mask = compute_idle_mask(graph, first_step, spikes[graph.input.name].shape[1])
    spike_counts = [
        fanout.count_spikes({name: values[:, mask] for name, values in spikes.items()})
        for mask in (~idle_mask, idle_mask)
    ]
    return fanout.compute_activity(np.stack(spike_counts, axis=1))


def validate_input(graph: Graph, values: Array) -> Array:
    """Return (N, T, C, H, W) `values` as uint8, or as int32 if the input is graded. Raise InputError if invalid."""
    spikes = np.asarray(values)
    input_node = graph.input
    if spikes.shape[2:] != input_node.shape or not spikes.size:
        raise InputError(
            f"input of shape {spikes.shape} does not fit the network, which takes (samples, steps, "
            f"{', '.join(map(str, input_node.shape))})"
        )
    converted = spikes.astype(np.int32 if input_node.graded else np.uint8, copy=False)
    is_lossy = converted is not spikes and not np.array_equal(converted, spikes)
    if is_lossy or (not input_node.graded and int(converted.max()) > 1):
        raise InputError(
            f"the network's input takes {'integers' if input_node.graded else 'only 0 and 1'}, "
            f"got {spikes.dtype} values in [{spikes.min()}, {spikes.max()}]"
        )
    return converted


def concatenate_windows(graph: Graph, windows: Array) -> Array:
    """Join (N, steps, C, H, W) `windows` into one (1, T, C, H, W) sample, with zero input in the idle steps."""
    windows = validate_input(graph, windows)
    if windows.shape[1] != graph.steps:
        raise InputError(f"a window of this network has {graph.steps} steps, not {windows.shape[1]}")
    padded = np.pad(windows, [(0, 0), (0, graph.cycle - graph.steps), (0, 0), (0, 0), (0, 0)])
    return padded.reshape(1, -1, *graph.input.shape)
