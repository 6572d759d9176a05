"""Run a command in a separate process group, and inject a fault at a specified function call."""

import contextlib
import io
import itertools
import multiprocessing
import os
import pkgutil
import resource
import signal
import time
from pathlib import Path

FULL_DISK = "full disk"

# The fork server imports the package but runs no torch operation, so its children start quickly and cannot hang.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["sfod_lava.api", "sfod_lava.training.module", "sfod_lava.runtime"])


def run_with_fault(arguments, fault=None, function_path=None, call_number=1, file_limit=None):
    """Run the CLI with `arguments`, and return its exit status, its stderr and its process group id.

    `fault` is a signal for the process group, or FULL_DISK. It is injected before call `call_number` of the function
    whose import path is `function_path`. `file_limit` limits the number of open file descriptors.
    """
    receiver, sender = _context.Pipe()
    command_line = [*map(str, arguments), "--quiet"]
    settings = (command_line, os.environ["SFOD_LAVA_CACHE"], fault, function_path, call_number, file_limit, sender)
    process = _context.Process(target=_run_command, args=settings)
    process.start()
    process.join(120)
    process.kill()
    stderr = receiver.recv() if receiver.poll() else ""
    return process.exitcode, stderr, process.pid


def _run_command(arguments, cache_directory, fault, function_path, call_number, file_limit, pipe):
    from sfod_lava import cli
    from sfod_lava.training import trainer

    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["SFOD_LAVA_CACHE"] = cache_directory
    trainer.SAVE_SECONDS = 0
    if file_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (file_limit, file_limit))
    if function_path:
        multiprocessing.set_start_method("fork", force=True)  # the start method of a real CLI process
        _inject_fault(function_path, call_number, fault)
    stderr = io.StringIO()
    with contextlib.redirect_stderr(stderr), contextlib.redirect_stdout(io.StringIO()):
        status = cli.main(arguments)
    pipe.send(stderr.getvalue())
    raise SystemExit(status)


def _inject_fault(function_path, call_number, fault):
    owner_path, _, attribute = function_path.rpartition(".")
    owner = pkgutil.resolve_name(owner_path)
    original = getattr(owner, attribute)
    call_counter = itertools.count(1)

    def call_with_fault(*arguments, **options):
        if next(call_counter) == call_number:
            if fault == FULL_DISK:
                resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))
            else:
                os.killpg(0, fault)
        return original(*arguments, **options)

    setattr(owner, attribute, call_with_fault)


def count_live_processes(group_id):
    """Return the number of processes in a process group, excluding zombies."""
    process_count = 0
    for stat_path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, process_group = stat_path.read_text().rpartition(")")[2].split()[:3]
        except OSError:
            continue
        if int(process_group) == group_id and state != "Z":
            process_count += 1
    return process_count


def wait_until(condition):
    """Poll `condition` for up to 30 seconds, and return its last value."""
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def has_exited(group_id):
    return wait_until(lambda: not count_live_processes(group_id))
