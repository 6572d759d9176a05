"""Training checkpoints. They contain only arrays and JSON, so loading one executes no code."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from pydantic import Field, JsonValue, NonNegativeInt

from sfod_lava.errors import InputError
from sfod_lava.files import PathLike, Settings, require_file, validate_settings, write_atomically
from sfod_lava.files.archive import open_archive, write_archive
from sfod_lava.graph.network import Encoder, Network, Provenance
from sfod_lava.models.model import Model
from sfod_lava.training.recipe import HYBRID_KEY, Recipe, resolve_checkpoint_path

FORMAT_VERSION = 1
CORRUPTION_MESSAGE = "is truncated, damaged, or not a checkpoint from `sfod-lava train`; give an intact one"
log = logging.getLogger(__name__)

type Weights = dict[str, torch.Tensor]


class CheckpointMetadata(Settings):
    """The JSON part of a checkpoint file. `TrainingState` documents the fields."""

    recipe: dict[str, JsonValue]
    data: str
    data_digest: str
    step: NonNegativeInt
    scores: dict[int, dict[str, float]]
    total_steps: NonNegativeInt | None = None
    dependency_digests: dict[str, str] = Field(default_factory=dict)


@dataclass
class TrainingState:
    """The state that every training saves, whether of a detector, a classifier or a hybrid network."""

    TENSOR_GROUPS: ClassVar[tuple[str, ...]] = ("optimizer",)  # the fields that are saved as arrays, besides `model`

    recipe: Any
    model: Any
    data: str  # a human-readable description
    data_digest: str  # identifies the training files, for resuming
    step: int = 0
    scores: dict[int, dict[str, float]] = field(default_factory=dict)  # on the validation split, by epoch
    optimizer: Weights = field(default_factory=dict)  # its state, as `PARAMETER/KEY`
    total_steps: int | None = None  # None if the file does not store it
    dependency_digests: dict[str, str] = field(default_factory=dict)  # of the weights of `start_from` and `teacher`

    @property
    def is_finished(self) -> bool:
        return self.total_steps is None or self.step >= self.total_steps

    def update_provenance(self, provenance: Provenance) -> Provenance:
        """Return `provenance` with this training's name, data and progress. `trained` requires a finished training."""
        stopped_at_step = None if self.is_finished else self.step or None
        if stopped_at_step:
            log.warning("%s stopped at step %d; its `train` command resumes it", self.recipe.name, stopped_at_step)
        fields = {
            "name": self.recipe.name,
            "data": self.data,
            "trained": self.is_finished and self.step > 0,
            "stopped_at_step": stopped_at_step,
        }
        return provenance.model_copy(update=fields)

    def save_file(self, path: PathLike) -> None:
        """Write the state to `path` atomically."""
        metadata = {name: getattr(self, name) for name in CheckpointMetadata.model_fields}
        metadata["recipe"] = self.recipe.model_dump(mode="json")
        groups = {"model": self.model.state_dict()} | {name: getattr(self, name) for name in self.TENSOR_GROUPS}
        arrays = {
            f"{group}/{name}": tensor.numpy(force=True) for group in groups for name, tensor in groups[group].items()
        }
        with write_atomically(path) as temporary_path:
            write_archive(temporary_path, FORMAT_VERSION, json.dumps(metadata), arrays, compress=False)

    @classmethod
    def restore_from_arrays(
        cls, description: CheckpointMetadata, arrays: Any, recipe: Any, model: torch.nn.Module
    ) -> Any:
        """Return the state from the results of `open_checkpoint`, loading the stored weights into `model`."""
        model.load_state_dict(read_group(arrays, "model"))
        fields: dict[str, Any] = dict(description, recipe=recipe, model=model.eval())
        fields.update({name: read_group(arrays, name) for name in cls.TENSOR_GROUPS})
        model_shapes = get_shapes(model.state_dict())
        for group in ("averaged", "best"):
            if fields.get(group) and get_shapes(fields[group]) != model_shapes:
                raise KeyError(f"the '{group}' weights do not match the model")
        return cls(**fields)


def read_group(arrays: Any, group: str) -> Weights:
    """Return the tensors that a checkpoint's `arrays` hold under `group/`, by the rest of their keys."""
    prefix = f"{group}/"
    return {key.removeprefix(prefix): torch.from_numpy(arrays[key]) for key in arrays.files if key.startswith(prefix)}


def get_shapes(weights: Weights) -> dict[str, torch.Size]:
    """Return the shape of each tensor of `weights`, by name."""
    return {name: values.shape for name, values in weights.items()}


@dataclass
class Checkpoint(TrainingState):
    """The training state of a detector or a classifier."""

    TENSOR_GROUPS: ClassVar = ("optimizer", "averaged", "best", "adapters")

    recipe: Recipe
    model: Model
    averaged: Weights = field(default_factory=dict)
    best: Weights = field(default_factory=dict)  # the weights to export; empty if those are the model's
    adapters: Weights = field(default_factory=dict)  # of feature distillation; the Objective updates them in place

    @staticmethod
    def load_file(path: PathLike, use_best: bool = False) -> "Checkpoint":
        """Load the checkpoint file at `path`, or in the training directory `path`.

        With `use_best`, the model gets the weights to export (best or averaged) instead of the latest ones.
        """
        with open_checkpoint(path) as (description, arrays):
            if HYBRID_KEY in description.recipe:
                raise InputError(f"{path} is a hybrid network's training; give a detector's or a classifier's")
            recipe = validate_settings(Recipe, description.recipe, path)
            recipe = recipe.replace_encoder(recipe.model.encoder.restore_resize(recipe.sensor))
            checkpoint: Checkpoint = Checkpoint.restore_from_arrays(description, arrays, recipe, Model(recipe.model))
            if use_best and (weights := checkpoint.best or checkpoint.averaged):
                checkpoint.model.load_state_dict(weights)
            return checkpoint

    @property
    def encoder(self) -> Encoder:
        """The model's encoder, with the sensor size that it was trained on."""
        encoder = self.recipe.model.encoder
        return encoder.model_copy(update={"sensor": self.recipe.sensor or encoder.sensor})

    @property
    def is_finished(self) -> bool:
        """Whether the last step has run. Without `total_steps`, the scores, `best` and `step` are used to infer it."""
        if self.total_steps is not None:
            return super().is_finished
        training = self.recipe.training
        if self.scores:
            return max(self.scores) >= training.epochs
        if training.average and not self.best:
            return False
        return training.accumulate > 1 or self.step % training.epochs == 0

    def export_network(self) -> Network:
        """Return the model as an integer network, with this training's encoder and provenance."""
        network = self.model.export_network()
        provenance = self.update_provenance(network.provenance).model_copy(update={"protocol": self.recipe.protocol})
        return replace(network, encoder=self.encoder, provenance=provenance)


def is_hybrid_checkpoint(path: PathLike) -> bool:
    """Return whether the checkpoint at or in `path` is that of a hybrid network."""
    with open_checkpoint(path) as (description, _):
        return HYBRID_KEY in description.recipe


@contextmanager
def open_checkpoint(path: PathLike) -> Iterator[tuple[CheckpointMetadata, Any]]:
    """Yield the metadata and the lazily read arrays of the checkpoint at or in `path`."""
    file = require_file(resolve_checkpoint_path(path), "a checkpoint, which `sfod-lava train` writes")
    error_message = CORRUPTION_MESSAGE
    if file.suffix == ".net":
        error_message = "is an exported network, not a checkpoint; give the output of `train`"
    with open_archive(file, FORMAT_VERSION, error_message) as (metadata, arrays):
        if "recipe" not in metadata:
            raise InputError(f"{file} {CORRUPTION_MESSAGE}")
        yield validate_settings(CheckpointMetadata, metadata, file), arrays
