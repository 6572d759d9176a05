"""Give a session the port timing of the stock process graph: one frame in and one frame out in every step."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np

from sfod_lava.compiler.schedule import compute_latency, has_independent_windows
from sfod_lava.engines import Engine
from sfod_lava.engines.modulation import UNMODULATED, Modulation
from sfod_lava.engines.session import Session, SpikesAndActivity
from sfod_lava.graph.nodes import Array
from sfod_lava.runtime.ports import compute_output_port_shape, pack_output_frames, to_port_order


class FusedTimeline:
    """Buffers input frames until an output frame is due, so a network deeper than its window computes it at once.

    Args:
        engine: Computes the spikes.
        full_period: Whether to compute the idle steps of independent windows, instead of sending zeros.
        on_window: Called with each finished window's `Activity`, stacked as (3, 2, producers).
        modulation: The biases of some layers for each window.
    """

    def __init__(
        self,
        engine: Engine,
        full_period: bool,
        on_window: Callable[[Array], None] | None,
        modulation: Modulation = UNMODULATED,
    ) -> None:
        graph = engine.graph
        self._graph = graph
        self._on_window = on_window
        self._has_independent_windows = has_independent_windows(graph)
        self._zero_frame = np.zeros(compute_output_port_shape(graph), np.uint8)
        self._inputs: deque[Array] = deque()
        self._position = 0  # of the first buffered input frame, within its window
        self._executor = ThreadPoolExecutor(1)
        self._prefetched: Future[SpikesAndActivity] | None = None
        self._activity = np.zeros((3, 2, len(graph.producers)), np.int64)
        latency_steps = compute_latency(graph)
        if full_period or not self._has_independent_windows:
            lead_in_spikes, initial_state = engine.run_startup_steps(record=graph.outputs)
            first_spikes = {name: spikes[0, -latency_steps:] for name, spikes in lead_in_spikes.items()}
            self._outputs = deque(pack_output_frames(graph, first_spikes))
        else:
            initial_state = None
            self._outputs = deque([self._zero_frame] * latency_steps)
        self._session = Session(engine, modulation, full_period, initial_state)

    def accept_frame(self, frame: Array) -> None:
        """Buffer this step's (W, H, C) input frame."""
        self._inputs.append(to_port_order(frame))

    def emit_frame(self) -> Array:
        """Return this step's output frame."""
        if not self._outputs:
            self._consume_inputs()
        return self._outputs.popleft()

    def _consume_inputs(self) -> None:
        """Convert the buffered input frames of the current window, or one skipped idle step, to output frames."""
        remaining_steps = self._session.steps_per_window - self._position
        if remaining_steps <= 0:
            step_count = 1
            self._inputs.popleft()
            self._outputs.append(self._zero_frame)
        else:
            step_count = min(len(self._inputs), remaining_steps)
            self._run_frames([self._inputs.popleft() for _ in range(step_count)])
        if step_count == remaining_steps:
            if self._on_window:
                self._on_window(self._activity)
            self._activity = np.zeros_like(self._activity)
        self._position = (self._position + step_count) % self._graph.cycle

    def _run_frames(self, frames: list[Array]) -> None:
        spikes, activity = self._prefetched.result() if self._prefetched else self._session.run_steps(np.stack(frames))
        self._prefetched = None
        if self._has_independent_windows and len(frames) == self._session.steps_per_window:
            self._prefetch_next_window()
        self._outputs.extend(pack_output_frames(self._graph, spikes))
        self._activity += np.array(activity)

    def _prefetch_next_window(self) -> None:
        """Start the next window in a thread, if it is fully buffered, so that it overlaps Lava's output transfer.

        An all-zero window is not prefetched, because it may only be the padding at the end of the run.
        """
        step_count = self._session.steps_per_window
        frames = list(islice(self._inputs, self._graph.cycle - step_count, self._graph.cycle))
        if len(frames) == step_count and any(frame.any() for frame in frames):
            self._prefetched = self._executor.submit(lambda: self._session.run_steps(np.stack(frames)))
