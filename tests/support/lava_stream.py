"""Stream windows through a network inside Lava's runtime."""

import multiprocessing
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from sfod_lava.engines.engine import concatenate_windows, count_active_and_idle
from sfod_lava.engines.modulation import UNMODULATED, Modulation
from sfod_lava.graph.fanout import Activity, Fanout
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import Array
from sfod_lava.runtime.config import run_config
from sfod_lava.runtime.ports import output_spikes, to_port_order
from sfod_lava.runtime.processes.io import GradedSource, Sink, Source
from sfod_lava.runtime.processes.spiking_network import SpikingNetwork
from sfod_lava.runtime.recording import check_stock_limits, record_network
from sfod_lava.runtime.shared import allocate_shared_array
from sfod_lava.runtime.supervisor import POLL_SECONDS, launch_run


class SharedQueue:
    """A bounded queue of arrays of one shape, from one writer to one reader. A killed peer cannot corrupt it."""

    SLOT_COUNT = 3

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self._slots = allocate_shared_array((self.SLOT_COUNT, *shape), dtype)
        context = multiprocessing.get_context("fork")
        self._free_slots = context.Semaphore(self.SLOT_COUNT)
        self._filled_slots = context.Semaphore(0)
        self._item_index = 0  # the writer and the reader each count in their own fork

    def reserve_slot(self, timeout_seconds: float | None = None) -> bool:
        """Wait for a free slot; return False on timeout. The writer may then fill `slot` and call `publish_slot`."""
        return self._free_slots.acquire(timeout=timeout_seconds)

    @property
    def slot(self) -> Array:
        return self._slots[self._item_index % self.SLOT_COUNT]

    def publish_slot(self) -> None:
        self._item_index += 1
        self._filled_slots.release()

    def put_item(self, item: Array) -> None:
        self.reserve_slot()
        self.slot[:] = item
        self.publish_slot()

    def pop_item(self, timeout_seconds: float | None = None) -> Array | None:
        """Remove and return the next item, or return None if none arrives within `timeout_seconds`."""
        if not self._filled_slots.acquire(timeout=timeout_seconds):
            return None
        item = self.slot.copy()
        self._item_index += 1
        self._free_slots.release()
        return item


@dataclass(frozen=True)
class WindowResult:
    spikes: dict[str, Array]  # (steps, C, H, W) for each output
    activity: Array  # `Activity` stacked as (3, 2, producers)


def run_stream(
    graph: Graph,
    windows: Sequence[Array],
    backend: str,
    full_period: bool,
    on_start: Callable[[], None] = lambda: None,
    modulation: Modulation = UNMODULATED,
) -> Generator[WindowResult, None, None]:
    """Yield one result for each (steps, C, H, W) window, from a Lava run on `backend`.

    The fused back ends index `windows` lazily, and call `on_start` before the first, while the workers start.
    `full_period` and `modulation` are as for `SpikingNetwork`.
    """
    run_config(backend)  # rejects an unavailable back end before the caller writes any output
    if backend == "stock":
        check_stock_limits(graph, len(windows) * graph.cycle)
        return _run_stock_stream(graph, windows, modulation)
    return _run_fused_stream(graph, windows, backend, full_period, on_start, modulation)


def record_stock_windows(
    graph: Graph, windows: Array, modulation: Modulation = UNMODULATED
) -> Iterator[tuple[dict[str, Array], Activity]]:
    """Run `windows` on stock Lava. For each, yield every producer's (1, cycle, C, H, W) spikes and the counts."""
    spikes = concatenate_windows(graph, windows)[0]
    recorded = {graph.input.name: spikes, **record_network(graph, spikes, modulation)}
    fanout = Fanout(graph)
    for start in range(0, len(spikes), graph.cycle):
        window_spikes = {name: layer[None, start : start + graph.cycle] for name, layer in recorded.items()}
        yield window_spikes, Activity.unpack_counts(count_active_and_idle(fanout, window_spikes))


def _run_stock_stream(
    graph: Graph, windows: Sequence[Array], modulation: Modulation
) -> Generator[WindowResult, None, None]:
    for window_spikes, activity in record_stock_windows(graph, np.stack(list(windows)), modulation):
        yield WindowResult(
            {name: window_spikes[name][0, : graph.steps] for name in graph.outputs}, np.array(activity)[:, 0]
        )


def _run_fused_stream(
    graph: Graph,
    windows: Sequence[Array],
    backend: str,
    full_period: bool,
    on_start: Callable[[], None],
    modulation: Modulation,
) -> Generator[WindowResult, None, None]:
    window_count = len(windows)
    activity_queue = SharedQueue((3, 2, len(graph.producers)), np.int64)
    network = SpikingNetwork(graph, full_period, activity_queue.put_item, modulation)
    input_queue = SharedQueue((graph.steps, *graph.input.shape), np.int32 if graph.input.graded else np.uint8)
    output_queue = SharedQueue((graph.steps, *network.out.shape), graph.get_spike_dtype(graph.outputs[0]))
    current_window: Array | None = None

    def get_input_frame(step: int) -> Array | None:
        nonlocal current_window
        window, position = divmod(step, graph.cycle)
        if position == 0:
            current_window = input_queue.pop_item() if window < window_count else None
        return (
            to_port_order(current_window[position]) if current_window is not None and position < graph.steps else None
        )

    def store_output_frame(step: int, frame: Array) -> None:
        window, position = divmod(step - network.latency, graph.cycle)
        if window < 0:
            return
        if position == 0:
            output_queue.reserve_slot()
        if position < graph.steps:
            output_queue.slot[position] = frame
        if position == graph.cycle - 1:
            output_queue.publish_slot()

    source_type = GradedSource if graph.input.graded else Source
    source_type(network.inp.shape, get_input_frame).out.connect(network.inp)
    Sink(network.out, store_output_frame)
    with launch_run(network, window_count * graph.cycle + network.latency, backend) as monitor:
        on_start()
        sent_count = 0
        received_count = 0
        while received_count < window_count:
            if sent_count < window_count and input_queue.reserve_slot(0):
                input_queue.slot[:] = windows[sent_count]
                input_queue.publish_slot()
                sent_count += 1
            elif (frames := output_queue.pop_item(POLL_SECONDS / 5)) is None:
                monitor.check_workers()
            else:
                received_count += 1
                yield WindowResult(output_spikes(graph, frames), np.asarray(activity_queue.pop_item()))
