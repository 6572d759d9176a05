"""Locks on an output directory. The kernel releases each when its process exits, also after a kill."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sfod_lava.errors import InputError

LOCK_NAME = ".sfod-lava-lock"
_descriptors: set[int] = set()


@contextmanager
def reserve_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory` for one training, or raise InputError if another training holds the lock.

    A directory that this created is removed on exit if it is still empty.
    """
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    with _open_descriptor(directory, os.O_RDONLY) as descriptor:
        if not _acquire_lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB):
            raise InputError(f"another training is running in {directory}; stop it, or choose a new --out")
        try:
            yield
        finally:
            if is_new and not any(directory.iterdir()):
                directory.rmdir()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Wait for exclusive access to the manifest of `directory`. This is independent of `reserve_directory`."""
    path = directory / LOCK_NAME
    while True:
        with _open_descriptor(path, os.O_RDWR | os.O_CREAT) as descriptor:
            _acquire_lock(descriptor, fcntl.LOCK_EX)
            if not _is_same_file(descriptor, path):  # the previous holder unlinked it
                continue
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return


def _is_same_file(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _acquire_lock(descriptor: int, operation: int) -> bool:
    """Return False if `operation` is non-blocking and another descriptor holds the lock."""
    with suppress(OSError):  # some cluster file systems do not support flock
        try:
            fcntl.flock(descriptor, operation)
        except BlockingIOError:
            return False
    return True


@contextmanager
def _open_descriptor(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    _descriptors.add(descriptor)
    try:
        yield descriptor
    finally:
        _descriptors.discard(descriptor)
        os.close(descriptor)


def _close_descriptors() -> None:
    """Close the lock descriptors in a forked child, which would otherwise hold its parent's locks."""
    while _descriptors:
        os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_close_descriptors)
