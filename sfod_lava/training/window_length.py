"""Take the window length from a checkpoint when a recipe does not set `model.encoder.window_us`."""

from pathlib import Path

from sfod_lava.files import PathLike, validate_settings
from sfod_lava.training.recipe import HYBRID_KEY, Recipe, list_dependencies, resolve_checkpoint_path


def read_stored_recipe(path: PathLike) -> Recipe | None:
    """Return the recipe of the detector's or classifier's checkpoint at or in `path`, or None if there is none."""
    if not resolve_checkpoint_path(path).is_file():
        return None
    from sfod_lava.training.checkpoint import open_checkpoint

    with open_checkpoint(path) as (description, _):
        return None if HYBRID_KEY in description.recipe else validate_settings(Recipe, description.recipe, path)


def resolve_stored_window(recipe: Recipe, output_directory: Path) -> Recipe:
    """Return `recipe` with the window length of the training that it resumes, or else of its trained teacher."""
    if not recipe.window_from_data:
        return recipe
    stored = read_stored_recipe(output_directory)
    if stored is None and recipe.training.teacher and "teacher" not in list_dependencies(recipe):
        stored = read_stored_recipe(recipe.training.teacher)
    return recipe.resolve_window(stored.model.encoder.window_us) if stored else recipe
