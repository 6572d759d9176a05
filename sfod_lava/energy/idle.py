"""Estimate the counts of every window's idle steps from a sample of windows."""

from collections.abc import Sequence

import numpy as np

from sfod_lava.graph.fanout import ACTIVE, IDLE
from sfod_lava.graph.nodes import Array

IDLE_SAMPLE_SIZE = 16  # windows


def compute_loads(accumulates: Array) -> Array:
    """Return each window's total of active-step accumulates, from (windows, 2, layers) `accumulates`."""
    return accumulates[:, ACTIVE].sum(1, dtype=np.float64)


def select_idle_sample(loads: Array) -> list[int]:
    """Return the ascending indices of at most IDLE_SAMPLE_SIZE windows, at evenly spaced ranks of `loads`.

    The lowest and the highest load are included, so no estimate is extrapolated and a rare burst is not missed.
    """
    ranks = np.linspace(0, len(loads) - 1, min(len(loads), IDLE_SAMPLE_SIZE)).round().astype(int)
    return sorted(np.argsort(loads, kind="stable")[ranks].tolist())


def estimate_idle_mean(counts: Array, loads: Array, sample: Sequence[int]) -> Array:
    """Return each layer's mean idle-step count over all windows of (windows, 2, layers) `counts`.

    Only the windows in `sample` hold idle-step counts. The others' are interpolated linearly in `loads`.
    """
    indices = np.array(sample)
    sampled_loads, groups = np.unique(loads[indices], return_inverse=True)
    # Interpolation is linear in the sampled counts, so one weight per distinct load serves all layers.
    weights = np.array([np.interp(loads, sampled_loads, unit).mean() for unit in np.eye(len(sampled_loads))])
    return (weights / np.bincount(groups))[groups] @ counts[indices, IDLE]
