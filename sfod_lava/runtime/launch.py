"""Start Lava's runtime so that it leaks no shared memory and cannot hang during startup."""

import mmap
import multiprocessing
import os
import resource
from multiprocessing import connection
from types import SimpleNamespace
from typing import Any

from lava.magma.core.process.message_interface_enum import ActorType
from lava.magma.runtime.message_infrastructure.multiprocessing import MultiProcessing
from lava.magma.runtime.runtime import Runtime

from sfod_lava.errors import InputError, RunError

CHANNEL_SLOTS = 4  # processes run in lockstep, and Lava's default of 64 would take gigabytes
FILES_PER_PROCESS = 6  # two pipes and a queue
EXTRA_FILES = 32


class _AnonymousMemoryManager:
    """Anonymous shared memory for channels, which forks inherit. Lava's named files in /dev/shm leak on SIGKILL."""

    def __init__(self) -> None:
        self._maps: list[mmap.mmap] = []

    def create_shared_memory(self, size: int) -> Any:
        self._maps.append(mmap.mmap(-1, size))
        return SimpleNamespace(buf=memoryview(self._maps[-1]))

    def shutdown(self) -> None:
        """Release the pages now. The maps are in reference cycles, so they would last until garbage collection."""
        while self._maps:
            self._maps.pop().madvise(getattr(mmap, "MADV_REMOVE", mmap.MADV_DONTNEED))


class _Runtime(Runtime):
    def _build_message_infrastructure(self) -> None:
        self._messaging_infrastructure = MultiProcessing()
        self._messaging_infrastructure._smm = _AnonymousMemoryManager()

    def _start_ports(self) -> None:
        """Start the ports and wait for every worker's startup message. Lava would wait forever for a killed worker."""
        super()._start_ports()
        workers = self._messaging_infrastructure.actors
        pending_readers = {queue._reader for queue in self.exception_q}
        workers_by_sentinel = {worker.sentinel: worker for worker in workers}
        while pending_readers:
            for ready in connection.wait([*pending_readers, *workers_by_sentinel]):
                pending_readers.discard(ready)
                if worker := workers_by_sentinel.pop(ready, None):
                    multiprocessing.Process.join(worker)
                    if worker.exitcode:
                        raise RunError(
                            f"Lava worker {worker.pid} exited with code {worker.exitcode} during startup; "
                            "check available memory"
                        )


def create_runtime(process: Any, run_settings: Any) -> None:
    """Compile the process graph of `process` under the Lava run configuration `run_settings`, and fork its workers."""
    executable = process.compile(run_settings, {"pypy_channel_size": CHANNEL_SLOTS})
    process.runtime = _Runtime(executable, ActorType.MultiProcessing)
    executable.assign_runtime_to_all_processes(process.runtime)
    _reserve_files(len(executable.proc_builders) + len(executable.runtime_service_builders))
    previous_start_method = multiprocessing.get_start_method()
    multiprocessing.set_start_method("fork", force=True)  # Lava sets it only on import
    try:
        process.runtime.initialize()
    finally:
        multiprocessing.set_start_method(previous_start_method, force=True)


def _reserve_files(process_count: int) -> None:
    """Raise the soft limit on open files for `process_count` workers. Raise InputError if the hard limit is too low."""
    file_count = len(os.listdir("/dev/fd")) + FILES_PER_PROCESS * process_count + EXTRA_FILES
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard_limit != resource.RLIM_INFINITY and file_count > hard_limit:
        raise InputError(
            f"Lava needs {file_count:,} open files for this network's {process_count} processes, "
            f"and the limit is {hard_limit:,}. Raise it with `ulimit -n {file_count}` in a new shell; "
            "or simulate on cpu, and verify with --layer-by-layer"
        )
    if soft_limit != resource.RLIM_INFINITY and file_count > soft_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (file_count, hard_limit))
