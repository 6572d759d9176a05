"""Convolution geometry: output shapes, weight layouts, and the input position that each kernel tap reads."""

import math
from dataclasses import replace

import numpy as np

from sfod_lava.graph.limits import MAX_WEIGHTS, check_limit
from sfod_lava.graph.nodes import Array, Conv, ConvTranspose, Dense, Pair, Shape, Synapse

NO_TAP = np.iinfo(np.int32).min


def compute_output_shape(synapse: Synapse, source: Shape) -> Shape:
    """Return the (C, H, W) output shape of `synapse` for an input of shape `source`, before any cropping."""
    channels = synapse.weight.shape[0]
    if isinstance(synapse, Dense):
        return (channels, 1, 1)
    sizes = []
    for axis in (0, 1):
        size = source[1 + axis]
        kernel = synapse.weight.shape[2 + axis]
        stride = synapse.stride[axis]
        padding = synapse.padding[axis]
        if isinstance(synapse, Conv):
            sizes.append((size + 2 * padding - synapse.dilation[axis] * (kernel - 1) - 1) // stride + 1)
        else:
            sizes.append((size - 1) * stride - 2 * padding + kernel)
    return (channels, sizes[0], sizes[1])


def convert_to_convolution(synapse: Synapse, source: Shape) -> Conv | ConvTranspose:
    """Return `synapse` as a convolution. A dense one's forward weights become a kernel of the shape `source`."""
    if isinstance(synapse, Dense):
        return Conv(synapse.weight.reshape(-1, *source))
    return synapse


def create_adjoint(synapse: Conv | ConvTranspose) -> Conv | ConvTranspose:
    """Return the geometry, with a one-channel weight, that propagates gradients back through an undilated `synapse`."""
    synapse_type = ConvTranspose if isinstance(synapse, Conv) else Conv
    return synapse_type(synapse.weight[:1, :1], synapse.stride, synapse.padding)


def get_ungrouped_weight(synapse: Conv | ConvTranspose) -> Array:
    """Return the (out, in, height, width) weight of `synapse`, with zeros between its groups."""
    return expand_groups(synapse.weight, synapse.groups)


def expand_groups(weight: Array, groups: int) -> Array:
    """Return an (out, in / groups, ...) `weight` as a block-diagonal (out, in, ...) weight."""
    if groups == 1:
        return weight
    (output_count, inputs_per_group, *kernel) = weight.shape
    group_indices = np.arange(groups)
    block_diagonal = np.zeros((groups, output_count // groups, groups, inputs_per_group, *kernel), weight.dtype)
    block_diagonal[group_indices, :, group_indices] = weight.reshape(groups, -1, inputs_per_group, *kernel)
    return block_diagonal.reshape(output_count, -1, *kernel)


def swap_channel_axes(weight: Array, groups: int) -> Array:
    """Convert a transposed convolution's `weight` between the layouts of `ConvTranspose` and torch, either way."""
    grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    return grouped.reshape(-1, *grouped.shape[2:])


def expand_dilation(weight: Array, dilation: Pair) -> Array:
    """Return the kernel that equals `weight` under `dilation`, with zeros between its taps."""
    kernel_size = [(size - 1) * step + 1 for size, step in zip(weight.shape[2:], dilation, strict=True)]
    shape = (*weight.shape[:2], *kernel_size)
    check_limit("a dilated kernel's weights", math.prod(shape), max(weight.size, MAX_WEIGHTS // 16))
    expanded = np.zeros(shape, weight.dtype)
    expanded[:, :, :: dilation[0], :: dilation[1]] = weight
    return expanded


def pad_far_edges(synapse: Conv, extra: Pair) -> Conv:
    """Return `synapse` with `extra` rows and columns of zero padding below and to the right of its input.

    Lava pads both edges equally, so the kernel gains zero taps that skip the padding above and to the left.
    """
    if not any(extra):
        return synapse
    weight = np.pad(expand_dilation(synapse.weight, synapse.dilation), [(0, 0), (0, 0), (extra[0], 0), (extra[1], 0)])
    padding = (synapse.padding[0] + extra[0], synapse.padding[1] + extra[1])
    return replace(synapse, weight=weight, padding=padding, dilation=(1, 1))


def pad_to_size(synapse: Conv, input_size: Pair, output_size: Pair) -> Conv:
    """Return `synapse` with the least far-edge padding that makes its output as large as `output_size`."""
    missing = []
    for axis in (0, 1):
        last_position = int(compute_tap_positions(synapse, axis, output_size[axis]).max())
        missing.append(max(0, last_position + 1 - synapse.padding[axis] - input_size[axis]))
    return pad_far_edges(synapse, (missing[0], missing[1]))


def compute_tap_positions(synapse: Conv | ConvTranspose, axis: int, output_size: int) -> Array:
    """Return the (output_size, taps) input positions that are read along `axis`, 0 for y or 1 for x.

    A position may lie outside the input, in the padding. It is NO_TAP where a transposed kernel skips an output.
    """
    position, tap = np.ogrid[:output_size, : synapse.weight.shape[2 + axis]]
    stride = synapse.stride[axis]
    padding = synapse.padding[axis]
    if isinstance(synapse, Conv):
        return position * stride - padding + tap * synapse.dilation[axis]
    input_position, remainder = np.divmod(position + padding - tap, stride)
    return np.where(remainder == 0, input_position, NO_TAP)


def compute_tap_mask(synapse: Conv | ConvTranspose, axis: int, input_size: int, output_size: int) -> Array:
    """Return an (input_size, taps) mask of the taps through which each position of `axis` drives a neuron."""
    positions = compute_tap_positions(synapse, axis, output_size)
    is_inside = (positions >= 0) & (positions < input_size)
    is_used = np.zeros((input_size, positions.shape[1]), bool)
    is_used[positions[is_inside], np.nonzero(is_inside)[1]] = True
    return is_used
