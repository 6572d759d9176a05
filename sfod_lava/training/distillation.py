"""Feature distillation: 1x1 adapters from a student's feature maps to its teacher's."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from sfod_lava.errors import InputError
from sfod_lava.models.model import Model
from sfod_lava.training.checkpoint import Weights

VARIANCE_EPSILON = 1e-3  # keeps a nearly constant channel of the teacher from becoming noise


class FeatureLoss(nn.Module):
    """The mean squared error between the adapted maps and the teacher's, each of whose channels is standardised.

    The adapters start from `state`, or from zero if it is empty. `state` then holds the parameters themselves, so
    saving it saves their current values.
    """

    def __init__(self, student: Model, teacher: Model, state: Weights) -> None:
        super().__init__()
        shape_pairs = zip(student.feature_shapes, teacher.feature_shapes, strict=True)
        self.adapters = nn.ModuleList(nn.Linear(source[0], target[0]) for source, target in shape_pairs)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        if state:
            try:
                self.load_state_dict(state)
            except RuntimeError:
                raise InputError(
                    "the checkpoint's feature adapters do not fit training.teacher; give the teacher that it began with"
                ) from None
        state.update(self.named_parameters())

    def forward(self, student_maps: Sequence[Tensor], teacher_maps: Sequence[Tensor]) -> Tensor:
        """Compare each level's (N, C, H, W) maps. (N, C, H, W, T) spikes are averaged over time first."""
        level_losses = []
        for adapter, student_map, teacher_map in zip(self.adapters, student_maps, teacher_maps, strict=True):
            targets = _flatten_pixels(teacher_map)
            variance, mean = torch.var_mean(targets, 0, correction=0)
            targets = (targets - mean) * (variance + VARIANCE_EPSILON).rsqrt()
            level_losses.append(functional.mse_loss(adapter(_flatten_pixels(student_map)), targets))
        return torch.stack(level_losses).mean()


def _flatten_pixels(level: Tensor) -> Tensor:
    rates = level.mean(4) if level.ndim == 5 else level
    return rates.permute(0, 2, 3, 1).flatten(0, 2)
