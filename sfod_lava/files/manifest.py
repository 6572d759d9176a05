"""The manifest of an output directory: the name and SHA-256 digest of each result that was written there."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from sfod_lava.files.limits import check_version
from sfod_lava.files.paths import PathLike, resolve_output_file
from sfod_lava.files.transaction import open_transaction
from sfod_lava.files.writing import create_overwrite_error, write_atomically

MANIFEST_NAME = ".sfod-lava-manifest.json"
FORMAT_VERSION = 1

type Manifest = dict[str, str]  # digests by POSIX path, relative to the directory


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 digest of the file's bytes, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_manifest(directory: Path) -> Manifest | None:
    """Return the manifest of `directory`, or None if it is missing or corrupted."""
    path = directory / MANIFEST_NAME
    try:
        stored = json.loads(path.read_bytes())
        check_version(path, stored["version"], FORMAT_VERSION)
        return dict(stored["sha256"])
    except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
        return None


def write_manifest(directory: Path, digests: Mapping[str, str]) -> None:
    """Replace the manifest of `directory` by `digests`."""
    with write_atomically(directory / MANIFEST_NAME) as temporary_path:
        temporary_path.write_text(json.dumps({"version": FORMAT_VERSION, "sha256": digests}, indent=1), "utf-8")


def write_result(path: PathLike, contents: bytes, overwrite: bool) -> None:
    """Write `contents` atomically, and record the file in its directory's manifest if there is one.

    A file with other contents is replaced only with `overwrite`.
    """
    path = resolve_output_file(path)
    existing_size = path.stat().st_size if path.exists() else 0
    if existing_size and not overwrite and (existing_size != len(contents) or path.read_bytes() != contents):
        raise create_overwrite_error(path, "already holds something else")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(contents)
    if (path.parent / MANIFEST_NAME).exists():
        with open_transaction(path.parent):
            if (manifest := read_manifest(path.parent)) is not None:
                write_manifest(path.parent, manifest | {path.name: hashlib.sha256(contents).hexdigest()})
