"""A float64 simulation of a NIR graph, node by node. Imports are checked against it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import networkx  # type: ignore[import-untyped]
import nir
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sfod_lava.exchange.dynamics import NEURONS, NeuronReset, compute_neuron_coefficients, has_snntorch_form
from sfod_lava.graph.nodes import Array, Pair

TIE_TOLERANCE = 1e-6  # relative; with float32 parameters, a voltage this close to the threshold counts as equal


@dataclass(frozen=True)
class NirModel:
    """A NIR graph without nested graphs, and the conventions that NIR does not store."""

    nodes: Mapping[str, Any]  # None is an identity node
    edges: Sequence[tuple[str, str]]
    input_name: str
    dt: float  # seconds
    at_threshold: bool = False
    neuron_reset: NeuronReset = "zero"


def convert_to_pair(value: Any) -> Pair:
    """Return a scalar or a pair as integers (height, width)."""
    height, width = np.broadcast_to(value, 2).astype(int).tolist()
    return height, width


def resolve_padding(node: Any) -> Pair:
    """Return the padding of a `Conv2d` in pixels, also for "same" and "valid"."""
    if not isinstance(node.padding, str):
        return convert_to_pair(node.padding)
    same = (np.array(node.weight.shape[2:]) - 1) * convert_to_pair(node.dilation) // 2
    return convert_to_pair({"valid": 0, "same": same}[node.padding])


def simulate_nir(model: NirModel, inputs: Array, forced_spikes: Mapping[str, Array] | None = None) -> dict[str, Array]:
    """Return the (N, T, neurons) spikes or voltages of every neuron and `Output`, for (N, T, C, H, W) `inputs`.

    A node named in `forced_spikes` sends those (N, T, C, H, W) spikes instead of its computed ones. An edge that
    closes a loop has a delay of one step.
    """
    forced_spikes = forced_spikes or {}
    graph = networkx.DiGraph(model.edges)
    sources = defaultdict(list)
    for source, target in model.edges:
        sources[target].append(source)
    # In reverse postorder only the edges that close a loop read a later node, whose value is then one step old.
    order = list(networkx.dfs_postorder_nodes(graph, model.input_name))[-2::-1]
    stateful: dict[str, _NeuronPopulation | _DelayLine] = {}
    history = defaultdict(list)
    values: dict[str, Array] = {}
    for step in range(-1, inputs.shape[1]):  # step -1 finds the shapes, and the value of each loop at rest
        values[model.input_name] = inputs[:, max(step, 0)].astype(float)
        for name in order:
            node = model.nodes[name]
            first, *others = (values[source] for source in sources[name] if source in values)
            summed_input = sum((other.reshape(first.shape) for other in others), first)
            if step < 0 and isinstance(node, (nir.Delay, *NEURONS)):
                if isinstance(node, nir.Delay):
                    stateful[name] = _DelayLine(node, model, summed_input)
                else:
                    stateful[name] = _NeuronPopulation(name, model, summed_input)
                values[name] = np.zeros_like(summed_input)
                continue
            values[name] = (
                stateful[name].run_step(summed_input) if name in stateful else _apply_linear(node, summed_input)
            )
            if step >= 0 and isinstance(node, (nir.Output, *NEURONS)):
                history[name].append(values[name].reshape(len(summed_input), -1).astype(np.float32))
            if name in forced_spikes:
                values[name] = forced_spikes[name][:, step].reshape(summed_input.shape).astype(float)
    return {name: np.stack(steps, axis=1) for name, steps in history.items()}


def _broadcast_parameter(parameter: Any, values: Array) -> Array:
    """Return a scalar, per-channel or per-element `parameter` in a shape that broadcasts to (N, C, H, W) `values`."""
    array = np.asarray(parameter, float)
    return array.reshape(values.shape[1:] if array.size == values[0].size else (-1, 1, 1))


def _extract_windows(values: Array, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair = (1, 1)) -> Array:
    """Return the (N, C, H, W, kernel height, kernel width) receptive fields."""
    padded = np.pad(values, [(0, 0), (0, 0), (padding[0],) * 2, (padding[1],) * 2])
    extent = [(size - 1) * spacing + 1 for size, spacing in zip(kernel, dilation, strict=True)]
    windows = sliding_window_view(padded, extent, axis=(2, 3))
    return np.asarray(windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]])


def _apply_linear(node: Any, values: Array) -> Array:
    """Return the output of a stateless `node` for (N, C, H, W) `values`. `Flatten` and `Output` are the identity."""
    if isinstance(node, nir.Affine | nir.Linear):
        product = values.reshape(len(values), -1) @ np.asarray(node.weight).T + np.ravel(getattr(node, "bias", 0))
        return np.asarray(product[..., None, None])
    if isinstance(node, nir.Scale):
        return values * _broadcast_parameter(node.scale, values)
    if isinstance(node, nir.SumPool2d | nir.AvgPool2d):
        windows = _extract_windows(
            values, convert_to_pair(node.kernel_size), convert_to_pair(node.stride), convert_to_pair(node.padding)
        )
        return np.asarray(windows.mean((4, 5)) if isinstance(node, nir.AvgPool2d) else windows.sum((4, 5)))
    if isinstance(node, nir.Conv2d):
        weight = np.asarray(node.weight)
        windows = _extract_windows(
            values,
            weight.shape[2:],
            convert_to_pair(node.stride),
            resolve_padding(node),
            convert_to_pair(node.dilation),
        )
        groups = zip(np.split(windows, int(node.groups), axis=1), np.split(weight, int(node.groups)), strict=True)
        sums = [np.tensordot(fields, kernels, ([1, 4, 5], [1, 2, 3])) for fields, kernels in groups]
        return np.moveaxis(np.concatenate(sums, axis=-1) + (0 if node.bias is None else node.bias), -1, 1)
    return values


class _DelayLine:
    """The state of a `Delay` node, for batches with the shape of `example`."""

    def __init__(self, node: Any, model: NirModel, example: Array) -> None:
        self._delay_steps = np.rint(_broadcast_parameter(node.delay, example) / model.dt).astype(int)
        self._buffer = [np.zeros_like(example)] * (self._delay_steps.max() + 1)  # the newest first

    def run_step(self, values: Array) -> Array:
        self._buffer = [values, *self._buffer[:-1]]
        delayed = np.zeros_like(values)
        for steps in np.unique(self._delay_steps):
            delayed += self._buffer[steps] * (self._delay_steps == steps)
        return delayed


class _NeuronPopulation:
    """The state of a node of neurons, for batches with the shape of `example`."""

    def __init__(self, name: str, model: NirModel, example: Array) -> None:
        node = model.nodes[name]
        coefficients = compute_neuron_coefficients(node, model.dt)
        self._current_decay = _broadcast_parameter(coefficients.current_decay, example)
        self._voltage_decay = _broadcast_parameter(coefficients.voltage_decay, example)
        self._gain = _broadcast_parameter(coefficients.gain, example)
        self._drift = _broadcast_parameter(coefficients.drift, example)
        threshold = coefficients.threshold
        self._threshold = None if threshold is None else _broadcast_parameter(threshold, example)
        self._at_threshold = model.at_threshold
        self._reset = "zero" if isinstance(node, nir.Threshold) else model.neuron_reset
        self._is_snntorch = has_snntorch_form(name, model.nodes)
        self._current = np.zeros_like(example)
        self._voltage = np.zeros_like(example)
        self._spikes = np.zeros_like(example)

    def run_step(self, values: Array) -> Array:
        previous_voltage = self._voltage
        self._current = (1 - self._current_decay) * self._current + self._gain * values
        self._voltage = (1 - self._voltage_decay) * self._voltage + self._current + self._drift
        if self._threshold is None:
            return self._voltage
        if self._reset == "subtract-delayed":
            self._voltage -= self._spikes * self._threshold
        margin = TIE_TOLERANCE * self._threshold
        excess = self._voltage - self._threshold
        if self._reset == "subtract" and self._is_snntorch:
            # With reset_delay=False, snnTorch doubles the threshold after a step that left the voltage above it.
            excess -= (previous_voltage > self._threshold) * self._threshold
        self._spikes = (excess >= -margin if self._at_threshold else excess > margin).astype(float)
        if self._reset.startswith("zero"):
            self._voltage *= 1 - self._spikes
        elif self._reset == "subtract":
            self._voltage -= self._spikes * self._threshold
        return self._spikes
