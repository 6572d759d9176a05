"""The conditions for a valid node. A graph that satisfies them gives the same spikes on every back end."""

import numpy as np

from sfod_lava.errors import GraphError
from sfod_lava.graph import nodes
from sfod_lava.graph.geometry import compute_output_shape
from sfod_lava.graph.limits import MAX_DIMENSION, MAX_PIXELS, check_limit, check_shape
from sfod_lava.graph.nodes import (
    Array,
    Concat,
    Conv,
    ConvTranspose,
    Dense,
    Direct,
    Dynamics,
    Input,
    Layer,
    Node,
    Shape,
    Sum,
)

MAX_EXPONENT = 7
MAX_SHIFT = 12


def check_node(node: Node, sources: list[Node]) -> None:
    """Raise GraphError, naming `node`, if it does not match its `sources` or exceeds Loihi's value ranges."""
    try:
        check_shape(node.shape)
        if isinstance(node, Layer):
            is_direct = isinstance(node.synapse, Direct)
            _check_condition(
                not is_direct or isinstance(sources[0], Input), "neurons without synapses can only read the input"
            )
            _check_geometry(node, sources[0].shape)
            _check_ranges(node)
        elif not isinstance(node, Input):
            _check_merge(node, [source.shape for source in sources])
    except GraphError as error:
        raise GraphError(f"layer '{node.name}': {error}") from None


def compute_max_input(layer: Layer, spikes_per_input: int) -> int:
    """Return the largest magnitude that the layer's synapses can deliver to one neuron in one step.

    `spikes_per_input` is the largest value of an input element, which exceeds 1 only after a sum.
    """
    weight = layer.synapse.weight.reshape(layer.shape[0], -1)
    total = weight.sum(1, dtype=np.int64)
    magnitude = np.abs(weight).sum(1, dtype=np.int64)
    return spikes_per_input * int((magnitude + np.abs(total)).max()) // 2


def find_weight_exponent(weight: Array) -> int | None:
    """Return an exponent e for which `weight` is Loihi's 8-bit mantissas times 2**e, or None if there is none.

    With mixed signs the mantissas must be even, because the sign takes one bit.
    """
    low = int(weight.min())
    high = int(weight.max())
    set_bits = int(np.bitwise_or.reduce(weight, axis=None))
    min_mantissa, max_mantissa, step = (nodes.MIN_WEIGHT, nodes.MAX_WEIGHT, 2) if low < 0 < high else (-255, 255, 1)
    for exponent in (*range(MAX_EXPONENT + 1), -1):
        unit = 2.0**exponent
        if min_mantissa * unit <= low and high <= max_mantissa * unit and set_bits % max(1, step * unit) == 0:
            return exponent
    return None


def _check_condition(condition: object, message: str) -> None:
    if not condition:
        raise GraphError(message)


def _check_merge(node: Concat | Sum, shapes: list[Shape]) -> None:
    _check_condition(shapes, "it has no sources")
    if isinstance(node, Sum):
        is_valid = all(shape == node.shape for shape in shapes)
    else:
        is_same_size = all(shape[1:] == node.shape[1:] for shape in shapes)
        is_valid = is_same_size and sum(shape[0] for shape in shapes) == node.shape[0]
    _check_condition(is_valid, f"sources of shapes {shapes} do not merge into {node.shape}")


def _check_geometry(layer: Layer, source: Shape) -> None:
    synapse = layer.synapse
    weight = layer.synapse.weight
    mismatch_message = f"a weight of shape {weight.shape} does not fit its source of shape {source}"
    _check_condition(weight.size and weight.ndim == (2 if isinstance(synapse, Dense) else 4), mismatch_message)
    if isinstance(synapse, Dense):
        _check_condition(weight.shape[1] == np.prod(source), mismatch_message)
        if synapse.recurrent is not None:
            shape = synapse.recurrent.shape
            _check_condition(shape == (len(weight),) * 2, f"the recurrent weight must be (out, out), got {shape}")
        if synapse.delay is not None:
            shapes = (weight.shape, (len(weight), 1), (1, weight.shape[1]))
            _check_condition(
                synapse.delay.shape in shapes, f"delay must have one of the shapes {shapes}, got {synapse.delay.shape}"
            )
    else:
        groups = synapse.groups
        dilation = synapse.dilation if isinstance(synapse, Conv) else (1, 1)
        pairs = (weight.shape[2:], synapse.stride, synapse.padding, dilation)
        _check_condition(
            all(len(pair) == 2 for pair in pairs), "stride, padding and dilation must each be a pair (y, x)"
        )
        check_limit("its kernel, stride, padding or dilation", max(map(max, pairs)), MAX_DIMENSION)
        _check_condition(
            min(*synapse.stride, *dilation, groups) > 0,
            f"stride, dilation and groups must be positive, got {synapse.stride}, {dilation} and {groups}",
        )
        _check_condition(min(synapse.padding) >= 0, f"padding cannot be negative, got {synapse.padding}")
        _check_condition(weight.shape[1] * groups == source[0] and len(weight) % groups == 0, mismatch_message)
        if synapse.delay is not None:
            _check_condition(
                synapse.delay.shape == (len(weight), 1), f"delay must be (out, 1), got {synapse.delay.shape}"
            )
    natural_shape = compute_output_shape(synapse, source)
    is_valid = (
        natural_shape[0] == layer.shape[0] if isinstance(synapse, ConvTranspose) else natural_shape == layer.shape
    )
    _check_condition(is_valid, f"its synapses give shape {natural_shape}, not {layer.shape}")
    if not isinstance(synapse, Dense):  # engines store a table of taps for each position
        table_size = max(*source[1:], *layer.shape[1:]) * max(weight.shape[2:])
        check_limit("its height or width times its kernel size", table_size, MAX_PIXELS)
    _check_condition(
        layer.bias.shape in (layer.shape[:1], layer.shape),
        f"a bias of shape {layer.bias.shape} is neither per channel nor per neuron",
    )


def _check_range(quantity: str, values: Array | int, low: int, high: int) -> None:
    for value in (np.min(values), np.max(values)):
        _check_condition(low <= value <= high, f"{quantity} {value} is outside Loihi's range of {low} to {high}")


def check_bias(bias: Array) -> None:
    """Raise GraphError if a value of `bias` is outside Loihi's range."""
    _check_range("bias", bias, -nodes.MAX_BIAS - 1, nodes.MAX_BIAS)


def _check_ranges(layer: Layer) -> None:
    synapse = layer.synapse
    neuron = layer.neuron
    weights = [synapse.weight]
    if isinstance(synapse, Dense) and synapse.recurrent is not None:
        weights.append(synapse.recurrent)
    for weight in weights:
        _check_condition(
            find_weight_exponent(weight) is not None,
            f"its weights, from {weight.min()} to {weight.max()}, need more than Loihi's 8 bits with their sign",
        )
    if synapse.delay is not None:
        _check_range("delay", synapse.delay, 0, nodes.MAX_DELAY)
    _check_range("shift", neuron.shift, 0, MAX_SHIFT)
    if neuron.is_sigma_delta:
        _check_sigma_delta(layer, is_recurrent=len(weights) > 1)
    else:
        if neuron.threshold != nodes.NO_THRESHOLD:
            _check_range("threshold", neuron.threshold, 0, nodes.MAX_THRESHOLD)
        check_bias(layer.bias)
    for name, decay in (("voltage decay", neuron.voltage_decay), ("current decay", neuron.current_decay)):
        _check_condition(
            np.shape(decay) in ((), layer.shape[:1]), f"its {name} is neither one number nor one for each channel"
        )
        _check_range(name, np.array(decay), 0, nodes.FULL_DECAY)


def _check_sigma_delta(layer: Layer, is_recurrent: bool) -> None:
    neuron = layer.neuron
    _check_range("threshold", neuron.threshold, 0, nodes.STORED_THRESHOLD_LIMIT - 1)
    _check_condition(not is_recurrent, "sigma-delta neurons cannot be recurrent")
    shift = nodes.STATE_SHIFT + neuron.shift
    _check_condition(neuron.threshold << shift < 1 << 31, f"threshold {neuron.threshold} << {shift} exceeds 32 bits")
    is_unbiased_and_unscaled = not layer.bias.any() and neuron.shift == nodes.STATE_SHIFT
    _check_condition(
        neuron.dynamics == Dynamics.SIGMA_DELTA or is_unbiased_and_unscaled,
        "delta and sigma neurons can have no bias and no scale",
    )
