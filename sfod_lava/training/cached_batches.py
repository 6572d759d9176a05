"""Simulated windows that are stored with a teacher's feature maps, and reused in every pass of a training."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sfod_lava.distributed import DistributedContext
from sfod_lava.events import cache
from sfod_lava.files.digest import compute_digest
from sfod_lava.graph.nodes import Array
from sfod_lava.models.model import Model
from sfod_lava.progress import ProgressBar
from sfod_lava.training.batches import Batch
from sfod_lava.training.image_batches import FIXED_BATCH_SIZE, ImageBatches, expand_to_spikes
from sfod_lava.training.recipe import Recipe

FORMAT_VERSION = 2  # increment when the simulator's output changes
CHUNK_SIZE = 32 * FIXED_BATCH_SIZE  # windows per cache entry
UNRELATED_SETTINGS = {"cached_windows", "validation_windows", "windows_per_epoch"}


class CachedBatches:
    """A `BatchSource` that shuffles `images.cached_windows` windows of `source`, rounded up to whole cache entries.

    Each entry depends only on the data, the simulator's settings and the teacher, so other recipes share it, and an
    interrupted run loses at most one.
    """

    def __init__(self, source: ImageBatches, recipe: Recipe, teacher: Model | None, show_progress: bool) -> None:
        self._batch_count = len(source)
        self._recipe = recipe
        self._teacher = teacher
        self._world = DistributedContext.read_environment()
        self._chunk_size = min(CHUNK_SIZE, recipe.images.cached_windows)
        teacher_weights = [values.numpy(force=True) for values in teacher.state_dict().values()] if teacher else []
        digest = compute_digest(
            source.compute_digest(),
            (teacher and teacher.architecture, teacher_weights),
            recipe.images.model_dump(exclude=UNRELATED_SETTINGS),
            (recipe.model.encoder, recipe.model.classes, recipe.protocol, recipe.seed),
            (recipe.training.flip, source.device.type, self._chunk_size),
        )
        chunk_count = math.ceil(recipe.images.cached_windows / self._chunk_size)
        # Each process starts at another entry, and later finds the others' entries complete.
        indices = np.roll(np.arange(chunk_count), chunk_count * self._world.rank // self._world.size).tolist()
        chunks = {}
        with ProgressBar("Caching windows", "file", chunk_count, show_progress and self._world.rank == 0) as bar:
            for index in indices:
                key = cache.compute_key("windows", FORMAT_VERSION, digest, index)
                path = cache.ensure_entry(key, partial(self._write_chunk, source, index), is_complete=_is_complete)
                chunks[index] = np.load(path, "r")
                bar.update()
        self._chunks = [chunks[index] for index in range(chunk_count)]

    def __len__(self) -> int:
        return self._batch_count

    def __getitem__(self, step: int) -> tuple[Tensor, ...]:
        """Return the bitmasks, the labels and the teacher's float16 maps of the step's windows."""
        batch_size = self._recipe.training.batch_size
        window_count = len(self._chunks) * self._chunk_size
        pass_index, position = divmod(step, max(1, window_count // batch_size))
        order = np.random.default_rng([self._recipe.seed, pass_index]).permutation(window_count)
        indices = order.take(position * batch_size + np.arange(batch_size), mode="wrap")
        chunk_indices, rows = np.divmod(indices[self._world.rank :: self._world.size], self._chunk_size)
        records = [self._chunks[index][row] for index, row in zip(chunk_indices, rows, strict=True)]
        field_names = records[0].dtype.names
        return tuple(torch.from_numpy(np.stack([record[name] for record in records])) for name in field_names)

    def move_to_device(self, device: torch.device) -> None:
        """Do nothing: this source keeps no data on the device."""

    def prepare_batch(self, *tensors: Tensor) -> Batch:
        bitmasks, labels, *maps = tensors
        teacher_maps = [level.float().movedim(-1, 1) for level in maps]
        return Batch(expand_to_spikes(bitmasks, self._recipe.model.encoder), labels, teacher_maps)

    def _write_chunk(self, source: ImageBatches, chunk_index: int, path: Path) -> None:
        starts = range(0, self._chunk_size, FIXED_BATCH_SIZE)
        batches = [self._simulate_fields(source, chunk_index, start) for start in starts]
        fields = [np.concatenate(field)[: self._chunk_size] for field in zip(*batches, strict=True)]
        record_dtype = np.dtype([("", field.dtype, field.shape[1:]) for field in fields])
        with path.open("wb") as file:
            np.save(file, np.rec.fromarrays(fields, record_dtype))

    @torch.no_grad()
    def _simulate_fields(self, source: ImageBatches, *entropy: int) -> list[Array]:
        """Return the bitmasks and labels of one batch, and the teacher's (N, H, W, C) maps."""
        bitmasks, labels = source.simulate_seeded_batch(FIXED_BATCH_SIZE, *entropy)
        fields = [bitmasks, labels]
        if self._teacher:
            spikes = expand_to_spikes(bitmasks, self._recipe.model.encoder)
            maps, _ = self._teacher.to(spikes.device).extract_features(spikes)
            fields += [level.movedim(1, -1).half() for level in maps]
        return [field.numpy(force=True) for field in fields]


def _is_complete(path: Path) -> bool:
    try:
        np.load(path, "r")
    except (ValueError, EOFError):
        return False
    return True
