"""Limits that a file must satisfy before it is read. `docs/files.md` lists them."""

from pathlib import Path

from sfod_lava.errors import InputError

MAX_TEXT_BYTES = 1 << 22
MAX_NESTING = 32
MAX_ENTRIES = 200_000
MAX_UNCOMPRESSED_BYTES = 1 << 32
MAX_COMPRESSION_RATIO = 1000
RATIO_EXEMPT_BYTES = 1 << 26  # exempt from MAX_COMPRESSION_RATIO; real data compresses by at most about 100


def check_version(path: Path, version: object, newest_version: int) -> None:
    """Raise InputError unless the format `version` stored in `path` is an integer from 1 to `newest_version`."""
    if type(version) is not int or version < 1:
        raise InputError(
            f"{path}: its format version must be a positive integer, got {version!r:.40}; correct it, or write it again"
        )
    if version > newest_version:
        raise InputError(f"{path} has format version {version}, newer than {newest_version}; upgrade sfod-lava")


def check_entry_limit(path: Path, entry_count: int) -> None:
    """Raise InputError if the archive or HDF5 file at `path` has more than `MAX_ENTRIES` entries."""
    if entry_count > MAX_ENTRIES:
        raise InputError(f"{path} has more than the limit of {MAX_ENTRIES:,} entries; give a smaller file")


def check_uncompressed_size(path: Path, byte_count: int, is_streamed: bool = False) -> None:
    """Raise InputError if the uncompressed `byte_count` that the file declares is implausible or too large.

    With `is_streamed`, the file is read in chunks, so only its compression ratio is limited.
    """
    if byte_count > max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size):
        raise InputError(
            f"{path} declares {byte_count:,} uncompressed bytes, "
            f"above the limit of {MAX_COMPRESSION_RATIO:,} times its file size; "
            "it is probably damaged, so copy or save it again"
        )
    if byte_count > MAX_UNCOMPRESSED_BYTES and not is_streamed:
        raise InputError(
            f"{path} contains {byte_count:,} bytes, above the limit of {MAX_UNCOMPRESSED_BYTES >> 30} GiB; "
            f"give a smaller file"
        )
