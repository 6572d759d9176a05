"""Build the spiking layers of an architecture, with zero weights. Does not import torch."""

from sfod_lava.errors import GraphError, InputError
from sfod_lava.graph import Graph
from sfod_lava.models.connectivity import TopologyBuilder
from sfod_lava.models.presets import Architecture


def build_topology(architecture: Architecture) -> tuple[TopologyBuilder, list[str]]:
    """Return a builder that holds all spiking layers of `architecture`, and the nodes that its head reads."""
    builder = TopologyBuilder(architecture.encoder.shape)
    if architecture.topology:
        for layer in architecture.topology.layers:
            layer.add_node(builder)
        return builder, list(architecture.topology.outputs)
    if architecture.has_module_backbone:
        raise InputError(f"the backbone {architecture.backbone} has not been traced; pass its recipe to load_recipe")
    outputs = architecture.registered_backbone.add_layers(builder, architecture)
    if not architecture.head and len(outputs) != architecture.level_count:
        raise GraphError(
            f"the backbone {architecture.backbone} returns {len(outputs)} feature maps, "
            f"but the head reads {architecture.level_count}"
        )
    if not architecture.has_head:
        outputs = [builder.add_conv("classifier", outputs[0], len(architecture.classes))]
    return builder, outputs


def build_zero_weight_graph(architecture: Architecture, origin: object) -> Graph:
    """Return the graph of `architecture` with zero weights. Error messages start with `origin`."""
    if architecture.has_timm_backbone:
        raise InputError(f"{origin}: the backbone {architecture.backbone} has no spiking graph")
    try:
        builder, feature_nodes = build_topology(architecture)
        return builder.build_graph(feature_nodes, architecture.encoder.steps)
    except GraphError as error:
        raise GraphError(f"{origin}: {error}; correct its [model]") from None


def check_architecture(architecture: Architecture, origin: object) -> None:
    """Raise GraphError if the spiking layers exceed the graph's limits."""
    if not architecture.has_timm_backbone:
        build_zero_weight_graph(architecture, origin)
