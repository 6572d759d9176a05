"""Replacing several files is atomic, at whichever system call the process is killed."""

import errno
import itertools
import os
import shutil
import threading

import pytest

from sfod_lava.errors import InputError
from sfod_lava.files.locking import lock_directory, reserve_directory
from sfod_lava.files.paths import list_files
from sfod_lava.files.transaction import open_transaction, replace_files
from sfod_lava.files.writing import write_atomically

OLD_FILES = {"shared": "old", "nested/shared": "old", "obsolete/file": "old", "unrelated": "user"}
NEW_FILES = {"shared": "new", "nested/shared": "new", "added/file": "new"}
COMMITTED_FILES = NEW_FILES | {"unrelated": "user"}
MUTATING_CALLS = ("replace", "link", "symlink", "unlink", "mkdir", "rmdir")


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_files(directory):
    return {name: (directory / name).read_text() for name in OLD_FILES | NEW_FILES if (directory / name).exists()}


def run_commit(root):
    with open_transaction(root / "out"):
        replace_files(root / "out", root / "staging", ["obsolete/file"])


def record_commit_snapshots(root):
    """Commit, and return a copy of the output directory from before each mutating system call, then the directory.

    Each copy is the state that SIGKILL would leave at that call.
    """
    write_files(root / "out", OLD_FILES)
    write_files(root / "staging", NEW_FILES)
    snapshots = []
    copy_lock = threading.Lock()

    def wrap_call(function):
        def call_after_snapshot(*arguments, **options):
            if not copy_lock.locked():
                with copy_lock:
                    snapshots.append(shutil.copytree(root / "out", root / str(len(snapshots)), symlinks=True))
            return function(*arguments, **options)

        return call_after_snapshot

    with pytest.MonkeyPatch.context() as patch:
        for name in MUTATING_CALLS:
            patch.setattr(os, name, wrap_call(getattr(os, name)))
        run_commit(root)
    return [*snapshots, root / "out"]


def test_a_kill_leaves_all_old_files_or_all_new_ones(tmp_path):
    states = []
    for directory in record_commit_snapshots(tmp_path):
        state = read_files(directory)
        states.append(state)
        with open_transaction(directory):
            pass
        assert read_files(directory) == state
        assert list_files(directory) == sorted(state)
        assert not any(path.is_symlink() for path in directory.rglob("*"))
    assert [state for state, _ in itertools.groupby(states)] == [OLD_FILES, COMMITTED_FILES]
    assert states.count(OLD_FILES) > len(OLD_FILES)
    assert states.count(COMMITTED_FILES) > len(NEW_FILES)


def test_without_links_a_kill_never_mixes_old_and_new_files(tmp_path, monkeypatch):
    def reject_link(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "symlink", reject_link)
    states = [read_files(directory) for directory in record_commit_snapshots(tmp_path)]
    assert all(state.items() <= OLD_FILES.items() or state.items() <= COMMITTED_FILES.items() for state in states)
    assert states[0] == OLD_FILES
    assert states[-1] == COMMITTED_FILES


def test_an_edit_after_a_kill_survives_the_next_transaction(tmp_path):
    directory = next(path for path in record_commit_snapshots(tmp_path) if (path / "shared").is_symlink())
    (directory / "shared").write_text("edited")
    with open_transaction(directory):
        assert read_files(directory) == OLD_FILES | {"shared": "edited"}


def test_a_full_disk_during_the_commit_restores_the_old_files(tmp_path, monkeypatch):
    write_files(tmp_path / "out", OLD_FILES)
    write_files(tmp_path / "staging", NEW_FILES)
    calls = itertools.count()

    def create_link(*arguments, create=os.symlink):
        if next(calls) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        create(*arguments)

    monkeypatch.setattr(os, "symlink", create_link)
    with pytest.raises(OSError, match="No space"):
        run_commit(tmp_path)
    assert list_files(tmp_path / "out") == sorted(OLD_FILES)
    assert read_files(tmp_path / "out") == OLD_FILES


def test_a_second_writer_waits_for_the_lock(tmp_path):
    write_files(tmp_path / "out", OLD_FILES)
    write_files(tmp_path / "staging", NEW_FILES)
    writer = threading.Thread(target=run_commit, args=[tmp_path])
    with lock_directory(tmp_path / "out"):
        writer.start()
        writer.join(0.2)
        assert read_files(tmp_path / "out") == OLD_FILES
    writer.join()
    assert read_files(tmp_path / "out") == COMMITTED_FILES


def test_a_training_does_not_block_a_commit(tmp_path):
    write_files(tmp_path / "staging", NEW_FILES)
    with reserve_directory(tmp_path / "out"):
        run_commit(tmp_path)
    assert read_files(tmp_path / "out") == NEW_FILES


def test_a_directory_that_another_process_fills_concurrently_is_preserved(tmp_path):
    with pytest.raises(InputError, match="another process wrote into"), write_atomically(tmp_path / "out") as staging:
        write_files(staging, NEW_FILES)
        write_files(tmp_path / "out", OLD_FILES)
    assert read_files(tmp_path / "out") == OLD_FILES
