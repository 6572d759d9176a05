"""Numba decorators for the kernels, and the key of their disk cache."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit

from sfod_lava.graph import fanout, nodes
from sfod_lava.kernels import dynamics, plan

# Every module whose functions or constants are compiled into a kernel.
_SOURCES = (
    *sorted(Path(__file__).parent.glob("*.py")),
    *(Path(str(module.__file__)) for module in (fanout, nodes, dynamics, plan)),
)
_REVISION = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))


def create_cached_jit(**options: bool) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that compiles a function with Numba and caches the result on disk.

    Numba invalidates its cache only when a function's own file changes, so the cache key also includes a checksum of
    the modules that the kernels call.
    """

    def compile_function(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{_REVISION:08x}"
        return njit(cache=True, nogil=True, error_model="numpy", **options)(function)

    return compile_function


parallel = create_cached_jit(parallel=True)
# Numba's runtime is disabled, because threads would contend for the reference counts of shared arrays.
kernel = create_cached_jit(_nrt=False)
inlined = njit(forceinline=True, error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)
