"""Trace a user's spiking backbone or head into the same layers that the built-in networks use."""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from sfod_lava.errors import GraphError, InputError
from sfod_lava.files import validate_settings
from sfod_lava.graph import Input, Layer
from sfod_lava.graph.nodes import get_sources
from sfod_lava.models.blocks import FoldedBlock
from sfod_lava.models.connectivity import TopologyBuilder
from sfod_lava.models.layers import LayerSettings, Topology
from sfod_lava.models.presets import Architecture
from sfod_lava.models.topology import build_topology
from sfod_lava.models.tracing import trace_module

type Blocks = dict[str, FoldedBlock]


class CustomNetwork(NamedTuple):
    architecture: Architecture  # with its `topology`
    blocks: Blocks  # the user's blocks, by layer name


def import_network(architecture: Architecture, seed: int) -> CustomNetwork:
    """Import, construct and trace the `backbone` and `head` that `architecture` names. This runs their code.

    The backbone is constructed without arguments, and the head with the channel count of each map that it reads.
    """
    builder = TopologyBuilder(architecture.encoder.shape)
    blocks: Blocks = {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        if architecture.has_module_backbone:
            backbone = _create_module("backbone", str(architecture.backbone))
            outputs = _add_module(builder, "backbone", backbone, [builder.input], architecture, blocks)
        else:
            builder, outputs = build_topology(architecture.model_copy(update={"topology": None}))
        if architecture.head:
            head = _create_module("head", architecture.head, *map(builder.get_channel_count, outputs))
            outputs = _add_module(builder, "head", head, outputs, architecture, blocks)
    return CustomNetwork(_attach_topology(architecture, builder, outputs), blocks)


def trace_network(architecture: Architecture, module: nn.Module) -> CustomNetwork:
    """Trace `module` as all the spiking layers of `architecture`, replacing its backbone and head."""
    builder = TopologyBuilder(architecture.encoder.shape)
    blocks: Blocks = {}
    outputs = _add_module(builder, "backbone", module, [builder.input], architecture, blocks)
    replaced = architecture.model_copy(update={"backbone": None, "head": None})
    return CustomNetwork(_attach_topology(replaced, builder, outputs), blocks)


def _create_module(key: str, import_path: str, *arguments: int) -> nn.Module:
    try:
        constructor: Callable[..., Any] = pkgutil.resolve_name(import_path)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"model.{key}: cannot import {import_path} ({error}); install its package or add it to PYTHONPATH"
        ) from error
    try:
        module = constructor(*arguments)
    except TypeError as error:
        raise InputError(f"model.{key}: cannot call {import_path} with the arguments {arguments} ({error})") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"model.{key}: {import_path} must return a torch.nn.Module, got {type(module).__name__}")
    return module


def _add_module(
    builder: TopologyBuilder,
    prefix: str,
    module: nn.Module,
    sources: Sequence[str],
    architecture: Architecture,
    blocks: Blocks,
) -> list[str]:
    """Add the nodes of `module` to `builder` and its blocks to `blocks`. Return its output nodes."""
    outputs, layer_names = trace_module(module, prefix, builder, sources, architecture.encoder.steps)
    submodules = dict(module.named_modules(prefix=prefix))
    for name in layer_names:
        if name not in submodules:
            raise GraphError(f"the block '{name.rpartition('-')[0]}' is called twice; layers cannot share weights")
        if not isinstance(block := submodules[name], FoldedBlock):
            raise GraphError(
                f"the block '{name}' is a stock SLAYER block, which `train` does not support; "
                "use Conv and ConvT of sfod_lava.models.blocks"
            )
        blocks[name] = block
    return outputs


def _attach_topology(architecture: Architecture, builder: TopologyBuilder, outputs: list[str]) -> Architecture:
    """Return `architecture` with the nodes of `builder` as its `topology`."""
    if builder.input in outputs:
        raise GraphError("the model returns its input; return the spikes of its blocks")
    graph = builder.build_graph(outputs, architecture.encoder.steps)
    for node in graph.nodes:
        if isinstance(node, Layer) and node.is_max_pool and graph.compute_max_value(node.source) > 1:
            raise GraphError(f"'{node.name}' pools a sum of spikes; max pooling needs binary input")
    layers = tuple(
        LayerSettings.describe_node(node, builder.get_shape(get_sources(node)[0]))
        for node in graph.nodes
        if not isinstance(node, Input)
    )
    topology = Topology(layers=layers, outputs=tuple(outputs))
    return validate_settings(Architecture, architecture.model_dump() | {"topology": topology}, "the custom model")
