"""Choose each layer's tile by timing the candidates, once for each GPU model and layer shape."""

import itertools
import json
import math
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import torch
import triton
from triton.runtime.errors import OutOfResources

from sfod_lava.files import write_atomically
from sfod_lava.files.digest import compute_digest
from sfod_lava.kernels.gpu.tiles import Tile

MIN_TUNED_MACS = 10**10  # for a batch; for a smaller one, compiling every candidate tile costs more than it saves
LAUNCHES_PER_TIMING = 4
TIMING_COUNT = 2


class TileLaunch(Protocol):
    """A kernel bound to its tensors."""

    def __call__(self, tile: Tile, compile_only: bool = False) -> None: ...


def select_fastest_tiles(name: str, launches: Mapping[str, TileLaunch], candidates: Sequence[Tile]) -> dict[str, Tile]:
    """Return the fastest of `candidates` for each of `launches`, which are of one kernel and keyed by shape.

    The choices are cached in Triton's cache directory under `name`. Timing overwrites or adds to the launches' outputs.
    """
    key = compute_digest(torch.cuda.get_device_name(), triton.__version__, name, candidates)
    path = Path(triton.knobs.cache.dir) / f"sfod-lava-tiles-{key}.json"
    choices: dict[str, int] = json.loads(path.read_text()) if path.exists() else {}
    if untuned_shapes := [shape for shape in launches if shape not in choices]:
        _compile_in_parallel(launches[untuned_shapes[0]], candidates)
        with torch.cuda.stream(_create_capture_stream()):
            for shape in untuned_shapes:
                times = [_measure_tile(launches[shape], tile) for tile in candidates]
                choices[shape] = times.index(min(times))
        torch.cuda.synchronize()
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(choices))
    return {shape: candidates[choices[shape]] for shape in launches}


def _create_capture_stream() -> torch.cuda.Stream:
    """Return a stream that waits for the current one. The default stream cannot be captured in a CUDA graph."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return stream


def _compile_in_parallel(launch: TileLaunch, candidates: Sequence[Tile]) -> None:
    """Compile the kernel of `launch` for each tile in `candidates`. All shapes use the same compiled kernels."""
    with ThreadPoolExecutor(os.cpu_count()) as executor, triton.AsyncCompileMode(executor):
        for tile in candidates:
            launch(tile, compile_only=True)


def _measure_tile(launch: TileLaunch, tile: Tile) -> float:
    """Return the milliseconds of LAUNCHES_PER_TIMING launches, or infinity if `tile` does not fit the device.

    They run inside a CUDA graph, because most layers take less time than a launch from Python.
    """
    try:
        launch(tile)
    except OutOfResources:
        return math.inf
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    for _ in range(LAUNCHES_PER_TIMING):
        launch(tile)
    graph.capture_end()
    graph.replay()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(TIMING_COUNT + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in itertools.pairwise(events))
