"""Random parameters with one value for each window of a batch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ParameterSampler:
    """Each `draw_` method returns a tensor of shape (batch_size, *shape)."""

    batch_size: int
    device: torch.device

    def draw_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(self.batch_size, *shape, device=self.device).uniform_(low, high)

    def draw_log_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return self.draw_uniform(math.log(low), math.log(high), *shape).exp_()

    def draw_normal(self, *shape: int) -> Tensor:
        return torch.randn(self.batch_size, *shape, device=self.device)

    def draw_bernoulli(self, probability: float | Tensor, *shape: int) -> Tensor:
        return self.draw_uniform(0, 1, *shape) < probability

    def draw_sign(self, *shape: int) -> Tensor:
        return self.draw_bernoulli(0.5, *shape) * 2.0 - 1

    def make_pair(self, x: float, y: float) -> Tensor:
        """Return the tensor [x, y], without the copy from the host that `torch.tensor` makes."""
        return torch.linspace(x, y, 2, device=self.device)

    def make_centres(self, length: int) -> Tensor:
        """Return the coordinates of `length` pixel centres."""
        return torch.arange(0.5, length, device=self.device)
