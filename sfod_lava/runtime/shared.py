"""Memory that Lava's forked workers share with the parent."""

import mmap

import numpy as np
from numpy.typing import DTypeLike

from sfod_lava.graph.nodes import Array


def allocate_shared_array(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return an array of zeros that processes forked after this call can read and write."""
    return np.ndarray(shape, dtype, buffer=mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize))
