"""The rule that divides any layer into tiles, one for each core."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from sfod_lava.compiler.hardware import Limits

WEIGHT_BITS = 8  # a graph's weights are the even numbers from -256 to 254


class Tiling(NamedTuple):
    tile: tuple[int, int, int]  # (C, H, W)
    cores: int
    synapse_bytes: int  # summed over the cores
    fits_memory: bool  # whether at least one neuron's synapses fit a core


class ReceptiveField(NamedTuple):
    """The inputs of one neuron. The default is that of a relay, which reads the one neuron that it repeats."""

    fan_in: int = 1
    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    is_grouped: bool = True  # if not, all channels of a tile read the same inputs
    is_convolution: bool = False

    def count_inputs(self, channels: Any, height: Any, width: Any) -> Any:
        """Return the number of distinct inputs of tiles with these dimensions, which broadcast as arrays."""
        extents = [(size - 1) * self.stride[axis] + self.kernel[axis] for axis, size in enumerate((height, width))]
        return self.fan_in * math.prod(extents) // math.prod(self.kernel) * (channels if self.is_grouped else 1)


@functools.lru_cache(maxsize=4096)  # dense blocks repeat a few shapes
def find_best_tiling(shape: tuple[int, int, int], field: ReceptiveField, limits: Limits) -> Tiling:
    """Return the tiling of a (C, H, W) layer with the fewest cores, within a core's neurons, inputs and memory.

    As in Intel's compiler, channels and rows are divided by repeated halving, and a tile's width is a power of two.
    """
    channels, height, width = shape
    is_kernel_shared = field.is_convolution and limits.shares_kernels
    bits_per_synapse = (
        WEIGHT_BITS if is_kernel_shared else limits.listed_synapse_bits or limits.weight_bits or WEIGHT_BITS
    )
    # A core stores one weight set for each channel if kernels are shared, and otherwise one for each neuron.
    bits_per_set = field.fan_in * bits_per_synapse
    memory_bytes = limits.synapse_bytes_per_core
    max_sets = 8 * memory_bytes // bits_per_set if memory_bytes and bits_per_set else math.inf
    max_neurons = int(max(1, limits.neurons_per_core if is_kernel_shared else min(max_sets, limits.neurons_per_core)))

    widths = [1 << power for power in range((width - 1).bit_length() + 1)]
    candidates: Any = np.ix_(_list_halvings(channels), _list_halvings(height), widths)
    is_valid = (math.prod(candidates) <= max_neurons) & (candidates[0] <= max(1, max_sets))
    if limits.inputs_per_core:
        is_valid &= field.count_inputs(*candidates) <= max(field.fan_in, limits.inputs_per_core)
    tile_counts = math.prod(-(-size // tile_size) for size, tile_size in zip(shape, candidates, strict=True))
    core_counts = np.where(is_valid, tile_counts, np.inf)

    best_index = np.unravel_index(core_counts.argmin(), core_counts.shape)
    core_count = int(core_counts[best_index])
    tile_channels, tile_height, tile_width = (
        int(sizes.flat[index]) for sizes, index in zip(candidates, best_index, strict=True)
    )
    set_count = core_count * tile_channels if is_kernel_shared else math.prod(shape)
    synapse_bytes = -(-set_count * bits_per_set // 8)
    return Tiling((tile_channels, tile_height, tile_width), core_count, synapse_bytes, fits_memory=max_sets >= 1)


def _list_halvings(size: int) -> list[int]:
    """Return `size` divided by each power of two and rounded up, in ascending order from 1."""
    return [-(-size >> shift) for shift in range((size - 1).bit_length(), -1, -1)]
