"""Supervise a Lava run. By itself Lava hangs when a worker fails, and its workers outlive a killed parent."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import connection, util
from typing import Any

from lava.magma.core.process.process import LogConfig, ProcessServer
from lava.magma.core.process.variable import VarServer
from lava.magma.core.run_conditions import RunSteps
from lava.magma.runtime.mgmt_token_enums import MGMT_RESPONSE, enum_equal

from sfod_lava.errors import RunError
from sfod_lava.runtime.config import run_config
from sfod_lava.runtime.launch import create_runtime

POLL_SECONDS = 0.01
TRACEBACK_TIMEOUT_SECONDS = 1.0  # a worker's traceback arrives shortly after its failure is detected


class RuntimeMonitor:
    """A handle on a Lava runtime that has started."""

    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime
        self._workers = runtime._messaging_infrastructure.actors

    def check_workers(self, timeout_seconds: float = 0) -> None:
        """Raise RunError if a worker fails within `timeout_seconds`. A healthy worker neither reports nor exits."""
        handles = [handle for worker in self._workers for handle in (worker.sentinel, worker._pconn)]
        if connection.wait(handles, timeout_seconds):
            raise RunError(self._describe_failure())

    def wait_until_done(self) -> None:
        """Block until all steps are done. Raise RunError if a worker fails."""
        ports = self._runtime.service_to_runtime
        while not all(port.probe() and enum_equal(port.peek(), MGMT_RESPONSE.DONE) for port in ports):
            self.check_workers(POLL_SECONDS)
        self._runtime.wait()

    def _describe_failure(self) -> str:
        deadline = time.monotonic() + TRACEBACK_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            for worker in self._workers:
                if worker.exception:
                    error, traceback = worker.exception
                    logging.getLogger(__name__).debug(traceback)
                    return f"a Lava process raised {type(error).__name__}: {error}"
                if (worker.exitcode or 0) < 0:
                    signal_name = signal.Signals(-worker.exitcode).name
                    return f"Lava worker {worker.pid} was terminated by {signal_name}; check available memory"
            time.sleep(POLL_SECONDS)
        return "a Lava process exited before the end of the run without reporting an error"


@contextmanager
def launch_run(process: Any, steps: int, backend: str = "cpu") -> Iterator[RuntimeMonitor]:
    """Run the process graph of `process` for `steps` steps, concurrently with the `with` block.

    Leaving the block waits for the last step. No worker outlives it, even after an exception.
    """
    run_settings = run_config(backend)
    existing_children = set(multiprocessing.active_children())
    try:
        _create_runtime(process, run_settings)
        run = RuntimeMonitor(process.runtime)
        process.runtime.start(RunSteps(steps, blocking=False))
        yield run
        run.wait_until_done()
        process.stop()
    except BaseException:
        _abort_runtime(process.runtime, existing_children)
        raise
    finally:
        _release_runtime(process.runtime)


def run_to_end(process: Any, steps: int, backend: str = "cpu") -> None:
    """Run the process graph of `process` for `steps` steps, and block until it has stopped."""
    with launch_run(process, steps, backend):
        pass


def _create_runtime(process: Any, run_settings: Any) -> None:
    # The hook stays registered only while its first argument exists, so it applies to no fork after this call.
    scope = threading.Event()
    util.register_after_fork(scope, _bind_to_parent)
    try:
        create_runtime(process, run_settings)
    except Exception as error:
        if not hasattr(error, "trace"):  # Lava adds this attribute to the exceptions of workers
            raise
        raise RunError(f"a Lava process raised {type(error).__name__} during startup: {error}") from error
    finally:
        del scope


def _bind_to_parent(_: object) -> None:
    """Make a newly forked worker ignore SIGINT, which the parent handles, and exit when the parent does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def wait_for_parent_exit() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_for_parent_exit, daemon=True).start()


def _abort_runtime(runtime: Any, existing_children: set[Any]) -> None:
    infrastructure = getattr(runtime, "_messaging_infrastructure", None)
    if infrastructure:
        for worker in set(infrastructure.actors).intersection(multiprocessing.active_children()):
            worker.kill()
        runtime._is_started = runtime._is_running = False  # otherwise `stop` would wait for the killed workers
        runtime.join()
        runtime.stop()
    for child in set(multiprocessing.active_children()) - existing_children:
        child.kill()


def _release_runtime(runtime: Any) -> None:
    """Unregister a finished run. Lava retains every process, with its weights and log handler, until exit."""
    if runtime is None:
        return
    finished = set(runtime._executable.process_list)
    server = ProcessServer()
    server.processes[:] = [process for process in server.processes if process not in finished]
    VarServer().vars[:] = [variable for variable in VarServer().vars if variable.process not in finished]
    logging.getLogger("lava.magma.compiler.compiler").handlers.clear()
    root = logging.getLogger()
    for handler in root.handlers[:]:
        if handler.formatter and handler.formatter._fmt == LogConfig().format:
            root.removeHandler(handler)
