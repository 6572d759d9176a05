"""Read the voltages of output layers that never fire, by recomputing them from their sources' spikes."""

from collections.abc import Mapping

import numpy as np

from sfod_lava.engines.engine import Engine, State
from sfod_lava.engines.reference import gather_spikes, run_layer
from sfod_lava.engines.timing import compute_reset_mask
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import Array, Layer


def find_voltage_outputs(graph: Graph) -> list[Layer]:
    """Return the output layers of `graph` that never fire."""
    return [layer for layer in graph.layers if layer.name in graph.outputs and layer.neuron.never_fires]


class VoltageReadout:
    """Tracks one sample's voltage outputs from step 0, starting from `initial_state` or else the engine's.

    `sources` names the layers whose spikes `read_voltages` needs.
    """

    def __init__(self, engine: Engine, initial_state: State | None = None) -> None:
        self._graph = engine.graph
        self._step_index = 0
        self._layers = find_voltage_outputs(engine.graph)
        self.sources = [
            producer for layer in self._layers for producer, _ in self._graph.resolve_producers(layer.source)
        ]
        initial_state = initial_state or (engine.initial_state() if self._layers else None)
        self._states = {layer.name: initial_state.get_layer_state(layer, 1) for layer in self._layers if initial_state}

    def read_voltages(self, spikes: Mapping[str, Array]) -> dict[str, Array]:
        """Return the (1, T, C, H, W) voltages of the next T steps, from the sources' `spikes` in those steps."""
        voltages = dict[str, Array]()
        step_count = next(iter(spikes.values())).shape[1]
        reset_mask = compute_reset_mask(self._graph, self._step_index, step_count)
        for layer in self._layers:
            voltages[layer.name] = np.empty((1, step_count, *layer.shape), np.int32)
            inputs = gather_spikes(self._graph, layer.source, spikes)
            state = self._states[layer.name]
            _, self._states[layer.name] = run_layer(layer, inputs, state, reset_mask, layer.bias, voltages[layer.name])
        self._step_index += step_count
        return voltages
