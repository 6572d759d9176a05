"""Atomic writes: a kill, a power failure or a full disk leaves the existing file unchanged."""

import errno
import os
import re
import shutil
import socket
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sfod_lava.errors import InputError, RunError
from sfod_lava.files.paths import PathLike

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TEMPORARY_PREFIX = (
    f".partial-{zlib.crc32(socket.gethostname().encode()):08x}-"  # identifies this host; the PID follows
)


def create_overwrite_error(path: PathLike, problem: str) -> InputError:
    """Return the error for an output `path` that requires `--overwrite`. `problem` follows the path in the message."""
    return InputError(f"{path} {problem}; choose another output path, or give --overwrite to replace it")


def create_disk_full_error(path: Path, error: OSError) -> RunError:
    """Return the error for a write to `path` that failed with one of `DISK_FULL_ERRNOS`."""
    return RunError(
        f"there is no room to write {path} ({error.strerror or error}). "
        "Previous results are intact; free some disk space, and run the same command again"
    )


@contextmanager
def write_atomically(path: PathLike, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path for a file or a new directory, and rename it to `path` if the block succeeds.

    With `durable`, a file is synced to disk before the rename.
    """
    path = Path(path)
    with reserve_temporary_path(path.parent, path) as temporary_path:
        yield temporary_path
        if durable and temporary_path.is_file():
            flush_file(temporary_path)
        try:
            temporary_path.replace(path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            raise InputError(f"another process wrote into {path} concurrently; choose a new directory") from None


@contextmanager
def reserve_temporary_path(directory: Path, target: Path) -> Iterator[Path]:
    """Yield a hidden path in `directory` for writing `target`, and delete whatever is there afterwards."""
    temporary_path = (
        directory / f"{_TEMPORARY_PREFIX}{os.getpid()}-{zlib.crc32(os.fsencode(target.name)):08x}{target.suffix}"
    )
    try:
        directory.mkdir(parents=True, exist_ok=True)
        _remove_stale_paths(directory)
        _remove_path(temporary_path)  # in a container, a killed run may have had the same PID
        yield temporary_path
    except OSError as error:
        if error.errno not in (*DISK_FULL_ERRNOS, None):  # NumPy reports a short write without an errno
            raise
        raise create_disk_full_error(target, error) from None
    finally:
        _remove_path(temporary_path)


def flush_file(path: Path) -> None:
    """Sync `path` to disk. Without this, a power failure after a rename could leave an empty file."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _remove_path(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _remove_stale_paths(directory: Path) -> None:
    """Remove the temporary paths in `directory` of processes on this host that no longer exist."""
    for name in os.listdir(directory):
        pid_match = re.match(r"\d{1,9}", name.removeprefix(_TEMPORARY_PREFIX))
        if not (name.startswith(_TEMPORARY_PREFIX) and pid_match):
            continue
        try:
            os.kill(int(pid_match[0]), 0)
        except ProcessLookupError:
            _remove_path(directory / name)
        except PermissionError:  # the process exists and belongs to another user
            continue
