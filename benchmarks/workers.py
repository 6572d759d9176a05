"""One process for each case and contestant, so that peak memory is its own and a failure affects no other."""

import contextlib
import fcntl
import multiprocessing
import resource
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cases import STOCK_LAVA, Case, Contestant, Variant

SPAWN = multiprocessing.get_context("spawn")
MIN_TURN_SECONDS = {"cpu": 0.5, "gpu": 0.15}
UNTIMED_GPU_STEPS = 3  # the first captures the CUDA graph


class Measurement(NamedTuple):
    seconds: float  # the median step of one turn
    peak_bytes: int | None
    note: str


class WorkerError(Exception):
    """A contestant raised an exception, exited or timed out."""


@contextlib.contextmanager
def acquire_lock(path: Path | None) -> Iterator[None]:
    """Wait for an exclusive flock on `path`, as the `flock` command takes. None locks nothing."""
    with contextlib.ExitStack() as stack:
        if path:
            fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX)
        yield


class Worker:
    """Runs `contestant` on the files of `case` in `directory`. Once it has failed, every call raises that error."""

    def __init__(self, case: Case, contestant: Contestant, directory: Path) -> None:
        self.case = case
        self.name = str(contestant)
        self.warmup_seconds: float | None = None
        self._error: WorkerError | None = None
        self._connection, self._child_connection = SPAWN.Pipe()
        self._process = SPAWN.Process(
            target=_serve_requests, args=(self._child_connection, case, contestant, directory)
        )

    def start_process(self) -> None:
        """Begin compiling and warming up, unless that has already begun."""
        if self._process.pid is None:
            self._process.start()
            self._child_connection.close()

    def poll_warmup(self, timeout: float) -> None:
        """Wait at most `timeout` seconds for the warm-up to finish or fail."""
        self._connection.poll(max(timeout, 0))

    def wait_until_ready(self, timeout: float) -> None:
        """Raise WorkerError, and stop the process, unless the warm-up finishes within `timeout` seconds."""
        self.start_process()
        if self.warmup_seconds is None:
            self.warmup_seconds = self._receive_reply(timeout)

    def measure_step(self, timeout: float) -> Measurement:
        """Time one turn, waiting at most `timeout` seconds for the warm-up and as long for the turn."""
        self.wait_until_ready(timeout)
        with contextlib.suppress(ConnectionError):  # _receive_reply reports the exit status
            self._connection.send(None)
        return self._receive_reply(timeout)

    def stop_process(self) -> None:
        if self._process.pid is not None:
            self._process.kill()
            self._process.join()

    def _receive_reply(self, timeout: float):
        if not self._error:
            try:
                reply = self._connection.recv() if self._connection.poll(timeout) else WorkerError("timed out")
            except (EOFError, ConnectionError):
                self._process.join()
                reply = WorkerError(f"exited with status {self._process.exitcode}")
            if not isinstance(reply, WorkerError):
                return reply
            self._error = reply
            self.stop_process()
        raise self._error


def _serve_requests(connection: Connection, case: Case, contestant: Contestant, directory: Path) -> None:
    """Send the warm-up's duration, then answer each message with a Measurement."""
    try:
        started = time.perf_counter()
        measure = _prepare_measurement(case, contestant, directory)
        warmup_seconds = time.perf_counter() - started
        print(f"ready after {warmup_seconds:.0f} s: {case} {contestant}", file=sys.stderr, flush=True)
        connection.send(warmup_seconds)
        while True:
            connection.recv()
            connection.send(measure())
    except Exception as error:
        print(f"failed: {case} {contestant}\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        connection.send(WorkerError(traceback.format_exception_only(error)[0].splitlines()[0]))


def _prepare_measurement(case: Case, contestant: Contestant, directory: Path) -> Callable[[], Measurement]:
    from workloads import NETWORK_FILE, WINDOWS_FILE, create_timed_step

    if contestant == STOCK_LAVA:
        from peers import estimate_stock_lava_seconds

        from sfod_lava import netx

        graph = netx.load(directory / NETWORK_FILE).graph
        window_count = len(np.load(directory / WINDOWS_FILE))
        note = "extrapolated from its convolutions alone, one after another"
        return lambda: Measurement(estimate_stock_lava_seconds(graph) * window_count, None, note)

    if case.device == "cpu":
        workload = create_timed_step(case, contestant, directory)

        def measure_on_cpu() -> Measurement:
            seconds = _measure_step_seconds(workload.run_step, MIN_TURN_SECONDS["cpu"])
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            return Measurement(seconds, peak, workload.describe())

        return measure_on_cpu

    import torch

    # The GPU's memory cannot hold every contestant's activations at once. So eager peers warm up one at a time,
    # each process then frees its cache, and a graph is captured only when its turn comes.
    is_eager_peer = isinstance(contestant, Variant) and not contestant.compiled
    with acquire_lock(directory / "warmup.lock" if is_eager_peer else None):
        workload = create_timed_step(case, contestant, directory)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()

    def run_synchronised_step() -> None:
        workload.run_step()
        torch.cuda.synchronize()

    def measure_on_gpu() -> Measurement:
        for _ in range(UNTIMED_GPU_STEPS):
            run_synchronised_step()
        seconds = _measure_step_seconds(run_synchronised_step, MIN_TURN_SECONDS["gpu"])
        return Measurement(seconds, torch.cuda.max_memory_allocated(), workload.describe())

    return measure_on_gpu


def _measure_step_seconds(run_step: Callable[[], object], min_seconds: float) -> float:
    durations: list[float] = []
    while sum(durations) < min_seconds:
        started = time.perf_counter()
        run_step()
        durations.append(time.perf_counter() - started)
    return statistics.median(durations)
