"""The reference backend, against which the kernels are tested."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from sfod_lava.models.backends.base import RatesAndCounts, TrainingBackend

if TYPE_CHECKING:
    from sfod_lava.models.spiking_module import SpikingModule


class ReferenceBackend(TrainingBackend):
    """Calls each block's `forward`, and therefore its hooks. Supports every device, neuron type and input."""

    def is_supported(self, module: "SpikingModule", spikes: Tensor, outputs: Sequence[str]) -> bool:
        return True

    def compute_rates(
        self, module: "SpikingModule", spikes: Tensor, outputs: Sequence[str], per_step: bool
    ) -> RatesAndCounts:
        sums: dict[str, Tensor] = {}
        node_spikes = module(spikes, sums)
        maps = [node_spikes[name] for name in outputs]
        if not per_step:
            maps = [values.permute(4, 0, 2, 3, 1).mean(0).permute(0, 3, 1, 2) for values in maps]
        return maps, module.join_input_counts(sums)
