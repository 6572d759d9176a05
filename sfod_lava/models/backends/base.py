"""The `TrainingBackend` interface, and what its CPU and GPU implementations share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sfod_lava.errors import InputError
from sfod_lava.kernels.plan import ExecutionPlan

if TYPE_CHECKING:
    from sfod_lava.models.spiking_module import SpikingModule

type RatesAndCounts = tuple[list[Tensor], Tensor]

SECOND_BACKWARD_MESSAGE = "the training kernels can run a backward pass only once; run the model forward again"


class TrainingBackend(ABC):
    """The differentiable forward pass of one spiking module. An instance may cache memory between batches."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Make a copy of a model start with empty caches."""
        return type(self), ()

    @abstractmethod
    def is_supported(self, module: "SpikingModule", spikes: Tensor, outputs: Sequence[str]) -> bool:
        """Return whether `compute_rates` can run these arguments."""

    @abstractmethod
    def compute_rates(
        self, module: "SpikingModule", spikes: Tensor, outputs: Sequence[str], per_step: bool
    ) -> RatesAndCounts:
        """Run `module` on (N, C, H, W, T) `spikes`.

        Returns the (N, C, H, W) firing rates of the nodes in `outputs`, or with `per_step` their (N, C, H, W, T)
        spikes; and the spike counts of every block's input channels as one vector, which is valid only in training.
        """


class KernelBackend(TrainingBackend):
    """A backend that runs the module's execution plan on compiled kernels.

    The kernels implement Loihi's integer neurons on binary input, and compute no gradient for that input.
    """

    def __init__(self) -> None:
        self._plans: dict[tuple[tuple[str, ...], int], ExecutionPlan | None] = {}

    @abstractmethod
    def _is_plan_supported(self, plan: ExecutionPlan) -> bool:
        """Return whether this device's memory layout can train `plan`."""

    @abstractmethod
    def _run_plan(
        self, module: "SpikingModule", plan: ExecutionPlan, windows: Tensor, outputs: Sequence[str], per_step: bool
    ) -> RatesAndCounts:
        """Implement `compute_rates` for contiguous, binary uint8 (N, T, C, H, W) `windows`."""

    def _get_plan(self, module: "SpikingModule", outputs: Sequence[str], step_count: int) -> ExecutionPlan | None:
        """Return the cached plan of `module`, or None if this device cannot train it."""
        key = (tuple(outputs), step_count)
        if key not in self._plans:
            plan = ExecutionPlan(module.topology.build_graph(outputs, step_count))
            self._plans[key] = plan if self._is_plan_supported(plan) else None
        return self._plans[key]

    def is_supported(self, module: "SpikingModule", spikes: Tensor, outputs: Sequence[str]) -> bool:
        if module.neurons != "loihi" or spikes.requires_grad or not _is_binary(spikes):
            return False
        return self._get_plan(module, outputs, spikes.shape[-1]) is not None

    def compute_rates(
        self, module: "SpikingModule", spikes: Tensor, outputs: Sequence[str], per_step: bool
    ) -> RatesAndCounts:
        input_shape = module.topology.get_shape(module.topology.input)
        if spikes.shape[1:-1] != input_shape:
            raise InputError(f"spikes of shape {tuple(spikes.shape)} are not (samples, *{input_shape}, steps)")
        plan = self._get_plan(module, outputs, spikes.shape[-1])
        if plan is None:
            raise InputError(f"{type(self).__name__} does not support this topology; use the reference backend")
        windows = spikes.permute(0, 4, 1, 2, 3).to(torch.uint8).contiguous()
        return self._run_plan(module, plan, windows, outputs, per_step)


def _is_binary(spikes: Tensor) -> bool:
    """Return whether `spikes` are all 0 or 1. Bytes on a GPU are assumed to be, to avoid a host synchronisation."""
    if spikes.dtype == torch.uint8:
        return not spikes.is_cpu or bool(spikes.numpy().max() <= 1)
    return bool(((spikes == 0) | (spikes == 1)).all())
