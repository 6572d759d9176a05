"""Run consecutive windows on an engine, with the same results as one continuous Lava run."""

from collections.abc import Collection

import numpy as np

from sfod_lava.compiler.schedule import has_independent_windows
from sfod_lava.engines.engine import Engine, Result, State, concatenate_windows
from sfod_lava.engines.modulation import UNMODULATED, Modulation, select_window_biases
from sfod_lava.errors import InputError
from sfod_lava.graph.fanout import Activity
from sfod_lava.graph.nodes import Array

type SpikesAndActivity = tuple[dict[str, Array], Activity]


class Session:
    """Owns the neuron state and the step index of one stream of windows.

    If the reset makes windows independent, the session keeps no state between them and skips their idle steps.

    Args:
        engine: Computes the spikes. Several sessions may share one.
        modulation: Per-window biases.
        run_idle_steps: Compute and count the idle steps of independent windows too.
        initial_state: `engine.initial_state()`, if the caller has already computed it.

    Attributes:
        step_index: The logical index of the next step. Skipped idle steps count.
        steps_per_window: The number of steps that are computed for each window, including any idle steps.
    """

    def __init__(
        self,
        engine: Engine,
        modulation: Modulation = UNMODULATED,
        run_idle_steps: bool = False,
        initial_state: State | None = None,
    ) -> None:
        self.engine = engine
        self.step_index = 0
        self._graph = engine.graph
        self._modulation = modulation
        self._has_independent_windows = has_independent_windows(self._graph)
        skips_idle_steps = self._has_independent_windows and not run_idle_steps
        self.steps_per_window = self._graph.steps if skips_idle_steps else self._graph.cycle
        self._initial_state = None if self._has_independent_windows else initial_state or engine.initial_state()
        self._state = self._initial_state

    def reset_state(self) -> None:
        """Return to step 0: restore the initial neuron state and restart the modulation."""
        self.step_index = 0
        self._state = self._initial_state

    def run_window(self, spikes: Array, record: Collection[str] = ()) -> SpikesAndActivity:
        """Run the next (steps, C, H, W) window.

        Returns the (steps, C, H, W) spikes of the outputs and the layers in `record`, and the (2, producers) counts.
        """
        return _remove_batch_axis(*self.run_windows(spikes[None], record))

    def run_windows(self, windows: Array, record: Collection[str] = ()) -> SpikesAndActivity:
        """Run the next N (N, steps, C, H, W) windows, as one batch if they are independent.

        Returns the (N, steps, C, H, W) spikes of the outputs and the layers in `record`, and counts whose sum over
        the first axis is the total of the N windows.
        """
        graph = self._graph
        bias = select_window_biases(self._modulation, self._reserve_windows(len(windows)), len(windows))
        if self._has_independent_windows and self.steps_per_window == graph.steps:
            result = self.engine.run(windows, record=record, bias=bias)
            return result.spikes, result.activity
        result = run_full_periods(self.engine, windows, record, bias, self._state)
        self._state = result.state
        window_spikes = {
            name: spikes.reshape(-1, graph.cycle, *spikes.shape[2:])[:, : graph.steps]
            for name, spikes in result.spikes.items()
        }
        return window_spikes, result.activity

    def run_steps(self, spikes: Array, record: Collection[str] = ()) -> SpikesAndActivity:
        """Run the next T (T, C, H, W) input steps, which must not exceed the current window's `steps_per_window`.

        Returns the (T, C, H, W) spikes of the outputs and the layers in `record`, and the (2, producers) counts.
        """
        window_index, step_offset = divmod(self.step_index, self._graph.cycle)
        remaining_steps = self.steps_per_window - step_offset
        if len(spikes) > remaining_steps:
            raise InputError(f"spikes has {len(spikes)} steps, but the current window has {remaining_steps} left")
        completes_window = len(spikes) == remaining_steps
        if self._has_independent_windows and step_offset == 0:
            # Without a state the engine stores no voltages, which is faster.
            self._state = None if completes_window else self.engine.initial_state()
        result = self.engine.run(
            spikes[None], self._state, record, select_window_biases(self._modulation, window_index)
        )
        self._state = result.state
        self.step_index = (window_index + 1) * self._graph.cycle if completes_window else self.step_index + len(spikes)
        return _remove_batch_axis(result.spikes, result.activity)

    def _reserve_windows(self, window_count: int) -> int:
        """Advance `step_index` by `window_count` windows, and return the index of the first."""
        window_index, step_offset = divmod(self.step_index, self._graph.cycle)
        if step_offset:
            raise InputError(f"the session is at step {step_offset} of a window; complete it with run_steps first")
        self.step_index += window_count * self._graph.cycle
        return window_index


def run_full_periods(
    engine: Engine, windows: Array, record: Collection[str], modulation: Modulation, state: State | None = None
) -> Result:
    """Run (N, steps, C, H, W) `windows` as one sample, each followed by its idle steps, starting from `state`."""
    if not modulation:
        return engine.run(concatenate_windows(engine.graph, windows), state, record)
    results = []
    state = state or engine.initial_state()
    for index, window in enumerate(windows):
        result = engine.run(
            concatenate_windows(engine.graph, window[None]), state, record, select_window_biases(modulation, index)
        )
        results.append(result)
        state = result.state
    spikes = {name: np.concatenate([result.spikes[name] for result in results], 1) for name in results[0].spikes}
    return Result(spikes, Activity(*np.sum([result.activity for result in results], 0)), state)


def _remove_batch_axis(spikes: dict[str, Array], activity: Activity) -> SpikesAndActivity:
    return {name: batch[0] for name, batch in spikes.items()}, Activity._make(counts[0] for counts in activity)
