"""Recipes: the model and training settings, read from TOML. Imports torch only to trace a custom backbone or head."""

import json
import operator
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from sfod_lava import netx
from sfod_lava.datasets.directories import CHECKPOINT_NAME
from sfod_lava.datasets.protocols import PROTOCOLS
from sfod_lava.datasets.settings import ImageSettings
from sfod_lava.errors import InputError
from sfod_lava.events import Size
from sfod_lava.events.formats.columns import normalise_time_unit
from sfod_lava.files import (
    CaseInsensitive,
    PathLike,
    Settings,
    get_bundled_directory,
    read_toml,
    resolve_named_file,
    validate_settings,
)
from sfod_lava.files.limits import MAX_NESTING
from sfod_lava.files.settings import parse_toml
from sfod_lava.graph.network import MAX_WINDOW_US, Encoder, Fraction, SensorDimension
from sfod_lava.models.presets import PRESETS, Architecture

RECIPE_DIRECTORY = Path(__file__).parent / "recipes"
RECIPE_SEARCH_DIRECTORIES = (RECIPE_DIRECTORY, get_bundled_directory("export"))
DEPENDENCY_KEYS = ("start_from", "teacher")  # keys that name another training
HYBRID_KEY = "hybrid"
DEFAULT_RECIPE = "sfod-tiny"
FORMAT_VERSION = 1
# Each flag means that this key of `[model]` is derived from the data.
DATA_DEFAULTS = {"classes_from_data": ("classes",), "window_from_data": ("encoder", "window_us")}


def resolve_checkpoint_path(path: PathLike) -> Path:
    """Return the checkpoint file in the training directory `path`, or `path` itself if it is not a directory."""
    return Path(path) / CHECKPOINT_NAME if os.path.isdir(path) else Path(path)


def _parse_size(size: object) -> object:
    return re.split(r"\s*[xX]\s*", size) if isinstance(size, str) else size


DependencySource = Annotated[
    str | None, BeforeValidator(lambda name: name or None)
]  # `false` unsets a base recipe's value


class OptimizerSettings(Settings):
    """The settings of an optimiser with a cosine learning-rate schedule."""

    batch_size: PositiveInt
    learning_rate: PositiveFloat
    optimizer: Annotated[Literal["adamw", "muon", "sgd"], CaseInsensitive] = "adamw"
    weight_decay: NonNegativeFloat = 0
    clip_norm: PositiveFloat = 1
    warmup: Fraction = 0  # the fraction of the steps over which the learning rate rises linearly from 0


class TrainingSettings(OptimizerSettings):
    """The `[training]` table: the paper's settings and optional additions. `docs/recipes.md` explains each key."""

    epochs: PositiveInt
    accumulate: PositiveInt = 1  # batches per update
    loss: Annotated[Literal["mse", "cross-entropy"], CaseInsensitive] = "mse"  # a classifier's
    detection_loss: Annotated[Literal["ssd", "aligned"], CaseInsensitive] = "ssd"
    operations_penalty: NonNegativeFloat = 0
    operations_target: Fraction = 0  # the fraction of active synapses below which there is no penalty
    start_from: DependencySource = None  # a checkpoint, an exported network, or a recipe to train first
    teacher: DependencySource = None  # a checkpoint, or a recipe to train first
    distillation: Fraction = 0.5  # the weight of the teacher's loss; the labels' loss has 1 minus this
    feature_distillation: NonNegativeFloat = 0  # the weight of the loss against the teacher's feature maps
    freeze: bool = False  # freeze the backbone
    average: float = Field(0, ge=0, lt=1)  # the decay of the weights' moving average; 0 disables it
    flip: bool = True
    shift: NonNegativeInt = 0  # the largest random shift, in the network's pixels
    zoom: Fraction = 0
    drop: Fraction = 0
    reverse: bool = False
    invert: bool = False
    holdout: float = Field(0, ge=0, le=0.5)  # of the training recordings, if the data has no validation split
    keep: Annotated[Literal["last", "best"], CaseInsensitive] = "last"
    validate_every: PositiveInt = 1  # epochs
    loader_processes: int = Field(0, ge=0, le=256)


class GeneratedScenes(Settings):
    """The number of scenes to generate for each split: streets without a data set, or collages of its cut-outs."""

    train: PositiveInt
    val: NonNegativeInt = 0
    test: PositiveInt
    scenes: Annotated[Literal["streets", "collages"], CaseInsensitive] = "streets"


class Recipe(Settings):
    """The model, data and training settings of a detector or a classifier."""

    name: str
    seed: NonNegativeInt = Field(0, lt=1 << 32)
    # The width and height, for files that do not state them.
    sensor: Annotated[tuple[SensorDimension, SensorDimension] | None, BeforeValidator(_parse_size)] = None
    time_unit: Annotated[str | None, AfterValidator(normalise_time_unit)] = None
    camera: str | None = Field(default=None, exclude_if=operator.not_)  # for files with several event streams
    protocol: Annotated[Literal[tuple(PROTOCOLS)] | None, CaseInsensitive] = None  # type: ignore[valid-type]
    classes_from_data: bool = False
    window_from_data: bool = Field(default=False, exclude_if=operator.not_)  # until `resolve_window`
    model: Architecture
    training: TrainingSettings
    generated: GeneratedScenes | None = None
    images: ImageSettings = ImageSettings()

    @model_validator(mode="after")
    def _check_shift(self) -> "Recipe":
        input_size = min(self.model.encoder.width, self.model.encoder.height)
        if 2 * self.training.shift > input_size:
            raise ValueError(
                f"training.shift is more than half of the input size {input_size}, got {self.training.shift}"
            )
        return self

    @property
    def sensor_size(self) -> Size | None:
        return Size(*self.sensor) if self.sensor else None

    def resolve_classes(self, data_classes: Sequence[str]) -> "Recipe":
        """Return the recipe with `data_classes`, unless it sets `model.classes`."""
        if not self.classes_from_data:
            return self
        return self.model_copy(update={"model": self.model.model_copy(update={"classes": tuple(data_classes)})})

    def resolve_window(self, window_us: int | None) -> "Recipe":
        """Return the recipe with windows of `window_us`, unless it sets a length. None keeps the preset's."""
        if not self.window_from_data:
            return self
        encoder = self.model.encoder
        encoder = encoder.model_copy(update={"window_us": min(window_us or encoder.window_us, MAX_WINDOW_US)})
        return self.replace_encoder(encoder).model_copy(update={"window_from_data": False})

    def replace_encoder(self, encoder: Encoder) -> "Recipe":
        """Return a copy of the recipe whose model has `encoder`."""
        return self.model_copy(update={"model": self.model.model_copy(update={"encoder": encoder})})


def load_recipe(name: Recipe | PathLike, changes: Sequence[str] = ()) -> Recipe:
    """Return a detector's or classifier's validated recipe. The arguments are those of `read_recipe_values`."""
    return build_recipe(*read_recipe_values(name, changes))


def read_recipe_values(name: Settings | PathLike, changes: Sequence[str]) -> tuple[dict[str, Any], object]:
    """Return a recipe's unvalidated values, and the origin to name in error messages.

    Args:
        name: A recipe object, a TOML file, a bundled recipe's name, or a preset's name. A preset gets the paper's
            recipe for its task.
        changes: Lines of TOML that override the values, such as `training.epochs = 3`.
    """
    if isinstance(name, Settings):
        values = name.model_dump()
    else:
        values, default_name = _read_with_bases(name, ())
        values = {"name": default_name} | values
    for change in [changes] if isinstance(changes, str) else changes:
        override = _parse_override(change)
        values = _merge_tables(values, override)
        for flag, keys in DATA_DEFAULTS.items():
            if _has_value(override.get("model"), keys):
                values.pop(flag, None)
    origin = values["name"] if isinstance(name, Settings) else name
    return values, origin


def _has_value(values: object, keys: Sequence[str]) -> bool:
    """Return whether nested tables `values` hold a value at the path `keys`."""
    return not keys or (isinstance(values, dict) and keys[0] in values and _has_value(values[keys[0]], keys[1:]))


def _list_bundled_names() -> set[str]:
    return {path.stem for directory in RECIPE_SEARCH_DIRECTORIES for path in directory.glob("*.toml")}


def is_recipe(name: str) -> bool:
    """Return whether `name` is a TOML file or a bundled recipe's name, rather than a checkpoint or its directory."""
    return name.lower().endswith(".toml") or (
        name.lower() in _list_bundled_names() and not resolve_checkpoint_path(name).is_file()
    )


def is_exported_network(name: str) -> bool:
    """Return whether `name` is a NetX file or a shipped network's name, and not also a training directory."""
    return netx.is_network(name) and not (os.path.isdir(name) and resolve_checkpoint_path(name).is_file())


def list_dependencies(recipe: Recipe) -> dict[str, str]:
    """Return the recipes to train before `recipe`, by the key of `[training]` that names each."""
    names = {key: name for key in DEPENDENCY_KEYS if (name := getattr(recipe.training, key)) and is_recipe(name)}
    return {key: name for key, name in names.items() if key != "start_from" or not is_exported_network(name)}


def _read_with_bases(name: PathLike, derived_paths: tuple[Path, ...]) -> tuple[dict[str, Any], str]:
    """Return the values of the recipe `name` merged over those of its `base`, and the recipe's default name.

    Paths are resolved relative to the file that contains them. `derived_paths` are the files that inherit from this
    one, for detecting cycles.
    """
    preset_name = str(name).lower()
    if not os.path.isfile(name) and preset_name in PRESETS.keys() - _list_bundled_names():
        paper_recipe = "gen1" if PRESETS[preset_name].decoder else "ncars-paper"
        values, _ = _read_with_bases(RECIPE_DIRECTORY / f"{paper_recipe}.toml", ())
        return values | {"preset": preset_name}, preset_name
    path = resolve_named_file(name, RECIPE_SEARCH_DIRECTORIES, ".toml", "a recipe, a preset's name")
    if path.resolve() in derived_paths:
        raise InputError(f"{path} is its own base; set `base` to another recipe")
    if len(derived_paths) >= MAX_NESTING:
        raise InputError(f"{path}: its chain of bases exceeds the limit of {MAX_NESTING}; shorten it")
    values = read_toml(path, FORMAT_VERSION)
    training = values.get("training")
    for key in DEPENDENCY_KEYS:
        if not isinstance(training, dict) or not isinstance(training.get(key), str):
            continue
        if training[key].lower() not in {"", *_list_bundled_names()}:
            training[key] = os.path.abspath(path.parent / training[key])
    base = values.pop("base", None)
    if base is not None:
        sibling_path = path.parent / str(base)
        base_name = sibling_path if os.path.isfile(sibling_path) else str(base)
        base_values, _ = _read_with_bases(base_name, (*derived_paths, path.resolve()))
        values = _merge_tables(base_values, values)
    return values, path.stem


def _parse_override(change: str) -> dict[str, Any]:
    """Parse a `KEY=VALUE` override. A value that is not valid TOML is a string, since shells strip quotes."""
    key, _, value = (part.strip() for part in change.partition("="))
    if not re.fullmatch(r"\w[\w-]*(\.[\w-]+)*", key) or not value:
        raise InputError(f"'{change}' is not a recipe override of the form KEY=VALUE, such as training.epochs=3")
    try:
        return parse_toml(f"{key} = {value}", key)
    except InputError:
        return parse_toml(f"{key} = {json.dumps(value, ensure_ascii=False)}", key)


def list_override_keys(changes: Sequence[str]) -> set[str]:
    """Return the dotted keys that the overrides in `changes` set, such as "model.encoder.steps"."""
    return {key for change in changes for key in _list_leaf_keys(_parse_override(change))}


def _list_leaf_keys(table: dict[str, Any], prefix: str = "") -> list[str]:
    keys = []
    for key, value in table.items():
        keys += _list_leaf_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]
    return keys


def build_recipe(values: dict[str, Any], origin: object) -> Recipe:
    """Return the validated recipe, applying the `[model]` table over its `preset`. Errors name `origin`."""
    if HYBRID_KEY in values:
        raise InputError(f"{origin} is a hybrid network's recipe; `run` it, and give the network that it writes")
    model = values.get("model", {})
    from_data = {flag: not _has_value(model, keys) for flag, keys in DATA_DEFAULTS.items()}
    if (preset := values.pop("preset", None)) is not None:
        if str(preset).lower() not in PRESETS:
            raise InputError(f"{origin}: there is no preset '{preset}'; choose one of: {', '.join(PRESETS)}")
        model = _merge_tables(PRESETS[str(preset).lower()].model_dump(), model)
    recipe = validate_settings(Recipe, from_data | values | {"model": model}, origin)
    if not recipe.model.has_import_paths:
        return recipe
    from sfod_lava.models.backbones.custom import import_network

    return recipe.model_copy(update={"model": import_network(recipe.model, recipe.seed).architecture})


def _merge_tables(base: Any, overrides: Any) -> Any:
    """Return `base` updated with `overrides`, merging nested tables recursively."""
    if not (isinstance(base, dict) and isinstance(overrides, dict)):
        return overrides
    return base | {key: _merge_tables(base.get(key), value) for key, value in overrides.items()}
