"""The GPU training kernels as one torch function over a complete spiking module."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sfod_lava.errors import SfodError
from sfod_lava.kernels.gpu import training_layout
from sfod_lava.kernels.gpu.folded_layer import BlockParameters, BlockTensors
from sfod_lava.kernels.gpu.training_layout import TrainingLayout
from sfod_lava.kernels.gpu.training_pass import TrainingPass, select_training_tiles
from sfod_lava.kernels.plan import ExecutionPlan
from sfod_lava.models.backends.base import SECOND_BACKWARD_MESSAGE, KernelBackend, RatesAndCounts
from sfod_lava.models.blocks import FoldedBlock

if TYPE_CHECKING:
    from sfod_lava.models.spiking_module import SpikingModule


class GpuBackend(KernelBackend):
    """Trains on the Triton kernels, with no host synchronisation."""

    def __init__(self) -> None:
        super().__init__()
        # By plan, batch size and device. None is evicted, because CUDA graphs hold the addresses of their tensors.
        self._layouts: dict[tuple[ExecutionPlan, int, torch.device], TrainingLayout] = {}

    def _is_plan_supported(self, plan: ExecutionPlan) -> bool:
        return training_layout.is_supported(plan)

    def _run_plan(
        self, module: "SpikingModule", plan: ExecutionPlan, windows: Tensor, outputs: Sequence[str], per_step: bool
    ) -> RatesAndCounts:
        key = (plan, len(windows), windows.device)
        if key not in self._layouts:
            self._layouts[key] = TrainingLayout(*key)
        layout = self._layouts[key]
        blocks = {name: _get_block_tensors(block) for name in layout.layers if (block := module.get_block(name))}
        if torch.is_grad_enabled():
            with torch.no_grad():
                select_training_tiles(layout, blocks, windows)
        parameters = [parameter for block in blocks.values() for parameter in block.parameters]
        slice_names = {name: [stored for stored, _ in plan.list_slices(name)] for name in outputs}
        stored_names = list(dict.fromkeys(stored for names in slice_names.values() for stored in names))
        sums, *stored_maps = _RunNetwork.apply(layout, blocks, windows, stored_names, per_step, *parameters)
        maps = []
        for name in outputs:
            slices = [stored_maps[stored_names.index(stored)] for stored in slice_names[name]]
            channels_last = slices[0] if len(slices) == 1 else torch.cat(slices, -1)
            maps.append(channels_last.permute(1, 4, 2, 3, 0) if per_step else channels_last.permute(0, 3, 1, 2))
        input_channels = torch.cat([layout.statistics_indices[name] for name in module.block_sources])
        return maps, sums.index_select(0, input_channels)


def _get_block_tensors(block: FoldedBlock) -> BlockTensors:
    return BlockTensors(
        parameters=BlockParameters(block.get_float_weight(), block.norm_weight, block.norm_bias, block.leak),
        running_mean=block.running_mean,
        running_variance=block.running_variance,
        batch_count=block.batches_seen,
        tap_fraction=block.get_tap_fraction(),
        largest_input=block.largest_input,
        training=block.training,
    )


class _RunNetwork(torch.autograd.Function):
    """Returns each buffer channel's spike count, scaled to this process's samples, then the rates of `stored_names`.

    With `per_step` it returns their (T, N, H, W, C) spikes instead of (N, H, W, C) rates.
    """

    @staticmethod
    def forward(
        context: Any,
        layout: TrainingLayout,
        blocks: Mapping[str, BlockTensors],
        windows: Tensor,
        stored_names: Sequence[str],
        per_step: bool,
        *_parameters: Tensor,
    ) -> tuple[Tensor, ...]:
        is_training = any(block.training for block in blocks.values())
        is_distributed = is_training and torch.distributed.is_available() and torch.distributed.is_initialized()
        training_pass = TrainingPass(layout, blocks, windows, is_distributed)
        context.training_pass = training_pass
        context.stored_names = stored_names
        context.step_weight = 1 if per_step else 1 / layout.graph.steps
        context.sample_fraction = layout.sample_count / training_pass.sample_count
        maps = [
            spikes.to(torch.float32, copy=True) if per_step else spikes.mean(0, dtype=torch.float32)
            for spikes in map(training_pass.get_spikes, stored_names)
        ]
        return training_pass.statistics[0] * context.sample_fraction, *maps

    @staticmethod
    @once_differentiable
    def backward(context: Any, sum_gradient: Tensor, *map_gradients: Tensor) -> tuple[Tensor | None, ...]:
        training_pass: TrainingPass | None = context.training_pass
        if training_pass is None:
            raise SfodError(SECOND_BACKWARD_MESSAGE)
        context.training_pass = None
        for name, gradient in zip(context.stored_names, map_gradients, strict=True):
            training_pass.add_spike_gradient(name, gradient * context.step_weight)
        statistics_gradient = torch.stack([sum_gradient * context.sample_fraction, torch.zeros_like(sum_gradient)])
        gradients = training_pass.run_backward(statistics_gradient)
        return (None,) * 5 + tuple(gradient for block in gradients.values() for gradient in block)
