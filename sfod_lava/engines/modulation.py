"""Biases that change from window to window while a network runs. They implement gates: Lava's thresholds are fixed."""

from collections.abc import Mapping
from types import MappingProxyType

import numpy as np

from sfod_lava.errors import InputError
from sfod_lava.graph.checks import check_bias
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import Array, Direct, Layer

type Modulation = Mapping[str, Array]  # (windows, C, H, W) biases by layer name; they repeat cyclically
UNMODULATED: Modulation = MappingProxyType({})


def check_modulation(graph: Graph, modulation: Modulation) -> None:
    """Raise InputError unless `modulation` holds valid biases for CUBA layers of `graph`."""
    for name, biases in modulation.items():
        layer = graph[name]
        if not isinstance(layer, Layer) or layer.graded or isinstance(layer.synapse, Direct):
            raise InputError(f"'{name}' cannot be modulated; name a layer of CUBA neurons that has synapses")
        if biases.shape[1:] != layer.shape or not len(biases) or biases.dtype.kind not in "iu":
            raise InputError(
                f"the modulation of '{name}' needs integers of shape (windows, *{layer.shape}), "
                f"got {biases.dtype} {biases.shape}"
            )
        check_bias(biases)


def select_window_biases(modulation: Modulation, first_window: int, window_count: int = 1) -> dict[str, Array]:
    """Return the `bias` argument of `Engine.run` for `window_count` windows from `first_window`, one per sample."""
    return {name: biases[(first_window + np.arange(window_count)) % len(biases)] for name, biases in modulation.items()}
