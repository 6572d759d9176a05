"""Linear maps as convolutions: composition, summation, grouping, and zero insertion with standard NIR nodes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sfod_lava.errors import GraphError
from sfod_lava.graph import Conv
from sfod_lava.graph.geometry import compute_output_shape
from sfod_lava.graph.nodes import Array, Pair, Shape


class LinearMap(NamedTuple):
    """An ungrouped, undilated floating-point convolution. A dense map has a kernel as large as its input."""

    weight: Array
    bias: Array
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)

    @staticmethod
    def create_depthwise(channels: int, kernel: Array, stride: Pair = (1, 1), padding: Pair = (0, 0)) -> "LinearMap":
        """Return the map that applies `kernel` to each of `channels` channels separately."""
        return LinearMap(np.eye(channels)[:, :, None, None] * kernel, np.zeros(channels), stride, padding)

    def get_output_shape(self, source: Shape) -> Shape:
        """Return the (C, H, W) shape of the output for an input of shape `source`."""
        geometry = Conv(np.zeros((len(self.weight), 0, *self.weight.shape[2:])), self.stride, self.padding)
        return compute_output_shape(geometry, source)


def compose_maps(first: LinearMap, second: LinearMap, source: Shape) -> LinearMap:
    """Return the map that applies `first` and then `second` to an input of shape `source`."""
    stride_y, stride_x = first.stride
    height, width = first.weight.shape[2:]
    if any(second.padding):
        # Padding between the maps equals padding of the input only if `first` tiles the input and has no bias.
        is_divisible = source[1] % stride_y == 0 and source[2] % stride_x == 0
        is_tiling = (height, width) == first.stride and not any(first.padding) and is_divisible
        if first.bias.any() or not is_tiling:
            raise GraphError(
                f"a convolution with padding {second.padding} directly follows another linear node; "
                "insert neurons between them"
            )
    kernel_height = (second.weight.shape[2] - 1) * stride_y + height
    kernel_width = (second.weight.shape[3] - 1) * stride_x + width
    weight = np.zeros((len(second.weight), source[0], kernel_height, kernel_width))
    for y, x in np.ndindex(*second.weight.shape[2:]):
        top = y * stride_y
        left = x * stride_x
        weight[..., top : top + height, left : left + width] += np.tensordot(second.weight[..., y, x], first.weight, 1)
    padding = (first.padding[0] + second.padding[0] * stride_y, first.padding[1] + second.padding[1] * stride_x)
    stride = (stride_y * second.stride[0], stride_x * second.stride[1])
    return LinearMap(weight, second.bias + second.weight.sum((2, 3)) @ first.bias, stride, padding)


def convert_to_matrix(linear_map: LinearMap, source: Shape) -> Array:
    """Return the (outputs, C, H, W) dense weight of a map with one output pixel, for an input of shape `source`."""
    top, left = linear_map.padding
    _, height, width = source
    padded = np.pad(linear_map.weight, [(0, 0), (0, 0), (0, top + height), (0, left + width)])
    return padded[..., top : top + height, left : left + width]


def concatenate_maps(maps: Sequence[LinearMap]) -> LinearMap:
    """Return the sum of `maps`, as one map on the channel-wise concatenation of their inputs."""
    strides = {linear_map.stride for linear_map in maps}
    if len(strides) > 1:
        raise GraphError(f"its inputs have different strides, {sorted(strides)}; give each its own neurons")
    padding = np.max([linear_map.padding for linear_map in maps], axis=0)
    kernel_size = np.max([padding - linear_map.padding + linear_map.weight.shape[2:] for linear_map in maps], axis=0)
    weights = []
    for linear_map in maps:
        before = padding - linear_map.padding
        after = kernel_size - before - linear_map.weight.shape[2:]
        weights.append(np.pad(linear_map.weight, [(0, 0), (0, 0), *zip(before, after, strict=True)]))
    bias = np.sum([linear_map.bias for linear_map in maps], 0)
    return LinearMap(np.concatenate(weights, 1), bias, maps[0].stride, tuple(padding.tolist()))


def extract_groups(weight: Array, max_groups: int | None = None) -> tuple[Array, int]:
    """Return an ungrouped `weight` in grouped form and its group count, the largest that drops only zeros."""
    for groups in range(max_groups or math.gcd(*weight.shape[:2]), 1, -1):
        if weight.shape[0] % groups or weight.shape[1] % groups:
            continue
        diagonal = np.arange(groups)
        blocks = weight.reshape(groups, len(weight) // groups, groups, -1, *weight.shape[2:])[diagonal, :, diagonal]
        if np.count_nonzero(blocks) == np.count_nonzero(weight) > 0:
            return blocks.reshape(len(weight), -1, *weight.shape[2:]), groups
    return weight, 1


def build_zero_insertion(source: Shape, positions: Sequence[Array], size: Pair) -> list[Conv]:
    """Return four convolutions that scatter the rows and columns of an input into an output of zeros.

    NIR has no reshape, and its type check assumes square kernels. So for each axis, one convolution gathers the
    positions into channels, and the next scatters those channels to their new positions.

    Args:
        source: The (C, H, W) shape of the input.
        positions: The output index of each input row, and of each input column. One outside `size` is dropped.
        size: The (height, width) of the output.
    """
    channels, *input_size = source
    convs = []
    scatter_sizes = (size[0] + 1 - size[1] % 2, size[1])  # the last kernel removes a row if its size is even
    for axis, scatter_size in enumerate(scatter_sizes):
        position_count = input_size[axis]
        gather_size = position_count | 1
        indices = np.arange(position_count)
        gather_weight = np.zeros((position_count, 1, gather_size, gather_size))
        gather_weight[indices, 0, indices + gather_size - position_count, gather_size // 2] = 1
        margin = (scatter_size - axis) // 2
        retained = np.flatnonzero((positions[axis] >= 0) & (positions[axis] < size[axis]))
        scatter_weight = np.zeros((1, position_count, scatter_size, scatter_size))
        scatter_weight[0, retained, scatter_size - 1 - positions[axis][retained], margin] = 1
        for weight, stride, padding in (
            (gather_weight, (2, 1), (gather_size - position_count, gather_size // 2)),
            (scatter_weight, (1, 1), (scatter_size - 1, margin)),
        ):
            tiled = np.tile(weight.swapaxes(2, 3) if axis else weight, (channels, 1, 1, 1))
            convs.append(
                Conv(tiled, (stride[axis], stride[1 - axis]), (padding[axis], padding[1 - axis]), groups=channels)
            )
        input_size[1] += 1 - scatter_size % 2  # an even kernel for the rows appends a column of zeros
    return convs


def match_zero_insertion(source: Shape, convs: Sequence[Conv]) -> tuple[list[Array], Pair] | None:
    """Return the `positions` and `size` for which `build_zero_insertion` gives `convs`, or None if there are none."""
    scatter_sizes = [convs[1].weight.shape[2], convs[3].weight.shape[2]]
    positions = []
    for axis, scatter_weight in enumerate((convs[1].weight, convs[3].weight.swapaxes(2, 3))):
        taps = scatter_weight[0].any(2)
        positions.append(np.where(taps.any(1), scatter_sizes[axis] - 1 - taps.argmax(1), -1)[: source[1 + axis]])
    size = (scatter_sizes[0] - 1 + scatter_sizes[1] % 2, scatter_sizes[1])
    if tuple(map(len, positions)) != source[1:] or min(size) < 1:
        return None
    for expected, actual in zip(build_zero_insertion(source, positions, size), convs, strict=True):
        has_same_geometry = (expected.stride, expected.padding) == (actual.stride, actual.padding)
        if not (has_same_geometry and np.array_equal(expected.weight, actual.weight)):
            return None
    return positions, size
