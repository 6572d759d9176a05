"""The reference semantics of a layer, step by step in NumPy. Every faster path is tested against it."""

from collections.abc import Mapping

import numpy as np

from sfod_lava.graph.geometry import compute_tap_positions
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import CONV_BITS, DENSE_BITS, Array, Conv, ConvTranspose, Dense, Direct, Layer
from sfod_lava.kernels.dynamics import LayerState, get_neuron_constants, update_neurons, wrap_signed


def gather_spikes(graph: Graph, name: str, spikes: Mapping[str, Array]) -> Array:
    """Return the (N, T, C, H, W) values of node `name`, from the `spikes` of the producers that it joins or sums."""
    channel_slices = graph.resolve_producers(name)
    first_spikes = spikes[channel_slices[0].producer]
    if len(channel_slices) == 1:
        return first_spikes
    values = np.zeros((*first_spikes.shape[:2], *graph[name].shape), np.int32)
    for producer, channels in channel_slices:
        values[:, :, channels] += spikes[producer]
    return values


def run_layer(
    layer: Layer, inputs: Array, state: LayerState, reset_mask: Array, bias: Array, voltages: Array | None = None
) -> tuple[Array, LayerState]:
    """Return `layer`'s (N, T, C, H, W) spikes and its final state.

    Args:
        layer: The layer to run.
        inputs: The (N, T, C, H, W) values of its source.
        state: Its state before the first step.
        reset_mask: (T,) flags; CUBA neurons are cleared before each step whose flag is set.
        bias: Integers of shape (C,), (C, H, W) or (N, C, H, W).
        voltages: An optional (N, T, C, H, W) array that receives the voltages after each step.
    """
    sample_count, step_count = inputs.shape[:2]
    synapse = layer.synapse
    synaptic_input = _compute_synaptic_input(layer, inputs, state.in_flight)
    bias = (bias if bias.ndim > 1 else bias[:, None, None]).astype(np.int64)
    current = state.current.astype(np.int64)
    voltage = state.voltage.astype(np.int64)
    constants, current_decays, voltage_decays = get_neuron_constants(layer)
    decays = (current_decays[:, None, None], voltage_decays[:, None, None])
    spikes = np.zeros((sample_count, step_count, *layer.shape), np.int32 if layer.graded else np.uint8)
    for step in range(step_count):
        if reset_mask[step] and not layer.graded:
            current = np.zeros_like(current)
            voltage = np.zeros_like(voltage)
        current, voltage, spikes[:, step] = update_neurons(
            constants, *decays, current, voltage, synaptic_input[:, step], bias
        )
        if voltages is not None:
            voltages[:, step] = voltage
        if isinstance(synapse, Dense) and synapse.recurrent is not None:
            synaptic_input[:, step + 1, :, 0, 0] += spikes[:, step, :, 0, 0] @ synapse.recurrent.T.astype(np.int64)
    return spikes, LayerState(current, voltage, synaptic_input[:, step_count:])


def _compute_synaptic_input(layer: Layer, inputs: Array, in_flight: Array) -> Array:
    """Return the int64 (N, T + max delay, C, H, W) feed-forward input, added to the input that is `in_flight`."""
    sample_count, step_count = inputs.shape[:2]
    max_delay = in_flight.shape[1]
    synaptic_input = np.zeros((sample_count, step_count + max_delay, *layer.shape), np.int64)
    synaptic_input[:, :max_delay] = in_flight
    synapse = layer.synapse
    delays = np.zeros((1, 1), int) if synapse.delay is None else synapse.delay
    if isinstance(synapse, Dense):
        flat_inputs = inputs.reshape(sample_count, step_count, synapse.weight.shape[1]).astype(np.float64)
        for delay in np.unique(delays).tolist():
            product = flat_inputs @ (synapse.weight * (delays == delay)).T
            synaptic_input[:, delay : delay + step_count, :, 0, 0] += wrap_signed(product.astype(np.int64), DENSE_BITS)
    else:
        sums = inputs if isinstance(synapse, Direct) else _convolve_inputs(synapse, inputs, layer)
        for delay in np.unique(delays).tolist():
            synaptic_input[:, delay : delay + step_count] += sums * (delays == delay)[..., None]
    return synaptic_input


def _convolve_inputs(synapse: Conv | ConvTranspose, inputs: Array, layer: Layer) -> Array:
    """Return the convolution, summed tap by tap in float64, which is exact for these integers and can use BLAS."""
    sample_count, step_count, _, height, width = inputs.shape
    batch_shape = (sample_count, step_count, synapse.groups)
    weight = synapse.weight.reshape(synapse.groups, -1, *synapse.weight.shape[1:]).astype(np.float64)
    padded = np.pad(inputs, [(0, 0)] * 3 + [(0, 1)] * 2)  # index -1 reads this row or column of zeros
    rows = _clamp_to_padding(compute_tap_positions(synapse, 0, layer.shape[1]), height)
    columns = _clamp_to_padding(compute_tap_positions(synapse, 1, layer.shape[2]), width)
    pixel_count = len(rows) * len(columns)
    total = np.zeros((*batch_shape, weight.shape[1], pixel_count))
    for y, x in np.ndindex(*weight.shape[3:]):
        tap_inputs = padded[..., rows[:, y, None], columns[:, x]].astype(np.float64, order="C")
        tap_weight = np.ascontiguousarray(weight[..., y, x])
        total += tap_weight @ tap_inputs.reshape(*batch_shape, weight.shape[2], pixel_count)
    return wrap_signed(total.astype(np.int64).reshape(sample_count, step_count, *layer.shape), CONV_BITS)


def _clamp_to_padding(positions: Array, size: int) -> Array:
    """Return `positions` with -1 in place of those outside [0, size)."""
    return np.where((positions >= 0) & (positions < size), positions, -1)
