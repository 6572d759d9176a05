"""SHA-256 digests for comparing nested values."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping

import numpy as np
from pydantic import BaseModel


def compute_digest(*values: object) -> str:
    """Return the hexadecimal SHA-256 digest of `values`.

    Arrays, numbers, text and settings are hashed, at any depth in sequences, mappings and dataclasses. Objects of other
    types are ignored.
    """
    digest = hashlib.sha256()
    for chunk in _serialize_value(values):
        digest.update(chunk)
    return digest.hexdigest()


def compute_checksum(values: Mapping[str, object]) -> bytes:
    """Return the SHA-256 digest of named arrays, numbers and text.

    Unlike `compute_digest`, it is stored in files, so it must never change. `docs/netx-format.md` specifies it.
    """
    checksum = hashlib.sha256()
    for name in sorted(values):
        array = np.asarray(values[name])
        checksum.update(json.dumps([name, array.shape]).encode())
        if array.dtype.kind in "OSU":
            for text in array.ravel().tolist():
                checksum.update((text if isinstance(text, bytes) else str(text).encode()) + b"\0")
        else:
            checksum.update(array.astype("<f8").tobytes())
    return checksum.digest()


def _serialize_value(value: object) -> Iterator[bytes | memoryview]:
    """Yield the byte chunks that represent `value` in a digest."""
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        yield from _serialize_value(value.tolist())
    elif isinstance(value, np.ndarray):
        yield from _serialize_value((value.shape, value.dtype.str))
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    elif isinstance(value, str | bytes | int | float | np.generic | None):
        scalar = value.item() if isinstance(value, np.generic) else value
        yield ascii(scalar).encode() + b","
    elif isinstance(value, BaseModel):
        yield value.model_dump_json().encode()
    elif isinstance(value, list | tuple | Mapping):
        yield f"{len(value)}:".encode()
        items = value.items() if isinstance(value, Mapping) else value
        for item in items:
            yield from _serialize_value(item)
    elif dataclasses.is_dataclass(value):
        yield from _serialize_value([getattr(value, field.name) for field in dataclasses.fields(value)])
