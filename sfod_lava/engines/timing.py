"""When neurons reset and which steps are idle, in logical time. Every engine derives both from `split_steps`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import Array


class StepRange(NamedTuple):
    """Consecutive steps within one reset period."""

    steps: slice  # indices along the input's time axis
    starts_with_reset: bool
    active_step_count: int  # steps that belong to the window; the remaining ones are idle

    @property
    def step_count(self) -> int:
        return self.steps.stop - self.steps.start

    @property
    def reset_mask(self) -> Array:
        """For each step, whether neurons reset before it."""
        return (np.arange(self.step_count) == 0) & self.starts_with_reset


def split_steps(graph: Graph, first_step: int, step_count: int, max_length: int | None = None) -> Iterator[StepRange]:
    """Split `step_count` steps, from step index `first_step`, at each reset and into ranges of at most `max_length`."""
    start = 0
    while start < step_count:
        stop = min(step_count, start + (max_length or step_count))
        if graph.period:
            period_offset = (first_step + start) % graph.period
            stop = min(stop, start + graph.period - period_offset)
            active_step_count = min(max(0, graph.steps - period_offset), stop - start)
            yield StepRange(slice(start, stop), period_offset == 0, active_step_count)
        else:
            yield StepRange(slice(start, stop), False, stop - start)
        start = stop


def compute_reset_mask(graph: Graph, first_step: int, step_count: int) -> Array:
    """Return, for each of `step_count` steps from `first_step`, whether neurons reset before it."""
    mask = np.zeros(step_count, bool)
    for step_range in split_steps(graph, first_step, step_count):
        mask[step_range.steps.start] = step_range.starts_with_reset
    return mask


def compute_idle_mask(graph: Graph, first_step: int, step_count: int) -> Array:
    """Return, for each of `step_count` steps from `first_step`, whether it lies between a window and the next reset."""
    mask = np.zeros(step_count, bool)
    for step_range in split_steps(graph, first_step, step_count):
        mask[step_range.steps][step_range.active_step_count :] = True
    return mask
