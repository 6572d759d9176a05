"""The execution path of `simulate`, shared by all workloads: a `Session` on an engine, or stock Lava."""

from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from sfod_lava.engines import Engine, State, create_engine
from sfod_lava.engines.engine import concatenate_windows, count_active_and_idle
from sfod_lava.engines.modulation import UNMODULATED, Modulation
from sfod_lava.engines.session import Session
from sfod_lava.errors import InputError, RunError, SfodError
from sfod_lava.graph.fanout import IDLE, Activity, Fanout
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import Array
from sfod_lava.prefetch import prefetch_map
from sfod_lava.progress import ThroughputMeter

BACKENDS = ("cpu", "gpu", "stock", "reference")

type WindowSpikes = dict[str, Array]  # (T, C, H, W) by layer, for all steps that ran, including idle ones


@dataclass(frozen=True)
class SimulationInput:
    """Windows to run through one graph."""

    graph: Graph
    windows: Sequence[Array]  # each (steps, C, H, W)
    sequences: Sequence[range]  # indices into `windows`; each sequence starts from the initial state
    modulation: Modulation = UNMODULATED
    recorded_layers: Collection[str] = ()  # returned in addition to the outputs
    run_idle_steps: bool = True  # False has an effect only on an engine, and only if the windows are independent
    missing_steps: int = 0  # the number of steps at the end of the last window that do not run
    resets_at_start: bool = False  # reset the neurons at step 0, although the graph has no reset period


class _WindowResult(NamedTuple):
    spikes: WindowSpikes
    activity: Array  # `Activity`, stacked as (3, 2, producers)


class Simulator:
    """Runs windows on one back end, and collects their activity counts and their timing."""

    def __init__(self, backend: str, show_progress: bool = False) -> None:
        if backend not in BACKENDS:
            raise InputError(f"there is no back end '{backend}'; choose one of {', '.join(BACKENDS)}")
        self.backend = backend
        self.meter = ThroughputMeter(show_progress, pipelined=backend != "stock")
        self._engine: Engine | None = None
        self._window_activities: list[Array] = []

    @property
    def activity(self) -> Activity:
        """The (windows, 2, producers) counts of all windows so far."""
        return Activity(*np.stack(self._window_activities, 1))

    def get_engine(self, graph: Graph) -> Engine:
        """Return the cached engine for `graph`. For `stock` it is the `cpu` engine, which runs no windows."""
        if self._engine is None or self._engine.graph is not graph:
            self._engine = create_engine(graph, "cpu" if self.backend == "stock" else self.backend)
        return self._engine

    def run_windows(self, inputs: SimulationInput, prefetch: bool = False) -> Generator[WindowSpikes, None, None]:
        """Return a generator of each window's spikes, to be consumed while `meter` shows its progress bar.

        A missing GPU, or a graph past the limits of stock Lava, raises InputError here and not during iteration.
        With `prefetch`, an engine computes the next window in a thread while the caller processes the current one.
        """
        if self.backend == "stock":
            _check_stock_limits(inputs)
            return self._collect_activity(_run_on_stock(inputs))
        return self._collect_activity(_run_on_engine(self.get_engine(inputs.graph), inputs, prefetch))

    def count_idle_steps(self, inputs: SimulationInput, window_indices: Sequence[int]) -> None:
        """Run the independent windows at `window_indices` again with their idle steps, and store the idle counts."""
        session = Session(self.get_engine(inputs.graph), run_idle_steps=True)
        for index in window_indices:
            _, activity = session.run_window(inputs.windows[index])
            self._window_activities[index][:, IDLE] = np.array(activity)[:, IDLE]

    def _collect_activity(self, results: Generator[_WindowResult, None, None]) -> Generator[WindowSpikes, None, None]:
        with closing(results):
            for result in self.meter.measure_windows(results):
                self._window_activities.append(result.activity)
                yield result.spikes


def create_initial_state(engine: Engine, resets_at_start: bool) -> State:
    """Return the state at step 0. A reset clears currents and voltages, but keeps the spikes in flight."""
    state = engine.initial_state()
    if not resets_at_start:
        return state
    layers = {
        name: replace(layer, current=np.zeros_like(layer.current), voltage=np.zeros_like(layer.voltage))
        for name, layer in state.layers.items()
    }
    return State(state.step, layers)


def _run_on_engine(engine: Engine, inputs: SimulationInput, prefetch: bool) -> Generator[_WindowResult, None, None]:
    initial_state = create_initial_state(engine, inputs.resets_at_start)
    session = Session(engine, inputs.modulation, inputs.run_idle_steps, initial_state)

    def run_window(window: tuple[Array, bool]) -> _WindowResult:
        input_spikes, starts_sequence = window
        if starts_sequence:
            session.reset_state()
        try:
            spikes, activity = session.run_steps(input_spikes, inputs.recorded_layers)
        except (SfodError, MemoryError):
            raise
        except Exception as error:  # such as CUDA's out-of-memory error
            raise RunError(f"the engine raised {type(error).__name__}: {error}") from error
        return _WindowResult(spikes, np.array(activity))

    windows = _iterate_windows(inputs, session.steps_per_window)
    # The first window compiles the kernels, so it runs on the calling thread, where Ctrl-C interrupts it.
    yield from map(run_window, islice(windows, 1))
    yield from prefetch_map(run_window, windows) if prefetch else map(run_window, windows)


def _iterate_windows(inputs: SimulationInput, step_count: int) -> Iterator[tuple[Array, bool]]:
    """Yield each window's input, zero-padded to `step_count` steps, and whether it starts a sequence."""
    last_index = inputs.sequences[-1][-1]
    for sequence in inputs.sequences:
        for index in sequence:
            spikes = inputs.windows[index]
            if step_count > len(spikes):
                spikes = concatenate_windows(inputs.graph, spikes[None])[0]
            if index == last_index:
                spikes = spikes[: step_count - inputs.missing_steps]
            yield spikes, index == sequence.start


def _check_stock_limits(inputs: SimulationInput) -> None:
    from sfod_lava.runtime.recording import check_stock_limits

    check_stock_limits(inputs.graph, max(map(len, inputs.sequences)) * inputs.graph.cycle)


def _run_on_stock(inputs: SimulationInput) -> Generator[_WindowResult, None, None]:
    """Start Lava once for each sequence, because a running Lava process cannot be reset."""
    from sfod_lava.runtime.recording import record_network

    graph = inputs.graph
    fanout = Fanout(graph)
    for sequence in inputs.sequences:
        input_spikes = concatenate_windows(graph, np.stack([inputs.windows[index] for index in sequence]))[0]
        step_count = len(input_spikes)
        stock_graph = replace(graph, steps=step_count, period=step_count) if inputs.resets_at_start else graph
        all_spikes = {graph.input.name: input_spikes, **record_network(stock_graph, input_spikes, inputs.modulation)}
        if sequence is inputs.sequences[-1]:
            step_count -= inputs.missing_steps
        for start in range(0, step_count, graph.cycle):
            steps = slice(start, min(start + graph.cycle, step_count))
            counts = count_active_and_idle(fanout, {name: spikes[None, steps] for name, spikes in all_spikes.items()})
            window_spikes = {name: all_spikes[name][steps] for name in (*graph.outputs, *inputs.recorded_layers)}
            yield _WindowResult(window_spikes, np.array(Activity.unpack_counts(counts))[:, 0])
