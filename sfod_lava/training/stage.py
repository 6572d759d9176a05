"""A training stage: one loss and one cosine schedule. A detector has one; a hybrid network has several."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from sfod_lava.training.checkpoint import TrainingState
from sfod_lava.training.health import (
    check_weights,
    create_constant_loss_error,
    create_divergence_error,
    get_max_stalled_steps,
)
from sfod_lava.training.optimizers import create_optimizer, get_optimizer_state, restore_optimizer_state
from sfod_lava.training.recipe import OptimizerSettings

MAX_LOGGED_STEPS = 2000  # for each stage


class Stage(LightningModule):
    """`step_count` updates of `trainable_module`, which is or contains a part of the checkpoint's model."""

    batches_per_step = 1  # batches per update
    first_step = 0  # the total step count of the preceding stages
    checkpoint: TrainingState

    def __init__(self, title: str, trainable_module: nn.Module, schedule: OptimizerSettings, step_count: int) -> None:
        super().__init__()
        self.title = title
        self.trainable_module = trainable_module
        self.schedule = schedule
        self.step_count = step_count

    @property
    def completed_steps(self) -> int:
        return self.checkpoint.step - self.first_step

    def iterate_batches(self) -> Iterable[Any]:
        """Return the batches of the remaining steps. Each depends only on its step, so resuming is exact."""
        raise NotImplementedError

    def get_metrics(self) -> dict[str, float]:
        """Return the latest loss and validation scores."""
        return {}

    def get_progress_fields(self) -> dict[str, Any]:
        """Return the values that the progress bar displays in addition to the metrics."""
        return {}

    def finish_step(self) -> None:
        """Advance the checkpoint's step after an update.

        Lightning's step counter restarts on a resumed run, and its intervals can skip the last step, so neither is
        used.
        """
        self.checkpoint.step += 1

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = create_optimizer(self.trainable_module, self.schedule)
        if self.completed_steps:
            restore_optimizer_state(optimizer, self.checkpoint.optimizer)
        return optimizer

    def save_checkpoint(self, path: Path) -> None:
        """Write the checkpoint with the optimiser's state to `path`, or raise RunError if the weights have diverged."""
        check_weights(self.trainable_module, self.checkpoint.step)
        self.checkpoint.optimizer = get_optimizer_state(self.trainer.optimizers[0])
        self.checkpoint.save_file(path)

    def on_before_backward(self, loss: Tensor) -> None:
        self._last_loss = loss.detach()  # `self.log` would add 10 % to a small step

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # Lightning's gradient clipping rejects a fused optimiser.
        norm = torch.nn.utils.clip_grad_norm_(self.trainable_module.parameters(), self.schedule.clip_norm, foreach=True)
        self.check_gradient(norm)
        for group in optimizer.param_groups:
            group["lr"] = self.compute_learning_rate(self.completed_steps)

    def check_gradient(self, norm: Tensor) -> None:
        """Raise if the gradient's `norm` or the loss is not finite."""
        if not (norm + self._last_loss).isfinite():
            raise create_divergence_error(self.trainable_module, self.checkpoint.step + 1, float(self._last_loss))
        self.log_step(self.checkpoint.step + 1, {"loss": float(self._last_loss), "gradient_norm": float(norm)})

    def compute_learning_rate(self, completed_steps: int) -> float:
        """Return the rate after `done` updates: a cosine from the schedule's rate to 0, times a linear warm-up."""
        cosine = (1 + math.cos(math.pi * completed_steps / self.step_count)) / 2
        warmup_factor = min(1, (completed_steps + 1) / max(1, self.schedule.warmup * self.step_count))
        return self.schedule.learning_rate * cosine * warmup_factor

    def log_step(self, step: int, metrics: dict[str, float]) -> None:
        """Log an update's `metrics` and learning rate. A long stage logs evenly spaced steps only."""
        if step % math.ceil(self.step_count / MAX_LOGGED_STEPS) == 0:
            self.write_log(step, metrics | {"learning_rate": self.compute_learning_rate(step - 1 - self.first_step)})

    def write_log(self, step: int, metrics: dict[str, float]) -> None:
        if self.logger:
            self.logger.log_metrics(metrics, step)


class LossStage(Stage):
    """A stage defined by functions.

    `load_batch(step)` returns the arguments of `compute_loss`, and `on_finish` is called after the last update.
    """

    def __init__(
        self,
        title: str,
        trainable_module: nn.Module,
        schedule: OptimizerSettings,
        step_count: int,
        load_batch: Callable[[int], tuple[Any, ...]],
        compute_loss: Callable[..., Tensor],
        on_finish: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(title, trainable_module, schedule, step_count)
        self._load_batch = load_batch
        self._compute_loss = compute_loss
        self._on_finish = on_finish
        # The history is long because a network without batch norm may be silent at the start.
        self._losses = deque[float](maxlen=max(get_max_stalled_steps(step_count), step_count // 2))

    def iterate_batches(self) -> Iterable[Any]:
        return map(self._load_batch, range(self.completed_steps, self.step_count))

    def get_metrics(self) -> dict[str, float]:
        return {"loss": float(self._last_loss)}

    def on_train_start(self) -> None:
        self.checkpoint.model.to(self.device).eval()
        self.trainable_module.train()

    def training_step(self, batch: tuple[Any, ...]) -> Tensor:
        loss = self._compute_loss(*batch)
        self._losses.append(loss.item())
        if self._losses[0] > 0 and self._losses.count(self._losses[0]) == self._losses.maxlen:
            raise create_constant_loss_error(self.title, self.checkpoint.step + 1, self._losses)
        return loss

    def finish_step(self) -> None:
        super().finish_step()
        if self.completed_steps == self.step_count:
            self.checkpoint.model.cpu().eval()
            self._on_finish()
