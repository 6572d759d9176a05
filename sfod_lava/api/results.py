"""The files that a simulation writes into its directory, and which existing ones it may replace or delete."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from sfod_lava.energy.counts import COUNTS_NAME, Counts, CountsMetadata
from sfod_lava.errors import InputError
from sfod_lava.files.manifest import Manifest, compute_file_digest, read_manifest, write_manifest
from sfod_lava.files.paths import find_files, list_files
from sfod_lava.files.transaction import open_transaction, replace_files
from sfod_lava.files.writing import create_overwrite_error, reserve_temporary_path
from sfod_lava.graph.fanout import ACTIVE
from sfod_lava.report.predictions import PATTERNS
from sfod_lava.workloads.base import HYBRID_PREDICTIONS_NAME, OUTPUTS_NAME

REPORT_NAME = "report.html"
RESULT_PATTERNS = (COUNTS_NAME, OUTPUTS_NAME, HYBRID_PREDICTIONS_NAME, *PATTERNS)
log = logging.getLogger(__name__)


@contextmanager
def open_staging_directory(directory: Path, description: CountsMetadata, overwrite: bool) -> Iterator[Path]:
    """Yield a staging directory. If the block succeeds, its files atomically replace the previous simulation's.

    Without `overwrite`, raise InputError if that would lose anything. With it, a file that is not in the manifest, or
    was modified since, is replaced only by a new file of the same name, and is never deleted.
    """
    if not overwrite:
        _check_is_repeat(directory, description, load_previous_simulation(directory))
    with reserve_temporary_path(directory, directory) as staging_directory:
        staging_directory.mkdir()
        yield staging_directory
        with open_transaction(directory):
            _publish_results(directory, staging_directory, description, overwrite)


def load_previous_simulation(directory: Path) -> CountsMetadata | None:
    """Return the description of the simulation in `directory`, if any.

    Raise InputError if one of its files was modified, or if files named like results have no counts beside them.
    """
    manifest = read_manifest(directory)
    names = find_files(directory, RESULT_PATTERNS)
    for name in names:
        if manifest and name in manifest and compute_file_digest(directory / name) != manifest[name]:
            raise create_overwrite_error(directory / name, "was modified after a simulation wrote it")
    previous = _load_description(directory)
    if previous is None and names:
        raise InputError(
            f"{directory} already holds {names[0]}, but no simulation's counts; choose another directory, "
            "or give --overwrite, which deletes no file that a simulation did not write"
        )
    return previous


def _load_description(directory: Path) -> CountsMetadata | None:
    try:
        return Counts.load(directory).description
    except InputError:
        return None


def _describe_data_loss(previous: CountsMetadata, description: CountsMetadata) -> str | None:
    """Return what the `previous` simulation has that the one with `description` lacks."""
    if previous.job != description.job:
        return f"another simulation, of {previous.network.name} on {previous.source}"
    if previous.checks and not description.checks:
        return "the simulation of a `run`, with its scores"
    if previous.idle_counted and previous.idle_sample is None and description.idle_sample is not None:
        return "this simulation with the idle steps of every window counted"
    return None


def _check_is_repeat(directory: Path, description: CountsMetadata, previous: CountsMetadata | None) -> None:
    if previous is None:
        return
    has_same_names = (previous.network.name, previous.source) == (description.network.name, description.source)
    if has_same_names and read_manifest(directory) is None:
        # `job` digests are not comparable between releases, so `_check_collisions` compares the results.
        previous = previous.model_copy(update={"job": description.job})
    if data_loss := _describe_data_loss(previous, description):
        raise create_overwrite_error(directory, f"holds {data_loss}")


def _publish_results(directory: Path, staging_directory: Path, description: CountsMetadata, overwrite: bool) -> None:
    """Move the staged files into `directory`. The checks are repeated, because it may have changed meanwhile."""
    digests = {name: compute_file_digest(staging_directory / name) for name in list_files(staging_directory)}
    manifest = read_manifest(directory)
    if overwrite:
        previous = _load_description(directory)
    else:
        previous = load_previous_simulation(directory)
        _check_is_repeat(directory, description, previous)
        _check_collisions(directory, staging_directory, manifest or {})
    is_repeat = previous is not None and not _describe_data_loss(previous, description)
    patterns = RESULT_PATTERNS if is_repeat else (*RESULT_PATTERNS, REPORT_NAME)
    other_names = [name for name in find_files(directory, patterns) if name not in digests] if overwrite else []
    if manifest is None and previous and other_names:
        _copy_to_backup(directory, other_names, staging_directory)
        obsolete_names = other_names
    else:
        obsolete_names = _select_unmodified(directory, other_names, manifest or {})
    remaining_entries = {name: manifest[name] for name in manifest if name not in other_names} if manifest else {}
    write_manifest(staging_directory, remaining_entries | digests)
    replace_files(directory, staging_directory, obsolete_names)


def _check_collisions(directory: Path, staging_directory: Path, manifest: Manifest) -> None:
    """Raise InputError if a staged file would replace one that differs from it and is not in `manifest`."""
    for name in list_files(staging_directory):
        path = directory / name
        if name not in manifest and path.is_file() and not _has_same_results(path, staging_directory / name):
            raise create_overwrite_error(path, "already holds something else")


def _has_same_results(path: Path, new_path: Path) -> bool:
    if path.name == COUNTS_NAME:  # its bytes also depend on the libraries' versions
        return np.array_equal(Counts.load(path).spikes[:, ACTIVE], Counts.load(new_path).spikes[:, ACTIVE])
    return compute_file_digest(path) == compute_file_digest(new_path)


def _select_unmodified(directory: Path, names: list[str], manifest: Manifest) -> list[str]:
    return [name for name in names if name in manifest and compute_file_digest(directory / name) == manifest[name]]


def _copy_to_backup(directory: Path, names: list[str], staging_directory: Path) -> None:
    """Stage a backup of `names`: without a manifest, a simulation's files cannot be distinguished from the user's."""
    backup_name = f"previous-{compute_file_digest(directory / COUNTS_NAME)[:12]}"
    for name in names:
        backup = staging_directory / backup_name / name
        backup.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(directory / name, backup)
    log.warning("%s has no manifest, so %d of its previous results move to %s", directory, len(names), backup_name)
