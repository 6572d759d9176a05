"""Export a network as ONNX for display in Netron. The operators are custom, so no runtime can execute it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from sfod_lava.files.settings import escape_surrogates
from sfod_lava.graph import Concat, Conv, Dense, Input, Layer
from sfod_lava.graph.network import Network
from sfod_lava.graph.nodes import FULL_DECAY, Direct, Dynamics, get_sources
from sfod_lava.netx import AnyNetwork

DOMAIN = "sfod_lava"
NEURON_NAMES = dict(zip(Dynamics, ("LIF", "Delta", "SigmaDelta", "Sigma"), strict=True))


def serialize_onnx(network: AnyNetwork, extra_attributes: Mapping[str, Mapping[str, str]]) -> bytes:
    """Return the bytes of an ONNX model of `network`. `extra_attributes` adds attributes, keyed by layer name."""
    graph = network.graph
    nodes = []
    initializers = []

    def add_initializer(name: str, values: Any) -> str:
        initializers.append(numpy_helper.from_array(np.ascontiguousarray(values), name))
        return name

    def create_value_info(name: str, shape: tuple[int, ...]) -> Any:
        element_type = TensorProto.INT32 if graph.is_graded(name) else TensorProto.UINT8
        return helper.make_tensor_value_info(name, element_type, shape)

    for node in graph.nodes:
        sources = list(get_sources(node))
        if isinstance(node, Layer):
            if not (node.is_max_pool or isinstance(node.synapse, Direct)):
                sources.append(add_initializer(f"{node.name}/weight", node.synapse.weight))
                sources.append(add_initializer(f"{node.name}/bias", node.bias))
            attributes = _get_layer_attributes(node) | dict(extra_attributes.get(node.name, {}))
            operator = _get_operator_name(node)
            nodes.append(helper.make_node(operator, sources, [node.name], node.name, domain=DOMAIN, **attributes))
        elif isinstance(node, Concat):
            nodes.append(helper.make_node("Concat", sources, [node.name], node.name, axis=1))
        elif not isinstance(node, Input):
            nodes.append(helper.make_node("Sum", sources, [node.name], node.name))
    value_infos = {node.name: create_value_info(node.name, (graph.steps, *node.shape)) for node in graph.nodes}
    outputs = []
    head_levels = network.head_levels if isinstance(network, Network) else ()
    for number, level in enumerate(head_levels, start=1):
        name = f"head/{number}"
        weight_name = add_initializer(f"{name}/weight", level.weight)
        bias_name = add_initializer(f"{name}/bias", level.bias)
        inputs = [level.source, weight_name, bias_name]
        nodes.append(helper.make_node("Rates + Conv", inputs, [name], name, domain=DOMAIN))
        output_shape = (len(level.bias), *graph[level.source].shape[1:])
        outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, output_shape))
    outputs = outputs or [value_infos.pop(name) for name in graph.outputs]
    onnx_graph = helper.make_graph(
        nodes,
        escape_surrogates(network.provenance.name),
        [value_infos.pop(graph.input.name)],
        outputs,
        initializers,
        value_info=list(value_infos.values()),
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(DOMAIN, 1)]
    return helper.make_model(onnx_graph, producer_name="sfod-lava", opset_imports=opsets).SerializeToString()


def _get_operator_name(layer: Layer) -> str:
    neuron_name = "Voltage" if layer.neuron.never_fires else NEURON_NAMES[layer.neuron.dynamics]
    if layer.is_max_pool:
        return "Max pool"
    return neuron_name if isinstance(layer.synapse, Direct) else f"{type(layer.synapse).__name__} + {neuron_name}"


def _get_layer_attributes(layer: Layer) -> dict[str, Any]:
    synapse = layer.synapse
    neuron = layer.neuron
    attributes: dict[str, Any] = {"threshold": neuron.threshold}
    if not neuron.graded:
        for name in ("voltage_decay", "current_decay"):
            attributes[name] = (np.array(getattr(neuron, name)) / FULL_DECAY).tolist()
    if isinstance(synapse, Dense):
        attributes["recurrent"] = "yes" if synapse.recurrent is not None else None
    elif not isinstance(synapse, Direct):
        attributes |= {"kernel": synapse.weight.shape[2:], "stride": synapse.stride, "padding": synapse.padding}
        attributes |= {"groups": synapse.groups, "dilation": synapse.dilation if isinstance(synapse, Conv) else None}
    attributes["longest_delay"] = None if synapse.delay is None else int(synapse.delay.max())
    return attributes
