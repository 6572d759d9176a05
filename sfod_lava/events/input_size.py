"""Select the input size of a network whose file does not state it, from the input tensor or the sensor size."""

import itertools
import math
from pathlib import Path

from sfod_lava.errors import InputError
from sfod_lava.events.recording import Size
from sfod_lava.graph.graph_only import GraphOnlyNetwork
from sfod_lava.graph.nodes import Shape

MAX_AXES = 4  # t, c, h and w


def list_input_shapes(network: GraphOnlyNetwork, tensor_shape: tuple[int, ...], has_layout: bool) -> list[Shape]:
    """Return each (C, H, W) that `network` accepts and that a tensor of `tensor_shape` might hold.

    A flat input accepts a flattened image. Unless the caller names the axes (`has_layout`), C is the shortest.
    """
    shape = network.graph.input.shape
    axis_sizes = [size for size in tensor_shape if size > 1]
    if sizes := network.io_config.input_sizes:
        heights = [height for height in sizes.heights if height in (1, *axis_sizes)]
        widths = [width for width in sizes.widths if width in (1, *axis_sizes)]
        return [(shape[0], height, width) for height in heights for width in widths]
    if shape[1:] != (1, 1) or len(axis_sizes) > MAX_AXES:
        return [shape]
    image_shapes = {
        (channels, height, width)
        for channels, height, width in itertools.permutations([1, *axis_sizes], 3)
        if math.prod((channels, height, width)) == shape[0]
        and min(height, width) >= (2 if has_layout else max(2, channels))
    }
    return [shape, *sorted(image_shapes)]


def match_sensor(network: GraphOnlyNetwork, sensor: Size | None, path: Path) -> GraphOnlyNetwork:
    """Return `network` with the input size for the recording at `path`, whose `sensor` is None if it is not stated."""
    sizes = network.io_config.input_sizes
    if sizes is None:
        return network
    if sensor is None:  # the largest size contains every pixel of the smaller ones, at the same position
        return network.resize_input(max(sizes.heights), max(sizes.widths))
    if not sizes.contains_size(sensor.height, sensor.width):
        raise InputError(
            f"{path} must be resized from {sensor}, but {network.provenance.name} has no input block and accepts "
            f"{sizes}; give the size that it was trained on with --input-size WxH"
        )
    return network.resize_input(sensor.height, sensor.width)
