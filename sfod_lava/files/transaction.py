"""Replace several files of a directory atomically.

One rename changes one name, so every name first becomes a symbolic link through one pointer:

    NAME -> .sfod-lava-transaction/current/NAME        current -> old, which holds hard links to the existing files

Renaming the pointer to `new` commits. Each link is then replaced by the file that it resolves to. Only the
commit changes the contents of a name, so a reader needs no recovery after a kill.
"""

import errno
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sfod_lava.files.locking import lock_directory
from sfod_lava.files.paths import list_files, resolve_output_file
from sfod_lava.files.writing import flush_file

TRANSACTION_NAME = ".sfod-lava-transaction"
LINKS_UNSUPPORTED_ERRNOS = (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)


@contextmanager
def open_transaction(directory: Path) -> Iterator[None]:
    """Lock `directory` against other writers, and recover from an interrupted transaction on entry and on exit."""
    with lock_directory(directory):
        _resolve_links(directory)
        try:
            yield
        finally:
            _resolve_links(directory)


def replace_files(directory: Path, staging_directory: Path, obsolete_names: Collection[str]) -> None:
    """Move all files of `staging_directory` into `directory`, and delete `obsolete_names`, inside `open_transaction`.

    On a file system without links, the existing files are deleted before the first new one appears.
    """
    new_names = list_files(staging_directory)
    for name in new_names:
        flush_file(staging_directory / name)
        resolve_output_file(directory / name).parent.mkdir(parents=True, exist_ok=True)
    names = sorted({*new_names, *(name for name in obsolete_names if os.path.lexists(directory / name))})
    transaction = directory / TRANSACTION_NAME
    transaction.mkdir()
    staging_directory.replace(transaction / "new")
    try:
        _create_backup_links(directory, names)
    except OSError as error:
        if error.errno not in LINKS_UNSUPPORTED_ERRNOS:
            raise
        _replace_without_links(directory, names, new_names)
        return
    for name in names:
        link = directory / name
        target = os.path.relpath(transaction.resolve() / "current" / name, link.parent.resolve())
        _replace_with_link(link, target, transaction)
    _replace_with_link(transaction / "current", "new", transaction)


def _create_backup_links(directory: Path, names: list[str]) -> None:
    transaction = directory / TRANSACTION_NAME
    (transaction / "current").symlink_to("old")
    for name in names:
        if os.path.lexists(directory / name):
            backup = transaction / "old" / name
            backup.parent.mkdir(parents=True, exist_ok=True)
            os.link(directory / name, backup, follow_symlinks=False)


def _replace_with_link(path: Path, target: str, transaction: Path) -> None:
    temporary_link = transaction / "link"
    temporary_link.symlink_to(target)
    temporary_link.replace(path)


def _replace_without_links(directory: Path, names: list[str], new_names: list[str]) -> None:
    for name in reversed(names):  # the manifest sorts first, so it lists every file that is present
        (directory / name).unlink(missing_ok=True)
    for name in new_names:
        (directory / TRANSACTION_NAME / "new" / name).replace(directory / name)


def _resolve_links(directory: Path) -> None:
    """Replace each link into the transaction by its target, or delete it if it has none. This is idempotent."""
    transaction = directory / TRANSACTION_NAME
    if not transaction.exists():
        return
    names = {*list_files(transaction / "old"), *list_files(transaction / "new")}
    for name in sorted(names):
        link = directory / name
        if not link.is_symlink() or TRANSACTION_NAME not in link.readlink().parts:
            continue
        target = transaction / "current" / name
        if os.path.lexists(target):
            target.replace(link)
        else:
            link.unlink()
    shutil.rmtree(transaction)
    for subdirectory in {(directory / name).parent for name in names} - {directory}:
        with suppress(OSError):  # the subdirectory is not empty
            subdirectory.rmdir()
