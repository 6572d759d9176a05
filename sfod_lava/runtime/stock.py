"""Emit Lava's own synapse and neuron processes for a lowered graph."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from lava.proc.conv.process import Conv as LavaConv
from lava.proc.dense.process import Dense as LavaDense
from lava.proc.lif.process import LIF, LIFReset
from lava.proc.sdn.process import Delta, Sigma, SigmaDelta
from lava.proc.sparse.process import DelaySparse, Sparse
from scipy.sparse import csr_matrix

from sfod_lava.compiler.lowered import (
    Connection,
    InputPort,
    LoweredGraph,
    LoweredNode,
    NodeKey,
    Population,
    ZeroInsertion,
)
from sfod_lava.engines.modulation import UNMODULATED, Modulation
from sfod_lava.graph.checks import MAX_EXPONENT, find_weight_exponent
from sfod_lava.graph.geometry import get_ungrouped_weight
from sfod_lava.graph.nodes import (
    GRADED_SHIFT,
    MAX_THRESHOLD,
    NO_THRESHOLD,
    RELAY,
    RELAY_WEIGHT,
    STATE_SHIFT,
    Array,
    Conv,
    Dense,
    Direct,
    Dynamics,
    Layer,
    Neuron,
    Shape,
)
from sfod_lava.runtime.ports import to_port_order
from sfod_lava.runtime.processes.io import VarWriter

Port = Any
GRADED_BITS = 24


class StockProcessGraph:
    """The process graph of a lowered graph on stock Lava. Ports carry (W, H, C).

    Attributes:
        processes: Every Lava process that has been created.
        layer_ports: The output port of each layer, by name.
    """

    def __init__(self, lowered: LoweredGraph, modulation: Modulation = UNMODULATED) -> None:
        self._lowered = lowered
        self._modulation = modulation
        self._ports: dict[NodeKey, Port] = {}
        self.processes: list[Any] = []
        self.layer_ports: dict[str, Port] = {}

    def add_network(self, *source_ports: Port) -> None:
        """Add every layer, and the relays that feed it. `source_ports` drive the input ports, in order."""
        for input_port, port in zip(self._lowered.select_nodes(InputPort), source_ports, strict=True):
            self._ports[input_port.key] = port
        populations = self._lowered.select_nodes(Population)
        # In order of depth, all layers that a relay group repeats precede the first layer that depends on it.
        for node in sorted(populations, key=lambda node: self._lowered.depths[node.key]):
            self._ports[node.key] = self.add_layer(node.layer, node.inputs, node.input_shape, node.reset_offset)
        self.layer_ports = {node.layer.name: self._ports[node.key] for node in populations}

    def add_output(self) -> Port:
        """Return one port for the network's outputs, and add the processes that gather several of them."""
        node = self._lowered.nodes_by_key[self._lowered.output]
        if isinstance(node, Population):
            return self._ports[node.key]
        neurons = self._add_neurons(node.shape[:1], RELAY)
        for source, channels in node.inputs:
            port = self._resolve_port(source)
            indices = to_port_order(np.arange(channels.start, channels.stop).reshape(port.shape[::-1]))
            _connect_ports(self._add_routing(port, indices, neurons.a_in.size), neurons.a_in)
        return neurons.s_out

    def add_layer(
        self, layer: Layer, inputs: Sequence[Connection], input_shape: Shape, reset_offset: int | None
    ) -> Port:
        """Add the neurons of `layer` and one synapse process for each of `inputs`, and return its output port."""
        bias = layer.bias if layer.bias.ndim > 1 else layer.bias[:, None, None]
        bias = to_port_order(np.broadcast_to(bias, layer.shape)).astype(np.int32, order="C")
        neurons = self._add_neurons(layer.shape[::-1], layer.neuron, bias, reset_offset)
        synapse = layer.synapse
        inputs = self._merge_connections(inputs)
        for source, channels in inputs:
            port = self._resolve_port(source)
            message_bits = GRADED_BITS * self._lowered.nodes_by_key[source].is_graded
            if isinstance(synapse, Dense):
                port = self._add_dense(port, synapse, input_shape, channels, message_bits)
            elif isinstance(synapse, Conv) and not isinstance(synapse, Direct):
                port = self._add_convolution(port, synapse, channels if len(inputs) > 1 else None, message_bits)
            _connect_ports(port, neurons.a_in)
        if isinstance(synapse, Dense) and synapse.recurrent is not None:
            mantissas, exponent = _split_exponent(synapse.recurrent)
            feedback = self._add_synapse(neurons.s_out, LavaDense(weights=mantissas, weight_exp=exponent))
            _connect_ports(feedback, neurons.a_in)
        if layer.name in self._modulation:
            self._add_bias_writer(neurons, self._modulation[layer.name], self._lowered.depths[layer.name])
        if layer.neuron.threshold == NO_THRESHOLD and not layer.neuron.is_sigma_delta:
            # A saturated voltage exceeds every 17-bit threshold, so zero weights discard these neurons' spikes.
            return self._discard_spikes(neurons.s_out)
        return neurons.s_out

    def _merge_connections(self, inputs: Sequence[Connection]) -> list[Connection]:
        """Return `inputs` with one connection for each relay group, which has the key of its first relay."""
        channels_by_source = dict(inputs)
        merged = []
        for source, channels in inputs:
            group = self._lowered.relay_groups_by_key.get(source)
            if group is None:
                merged.append(Connection(source, channels))
            elif source == group[0]:
                merged.append(Connection(source, slice(channels.start, channels_by_source[group[-1]].stop)))
        return merged

    def _resolve_port(self, key: NodeKey) -> Port:
        """Return the output port of a node, or of its relay group.

        A relay is added on first use, because each Lava process costs a fork.
        """
        if key not in self._ports:
            group = self._lowered.relay_groups_by_key.get(key, (key,))
            self._ports.update(dict.fromkeys(group, self._add_relays(group)))
        return self._ports[key]

    def _compute_port_indices(self, key: NodeKey) -> Array:
        """Return the flat index of each (W, H, C) element of a node in its port, which a relay group shares."""
        group = self._lowered.relay_groups_by_key.get(key, (key,))
        channel_counts = [self._lowered.nodes_by_key[member].shape[0] for member in group]
        channel_count, height, width = self._lowered.nodes_by_key[key].shape
        start = sum(channel_counts[: group.index(key)])
        indices = np.arange(width * height * sum(channel_counts)).reshape(width, height, -1)
        return indices[..., start : start + channel_count]

    def _add_relays(self, group: tuple[NodeKey, ...]) -> Port:
        """Add the processes of a relay group, one `Relay` or one `ZeroInsertion`, and return their output port."""
        nodes = [self._lowered.nodes_by_key[key] for key in group]
        _, height, width = nodes[0].shape
        port_shape = (width, height, sum(node.shape[0] for node in nodes))
        routed_ports = [self._add_relay_synapses(node, math.prod(port_shape)) for node in nodes]
        if nodes[0].is_graded:  # relay neurons would lose the value, so the spike goes from synapse to synapse
            return routed_ports[0].reshape(port_shape)
        neurons = self._add_neurons(port_shape, RELAY)
        for routed in routed_ports:
            _connect_ports(routed, neurons.a_in)
        return neurons.s_out

    def _add_relay_synapses(self, node: LoweredNode, output_size: int) -> Port:
        """Add the synapses of a `Relay` or a `ZeroInsertion` into a population of `output_size` neurons."""
        (connection,) = node.inputs
        port = self._resolve_port(connection.source)
        if isinstance(node, ZeroInsertion):
            indices = _compute_insertion_indices(node, port)
        else:
            indices = np.full(port.size, -1)
            indices[self._compute_port_indices(connection.source)] = self._compute_port_indices(node.key)
        return self._add_routing(port, indices, output_size, node.steps, node.is_graded)

    def _discard_spikes(self, port: Port) -> Port:
        """Return a port of the same shape that is always 0."""
        relay = self._add_neurons(port.shape, RELAY)
        diagonal = np.arange(port.size)
        zeros = csr_matrix((np.zeros(port.size, int), (diagonal, diagonal)))
        _connect_ports(self._add_synapse(port, Sparse(weights=zeros)), relay.a_in)
        return relay.s_out

    def _add_bias_writer(self, neurons: Any, biases: Array, depth: int) -> None:
        """Write each window's row of `biases` in the step in which its first spikes reach `neurons`."""
        window_period = self._lowered.window_period

        def get_bias(step: int) -> Array | None:
            window, position = divmod(step - depth, window_period)
            return None if position or window < 0 else to_port_order(biases[window % len(biases)]).astype(np.int32)

        self.processes.append(VarWriter(neurons.bias_mant, get_bias))

    def _add_convolution(self, port: Port, synapse: Conv, channels: slice | None, message_bits: int) -> Port:
        """Add the synapses from `port`, which drives the input `channels`, or all of them if that is None."""
        weight = synapse.weight if channels is None else get_ungrouped_weight(synapse)[:, channels]
        mantissas, exponent = _split_exponent(weight[:, :, ::-1, ::-1])  # Lava convolves, and `Conv` cross-correlates
        process = LavaConv(
            weight=mantissas.transpose(0, 3, 2, 1),
            weight_exp=exponent,
            input_shape=port.shape,
            stride=synapse.stride[::-1],
            padding=synapse.padding[::-1],
            dilation=synapse.dilation[::-1],
            groups=synapse.groups if channels is None else 1,
            num_message_bits=message_bits,
        )
        sums = self._add_synapse(port, process)
        if synapse.delay is None:
            return sums
        steps = 1 + np.broadcast_to(synapse.delay[:, 0], sums.shape).ravel()
        return self._add_routing(sums, np.arange(sums.size), sums.size, steps, is_graded=True)

    def _add_dense(self, port: Port, synapse: Dense, input_shape: Shape, channels: slice, message_bits: int) -> Port:
        """Add the synapses from `port`, which drives the input `channels`."""

        def select_columns(matrix: Array) -> Array:
            per_input = np.broadcast_to(matrix, synapse.weight.shape).reshape(-1, *input_shape)
            return to_port_order(per_input[:, channels]).reshape(len(per_input), -1).astype(int)

        weight = select_columns(synapse.weight)
        mantissas, exponent = _split_exponent(weight)
        parameters = {"weight_exp": exponent, "num_message_bits": message_bits}
        if synapse.delay is None:
            return self._add_synapse(port, LavaDense(weights=mantissas, **parameters))
        delays = csr_matrix(select_columns(synapse.delay) * (weight != 0))
        return self._add_synapse(port, DelaySparse(weights=csr_matrix(mantissas), delays=delays, **parameters))

    def _add_routing(
        self, port: Port, indices: Array, output_size: int, steps: Array | int = 1, is_graded: bool = False
    ) -> Port:
        """Send element i of `port` to the flat output `indices[i]` in `steps` steps. A negative index drops it."""
        sources = np.flatnonzero(indices >= 0)

        def build_matrix(values: Array | int) -> Any:
            entries = np.broadcast_to(values, port.size)[sources].astype(int)
            return csr_matrix((entries, (indices.ravel()[sources], sources)), shape=(output_size, port.size))

        weights = build_matrix(1 if is_graded else RELAY_WEIGHT)
        parameters = {"weights": weights, "num_message_bits": GRADED_BITS * is_graded}
        max_delay = int(np.max(steps)) - 1
        if max_delay == 0:
            return self._add_synapse(port, Sparse(**parameters))
        return self._add_synapse(port, DelaySparse(**parameters, delays=build_matrix(steps - 1), max_delay=max_delay))

    def _add_neurons(
        self, shape: tuple[int, ...], neuron: Neuron, bias: Array | int = 0, reset_offset: int | None = None
    ) -> Any:
        """Add and return a neuron process, which never resets if `reset_offset` is None."""
        if neuron.is_sigma_delta:
            process = _create_sigma_delta(shape, neuron, bias)
        else:
            parameters = {
                "shape": shape,
                "du": _convert_decay(neuron.current_decay) - 1,  # Lava adds 1 to it
                "dv": _convert_decay(neuron.voltage_decay),
                "bias_mant": bias,
                "bias_exp": STATE_SHIFT,
                "vth": min(neuron.threshold, MAX_THRESHOLD),
            }
            if reset_offset is None:
                process = LIF(**parameters)
            else:
                process = LIFReset(**parameters, reset_interval=self._lowered.reset_period, reset_offset=reset_offset)
        self.processes.append(process)
        return process

    def _add_synapse(self, port: Port, synapse: Any) -> Port:
        """Connect `port` to the process `synapse`, and return that process's output port."""
        self.processes.append(synapse)
        _connect_ports(port, synapse.s_in)
        return synapse.a_out


def _connect_ports(sender: Port, receiver: Port) -> None:
    if sender.shape != receiver.shape:
        sender = sender.reshape(receiver.shape)
    sender.connect(receiver)


def _compute_insertion_indices(node: ZeroInsertion, port: Port) -> Array:
    """Return the flat output index of each element of the input `port`, or -1 where it is cropped."""
    channel_count, height, width = node.shape
    columns = np.arange(port.shape[0]) * node.stride[1] + node.offset[1]
    rows = np.arange(port.shape[1]) * node.stride[0] + node.offset[0]
    x, y, channel = np.ix_(columns, rows, np.arange(channel_count))
    is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    return np.where(is_inside, (x * height + y) * channel_count + channel, -1)


def _convert_decay(decay: int | tuple[int, ...]) -> Any:
    return np.array(decay) if isinstance(decay, tuple) else decay


def _split_exponent(weight: Array) -> tuple[Array, int]:
    """Return the 8-bit mantissas of a layer's `weight`, or of a channel slice of it, and their shared exponent."""
    exponent = find_weight_exponent(weight)
    if exponent is None:  # a slice that holds -32768 and no positive weight
        exponent = MAX_EXPONENT + 1
    return (weight * 2.0**-exponent).astype(int), exponent


def _create_sigma_delta(shape: tuple[int, ...], neuron: Neuron, bias: Array | int) -> Any:
    if neuron.dynamics == Dynamics.SIGMA:
        return Sigma(shape=shape)
    if neuron.dynamics == Dynamics.DELTA:
        return Delta(shape=shape, vth=neuron.threshold, spike_exp=STATE_SHIFT, state_exp=STATE_SHIFT)
    process = SigmaDelta(shape=shape, vth=neuron.threshold, spike_exp=STATE_SHIFT, state_exp=neuron.shift)
    process.bias.init = bias << GRADED_SHIFT  # the constructor would also scale it by `neuron.shift`
    return process
