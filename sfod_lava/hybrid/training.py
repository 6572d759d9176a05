"""Train a hybrid network with the same Lightning loop and checkpoint format as other networks."""

import logging
from collections.abc import Sequence
from pathlib import Path

from lightning.pytorch import Callback

from sfod_lava.distributed import DistributedContext
from sfod_lava.errors import InputError
from sfod_lava.files.digest import compute_digest
from sfod_lava.hybrid.base import Hybrid
from sfod_lava.hybrid.dataset import HybridDataset
from sfod_lava.hybrid.storage import load_hybrid_checkpoint
from sfod_lava.training.checkpoint import TrainingState
from sfod_lava.training.resuming import check_resumable
from sfod_lava.training.trainer import train_stages

log = logging.getLogger(__name__)


def train_hybrid(
    initial_model: Hybrid,
    dataset: HybridDataset,
    checkpoint_path: Path,
    show_progress: bool,
    device: str,
    callbacks: Sequence[Callback] = (),
) -> tuple[TrainingState, dict[str, float]]:
    """Resume the checkpoint at `checkpoint_path`, or train `initial_model` in place if there is none.

    Returns the final training state and the metrics of the last step.
    """
    if DistributedContext.read_environment().size > 1:
        raise InputError("a hybrid network trains in one process; start it without torchrun or srun")
    recipe = initial_model.recipe
    check_resumable(checkpoint_path, recipe)  # before the data is read, which is slow
    training_split = dataset.read_training_split()
    data_digest = compute_digest(training_split)
    check_resumable(checkpoint_path, recipe, data_digest)
    if checkpoint_path.exists():
        checkpoint = load_hybrid_checkpoint(checkpoint_path)
    else:
        checkpoint = TrainingState(recipe, initial_model, dataset.description, data_digest)
    log.info("Training %s from step %d", recipe.name, checkpoint.step)
    model: Hybrid = checkpoint.model
    return checkpoint, train_stages(
        checkpoint, checkpoint_path, model.create_stages(training_split), show_progress, device, callbacks
    )
