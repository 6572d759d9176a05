"""The CPU training kernels as torch functions, one for each operation of the plan.

Spikes and their gradients stay in the workspace. To torch, a node is its (2, C) per-channel sums, which batch norm
needs anyway. Each consumer takes them as an input, so autograd visits a node after all its consumers.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sfod_lava.errors import SfodError
from sfod_lava.kernels.cpu import training_workspace
from sfod_lava.kernels.cpu.training_workspace import TrainingWorkspace
from sfod_lava.kernels.plan import ExecutionPlan, OperationKind
from sfod_lava.models.backends.base import SECOND_BACKWARD_MESSAGE, KernelBackend, RatesAndCounts
from sfod_lava.models.moments import Moments
from sfod_lava.models.threads import configure_kernel_threads

if TYPE_CHECKING:
    from sfod_lava.models.spiking_module import SpikingModule


@dataclass
class _GradientStatus:
    """Outlives a `_WorkspaceLease`, so that the next one can tell whether to clear the arena."""

    has_stale_gradients: bool = False


class _WorkspaceLease:
    """One forward pass's use of a workspace. The autograd graph keeps it alive while a backward pass is possible."""

    def __init__(self, workspace: TrainingWorkspace) -> None:
        self.workspace = workspace
        self.pending_layers: set[str] = set()  # those whose backward pass has not run
        self.status = _GradientStatus()

    def start_backward(self, name: str) -> None:
        """Record that the backward pass of layer `name` runs. Raise SfodError if it already has."""
        if name not in self.pending_layers:
            raise SfodError(SECOND_BACKWARD_MESSAGE)
        self.pending_layers.remove(name)
        self.status.has_stale_gradients = bool(self.pending_layers)


class CpuBackend(KernelBackend):
    """Trains on the Numba kernels, and reuses one workspace from batch to batch."""

    def __init__(self) -> None:
        super().__init__()
        self._workspace: TrainingWorkspace | None = None
        self._get_previous_lease: Callable[[], _WorkspaceLease | None] = lambda: None
        self._previous_status = _GradientStatus()

    def _is_plan_supported(self, plan: ExecutionPlan) -> bool:
        return training_workspace.is_supported(plan)

    def _is_workspace_reusable(self, plan: ExecutionPlan, sample_count: int, thread_count: int) -> bool:
        workspace = self._workspace
        previous_lease = self._get_previous_lease()
        if workspace is None or (previous_lease and previous_lease.pending_layers):
            return False
        return workspace.plan is plan and workspace.thread_count == thread_count and sample_count <= workspace.capacity

    def _acquire_workspace(self, plan: ExecutionPlan, outputs: Sequence[str], sample_count: int) -> _WorkspaceLease:
        thread_count = configure_kernel_threads()
        if not self._is_workspace_reusable(plan, sample_count, thread_count):
            self._workspace = None  # free the arenas before allocating new ones
        if self._workspace is None:
            self._workspace = TrainingWorkspace(plan, tuple(outputs), sample_count, thread_count)
        elif self._previous_status.has_stale_gradients or self._workspace.has_nonfinite_gradients:
            self._workspace.clear_gradients()
        lease = _WorkspaceLease(self._workspace)
        self._get_previous_lease = weakref.ref(lease)
        self._previous_status = lease.status
        return lease

    def _run_plan(
        self, module: "SpikingModule", plan: ExecutionPlan, windows: Tensor, outputs: Sequence[str], per_step: bool
    ) -> RatesAndCounts:
        lease = self._acquire_workspace(plan, outputs, len(windows))
        workspace = lease.workspace
        sums: dict[str, Tensor] = {}
        for name, operation in plan.operations.items():
            source_sums = [sums[source] for source in operation.sources]
            if operation.kind == OperationKind.INPUT:
                sums[name] = torch.from_numpy(workspace.load_input(windows.numpy())).float().expand(2, -1)
            elif operation.kind == OperationKind.CONCAT:
                sums[name] = torch.cat(source_sums, 1)
            elif block := module.get_block(name):
                value_count = workspace.count_channel_values(operation.layer.source)
                moments = Moments.compute_from_sums(source_sums[0], value_count) if block.training else None
                sums[name] = _RunConvolution.apply(lease, name, *block.quantise_for_batch(moments), source_sums[0])
            else:
                sums[name] = _RunChannelwise.apply(lease, name, *source_sums)
        maps = []
        for name in outputs:
            slices = [_ReadOutput.apply(lease, stored, per_step, sums[stored]) for stored, _ in plan.list_slices(name)]
            channels_last = slices[0] if len(slices) == 1 else torch.cat(slices, 3)
            maps.append(channels_last.movedim(3, 1))
        return maps, module.join_input_counts(sums)


class _RunConvolution(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        lease: _WorkspaceLease,
        name: str,
        weight: Tensor,
        bias: Tensor,
        decay: Tensor,
        threshold: int,
        _source_sums: Tensor,
    ) -> Tensor:
        weight_array = weight.detach().contiguous().numpy()
        context.lease = lease
        context.name = name
        context.constants = (weight_array, int(decay), threshold)
        counts = lease.workspace.run_layer_forward(name, weight_array, bias.detach().numpy(), int(decay), threshold)
        if any(context.needs_input_grad):
            lease.pending_layers.add(name)
        return torch.from_numpy(counts).float().repeat(2, 1)  # a binary spike equals its square

    @staticmethod
    @once_differentiable
    def backward(context: Any, sums_gradient: Tensor) -> tuple[Any, ...]:
        context.lease.start_backward(context.name)
        weight_gradient, bias_gradient, decay_gradient = context.lease.workspace.run_layer_backward(
            context.name, *context.constants, sums_gradient.sum(0).numpy(), context.needs_input_grad[-1]
        )
        context.constants = None
        gradients = (torch.from_numpy(weight_gradient), torch.from_numpy(bias_gradient), torch.tensor(decay_gradient))
        return None, None, *gradients, None, None


class _RunChannelwise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, lease: _WorkspaceLease, name: str, *_source_sums: Tensor) -> Tensor:
        context.lease = lease
        context.name = name
        return torch.from_numpy(lease.workspace.run_channelwise_forward(name)).float()

    @staticmethod
    @once_differentiable
    def backward(context: Any, sums_gradient: Tensor) -> tuple[None, ...]:
        context.lease.workspace.run_channelwise_backward(context.name, sums_gradient.numpy())
        return (None,) * len(context.needs_input_grad)


class _ReadOutput(torch.autograd.Function):
    """Returns a stored node's (N, H, W, C) firing rates, or with `per_step` its (N, H, W, C, T) spikes."""

    @staticmethod
    def forward(context: Any, lease: _WorkspaceLease, name: str, per_step: bool, _sums: Tensor) -> Tensor:
        context.lease = lease
        context.name = name
        context.per_step = per_step
        workspace = lease.workspace
        return torch.from_numpy(workspace.read_spikes(name) if per_step else workspace.compute_rates(name))

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[None, ...]:
        workspace = context.lease.workspace
        context.lease.status.has_stale_gradients = True
        add_gradient = workspace.add_spike_gradient if context.per_step else workspace.add_rate_gradient
        add_gradient(context.name, gradient.numpy())
        return None, None, None, None
