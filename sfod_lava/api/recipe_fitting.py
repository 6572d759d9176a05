"""`fit --output`: scale a recipe to a budget of cores, and write the result."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sfod_lava.api.arguments import is_recipe_name
from sfod_lava.api.fitting import compute_core_budget, compute_scaled_shift, find_recipe, fit, load_limits
from sfod_lava.api.recipe_data import apply_dataset
from sfod_lava.compiler.fitting import Fit
from sfod_lava.errors import InputError
from sfod_lava.events import Size
from sfod_lava.files import PathLike, validate_settings
from sfod_lava.files.display import Displayable
from sfod_lava.files.paths import resolve_output_file
from sfod_lava.models.presets import PRESETS
from sfod_lava.models.scaling import ModelValues, replace_encoder_values, require_scalable
from sfod_lava.models.search import MIN_UTILIZATION, ArchitectureSearch
from sfod_lava.training.recipe import DEPENDENCY_KEYS, Recipe, is_recipe, list_override_keys, load_recipe
from sfod_lava.training.recipe_writer import write_recipe

BASE_RECIPE = "chain"  # the settings for training a small detector from random weights
LAYER_KEYS = ("chain", "branches", "growth", "dense_layers", "transitions", "extras", "fusion_channels", "pyramid")
# The keys of `[model]` that each dependency needs unchanged.
KEYS_BY_DEPENDENCY = {"start_from": LAYER_KEYS, "teacher": ("encoder.width", "encoder.height", "encoder.steps")}


@dataclass(frozen=True, repr=False)
class FittedRecipe(Displayable):
    """The result of `fit_recipe`. `capability` is an unvalidated proxy for accuracy, and is 1 for the original."""

    displayed_attributes = ("fit", "budget_cores", "capability", "notes")

    recipe: Recipe
    fit: Fit
    budget_cores: int
    capability: float
    notes: list[str]


def fit_recipe(
    recipe: Recipe | PathLike,
    output: PathLike | None = None,
    profile: PathLike = "loihi2",
    changes: Sequence[str] = (),
    *,
    chips: int | None = None,
    cores: int | None = None,
    data: PathLike | None = None,
    sensor: Size | None = None,
    overwrite: bool = False,
) -> FittedRecipe:
    """Scale the input size, widths, depth and steps of `recipe` to `chips` or `cores` of `profile` (default: 1 chip).

    `recipe` is a recipe, a preset or a training's directory. The search keeps the keys that the overrides in `changes`
    set. The data set `data` gives the classes, the window length and, unless `sensor` does, the sensor's size.
    The result is written to the TOML file `output`, if given; replacing a different file needs `overwrite`.
    """
    if output is not None and resolve_output_file(output).suffix.lower() != ".toml":
        raise InputError(f"the output {output} must end in .toml")
    limits = load_limits(profile)
    budget_cores = compute_core_budget(limits, chips, cores)
    changes = [changes] if isinstance(changes, str) else list(changes)
    if sensor:
        changes.append(f"sensor={json.dumps(Size.from_pair(sensor))}")
    original = _load_original(recipe, changes)
    require_scalable(original.model, original.name)
    if data is not None:
        original = apply_dataset(original, data)
    original_fit = fit(original, profile)

    encoder = original.model.encoder
    sensor = original.sensor_size or Size(*encoder.sensor or (encoder.width, encoder.height))
    override_keys = list_override_keys(changes)
    fixed_keys = _list_fixed_keys(original, override_keys)
    search = ArchitectureSearch(original.model, limits, budget_cores, sensor, fixed_keys)
    if (best := search.find_most_capable()) is None:
        raise InputError(
            f"no size of {original.name} fits {budget_cores:,} cores of {profile} (unscaled: {original_fit.verdict}); "
            "raise the budget, set fewer keys, or start from another recipe or profile"
        )
    # Without this, files that state no size would be expected to have that of the new input.
    model = best.values if encoder.crops else replace_encoder_values(best.values, sensor=list(sensor))
    fitted, notes = _create_recipe(original, model, override_keys)
    result = search.get_fit(best)
    if result.cores < MIN_UTILIZATION * budget_cores:
        notes.append(f"it uses under {MIN_UTILIZATION:.0%} of the budget: no larger size within the limits was found")
    if output is not None:
        fitted = fitted.model_copy(update={"name": Path(output).stem})
        comment = f"Written by `sfod-lava fit`. It needs {result.cores:,} of a budget of {budget_cores:,} cores."
        write_recipe(fitted, output, [comment], overwrite)
    return FittedRecipe(fitted, result, budget_cores, best.capability, notes)


def _load_original(source: Recipe | PathLike, changes: Sequence[str]) -> Recipe:
    """Return the recipe of `source`. A detector's preset gets BASE_RECIPE's settings instead of those for GEN1."""
    if isinstance(source, str | os.PathLike) and is_recipe_name(source) and not is_recipe(os.fspath(source)):
        name = os.fspath(source).lower()
        if name in PRESETS and PRESETS[name].decoder and not os.path.isdir(source):
            return load_recipe(BASE_RECIPE, [f'preset="{name}"', f'name="{name}"', *changes])
    recipe = find_recipe(source, changes, is_required=True)
    assert recipe is not None
    return recipe


def _list_fixed_keys(recipe: Recipe, override_keys: set[str]) -> set[str]:
    """Return the keys of `[model]` that an override sets, or that a dependency in an override needs unchanged."""
    fixed_keys = {key.removeprefix("model.") for key in override_keys if key.startswith("model.")}
    for dependency, keys in KEYS_BY_DEPENDENCY.items():
        if f"training.{dependency}" in override_keys and getattr(recipe.training, dependency):
            fixed_keys.update(keys)
    return fixed_keys


def _create_recipe(original: Recipe, model: ModelValues, override_keys: set[str]) -> tuple[Recipe, list[str]]:
    """Return `original` with the `[model]` table `model` and settings that can train it, and notes on the changes."""
    values: dict[str, Any] = original.model_dump() | {"model": model}
    training = values["training"]
    notes = []
    if "training.shift" not in override_keys:
        training["shift"] = compute_scaled_shift(original, model)
    unscaled = original.model.model_dump(mode="json")
    is_changed = replace_encoder_values(model, sensor=None) != replace_encoder_values(unscaled, sensor=None)
    for key in DEPENDENCY_KEYS:
        if is_changed and training[key] and f"training.{key}" not in override_keys:
            training[key] = None
            notes.append(f"training.{key} was removed, because it belongs to the unscaled network")
    if original.training.teacher and not training["teacher"]:
        training["feature_distillation"] = 0
    if original.training.start_from and not training["start_from"]:
        training["freeze"] = False
        if "training.epochs" not in override_keys:
            training["epochs"] = max(training["epochs"], load_recipe(BASE_RECIPE).training.epochs)
    if original.classes_from_data and not original.model.has_head:
        values["classes_from_data"] = False
        classes = ", ".join(original.model.classes)
        notes.append(f"the classes are fixed to {classes}, because their number affects the cores; --data sets them")
    return validate_settings(Recipe, values, original.name), notes
