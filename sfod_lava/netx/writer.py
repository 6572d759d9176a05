"""Save a network as a NetX file."""

import io
import json
from itertools import pairwise
from typing import Any

import h5py
import numpy as np

from sfod_lava.files import PathLike
from sfod_lava.files.hdf5 import Tree, flatten_tree, read_group_tree, write_hdf5
from sfod_lava.graph.checks import find_weight_exponent
from sfod_lava.graph.geometry import swap_channel_axes
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.graph_only import GraphOnlyNetwork
from sfod_lava.graph.network import ExportedHead, Network
from sfod_lava.graph.nodes import Concat, Conv, Dense, Direct, Input, Layer, Node, Shape, get_sources
from sfod_lava.netx.checksum import CHECKSUM_KEY, DESCRIPTION_KEY, compute_file_checksum, compute_weights_checksum
from sfod_lava.netx.schema import EXTENSION_GROUP, FORMAT_VERSION, HEAD_ARRAYS, HeadDescription, NetworkDescription

type Fields = dict[str, Any]
COMPRESSED_FIELDS = ("weight", "weight_rec")
COMPRESSION_OPTIONS = {"compression": "gzip", "compression_opts": 1, "shuffle": True}
MAX_COMPACT_SIZE = 2048  # values of a dataset that is stored in its object header


def save(network: Network | GraphOnlyNetwork, path: PathLike, overwrite: bool = False) -> None:
    """Write `network` to `path` as one self-contained NetX file.

    An existing file with different contents is replaced only if `overwrite` is set.
    """
    write_hdf5(path, _encode_file(network), overwrite, _is_same_network)


def _is_same_network(existing: Tree, new: Tree) -> bool:
    """Return whether `new` contains all of `existing`. A previous release's description lacks some keys."""
    existing_fields = flatten_tree(json.loads(existing[EXTENSION_GROUP]["description"]))
    new_fields = flatten_tree(json.loads(new[EXTENSION_GROUP]["description"]))
    has_same_weights = compute_weights_checksum(existing) == compute_weights_checksum(new)
    return has_same_weights and existing_fields.items() <= new_fields.items()


def _encode_file(network: Network | GraphOnlyNetwork) -> bytes:
    """Return the bytes of the HDF5 file. It is built in memory, because the HDF5 library can crash on a full disk."""
    graph = network.graph
    levels = network.head_levels if isinstance(network, Network) else ()
    description = NetworkDescription(
        outputs=graph.outputs,
        steps=graph.steps,
        period=graph.period,
        graded_input=graph.input.graded,
        provenance=network.provenance,
        **_describe_host_parts(network),
    )
    fields: Fields = {f"{EXTENSION_GROUP}/version": FORMAT_VERSION, DESCRIPTION_KEY: description.model_dump_json()}
    for index, layer in enumerate(_list_layer_fields(graph)):
        fields |= {f"layer/{index}/{key}": value for key, value in layer.items()}
    arrays: Fields = {}
    for index, level in enumerate(levels):
        level_arrays = {name: getattr(level, name) for name in HEAD_ARRAYS}
        level_arrays |= {f"unit/{name}": array for name, array in level.unit._asdict().items()} if level.unit else {}
        arrays |= {
            f"{EXTENSION_GROUP}/head/{index}/{name}": array.astype(np.float32) for name, array in level_arrays.items()
        }
    if isinstance(network, GraphOnlyNetwork) and network.host:
        arrays |= {f"{EXTENSION_GROUP}/host/{name}": array for name, array in network.host.arrays.items()}
    # Checksums turn a corrupted value into an error. Object headers have them from HDF5 1.8 on.
    with h5py.File(contents := io.BytesIO(), "w", libver="v108") as file:
        for key, value in (fields | arrays).items():
            field = key.rpartition("/")[2]
            if (key in arrays or field in (*COMPRESSED_FIELDS, "delay", "bias")) and np.ndim(value) > 0:
                file.create_dataset(
                    key, data=value, fletcher32=True, **(COMPRESSION_OPTIONS if field in COMPRESSED_FIELDS else {})
                )
            elif np.asarray(value).dtype.kind in "biuf" and np.size(value) <= MAX_COMPACT_SIZE:
                _write_compact_dataset(file, key, np.asarray(value))
            else:
                file[key] = value
        _write_compact_dataset(file, CHECKSUM_KEY, compute_file_checksum(read_group_tree(file)))
    return contents.getvalue()


def _write_compact_dataset(file: Any, key: str, array: Any) -> None:
    """Write `array` with the compact layout, inside the checksummed header. `create_dataset` ignores it for scalars."""
    layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    group, _, name = key.rpartition("/")
    layout.set_layout(h5py.h5d.COMPACT)
    layout.set_obj_track_times(False)
    datatype = h5py.h5t.py_create(array.dtype, logical=True)
    dataspace = h5py.h5s.create_simple(array.shape)
    h5py.Dataset(h5py.h5d.create(file.require_group(group).id, name.encode(), datatype, dataspace, layout))[...] = array


def _describe_host_parts(network: Network | GraphOnlyNetwork) -> Fields:
    """Return the description's fields for the parts outside the graph: encoder, classes and head, or I/O and host."""
    if isinstance(network, GraphOnlyNetwork):
        return {"edges": network.io_config, "host": network.host and network.host.metadata}
    sources = tuple(level.source for level in network.head_levels)
    decoder = network.head.decoder if isinstance(network.head, ExportedHead) else None
    head = HeadDescription(sources=sources, decoder=decoder) if sources else None
    return {"encoder": network.encoder, "classes": network.classes, "head": head}


def _encode_type(name: str) -> Any:
    """Return a layer's `type` field in SLAYER's encoding."""
    return np.array([name], "S10")


def _list_layer_fields(graph: Graph) -> list[Fields]:
    """Return the fields of each group in `layer/`."""
    layers = []
    for node in graph.nodes:
        if isinstance(node, Layer) and isinstance(node.synapse, Dense) and _is_spatial(graph[node.source]):
            layers.append({"type": _encode_type("flatten")})
        fields = {"name": node.name, "shape": node.shape, **_describe_node(graph, node)}
        if sources := get_sources(node):
            fields["sources"] = np.array(sources, h5py.string_dtype())
        layers.append(fields)
    if not _is_lava_dl_compatible(graph):
        # lava-dl skips types and fields that it does not know, but raises on this one.
        layers.append({"type": _encode_type("concat")})
    return layers


def _is_spatial(node: Node) -> bool:
    return not (isinstance(node, Layer) and isinstance(node.synapse, Dense))


def _is_lava_dl_compatible(graph: Graph) -> bool:
    """Return whether lava-dl's loader, which connects each layer to the previous one, builds this same network."""
    for previous_node, node in pairwise(graph.nodes):
        if not isinstance(node, Layer) or node.source != previous_node.name:
            return False
        synapse = node.synapse
        if isinstance(synapse, Dense) and synapse.recurrent is not None and synapse.delay is not None:
            return False  # lava-dl would also delay the recurrent synapses
        if node.graded or (not isinstance(synapse, Dense) and synapse.delay is not None):
            return False
        if isinstance(synapse, Direct) or (isinstance(synapse, Dense) and not _is_preserved_by_lava_dl(synapse)):
            return False
    return graph.outputs == (graph.nodes[-1].name,) and not graph.input.graded


def _is_preserved_by_lava_dl(synapse: Dense) -> bool:
    """Return whether lava-dl's loader leaves the weights of `synapse` unchanged.

    It rescales the feed-forward and recurrent matrices together, and clips the strongest weight of a matrix that has no
    positive weight.
    """
    matrices = [synapse.weight] if synapse.recurrent is None else [synapse.weight, synapse.recurrent]
    return find_weight_exponent(np.hstack(matrices)) == 0 and all(matrix.max() > 0 for matrix in matrices)


def _describe_node(graph: Graph, node: Node) -> Fields:
    if isinstance(node, Input):
        return {"type": _encode_type("input")}
    if not isinstance(node, Layer):
        return {"type": _encode_type("concat" if isinstance(node, Concat) else "sum")}
    neuron = {
        "type": "CUBA",
        "iDecay": node.neuron.current_decay,
        "vDecay": node.neuron.voltage_decay,
        "vThMant": node.neuron.threshold,
        "refDelay": 1,
        "gradedSpike": False,
    }
    if node.graded:
        neuron |= {
            "type": "SDNN",
            "dynamics": node.neuron.dynamics.name,
            "shift": node.neuron.shift,
            "gradedSpike": True,
        }
    return _describe_synapse(node, graph[node.source].shape) | {f"neuron/{key}": value for key, value in neuron.items()}


def _describe_synapse(layer: Layer, source_shape: Shape) -> Fields:
    synapse = layer.synapse
    if isinstance(synapse, Direct):
        return {"type": _encode_type("direct"), "bias": layer.bias.T}
    if isinstance(synapse, Dense):
        fields = {
            "type": _encode_type("dense" if synapse.recurrent is None else "dense_rec"),
            "inFeatures": synapse.weight.shape[1],
            "outFeatures": layer.shape[0],
            "weight": synapse.weight,
            "bias": layer.bias.ravel(),
            "weight_rec": synapse.recurrent,
            "delay": None if synapse.delay is None else np.broadcast_to(synapse.delay, synapse.weight.shape),
        }
        return {key: value for key, value in fields.items() if value is not None}
    is_conv = isinstance(synapse, Conv)
    delay_field = {} if synapse.delay is None else {"delay": synapse.delay.ravel()}
    return {
        "type": _encode_type("conv" if is_conv else "convT"),
        "inChannels": source_shape[0],
        "outChannels": layer.shape[0],
        "kernelSize": synapse.weight.shape[2:],
        "stride": synapse.stride,
        "padding": synapse.padding,
        "dilation": synapse.dilation if isinstance(synapse, Conv) else (1, 1),
        "groups": synapse.groups,
        "weight": synapse.weight if is_conv else swap_channel_axes(synapse.weight, synapse.groups),
        "bias": layer.bias.T,
        **delay_field,
    }
