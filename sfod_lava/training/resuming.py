"""Decide whether an existing checkpoint belongs to the training that is requested.

`start_from` and `teacher` are identified by digests of their weights, since their paths may change or be reused.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from sfod_lava.errors import InputError
from sfod_lava.files import Settings, validate_settings
from sfod_lava.files.digest import compute_checksum
from sfod_lava.files.hdf5 import flatten_tree, read_tree
from sfod_lava.netx.checksum import compute_weights_checksum
from sfod_lava.netx.reader import resolve_network_path
from sfod_lava.training.checkpoint import open_checkpoint, read_group
from sfod_lava.training.recipe import (
    CHECKPOINT_NAME,
    DEPENDENCY_KEYS,
    HYBRID_KEY,
    Recipe,
    is_exported_network,
    list_dependencies,
)

EPOCHS_KEY = "training/epochs"
CLASSES_KEY = "model/classes"

type DependencyDigests = Mapping[str, str]  # by the key of `[training]` that names the dependency


def check_resumable(
    path: Path, recipe: Settings, data_digest: str | None = None, dependency_digests: DependencyDigests | None = None
) -> None:
    """Raise InputError if the checkpoint at `path` exists and comes from another recipe, data set or dependency.

    A recipe that differs only by having more epochs continues the training. Each digest is costly to obtain, so
    call this before computing one, to fail early, and again with it.

    Args:
        path: The checkpoint file.
        recipe: The requested `Recipe` or hybrid recipe.
        data_digest: The digest of the training data. With None, neither the data nor the classes are compared.
        dependency_digests: The result of `compute_dependency_digests`, after the dependencies were trained. With
            None, their weights are not compared.
    """
    if not path.exists():
        return
    with open_checkpoint(path) as (description, _):
        stored_kind = description.recipe.get(HYBRID_KEY)
    if hasattr(recipe, HYBRID_KEY) and stored_kind is None:
        raise InputError(f"{path} is a detector's or a classifier's training; choose a new --out directory")
    if stored_kind != getattr(recipe, HYBRID_KEY, None):
        raise _create_mismatch_error(path, "another recipe")
    stored_recipe = validate_settings(type(recipe), description.recipe, path)
    for key in _list_differing_keys(stored_recipe, recipe):
        if data_digest or key != CLASSES_KEY:
            raise _create_mismatch_error(path, f"another recipe, which differs in {key.replace('/', '.')}")
    if data_digest not in (None, description.data_digest):
        raise _create_mismatch_error(path, "other data")
    if dependency_digests is None or not (isinstance(recipe, Recipe) and isinstance(stored_recipe, Recipe)):
        return
    # A checkpoint that stores no digests is compared through the paths in its recipe.
    stored_digests = description.dependency_digests or compute_dependency_digests(stored_recipe)
    for key in DEPENDENCY_KEYS:
        stored_source = getattr(stored_recipe.training, key)
        source = getattr(recipe.training, key)
        if source and not _is_same_source(stored_source, stored_digests.get(key), source, dependency_digests.get(key)):
            raise _create_mismatch_error(
                path, f"another recipe, which differs in training.{key}: {source} does not hold the weights it used"
            )


def compute_dependency_digests(recipe: Recipe) -> dict[str, str]:
    """Return the digests of the weights of `start_from` and `teacher`, omitting recipes and unreadable files."""
    sources = {key: getattr(recipe.training, key) for key in DEPENDENCY_KEYS if key not in list_dependencies(recipe)}
    digests = {key: _compute_weights_digest(source) for key, source in sources.items() if source}
    return {key: digest for key, digest in digests.items() if digest}


def _compute_weights_digest(source: str) -> str | None:
    try:
        if is_exported_network(source):
            return compute_weights_checksum(read_tree(resolve_network_path(source))).hex()
        with open_checkpoint(source) as (_, arrays):
            weights = read_group(arrays, "best") or read_group(arrays, "averaged") or read_group(arrays, "model")
            return compute_checksum({name: values.numpy() for name, values in weights.items()}).hex()
    except InputError:
        return None


def _list_differing_keys(stored_recipe: Settings, recipe: Settings) -> list[str]:
    """Return the keys, such as `training/flip`, in which `recipe` would train other weights than `stored_recipe`."""
    recipe_dependency_keys = list_dependencies(recipe) if isinstance(recipe, Recipe) else {}
    requested = _flatten_recipe(recipe, recipe_dependency_keys)
    stored = _flatten_recipe(stored_recipe, recipe_dependency_keys)
    if requested.get(EPOCHS_KEY, 0) > stored.get(EPOCHS_KEY, 0):
        stored[EPOCHS_KEY] = requested[EPOCHS_KEY]
    return [key for key in requested | stored if requested.get(key) != stored.get(key)]


def _flatten_recipe(recipe: Settings, recipe_dependency_keys: Collection[str]) -> dict[str, Any]:
    """Return the settings that affect the trained weights.

    A dependency under one of `recipe_dependency_keys` has no weights yet, so it is represented by its file name. Any
    other is represented by True, and compared by its digest.
    """
    excluded: Any = {"name": True, "window_from_data": True, "training": {"loader_processes", "validate_every"}}
    values = flatten_tree(recipe.model_dump(mode="json", exclude=excluded))
    for key in DEPENDENCY_KEYS:
        if source := values.get(f"training/{key}"):
            values[f"training/{key}"] = Path(source).name if key in recipe_dependency_keys else True
    return values


def _is_same_source(stored_source: str, stored_digest: str | None, source: str, digest: str | None) -> bool:
    """Compare two dependencies by digest, or by name if a digest is None because its file no longer exists."""
    if digest is None:
        return _get_training_name(stored_source) == _get_training_name(source)
    if stored_digest is None:
        return Path(stored_source).name == Path(source).name
    return stored_digest == digest


def _get_training_name(source: str) -> str:
    path = Path(source)
    return path.parent.name if path.name == CHECKPOINT_NAME else path.name


def _create_mismatch_error(path: Path, difference: str) -> InputError:
    return InputError(f"{path} was trained with {difference}; choose a new --out directory")
