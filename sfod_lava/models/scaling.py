"""Scale an architecture's input size, widths and depth. Does not import torch."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sfod_lava.errors import InputError
from sfod_lava.events import Size
from sfod_lava.models.presets import Architecture

type ModelValues = dict[str, Any]  # a `[model]` table as JSON values, which need not be valid
type ValuePath = tuple[str | int, ...]  # the keys and indices of one number in `ModelValues`

MIN_CHANNELS = 2
MIN_INPUT_SIZE = 16
WIDTH_MANTISSAS = (4, 5, 6, 7)  # times a power of two, because a tile's width is a power of two
HEIGHT_ALIGNMENT = 8
MAX_ASPECT_ERROR = 0.04


def is_scalable(architecture: Architecture) -> bool:
    """Return whether the keys of `[model]` define all spiking layers, rather than a torch module."""
    return not (architecture.topology or architecture.has_module_backbone or architecture.head)


def require_scalable(architecture: Architecture, origin: object) -> None:
    """Raise an InputError that names `origin` unless `architecture` is scalable."""
    if not is_scalable(architecture):
        raise InputError(f"{origin}: the layers of a torch module cannot be scaled; change the module, or use a preset")


def _get_backbone_name(values: ModelValues) -> str:
    return values["backbone"] or ("chain" if values["chain"] else "densenet")


def list_width_paths(values: ModelValues) -> list[ValuePath]:
    """Return the path of each channel count that the backbone of `values` reads."""
    if _get_backbone_name(values) == "chain":
        paths: list[ValuePath] = [("chain", index, 0) for index in range(len(values["chain"]))]
        for branch_index, branch in enumerate(values["branches"]):
            paths += [("branches", branch_index, index, 0) for index in range(len(branch))]
        return paths
    paths = [("growth",)]
    if _get_backbone_name(values) == "densenet":
        paths += [(key, index) for key in ("transitions", "pyramid") for index in range(len(values[key]))]
        paths += [("extras", index, 1) for index in range(len(values["extras"]))]
        paths += [("fusion_channels",)] if values["pyramid"] else []
    return paths


def list_depth_paths(values: ModelValues) -> list[ValuePath]:
    """Return the path of each dense block's layer count."""
    block_count = len(values["dense_layers"]) if _get_backbone_name(values) == "densenet" else 0
    return [("dense_layers", index) for index in range(block_count)]


def get_value(values: Any, path: ValuePath) -> Any:
    """Return the item of the nested `values` at `path`."""
    return get_value(values[path[0]], path[1:]) if path else values


def replace_value(values: Any, path: ValuePath, value: object) -> Any:
    """Return a copy of the nested `values` with `value` at `path`."""
    if not path:
        return value
    updated = values.copy()
    updated[path[0]] = replace_value(values[path[0]], path[1:], value)
    return updated


def _map_values(values: ModelValues, paths: Sequence[ValuePath], function: Callable[[int], int]) -> ModelValues:
    for path in paths:
        values = replace_value(values, path, function(get_value(values, path)))
    return values


def scale_widths(values: ModelValues, factor: float) -> ModelValues:
    """Return `values` with each channel count multiplied by `factor`, but not reduced below MIN_CHANNELS."""
    return _map_values(
        values, list_width_paths(values), lambda width: max(min(width, MIN_CHANNELS), round(width * factor))
    )


def scale_depth(values: ModelValues, factor: float) -> ModelValues:
    """Return `values` with about `factor` times as many layers. The strides and the head's levels do not change."""
    if _get_backbone_name(values) != "chain":
        return _map_values(values, list_depth_paths(values), lambda count: max(min(count, 1), round(count * factor)))
    branches = [_scale_chain(branch, factor) for branch in values["branches"]]
    return values | {"chain": _scale_chain(values["chain"], factor), "branches": branches}


def _scale_chain(layers: list[list[int]], factor: float) -> list[list[int]]:
    """Remove or repeat [channels, stride] layers of stride 1, starting at the end, where they need fewest cores."""
    if not layers:
        return layers
    indices = [index for index, (_, stride) in enumerate(layers) if stride == 1][::-1]
    extra_count = max(1, round(len(layers) * factor)) - len(layers)
    if extra_count <= 0:
        return [layer for index, layer in enumerate(layers) if index not in indices[:-extra_count]]
    repeated = list(itertools.islice(itertools.cycle(indices or [len(layers) - 1]), extra_count))
    return [item for index, layer in enumerate(layers) for item in [layer, *[[layer[0], 1]] * repeated.count(index)]]


def count_layers(values: ModelValues) -> int:
    """Return the number of a chain's convolutions, or of a DenseNet's dense layers and blocks."""
    if _get_backbone_name(values) == "chain":
        return sum(map(len, [values["chain"], *values["branches"]]))
    return sum(values["dense_layers"]) + len(values["dense_layers"])


def iterate_input_sizes(sensor: Size) -> Iterator[Size]:
    """Yield input sizes with the aspect ratio of `sensor`, in ascending order up to `sensor` itself."""
    for exponent, mantissa in itertools.product(range(sensor.width.bit_length()), WIDTH_MANTISSAS):
        width = mantissa << exponent
        height = round(width * sensor.height / sensor.width)
        aligned_height = round(height / HEIGHT_ALIGNMENT) * HEIGHT_ALIGNMENT
        if abs(aligned_height - height) <= MAX_ASPECT_ERROR * height:
            height = min(aligned_height, sensor.height)
        if width < sensor.width and min(width, height) >= MIN_INPUT_SIZE:
            yield Size(width, height)
    yield sensor


def replace_encoder_values(values: ModelValues, **changes: object) -> ModelValues:
    """Return `values` with `changes` in its `encoder` table."""
    return values | {"encoder": values["encoder"] | changes}
