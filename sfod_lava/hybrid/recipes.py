"""Recipes of the hybrid networks, whose keys `docs/hybrid.md` describes. This module does not import torch."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from sfod_lava.errors import InputError
from sfod_lava.files import CaseInsensitive, Settings, validate_settings
from sfod_lava.graph.limits import MAX_WEIGHTS
from sfod_lava.graph.network import Encoder
from sfod_lava.models.presets import MAX_CLASSES, SPIKE_CODES
from sfod_lava.training.recipe import HYBRID_KEY, OptimizerSettings

Channels = Annotated[int, Field(gt=0, le=1024)]
SmallCount = Annotated[int, Field(gt=0, le=32)]
Classes = Annotated[int, Field(gt=0, le=MAX_CLASSES)]
ImageSize = Annotated[int, Field(gt=0, le=256)]
MAX_FEATURES = 1 << 16  # in the output of a classifier's convolutions
TASKS_PER_GROUP = 4  # the tasks of one group are related
Code = Annotated[Literal[SPIKE_CODES], CaseInsensitive]  # type: ignore[valid-type]


class Phase(OptimizerSettings):
    """One training phase: an optimizer schedule and its number of steps."""

    steps: PositiveInt


class SceneCounts(Settings):
    """The number of scenes to generate, or the maximum number to read, for each split."""

    train: PositiveInt
    test: PositiveInt

    def get_count(self, split: str) -> int:
        """Return the count for `split`; every split other than "train" uses `test`."""
        return self.train if split == "train" else self.test


class HybridRecipe(Settings):
    """The keys common to all hybrid recipes. `hybrid` selects the subclass."""

    name: str
    hybrid: Annotated[str, CaseInsensitive]
    seed: NonNegativeInt = Field(0, lt=1 << 32)


class CodingRecipe(HybridRecipe):
    encoder: Code = "learnable"  # with `decoder`, the pair that is exported
    decoder: Code = "learnable"
    grid: bool = True
    window: int = Field(100, ge=3, le=1024)
    image: tuple[Literal[1, 3], ImageSize, ImageSize]  # channels, height and width
    classes: Classes = 10
    channels: Annotated[tuple[Channels, ...], Field(min_length=1, max_length=16)]  # of the classifier's convolutions
    units: Phase
    classifier: Phase

    @model_validator(mode="after")
    def _check_limits(self) -> "CodingRecipe":
        pooling_count = len(self.channels) // 2
        feature_count = self.channels[-1] * math.prod(self.image[1:]) // 4**pooling_count
        if feature_count > MAX_FEATURES:
            raise ValueError(
                f"the convolutions output {feature_count:,} features, more than the limit of {MAX_FEATURES:,}; "
                "add layers to `channels`"
            )
        return self


class SensingRecipe(HybridRecipe):
    width: int = Field(ge=32, le=2048)
    height: int = Field(ge=32, le=2048)
    frame_us: int = Field(30_000, ge=600, le=6_000_000, multiple_of=6)
    profile: str = "tianjic"
    steps: SmallCount = 4
    micro_bins: SmallCount = 2
    decoding: Annotated[Literal["rate", "learnable"], CaseInsensitive] = "learnable"
    channels: Channels  # of the stem
    bottlenecks: tuple[SmallCount, SmallCount]
    head_channels: Channels
    rounds: int = Field(1, gt=0, le=1000)
    scenes: SceneCounts
    ann: Phase
    snn: Phase


class ModulationRecipe(HybridRecipe):
    encoder: Encoder
    classes: Classes = 10
    tasks: int = Field(gt=TASKS_PER_GROUP, le=4096, multiple_of=TASKS_PER_GROUP)
    other_tasks: int = Field(ge=0, le=4096, multiple_of=TASKS_PER_GROUP)  # used only to train the modulator
    neurons: int = Field(512, gt=0, le=8192)
    thresholds: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.2, 0.2, 0.2)  # of the branch's layers
    open_share: float = Field(0.1, gt=0, lt=1)
    sharpness: PositiveFloat = 1
    baselines: bool = True
    ann_learning_rate: PositiveFloat | None = None  # of the ANN-only baseline's branch
    modulator: Phase
    branch: Phase  # for each task

    @model_validator(mode="after")
    def _check_limits(self) -> "ModulationRecipe":
        min_batch_size = TASKS_PER_GROUP * TASKS_PER_GROUP
        if self.modulator.batch_size < min_batch_size:
            raise ValueError(
                f"modulator.batch_size must be at least {min_batch_size} to include unrelated tasks, "
                f"got {self.modulator.batch_size}"
            )
        element_count = math.prod(self.encoder.shape) * max(self.neurons, self.tasks + self.other_tasks)
        if element_count > MAX_WEIGHTS:
            raise ValueError(
                f"inputs x max(neurons, tasks + other_tasks) is {element_count:,}, past the limit of {MAX_WEIGHTS:,}"
            )
        return self


class ReasoningRecipe(HybridRecipe):
    objects: int = Field(6, ge=6, le=10)
    events: int = Field(20, ge=20, le=50)
    steps: int = Field(128, ge=1, le=1024)
    noise: NonNegativeFloat = 0.02
    channels: Channels = 16
    scenes: SceneCounts
    collisions: Phase


RECIPE_TYPES: dict[str, type[HybridRecipe]] = {
    "units": CodingRecipe,
    "sensing": SensingRecipe,
    "modulation": ModulationRecipe,
    "reasoning": ReasoningRecipe,
}


def parse_hybrid_recipe(values: dict[str, Any], origin: object) -> HybridRecipe:
    """Validate `values` as the recipe type that their `hybrid` key selects. `origin` names them in error messages."""
    if (kind := str(values.get(HYBRID_KEY)).lower()) not in RECIPE_TYPES:
        raise InputError(f"{origin}: there is no hybrid network '{kind}'; choose one of: {', '.join(RECIPE_TYPES)}")
    return validate_settings(RECIPE_TYPES[kind], values, origin)
