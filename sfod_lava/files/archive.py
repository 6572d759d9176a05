"""NumPy `.npz` archives, the format of checkpoints and counts. Entries have checksums, and pickles are rejected."""

import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, cast

import numpy as np

from sfod_lava.errors import InputError
from sfod_lava.files.limits import check_entry_limit, check_uncompressed_size, check_version
from sfod_lava.files.settings import parse_json

ARRAY_HEADER_ERRORS = (ValueError, TypeError, SyntaxError, TokenError, OverflowError, RecursionError, MemoryError)
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, LookupError)
CORRUPTION_ERRORS = (*ARRAY_HEADER_ERRORS, *ZIP_ERRORS)

END_RECORD_SIGNATURE = b"PK\x05\x06"
END_RECORD_SEARCH_BYTES = 22 + 0xFFFF  # the record and the longest comment
ENTRY_COUNT_FIELD = slice(6, 8)  # after the signature
ZIP64_ENTRY_COUNT = 0xFFFF  # sentinel for a count that is stored in another record


@contextmanager
def open_arrays(path: Path, error_message: str) -> Iterator[Any]:
    """Yield the `NpzFile` at `path`, after checking its entry count and uncompressed size.

    Any of `CORRUPTION_ERRORS`, also from inside the block, becomes an InputError of `path` followed by `error_message`.
    """
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                entries = cast(zipfile.ZipFile, archive.zip).infolist()
                check_entry_limit(path, len(entries))
                check_uncompressed_size(path, sum(entry.file_size for entry in entries))
                _check_entry_count(file, cast(zipfile.ZipFile, archive.zip))
                yield archive
        except (*CORRUPTION_ERRORS, AttributeError) as error:
            raise InputError(f"{path} {error_message}") from error


def _check_entry_count(file: IO[bytes], archive: zipfile.ZipFile) -> None:
    """Raise BadZipFile unless the central directory has as many entries as the end record states.

    The central directory has no checksum, and zipfile skips the entries that a corrupted length field spans.
    """
    file.seek(0, os.SEEK_END)
    file.seek(max(0, file.tell() - END_RECORD_SEARCH_BYTES))
    end_record = file.read().rpartition(END_RECORD_SIGNATURE)[2]
    expected = int.from_bytes(end_record[ENTRY_COUNT_FIELD], "little")
    if expected not in (len(archive.infolist()), ZIP64_ENTRY_COUNT):
        raise zipfile.BadZipFile(f"the central directory has {len(archive.infolist())} entries, expected {expected}")


@contextmanager
def open_archive(path: Path, newest_version: int, error_message: str) -> Iterator[tuple[Any, Any]]:
    """Yield the parsed description and the arrays of a checkpoint or counts file, after verifying every entry.

    A format version above `newest_version` raises InputError. `error_message` is as for `open_arrays`.
    """
    with open_arrays(path, error_message) as archive:
        # Reading one array would verify neither another entry's name nor, past a corrupted shape, its own CRC.
        if name := archive.zip.testzip():
            raise zipfile.BadZipFile(f"entry {name} is corrupted")
        check_version(path, archive["version"].item(), newest_version)
        yield parse_json(archive["description"].item(), path), archive


def write_archive(path: Path, version: int, description: str, arrays: Mapping[str, Any], compress: bool) -> None:
    """Write `arrays` for `open_archive`, with the format `version` and the JSON text `description`."""
    save_arrays = np.savez_compressed if compress else np.savez
    with path.open("wb") as file:
        save_arrays(file, version=version, description=description, **arrays)
