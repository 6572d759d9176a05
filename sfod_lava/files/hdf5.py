"""Read and write a network's HDF5 file as nested dictionaries of its values."""

import io
from collections.abc import Callable
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any

import h5py

from sfod_lava.errors import InputError
from sfod_lava.files.digest import compute_digest
from sfod_lava.files.isolation import read_in_subprocess, set_read_limits
from sfod_lava.files.limits import MAX_NESTING, check_entry_limit, check_uncompressed_size
from sfod_lava.files.manifest import write_result
from sfod_lava.files.paths import PathLike

type Tree = dict[str, Any]
# Raised while interpreting a tree whose values have unexpected types or shapes.
MALFORMED_TREE_ERRORS = (
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    AssertionError,
)
SMALL_DATASET_BYTES = 1 << 16  # a larger data set gets its own time and memory limits
SMALL_ENTRIES_PER_LIMIT = 64  # smaller entries share those limits in groups of this size


def get_declared_bytes(dataset: Any) -> int:
    """Return the bytes needed to read all of an HDF5 `dataset`, from its declared shape and chunk shape."""
    return max(prod(dataset.shape or ()), prod(dataset.chunks or ())) * dataset.dtype.itemsize


def has_external_storage(dataset: Any) -> bool:
    """Return whether the values of an HDF5 `dataset` may be stored in another file."""
    return bool(dataset.is_virtual or dataset.external)


def read_group_tree(
    group: Any, get_item: Callable[[Any, str, int], Any] = lambda group, key, _: group[key], depth: int = 0
) -> Tree:
    """Return an HDF5 `group` as nested dictionaries. `get_item(group, key, depth)` opens each member."""
    tree = {}
    for key in group:
        item = get_item(group, key, depth)
        value = read_group_tree(item, get_item, depth + 1) if isinstance(item, h5py.Group) else item[()]
        tree[key] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return tree


def read_tree(path: Path) -> Tree:
    """Return the file as nested dictionaries, read in a child process.

    Raises InputError if it is corrupted, contains a soft or external link, or exceeds a limit of `files.limits`.
    """
    entry_count = 0
    total_bytes = 0

    def get_checked_item(group: Any, key: str, depth: int) -> Any:
        nonlocal entry_count, total_bytes
        is_hard_link = isinstance(group.get(key, getlink=True), h5py.HardLink)
        item = group[key] if is_hard_link else None
        if item is None or (isinstance(item, h5py.Dataset) and has_external_storage(item)):
            name = f"{group.name}/{key}".lstrip("/")
            raise InputError(
                f"{path}: '{name}' is a link, which could refer to another file; store its values in this file"
            )
        if depth >= MAX_NESTING:
            raise InputError(f"{path} nests groups deeper than the limit of {MAX_NESTING}; write it again")
        byte_count = get_declared_bytes(item) if isinstance(item, h5py.Dataset) else 0
        entry_count += 1
        total_bytes += byte_count
        check_entry_limit(path, entry_count)
        check_uncompressed_size(path, total_bytes)
        if byte_count > SMALL_DATASET_BYTES or entry_count % SMALL_ENTRIES_PER_LIMIT == 0:
            set_read_limits(byte_count)
        return item

    def read_file() -> Tree:
        with h5py.File(path, "r") as file:
            return read_group_tree(file, get_checked_item)

    return read_in_subprocess(path, read_file)


def _has_same_values(existing: Tree, new: Tree) -> bool:
    return compute_digest(existing) == compute_digest(new)


def write_hdf5(
    path: PathLike, contents: bytes, overwrite: bool, is_equivalent: Callable[[Tree, Tree], bool] = _has_same_values
) -> None:
    """Write `contents` as `write_result` does, but compare an existing file by its values.

    The bytes vary with the HDF5 version, so a file is also replaced if `is_equivalent(existing_tree, new_tree)`.
    """
    if not overwrite and Path(path).is_file() and h5py.is_hdf5(path):
        with suppress(InputError, *MALFORMED_TREE_ERRORS), h5py.File(io.BytesIO(contents), "r") as file:
            overwrite = is_equivalent(read_tree(Path(path)), read_group_tree(file))
    write_result(path, contents, overwrite)


def list_root_keys(path: Path) -> list[str]:
    """Return the keys of the file's root group, read in a child process."""

    def read_keys() -> list[str]:
        with h5py.File(path, "r") as file:
            return list(file)

    return read_in_subprocess(path, read_keys)


def flatten_tree(tree: Tree) -> Tree:
    """Return the leaves of `tree` by their paths, such as `unit/kernel`."""
    leaves: Tree = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            leaves |= {f"{key}/{name}" if name else key: leaf for name, leaf in flatten_tree(value).items()}
        else:
            leaves[key] = value
    return leaves
