"""An exponential moving average of a model's weights, updated without host synchronisation."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from sfod_lava.training.checkpoint import Weights

HORIZON_DIVISOR = 10  # the average spans at most a tenth of the steps so far, so early weights do not dominate it


class _HostTensor(Tensor):
    """A tensor that stays on the CPU.

    `AveragedModel` branches on its update count and also copies it to the weights' device. On a GPU, one or the other
    would synchronise in every step, wherever an ordinary tensor were stored.
    """

    def to(self, *_: Any, **__: Any) -> Self:
        return self


class WeightAverage:
    """The moving average of the `state_dict` of `model`, whose tensors must be updated in place from now on.

    Args:
        model: The model, already on its training device.
        decay: The fraction of the average that an update retains.
        restored: The average to resume from, or an empty dictionary to start from the model's weights.
        step_count: The number of updates that `restored` includes.

    Attributes:
        weights: The average, by the keys of the `state_dict`. Updates change these tensors in place.
    """

    def __init__(self, model: nn.Module, decay: float, restored: Weights, step_count: int) -> None:
        state = model.state_dict()
        self._decay = decay
        # A flat list of views avoids copying the model's structure and traversing it in every step.
        self._sources = nn.ParameterList(nn.Parameter(tensor, requires_grad=False) for tensor in state.values())
        self._average = AveragedModel(self._sources, multi_avg_fn=self._interpolate_tensors)
        self._average.n_averaged = torch.tensor(step_count).as_subclass(_HostTensor)
        self.weights: Weights = dict(zip(state, self._average.parameters(), strict=True))
        for name, tensor in restored.items():
            self.weights[name].copy_(tensor)

    def update_weights(self) -> None:
        """Move the average towards the model's current weights."""
        self._average.update_parameters(self._sources)

    def _interpolate_tensors(self, averages: Any, sources: Any, update_count: Tensor | int) -> None:
        """Update `averages`, which have one dtype, in place. Integer tensors are counters, and are copied."""
        if not averages[0].is_floating_point():
            torch._foreach_copy_(averages, sources)
            return
        step = int(update_count) + 1
        source_weight = max(1 - self._decay, min(1, HORIZON_DIVISOR / step))
        torch._foreach_lerp_(averages, sources, source_weight)
