"""The summary of a lowered graph that core mapping and energy estimates read.

It has no weights, so that a counts file can store it. The field names of its models are that file's keys.
"""

import hashlib
import math
from collections import defaultdict
from itertools import chain, compress
from typing import Annotated, Literal, NamedTuple, Protocol

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from sfod_lava.compiler.lowered import NodeKey, Relay
from sfod_lava.compiler.passes import compute_zero_insertion_shape
from sfod_lava.compiler.pipeline import lower_graph
from sfod_lava.files import Settings
from sfod_lava.graph.fanout import Fanout
from sfod_lava.graph.geometry import convert_to_convolution
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.limits import MAX_DIMENSION, MAX_STEPS, check_shape
from sfod_lava.graph.nodes import FULL_DECAY, MAX_WEIGHT, Array, Conv, ConvTranspose, Dense, Direct, Layer, Shape

type PositiveShape = tuple[PositiveInt, PositiveInt, PositiveInt]
Dimension = Annotated[int, Field(gt=0, le=MAX_DIMENSION)]
type PositivePair = tuple[Dimension, Dimension]
Count = Annotated[int, Field(ge=0, le=1 << 54)]  # so that sums and byte counts fit 64 bits
Kind = Literal["input", "direct", "conv", "convT", "pool", "dense"]
KINDS: dict[type, Kind] = {Direct: "direct", Conv: "conv", ConvTranspose: "convT", Dense: "dense"}


class RelayChain(NamedTuple):
    """Consecutive relay populations of one shape, each of which repeats every spike of `producers`."""

    shape: Shape
    producers: tuple[int, ...]  # indices in `Structure.layers`
    hops: tuple[int, ...]  # the steps that each population takes

    @property
    def neuron_count(self) -> int:
        return len(self.hops) * math.prod(self.shape)


class LayerSummary(Settings):
    """One layer's geometry and operation counts. Shapes are (C, H, W). A dense layer's kernel covers its source."""

    name: str
    kind: Kind
    shape: PositiveShape
    source: PositiveShape = (1, 1, 1)
    producers: tuple[NonNegativeInt, ...] = ()  # indices in `Structure.layers`
    kernel: PositivePair = (1, 1)
    stride: PositivePair = (1, 1)
    padding: tuple[NonNegativeInt, NonNegativeInt] = (0, 0)
    dilation: PositivePair = (1, 1)
    groups: PositiveInt = 1
    fan_in: Count = 0  # synapses of one neuron that is not at the border
    connections: Count = 0  # accumulates in a step in which every input fires
    ann_macs: Count = 0  # the same for an ANN, which adds a residual sum first and has none in max pooling
    weights: Count = 0
    weight_range: tuple[int, int] = (0, 0)
    weights_at_limit: Count = 0
    zero_weights: Count = 0
    delay: Count = 0
    leaks: bool = False
    graded: bool = False  # its input spikes carry values, so its synapses multiply
    relay_hops: tuple[PositiveInt, ...] = ()  # the steps of each relay that delays its spikes for a deeper branch

    @property
    def neuron_count(self) -> int:
        return math.prod(self.shape)

    @property
    def stage(self) -> str:
        """The first component of the name, without a trailing number: "backbone" for "backbone.stem"."""
        return self.name.partition(".")[0].rstrip("0123456789") or self.name

    @property
    def lowered_stride(self) -> tuple[int, int]:
        """The stride on a chip, where a transposed convolution is zero insertion and then a stride of 1."""
        return (1, 1) if self.kind == "convT" else self.stride

    @property
    def lowered_padding(self) -> tuple[int, int]:
        """The padding on a chip, where zero insertion includes that of a transposed convolution."""
        return (0, 0) if self.kind == "convT" else self.padding

    @property
    def paper_connections(self) -> int:
        """The literature's connection count: every tap of every neuron, including padding and inserted zeros."""
        if self.kind in ("input", "direct", "pool"):
            return 0
        return self.neuron_count * self.source[0] // self.groups * math.prod(self.kernel)


class Structure(Settings):
    """A network's layers and timing, and the work of its non-spiking head."""

    layers: tuple[LayerSummary, ...]  # the input first
    steps: PositiveInt
    period: PositiveInt | None
    latency: PositiveInt  # in steps
    graded_input: bool = False
    head_macs: Count = 0  # per window
    head_values: Count = 0  # the number of the head's weights, inputs and outputs
    digest: str = ""  # SHA-256 of the layers' geometry and integer parameters
    # The relays that share a population, each as an index in `layers` and an index in that layer's `relay_hops`.
    relay_groups: tuple[Annotated[tuple[tuple[NonNegativeInt, NonNegativeInt], ...], Field(min_length=2)], ...] = ()

    @model_validator(mode="after")
    def _validate_topology(self) -> "Structure":
        """Check what `Graph` guarantees, because a structure may also come from a counts file."""
        if len(self.layers) < 2 or self.layers[0].kind != "input":
            raise ValueError("layers must start with an input, followed by at least one layer")
        if not self.steps <= self.cycle <= MAX_STEPS:
            raise ValueError(f"steps <= period <= {MAX_STEPS} must hold, got steps={self.steps}, period={self.period}")
        for index, layer in enumerate(self.layers):
            check_shape(layer.shape)
            check_shape(layer.source)
            if index and not (layer.producers and max(layer.producers) < index and layer.kind != "input"):
                raise ValueError(f"layer '{layer.name}' must read one or more layers with an index below {index}")
        for index, hop in chain.from_iterable(self.relay_groups):
            if index >= len(self.layers) or hop >= len(self.layers[index].relay_hops):
                raise ValueError(f"relay_groups refers to relay {hop} of layer {index}, which does not exist")
        return self

    @property
    def cycle(self) -> int:
        """The number of steps between the starts of two windows."""
        return self.period or self.steps

    def list_relays(self, layer_index: int) -> list[RelayChain]:
        """Return the relays whose cores and energy are attributed to `layers[layer_index]`.

        They are those that delay its output, and the zero insertions before a transposed convolution. A shared
        population is attributed to the layer that its last channels repeat.
        """
        layer = self.layers[layer_index]
        chains = []
        if layer.relay_hops:
            merged_hops = {hop for index, hop in chain.from_iterable(self.relay_groups) if index == layer_index}
            if hops := tuple(steps for hop, steps in enumerate(layer.relay_hops) if hop not in merged_hops):
                chains.append(RelayChain(layer.shape, (layer_index,), hops))
            chains += [self._summarize_group(group) for group in self.relay_groups if group[-1][0] == layer_index]
        if layer.kind == "convT":
            for producer in layer.producers:
                shape = compute_zero_insertion_shape(self.layers[producer].shape[0], layer.shape, layer.kernel)
                chains.append(RelayChain(shape, (producer,), (1,)))
        return chains

    def _summarize_group(self, group: tuple[tuple[int, int], ...]) -> RelayChain:
        """Return the population of one of `relay_groups`, with the steps of its slowest relay."""
        producers = tuple(index for index, _ in group)
        channel_count = sum(self.layers[index].shape[0] for index in producers)
        steps = max(self.layers[index].relay_hops[hop] for index, hop in group)
        return RelayChain((channel_count, *self.layers[producers[0]].shape[1:]), producers, (steps,))

    def compute_firing_rate(self, spikes: Array, stage: str | None = None) -> float | None:
        """Return the spikes per neuron and step of one `stage` or of all, or None if that has no neurons.

        `spikes` holds each layer's spike count in one window. The input and max pools are excluded.
        """
        is_selected = [layer.kind not in ("input", "pool") and stage in (None, layer.stage) for layer in self.layers]
        neuron_count = sum(layer.neuron_count for layer in compress(self.layers, is_selected))
        return float(spikes[is_selected].sum() / (neuron_count * self.steps)) if neuron_count else None


class GraphWithHead(Protocol):
    """A graph and the work of its non-spiking head or host, as both kinds of network have them."""

    @property
    def graph(self) -> Graph: ...

    @property
    def head_macs(self) -> int: ...

    @property
    def head_values(self) -> int: ...


def compute_network_structure(network: GraphWithHead) -> Structure:
    """Return the structure of a network's graph, with the work of its head or host."""
    return compute_structure(network.graph, network.head_macs, network.head_values)


def compute_structure(graph: Graph, head_macs: int = 0, head_values: int = 0) -> Structure:
    """Summarise `graph` and the relays of its lowered form. See `Structure` for `head_macs` and `head_values`."""
    lowered = lower_graph(graph)
    relay_hops: dict[NodeKey, list[int]] = defaultdict(list)
    indices = {node.name: index for index, node in enumerate(graph.producers)}
    relay_indices = {}
    for relay in lowered.select_nodes(Relay):
        relay_indices[relay.key] = (indices[str(relay.producer)], len(relay_hops[relay.producer]))
        relay_hops[relay.producer].append(relay.steps)
    connection_counts = Fanout(graph).count_connections().tolist()
    input_hops = tuple(relay_hops[graph.input.name])
    summaries = [LayerSummary(name=graph.input.name, kind="input", shape=graph.input.shape, relay_hops=input_hops)]
    digest = hashlib.sha256()
    for layer, connection_count in zip(graph.layers, connection_counts[1:], strict=True):
        summary = _build_layer_summary(graph, layer, indices, connection_count, tuple(relay_hops[layer.name]))
        summaries.append(summary)
        # Whether the input is graded depends on the simulation, so it is not part of the network's digest.
        digest.update(summary.model_dump_json(exclude={"graded"}).encode())
        digest.update(repr(layer.neuron).encode())
        digest.update(layer.synapse.weight.tobytes() + layer.bias.tobytes())
    return Structure(
        layers=tuple(summaries),
        steps=graph.steps,
        period=graph.period,
        latency=lowered.depths[lowered.output],
        graded_input=any(summary.graded and 0 in summary.producers for summary in summaries),
        head_macs=head_macs,
        head_values=head_values,
        digest=digest.hexdigest(),
        relay_groups=tuple(tuple(relay_indices[key] for key in group) for group in lowered.relay_groups),
    )


def _build_layer_summary(
    graph: Graph, layer: Layer, indices: dict[str, int], connection_count: int, relay_hops: tuple[int, ...]
) -> LayerSummary:
    """Summarise `layer`. `indices` maps each producer's name to its index in `Structure.layers`."""
    source_shape = graph[layer.source].shape
    inputs = graph.resolve_producers(layer.source)
    synapse = layer.synapse
    convolution = convert_to_convolution(synapse, source_shape)
    weight = synapse.weight
    driven_channels = sum(channels.stop - channels.start for _, channels in inputs)  # a sum drives each one repeatedly
    recurrent_count = synapse.recurrent.size if isinstance(synapse, Dense) and synapse.recurrent is not None else 0
    ann_macs = (connection_count - recurrent_count) * source_shape[0] // driven_channels + recurrent_count
    kind = KINDS[type(synapse)]
    neuron = layer.neuron
    return LayerSummary(
        name=layer.name,
        kind="pool" if layer.is_max_pool else kind,
        shape=layer.shape,
        source=source_shape,
        producers=tuple(indices[producer] for producer, _ in inputs),
        kernel=convolution.weight.shape[2:],
        stride=convolution.stride,
        padding=convolution.padding,
        dilation=convolution.dilation if isinstance(convolution, Conv) else (1, 1),
        groups=convolution.groups,
        fan_in=weight[0].size * driven_channels // source_shape[0] + recurrent_count // layer.shape[0],
        connections=connection_count,
        ann_macs=0 if layer.is_max_pool else ann_macs,
        weights=0 if kind == "direct" else weight.size + recurrent_count,
        weight_range=(int(weight.min()), int(weight.max())),
        weights_at_limit=int(np.count_nonzero(np.abs(weight) >= MAX_WEIGHT)),
        zero_weights=weight.size - int(np.count_nonzero(weight)),
        delay=int(synapse.delay.max()) if synapse.delay is not None else 0,
        leaks=bool(np.max(neuron.voltage_decay) > 0 or np.min(neuron.current_decay) < FULL_DECAY),
        graded=kind != "direct" and graph.is_graded(layer.source),
        relay_hops=relay_hops,
    )
