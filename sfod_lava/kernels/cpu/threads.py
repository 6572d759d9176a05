"""Threads, and the atomic counters with which compiled code distributes one window's tasks among them."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sfod_lava.kernels.cpu.jit import inlined
from sfod_lava.kernels.cpu.lanes import get_element_pointer

MAX_SPINS = 400_000  # a few tenths of a millisecond


def run_in_threads(function: Callable[[int], None], thread_count: int) -> None:
    """Call `function(0)` to `function(thread_count - 1)` concurrently.

    The threads are created for each call, because a forked process inherits a pool without its threads.
    """
    if thread_count == 1:
        function(0)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        futures = [pool.submit(function, index) for index in range(1, thread_count)]
        function(0)
        for future in futures:
            future.result()


@inlined
def compute_thread_range(item_count: int, thread_index: int, thread_count: int) -> tuple[int, int]:
    """Return the start and stop of one thread's equal part of `item_count` items."""
    return item_count * thread_index // thread_count, item_count * (thread_index + 1) // thread_count


@intrinsic
def increment_counter(typing: Any, counters: Any, index: Any) -> Any:
    """Atomically add 1 to the int64 `counters[index]`, and return its previous value."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = get_element_pointer(context, builder, counters, values[0], values[1], ir.IntType(64))
        return builder.atomic_rmw("add", pointer, ir.IntType(64)(1), "acq_rel")

    return types.int64(counters, types.intp), generate_code


@intrinsic
def _load_counter(typing: Any, counters: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(
            get_element_pointer(context, builder, counters, values[0], values[1], ir.IntType(64)), "acquire", 8
        )

    return types.int64(counters, types.intp), generate_code


@intrinsic
def _wait_microseconds(typing: Any, microseconds: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        signature = ir.FunctionType(ir.IntType(32), [ir.IntType(32)])
        builder.call(cgutils.get_or_insert_function(builder.module, signature, "usleep"), values)

    return types.void(types.int32), generate_code


@inlined
def wait_for_counter(counters: Any, index: int, value: int) -> None:
    """Wait until `counters[index] >= value`.

    Spin at first. A long wait means that the other thread is not scheduled, so sleep to release this core.
    """
    spin_count = 0
    while _load_counter(counters, index) < value:
        spin_count += 1
        if spin_count > MAX_SPINS:
            _wait_microseconds(20)
