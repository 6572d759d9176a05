"""The input on which `verify` compares a network that has no encoder or head."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sfod_lava.compiler.schedule import count_memory_steps
from sfod_lava.engines import create_engine
from sfod_lava.engines.engine import concatenate_windows
from sfod_lava.engines.readout import VoltageReadout, find_voltage_outputs
from sfod_lava.events.frames import InputFrames, apply_transform
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.graph_only import GraphOnlyNetwork
from sfod_lava.graph.nodes import STATE_SHIFT, Array
from sfod_lava.workloads.base import VerificationInput
from sfod_lava.workloads.stock_cost import count_channel_pairs

NOISE_SPIKE_RATES = (0.2, 0.5, 0.05, 0.9)
NOISE_VALUE_RANGES = ((0, 1), (-1, 1), (-3, 3))
CONVOLUTION_CALL_BUDGET = 200_000
MIN_STEPS = 3
MAX_STEPS = 400
log = logging.getLogger(__name__)


def create_verification_input(
    network: GraphOnlyNetwork, frames: InputFrames | None, window_count: int | None
) -> VerificationInput:
    """Return `window_count` windows of `frames`, or of seeded noise if `frames` is None.

    If `window_count` is None, the number of steps keeps stock Lava near `CONVOLUTION_CALL_BUDGET` SciPy calls.
    """
    graph = network.graph
    step_budget = int(np.clip(CONVOLUTION_CALL_BUDGET // max(1, count_channel_pairs(graph)), MIN_STEPS, MAX_STEPS))
    step_budget += sum(map(count_memory_steps, graph.layers))
    selected_count = window_count or -(-step_budget // graph.steps)
    windows = frames[:selected_count] if frames else None
    if graph.period is None and not window_count:
        # Without a reset, the input can be one window that is truncated to the budget.
        step_count = min(step_budget, frames.step_count) if frames else step_budget
        if windows is not None:
            windows = windows.reshape(1, -1, *graph.input.shape)[:, :step_count]
        graph = replace(graph, steps=step_count)
        selected_count = 1
    if windows is None:
        windows = _select_noise(replace(network, graph=graph), selected_count)
    return VerificationInput(_reduce_readout_thresholds(graph, windows), windows)


def _generate_noise(network: GraphOnlyNetwork, shape: tuple[int, ...]) -> Iterator[Array]:
    """Yield seeded noise of `shape` at several amplitudes or spike rates."""
    rng = np.random.default_rng(0)
    if not network.graph.input.graded:
        for rate in NOISE_SPIKE_RATES:
            yield (rng.random(shape) < rate).astype(np.uint8)
        return
    transform = network.io_config.transform
    for low, high in NOISE_VALUE_RANGES:
        if transform:
            yield apply_transform(rng.uniform(low, high, shape), transform)
        else:
            yield rng.integers(8 * low, 8 * high, shape)


def _select_noise(network: GraphOnlyNetwork, window_count: int) -> Array:
    """Return the (window_count, steps, C, H, W) noise on which the most layers fire."""
    graph = network.graph
    engine = create_engine(graph)
    shape = (window_count, graph.steps, *graph.input.shape)
    layer_names = [layer.name for layer in graph.layers]
    spiking_layer_count = sum(not layer.neuron.never_fires for layer in graph.layers)
    best_windows: Array = np.zeros(shape, np.uint8)
    best_active_count = -1
    for windows in _generate_noise(network, shape):
        layer_spikes = engine.run(concatenate_windows(graph, windows), record=layer_names).spikes
        active_count = sum(bool(spikes.any()) for spikes in layer_spikes.values())
        if active_count > best_active_count:
            best_windows = windows
            best_active_count = active_count
        if best_active_count == spiking_layer_count:
            break
    return best_windows


def _reduce_readout_thresholds(graph: Graph, windows: Array) -> Graph:
    """Return `graph` with each non-firing output's threshold below its peak voltage, so that it fires."""
    readout_layers = find_voltage_outputs(graph)
    if not readout_layers:
        return graph
    engine = create_engine(graph)
    readout = VoltageReadout(engine)
    voltages = readout.read_voltages(engine.run(concatenate_windows(graph, windows), record=readout.sources).spikes)
    for layer in readout_layers:
        log.info("Layer %s never fires, so it is compared with a lower threshold", layer.name)
        peak_voltage = int(voltages[layer.name].max())
        if peak_voltage <= 0 and layer.synapse.weight.min() > -256:
            # The voltage is never positive, so the layer is compared with negated weights and biases.
            synapse = replace(layer.synapse, weight=-layer.synapse.weight)
            layer = replace(layer, synapse=synapse, bias=-layer.bias.clip(-4095))
            peak_voltage = -int(voltages[layer.name].min())
        threshold = max(0, peak_voltage >> (STATE_SHIFT + 1))
        graph = graph.replace_layer(replace(layer, neuron=replace(layer.neuron, threshold=threshold)))
    return graph
