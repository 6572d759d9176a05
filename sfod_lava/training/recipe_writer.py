"""Write a recipe as a TOML file that depends on no base recipe or preset."""

import os
from collections.abc import Sequence

from sfod_lava.datasets.settings import ImageSettings
from sfod_lava.files import PathLike, write_result
from sfod_lava.models.presets import Architecture
from sfod_lava.training.recipe import DATA_DEFAULTS, DEPENDENCY_KEYS, FORMAT_VERSION, Recipe


def write_recipe(recipe: Recipe, path: PathLike, comments: Sequence[str] = (), overwrite: bool = False) -> None:
    """Write `recipe` to `path`, below one line for each of `comments`. Replacing another file needs `overwrite`."""
    import tomlkit

    values = recipe.model_dump(exclude={"images"} if recipe.images == ImageSettings() else None, exclude_none=True)
    for key, field in Architecture.model_fields.items():  # most belong to another backbone
        if getattr(recipe.model, key) == field.default:
            values["model"].pop(key, None)
    for key in DEPENDENCY_KEYS:  # a relative path in a file is relative to that file
        if os.path.exists(values["training"].get(key, "")):
            values["training"][key] = os.path.abspath(values["training"][key])
    for flag, keys in DATA_DEFAULTS.items():
        if values.pop(flag, False):
            values[flag] = tomlkit.item(True).comment(f"the data replaces model.{'.'.join(keys)}")
    header = "".join(f"# {comment}\n" for comment in comments)
    write_result(path, (header + tomlkit.dumps({"version": FORMAT_VERSION} | values)).encode(), overwrite)
