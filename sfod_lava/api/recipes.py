"""Load a recipe of any kind: a detector's, a classifier's or a hybrid network's."""

from collections.abc import Sequence

from sfod_lava.files import PathLike
from sfod_lava.hybrid.recipes import HybridRecipe, parse_hybrid_recipe
from sfod_lava.training.recipe import HYBRID_KEY, Recipe, build_recipe, read_recipe_values

type AnyRecipe = Recipe | HybridRecipe


def load_recipe(name: AnyRecipe | PathLike, changes: Sequence[str] = ()) -> AnyRecipe:
    """Load a TOML file, a shipped recipe by name, or a preset with the paper's recipe for its task.

    Each of `changes` is a line of TOML that overrides a key, such as `training.epochs = 3`.
    """
    values, origin = read_recipe_values(name, changes)
    return (parse_hybrid_recipe if HYBRID_KEY in values else build_recipe)(values, origin)
