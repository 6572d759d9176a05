"""Load a network from a NetX file."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

from sfod_lava.errors import GraphError, InputError
from sfod_lava.files import PathLike, get_bundled_directory, resolve_named_file, validate_settings
from sfod_lava.files.hdf5 import MALFORMED_TREE_ERRORS, Tree, flatten_tree, list_root_keys, read_tree
from sfod_lava.files.limits import check_version
from sfod_lava.files.settings import parse_json
from sfod_lava.graph.geometry import swap_channel_axes
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.graph_only import GraphOnlyNetwork, Host, IoConfig
from sfod_lava.graph.limits import check_shape
from sfod_lava.graph.network import ExportedHead, HeadLevel, Network, TrainedUnit
from sfod_lava.graph.nodes import (
    Concat,
    Conv,
    ConvTranspose,
    Dense,
    Direct,
    Dynamics,
    Input,
    Layer,
    Neuron,
    Node,
    Sum,
    Synapse,
    normalize_decay,
)
from sfod_lava.netx.checksum import verify_checksum
from sfod_lava.netx.foreign import read_slayer_file
from sfod_lava.netx.schema import EXTENSION_GROUP, FORMAT_VERSION, HEAD_ARRAYS, SUFFIX, NetworkDescription

AnyNetwork = Network | GraphOnlyNetwork


def resolve_network_path(name: PathLike) -> Path:
    """Return `name` if it is a file, or else the path of the bundled network with that name."""
    return resolve_named_file(
        name, [get_bundled_directory("export")], SUFFIX, "a NetX file, which `sfod-lava export` writes"
    )


def is_hdf5(path: PathLike) -> bool:
    return bool(h5py.is_hdf5(path))


def is_network(name: PathLike) -> bool:
    """Return whether `name` is an HDF5 file or the name of a bundled network."""
    bundled_path = get_bundled_directory("export") / f"{str(name).lower()}{SUFFIX}"
    return is_hdf5(name) or (not Path(name).is_file() and bundled_path.is_file())


def is_netx(path: Path) -> bool:
    """Return whether `path` is an HDF5 file with NetX's `layer` group."""
    return is_hdf5(path) and "layer" in list_root_keys(path)


def ensure_network(network: AnyNetwork | PathLike) -> AnyNetwork:
    """Return `network`, loading it first if it is a path or a name."""
    return network if isinstance(network, AnyNetwork) else load(network)


def load(name: PathLike) -> AnyNetwork:
    """Load a NetX file written by sfod-lava, SLAYER or another tool. `name` is a path or a bundled network's name."""
    path = resolve_network_path(name)
    if not is_hdf5(path):
        raise InputError(f"{path} is not a NetX (HDF5) file; give one that SLAYER or `sfod-lava export` wrote")
    tree = read_tree(path)
    try:
        with np.errstate(all="ignore"):
            return _read_network(tree, path)
    except GraphError as error:
        raise GraphError(f"{path}: {error}. Correct the network, and export it again") from None
    except MALFORMED_TREE_ERRORS as error:
        raise InputError(f"{path} is damaged ({type(error).__name__}: {error}); copy or export it again") from error


def _read_network(file: Tree, path: Path) -> AnyNetwork:
    if "layer" not in file:
        suggested_fix = "give one that has"
        if "node" in file:  # NIR
            suggested_fix = f"convert it with `sfod-lava export {path} -o NAME.net`"
        raise InputError(f"{path} has no layer group, so it is not NetX; {suggested_fix}")
    if EXTENSION_GROUP not in file:
        if any("sources" in layer for layer in file["layer"].values()):
            raise InputError(
                f"{path} has layers with `sources`, but has lost its {EXTENSION_GROUP} group; copy or export it again"
            )
        return read_slayer_file(file, path.stem)
    extension = file[EXTENSION_GROUP]
    check_version(path, extension["version"].item(), FORMAT_VERSION)
    verify_checksum(file, path)
    description = validate_settings(NetworkDescription, parse_json(extension["description"], path), path)
    groups = [file["layer"][str(index)] for index in range(len(file["layer"]))]
    nodes = tuple(_read_node(group, description) for group in groups if "name" in group)
    graph = Graph(nodes, description.outputs, description.steps, description.period)
    if description.encoder is None:
        host = None
        if description.host:
            host_arrays = {name: np.asarray(array) for name, array in flatten_tree(extension["host"]).items()}
            host = Host(description.host, host_arrays)
        return GraphOnlyNetwork(graph, description.edges or IoConfig(), description.provenance, host)
    head: ExportedHead | HeadLevel | None = None
    if description.head:
        levels = [
            _read_head_level(extension["head"][str(index)], source)
            for index, source in enumerate(description.head.sources)
        ]
        head = ExportedHead(tuple(levels), description.head.decoder) if description.head.decoder else levels[0]
    return Network(graph, description.encoder, description.classes, head, description.provenance)


def _read_head_level(group: Tree, source: str) -> HeadLevel:
    arrays = {name: array.astype("float32") for name, array in flatten_tree(group).items()}
    unit = TrainedUnit(*(arrays[f"unit/{name}"] for name in TrainedUnit._fields)) if "unit" in group else None
    return HeadLevel(source, **{name: arrays[name] for name in HEAD_ARRAYS}, unit=unit)


def _read_integers(group: Tree, key: str) -> Any:
    return tuple(map(int, group[key]))


def _read_node(group: Tree, description: NetworkDescription) -> Node:
    kind = group["type"][0].decode()
    name = str(group["name"])
    shape = _read_integers(group, "shape")
    check_shape(shape)
    if kind == "input":
        return Input(name, shape, description.graded_input)
    sources = tuple(source.decode() for source in group["sources"])
    if kind in ("concat", "sum"):
        return (Concat if kind == "concat" else Sum)(name, sources, shape)
    (source,) = sources
    return Layer(
        name, source, shape, _read_synapse(group, kind, name), _read_neuron(group["neuron"], name), group["bias"].T
    )


def _read_neuron(group: Tree, name: str) -> Neuron:
    kind = group["type"]
    threshold = int(group["vThMant"])
    if kind == "SDNN":
        return Neuron(threshold, dynamics=Dynamics[group["dynamics"]], shift=int(group["shift"]))
    if kind != "CUBA":
        raise GraphError(f"layer '{name}' has {kind} neurons, but only CUBA and sigma-delta ones can be run")
    return Neuron(threshold, normalize_decay(group["vDecay"]), normalize_decay(group["iDecay"]))


def _read_synapse(group: Tree, kind: str, name: str) -> Synapse:
    if kind in ("dense", "dense_rec"):
        return Dense(group["weight"], group.get("weight_rec"), group.get("delay"))
    if kind == "direct":
        return Direct.create_identity(_read_integers(group, "shape")[0])
    if kind not in ("conv", "convT"):
        raise GraphError(f"layer '{name}' has the unknown type '{kind}'")
    weight = group["weight"]
    stride = _read_integers(group, "stride")
    padding = _read_integers(group, "padding")
    groups = int(group["groups"])
    delay = group["delay"].reshape(-1, 1) if "delay" in group else None
    if kind == "convT":
        return ConvTranspose(swap_channel_axes(weight, groups), stride, padding, groups, delay)
    return Conv(weight, stride, padding, _read_integers(group, "dilation"), groups, delay)
