"""Read NetX files as SLAYER writes them, with SLAYER's semantics. A note records each difference from Lava's loader."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from sfod_lava.errors import GraphError
from sfod_lava.files.hdf5 import Tree
from sfod_lava.graph import Graph, GraphBuilder
from sfod_lava.graph.checks import find_weight_exponent
from sfod_lava.graph.geometry import compute_output_shape, expand_dilation, pad_far_edges, swap_channel_axes
from sfod_lava.graph.graph_only import CHANNEL_MIXING, GraphOnlyNetwork, InputSizes, InputTransform, IoConfig
from sfod_lava.graph.limits import MAX_DIMENSION, MAX_WEIGHTS, check_limit, check_shape
from sfod_lava.graph.network import Provenance
from sfod_lava.graph.nodes import (
    FULL_DECAY,
    GRADED_SHIFT,
    MAX_DELAY,
    MAX_THRESHOLD,
    MAX_WEIGHT,
    MIN_WEIGHT,
    NO_THRESHOLD,
    STATE_SHIFT,
    Array,
    Conv,
    ConvTranspose,
    Dense,
    Direct,
    Dynamics,
    Input,
    Layer,
    Neuron,
    Shape,
    Synapse,
    get_sources,
    normalize_decay,
)

SLAYER_SCALE = 64  # the integer that represents 1.0 in SLAYER
MAX_NORM_EXPONENT = 3  # SLAYER clamps to this in training, but exports the exponent unclamped
MAX_LAYER_EXPONENT = 8
NO_NEURONS = Neuron(NO_THRESHOLD, voltage_decay=FULL_DECAY)  # never fires; its voltage equals each step's input
WEIGHTED_TYPES = ("dense", "dense_rec", "conv", "convT", "pool", "unpool")


def _read_text(group: Tree, key: str) -> str:
    return str(np.ravel(group[key]).astype(str)[0])


def _read_scalar(group: Tree, key: str, default: float = 0) -> float:
    """Return the one value of `group[key]`, which may be stored once per neuron, or `default` if the key is absent."""
    if key not in group:
        return default
    if len(values := np.unique(group[key])) != 1:
        raise GraphError(f"its {key} differs between neurons, but Lava has one value per layer")
    return float(values[0])


def _read_pair(group: Tree, key: str, default: int) -> Any:
    """Return `group[key]`, or else `default`, as a (y, x) pair of integers."""
    pair = tuple(np.broadcast_to(group.get(key, default), 2).astype(int).tolist())
    check_limit(f"its {key}", max(map(abs, pair)), MAX_DIMENSION)
    return pair


def convert_to_shape(dimensions: Any) -> Shape:
    """Return one to three `dimensions` as (C, H, W): a vector becomes (C, 1, 1), and a matrix (1, H, W)."""
    sizes = np.ravel(dimensions).astype(int).tolist()
    if not 1 <= len(sizes) <= 3:
        raise GraphError(f"the shape {sizes} is not (C, H, W)")
    shape: Any = (sizes[0], 1, 1) if len(sizes) == 1 else (1, *sizes)[-3:]
    check_shape(shape)
    return shape


class LayerReader:
    """Builds a graph from SLAYER's layer groups, one at a time. `shape` is the input's (C, H, W)."""

    def __init__(self, shape: Shape) -> None:
        check_shape(shape)
        self.builder = GraphBuilder(shape)
        self.notes = list[str]()
        self.transform: InputTransform | None = None
        self.deviations: dict[str, str] = {}  # by layer: why its spikes differ from SLAYER's
        self.channel_mixing_layers: list[str] = []

    def _add_deviation(self, name: str, cause: str) -> None:
        self.deviations[name] = cause
        self.notes.append(f"{name}: {cause}")

    def add_group(self, group: Tree, name: str, source: str) -> str:
        """Add the layer in `group` under `name`, reading the node `source`. Return the node that holds its output."""
        kind = _read_text(group, "type")
        try:
            if kind == "input":
                return self._add_input_layer(group, name) if "neuron" in group else source
            if kind not in WEIGHTED_TYPES:
                raise GraphError(f"it is of the type {kind}, which cannot be run")
            if isinstance(group["weight"], dict):
                raise GraphError(f"it is of the type complex {kind}, which cannot be run")
            return self._add_weighted_layer(group, kind, name, source)
        except GraphError as error:
            raise GraphError(f"layer '{name}': {str(error).removeprefix(f'layer {name!r}: ')}") from None

    def build_graph(self, outputs: list[str], steps: int, reset: bool, graded: bool = False) -> Graph:
        """Return the graph of the added layers. The input is graded if `graded` is set or the input has a transform."""
        nodes = self.builder.nodes
        input_name = self.builder.input
        consumers = [node for node in nodes.values() if input_name in get_sources(node)]
        if self.transform and len(consumers) > 1:
            raise GraphError(
                f"'{consumers[0].name}' and '{consumers[1].name}' both read the input; let one input block encode it"
            )
        if self.transform is None and any(isinstance(node, Layer) and node.graded for node in consumers):
            self.transform = InputTransform(weight=1 << GRADED_SHIFT)
        nodes[input_name] = Input(input_name, nodes[input_name].shape, graded or self.transform is not None)
        return self.builder.create_graph(outputs, steps, reset)

    def _add_input_layer(self, group: Tree, name: str) -> str:
        neuron = self._read_neuron(group["neuron"])
        input_name = self.builder.input
        self.transform = InputTransform(
            weight=_read_scalar(group, "weight", SLAYER_SCALE), bias=_read_scalar(group, "bias"), slayer=True
        )
        neuron = replace(neuron, dynamics=Dynamics.DELTA) if neuron.graded else neuron
        return self.builder.add_layer(
            name, input_name, Direct.create_identity(self.builder.get_shape(input_name)[0]), neuron
        )

    def _read_neuron(self, group: Tree) -> Neuron:
        kind = _read_text(group, "type")
        if kind not in ("CUBA", "LOIHI", "SDNN"):
            raise GraphError(f"it has {kind} neurons, but only CUBA and sigma-delta ones can be run")
        threshold = int(_read_scalar(group, "vThMant"))
        if kind == "SDNN":
            if "sigma_output" in group:
                return Neuron(0, dynamics=Dynamics.SIGMA)
            if "activation" in group and (activation := _read_text(group, "activation")) != "relu":
                raise GraphError(f"its sigma-delta neurons use {activation}, but Lava's have only relu")
            return Neuron(threshold, dynamics=Dynamics.SIGMA_DELTA)
        if _read_scalar(group, "gradedSpike") or _read_scalar(group, "refDelay", 1) > 1:
            feature = "graded spikes" if _read_scalar(group, "gradedSpike") else "a refractory period"
            raise GraphError(f"it has CUBA neurons with {feature}, which Lava's bit-accurate LIF lacks")
        return Neuron(threshold, normalize_decay(group["vDecay"]), normalize_decay(group["iDecay"]))

    def _add_weighted_layer(self, group: Tree, kind: str, name: str, source: str) -> str:
        shape = convert_to_shape(group["shape"])
        bias = group["bias"].astype(int) if "bias" in group else None
        neuron = self._read_neuron(group["neuron"]) if "neuron" in group else NO_NEURONS
        weight_gain = 1
        bias_gain = 1
        if "neuron" in group:
            neuron, weight_gain, bias_gain = self._apply_exponents(group["neuron"], neuron, name)
        else:
            self.notes.append(f"{name}: it has no neurons, and gives each step's input; Lava's loader adds them up")
        source_node = self.builder.nodes[source]
        if isinstance(source_node, Layer) and source_node.neuron.never_fires:
            raise GraphError(f"it reads the voltage of '{source}', and Lava passes on only spikes")
        weights = (
            self._quantise_weights(group[key], name) * weight_gain for key in ("weight", "weight_rec") if key in group
        )
        synapse = self._read_synapse(group, kind, name, self.builder.get_shape(source), *weights)
        size = None
        if isinstance(synapse, Dense):
            shape = (math.prod(shape), 1, 1)
        elif isinstance(synapse, ConvTranspose):
            size = shape[1:]
        if not size and (computed_shape := compute_output_shape(synapse, self.builder.get_shape(source))) != shape:
            raise GraphError(f"its synapses give the shape {computed_shape}, not {shape}")
        if bias is not None:
            bias = bias_gain * (bias.T if bias.ndim == 3 else np.broadcast_to(bias.ravel(), shape[0]))
        delay = self._read_delay(group, synapse, name)
        if delay is not None and kind == "dense_rec" and delay.shape == (shape[0], 1):
            self.notes.append(f"{name}: its delays follow its recurrence, as in SLAYER; Lava's loader delays both")
            undelayed_node = self.builder.add_layer(f"{name}.undelayed", source, synapse, neuron, bias)
            return self.builder.add_delay(name, undelayed_node, delay[:, 0])
        return self.builder.add_layer(name, source, replace(synapse, delay=delay), neuron, bias, size)

    def _apply_exponents(self, group: Tree, neuron: Neuron, name: str) -> tuple[Neuron, int, int]:
        """Apply the power-of-two input scales `weight_exp` and `wgtExp` as integer factors.

        Returns the neuron with its scaled threshold, the factor for the weights, and the factor for the bias.
        """
        norm_exponent = int(np.clip(_read_scalar(group, "weight_exp"), -MAX_NORM_EXPONENT, MAX_NORM_EXPONENT))
        layer_exponent = int(_read_scalar(group, "wgtExp"))
        if norm_exponent or layer_exponent:
            self.notes.append(
                f"{name}: its {'weight_exp' if norm_exponent else 'wgtExp'} is applied; Lava's loader ignores it"
            )
        check_limit("its wgtExp", abs(layer_exponent), MAX_LAYER_EXPONENT)
        if neuron.graded and layer_exponent:
            raise GraphError("its sigma-delta neurons have a wgtExp, which cannot be applied")
        if neuron.graded:
            return replace(neuron, shift=STATE_SHIFT + norm_exponent), 1, 1
        threshold_shift = max(0, norm_exponent, norm_exponent - layer_exponent)
        threshold = neuron.threshold if neuron.never_fires else neuron.threshold << threshold_shift
        if threshold >= MAX_THRESHOLD and not neuron.never_fires:
            raise GraphError(
                f"its exponents scale its threshold from {neuron.threshold} to {threshold}, "
                f"and Lava's 17 bits allow {MAX_THRESHOLD - 1}; train it with a lower threshold"
            )
        return (
            replace(neuron, threshold=threshold),
            1 << (threshold_shift + layer_exponent - norm_exponent),
            1 << (threshold_shift - norm_exponent),
        )

    def _quantise_weights(self, stored: Array, name: str) -> Array:
        """Round the `stored` weights to Loihi's 8 bits, and record a deviation if that changes any."""
        if not np.isfinite(stored).all():
            raise GraphError("some of its weights are not finite")
        weight = np.rint(stored).astype(np.int64)
        if find_weight_exponent(weight) is None:
            weight_step = 2 ** max(0, math.ceil(math.log2(max(weight.max() / MAX_WEIGHT, weight.min() / MIN_WEIGHT))))
            weight = np.rint(stored / (2 * weight_step)).astype(np.int64) * 2 * weight_step
        if rounded_count := np.count_nonzero(np.abs(weight - stored) > 1e-3):
            self._add_deviation(name, f"{rounded_count:,} of {weight.size:,} weights were rounded to Loihi's 8 bits")
        return weight

    def _read_synapse(
        self, group: Tree, kind: str, name: str, source_shape: Shape, weight: Array, recurrent: Any = None
    ) -> Synapse:
        if kind.startswith("dense"):
            return Dense(weight.reshape(math.prod(convert_to_shape(group["shape"])), -1), recurrent)
        stride = _read_pair(group, "stride", 1)
        padding = _read_pair(group, "padding", 0)
        dilation = _read_pair(group, "dilation", 1)
        weight = weight.reshape(weight.shape[:4])
        groups = int(_read_scalar(group, "groups", 1))
        if kind in ("pool", "unpool"):
            check_limit("its weights", weight.size * source_shape[0], MAX_WEIGHTS // 16)
            weight = weight.repeat(source_shape[0], axis=0)
            groups = source_shape[0]
            # SLAYER pads by the remainder, which completes the last kernel only if the remainder is half of it.
            is_uneven = kind == "pool" and 2 * (source_shape[1] % weight.shape[2]) % weight.shape[2]
            if source_shape[0] > 1 and (padding[0] or is_uneven or (weight.shape[2] - 1) * dilation[0] >= stride[0]):
                self._add_deviation(name, CHANNEL_MIXING)
                self.channel_mixing_layers.append(name)
        if kind in ("convT", "unpool"):
            return ConvTranspose(expand_dilation(swap_channel_axes(weight, groups), dilation), stride, padding, groups)
        remainders = (
            (source_shape[1] % weight.shape[2], source_shape[2] % weight.shape[3]) if kind == "pool" else (0, 0)
        )
        if any(remainders):
            # SLAYER pads the far edges by these remainders.
            self.notes.append(f"{name}: blank taps pad its odd size, and count among its accumulates")
            return pad_far_edges(Conv(weight, stride, padding, dilation, groups), remainders)
        return Conv(weight, stride, padding, dilation, groups)

    def _read_delay(self, group: Tree, synapse: Synapse, name: str) -> Array | None:
        """Return the delays in steps, as (outputs, 1) or (outputs, inputs), or None if all are zero."""
        if "delay" not in group or not (delay := np.floor(group["delay"])).any():
            return None
        output_count = len(synapse.weight)
        if delay.max() > MAX_DELAY:
            raise GraphError(
                f"its delays reach {delay.max():.0f} steps, and Loihi allows {MAX_DELAY}; "
                f"train it with max_delay={MAX_DELAY}"
            )
        if not isinstance(synapse, Dense):
            self.notes.append(f"{name}: its delays are applied; Lava's loader ignores those of a convolution")
        if delay.size in (1, output_count):
            delay = np.broadcast_to(delay.ravel(), output_count)[:, None]
        return np.atleast_2d(delay)


def read_slayer_file(file: Tree, name: str) -> GraphOnlyNetwork:
    """Return the network `name` in a NetX `file` that has no sfod_lava group."""
    groups = [file["layer"][str(index)] for index in range(len(file["layer"]))]
    if empty_indices := [index for index, group in enumerate(groups) if "type" not in group]:
        raise GraphError(f"layer {empty_indices[0]} is empty, as SLAYER leaves a block that it cannot export")
    kinds = [_read_text(group, "type") for group in groups]
    input_shape, input_sizes = _infer_input_shape(groups, kinds)
    reader = LayerReader(input_shape)
    average = None
    nodes = [reader.builder.input]  # the input, then the output node of each layer
    for index, (group, kind) in enumerate(zip(groups, kinds, strict=True)):
        layer_name = f"{index}.{kind}"
        if (kind == "input" and index) or (kind == "average" and index < len(groups) - 1):
            raise GraphError(f"layer '{layer_name}' can only come {'first' if kind == 'input' else 'last'}")
        if kind == "average" and "shape" not in group:
            raise GraphError(
                f"layer '{layer_name}' has no shape, as SLAYER's export fails on it; use sfod_lava.api.export"
            )
        if kind == "average":
            average = math.prod(convert_to_shape(group["shape"]))
        if kind == "concat":
            source_indices = np.ravel(group["layers"]).astype(int).tolist() if "layers" in group else [-1]
            if not all(0 <= source_index < index for source_index in source_indices):
                raise GraphError(
                    f"layer '{layer_name}' needs `layers`, the indices of preceding layers, got {source_indices}"
                )
            nodes.append(
                reader.builder.add_concat(layer_name, [nodes[1 + source_index] for source_index in source_indices])
            )
        else:
            nodes.append(
                nodes[-1] if kind in ("flatten", "average") else reader.add_group(group, layer_name, nodes[-1])
            )
    if not isinstance(reader.builder.nodes[nodes[-1]], Layer):
        raise GraphError("its last layer has no neurons")
    timing = file.get("simulation", {})
    step_ms = _read_scalar(timing, "Ts", 1)
    graph = reader.build_graph(
        [nodes[-1]], max(1, round(_read_scalar(timing, "tSample", step_ms) / step_ms)), reset=False
    )
    io_config = IoConfig(
        transform=reader.transform,
        average=average,
        step_us=max(1, round(1000 * step_ms)),
        notes=tuple(reader.notes),
        input_sizes=input_sizes,
        channel_mixing_layers=tuple(reader.channel_mixing_layers),
    )
    return GraphOnlyNetwork(graph, io_config, Provenance(name=name, trained=True))


def _infer_input_shape(groups: list[Tree], kinds: list[str]) -> tuple[Shape, InputSizes | None]:
    """Return the input's (C, H, W), and the sizes that fit if the file has no input block and there are several."""
    if kinds[0] == "input":
        return convert_to_shape(groups[0]["shape"]), None
    group, kind = next((pair for pair in zip(groups, kinds, strict=True) if pair[1] != "flatten"), (groups[0], ""))
    if kind not in WEIGHTED_TYPES or isinstance(group["weight"], dict):
        return (1, 1, 1), None  # a placeholder, so that `LayerReader` raises the error that names the layer
    shape = convert_to_shape(group["shape"])
    weight = group["weight"]
    if kind.startswith("dense"):
        return (weight.size // math.prod(shape), 1, 1), None
    stride = np.array(_read_pair(group, "stride", 1))
    padding = np.array(_read_pair(group, "padding", 0))
    dilation = np.array(_read_pair(group, "dilation", 1))
    extent = (np.array(weight.shape[2:4]) - 1) * dilation + 1 - 2 * padding
    if kind in ("convT", "unpool"):
        height, width = ((shape[1:] - extent) // stride + 1).tolist()
        return (shape[0] if kind == "unpool" else len(weight), height, width), None
    # SLAYER pads a pool's input by its remainder modulo the kernel. A modulus of 1 is no padding.
    moduli = weight.shape[2:4] if kind == "pool" else (1, 1)
    height, heights = _list_input_sizes(shape[1], int(stride[0]), int(extent[0]), moduli[0])
    width, widths = _list_input_sizes(shape[2], int(stride[1]), int(extent[1]), moduli[1])
    channels = shape[0] if kind == "pool" else weight.shape[1] * int(_read_scalar(group, "groups", 1))
    is_unique = len(heights) == len(widths) == 1
    return (channels, height, width), None if is_unique else InputSizes(heights=heights, widths=widths)


def _list_input_sizes(output_size: int, stride: int, extent: int, modulus: int) -> tuple[int, tuple[int, ...]]:
    """Return a default and all input sizes along one axis that give `output_size`.

    `extent` is the dilated kernel less the padding. The default needs the least padding by `modulus`.
    """
    smallest = (output_size - 1) * stride + extent
    candidates = range(max(1, smallest - modulus), smallest + stride)
    sizes = tuple(size for size in candidates if smallest <= size + size % modulus < smallest + stride)
    if not sizes:
        raise GraphError(f"no input size gives its first layer's output size of {output_size}")
    return min(sizes, key=lambda size: (size % modulus, size != output_size * stride, -size)), sizes
