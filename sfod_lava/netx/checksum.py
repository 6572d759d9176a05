"""The checksum over all values of a NetX file. HDF5's built-in checksums cover neither strings nor chunk indices."""

from pathlib import Path

import numpy as np

from sfod_lava.errors import InputError
from sfod_lava.files.digest import compute_checksum
from sfod_lava.files.hdf5 import Tree, flatten_tree
from sfod_lava.graph.nodes import Array
from sfod_lava.netx.schema import EXTENSION_GROUP

CHECKSUM_KEY = f"{EXTENSION_GROUP}/checksum"
DESCRIPTION_KEY = f"{EXTENSION_GROUP}/description"


def select_values(file: Tree, *excluded_keys: str) -> Tree:
    """Return the values of `file` by their paths, without the checksum and `excluded_keys`."""
    return {key: value for key, value in flatten_tree(file).items() if key not in (CHECKSUM_KEY, *excluded_keys)}


def compute_file_checksum(file: Tree) -> Array:
    """Return the 32 bytes to store at CHECKSUM_KEY."""
    return np.frombuffer(compute_checksum(select_values(file)), np.uint8)


def compute_weights_checksum(file: Tree) -> bytes:
    """Return a checksum of the layers and the head, which does not depend on the description."""
    return compute_checksum(select_values(file, DESCRIPTION_KEY))


def verify_checksum(file: Tree, path: Path) -> None:
    """Raise InputError if `file` has a checksum that does not match its values."""
    stored = flatten_tree(file).get(CHECKSUM_KEY)
    if stored is not None and not np.array_equal(stored, compute_file_checksum(file)):
        raise InputError(
            f"{path} is damaged: its values do not match their checksum; copy or export it again, "
            f"or delete its dataset {CHECKSUM_KEY} if you edited it"
        )
