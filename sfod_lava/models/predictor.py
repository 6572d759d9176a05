"""One trainable level of a head: batch norm and a convolution on a node's decoded spikes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sfod_lava.graph.network import HeadLevel, TrainedUnit
from sfod_lava.graph.nodes import Array
from sfod_lava.models.moments import Moments
from sfod_lava.models.units import RateDecoder, spike_decoder


class Predictor(nn.Module):
    """Maps (N, C, H, W) firing rates, or for a learnable `unit` (N, C, H, W, T) spikes, to (N, outputs, H, W).

    `priors` holds the initial bias of each output. "membrane" decoding sums the output over the `steps`.
    """

    def __init__(self, channels: int, priors: Sequence[float], kernel: int, decoding: str, steps: int) -> None:
        super().__init__()
        self.unit = spike_decoder("rate" if decoding == "membrane" else decoding, steps)
        self._input_gain = self.unit.gain if isinstance(self.unit, RateDecoder) else 1
        self._output_gain = steps if decoding == "membrane" else 1
        self.norm = nn.BatchNorm2d(channels)
        self.conv = nn.Conv2d(channels, len(priors), kernel, padding=kernel // 2)
        nn.init.normal_(self.conv.weight, std=0.01 / self._output_gain)
        self.conv.bias = nn.Parameter(torch.tensor(priors) / self._output_gain)

    def forward(self, rates: Tensor) -> Tensor:
        values = self.unit(rates)[..., 0] if self.unit.learnable else rates * self._input_gain
        return self.conv(self._apply_batch_norm(values)) * self._output_gain

    def _apply_batch_norm(self, values: Tensor) -> Tensor:
        norm: Any = self.norm
        if not self.training:
            return norm(values)
        # torch's batch norm cannot combine the statistics of several processes on the CPU.
        sums = torch.stack([values.sum((0, 2, 3)), values.square().sum((0, 2, 3))])
        moments = Moments.compute_from_sums(sums, values[:, 0].numel())
        moments.update_running_statistics(norm.running_mean, norm.running_var, norm.num_batches_tracked)
        scale = norm.weight * (moments.variance.clamp(min=0) + norm.eps).rsqrt()
        return torch.addcmul((norm.bias - scale * moments.mean)[:, None, None], values, scale[:, None, None])

    def export_level(self, source: str) -> HeadLevel:
        """Return this level as NumPy arrays that read the node `source`. A fixed decoder's gain is folded into them."""
        norm = self.norm.state_dict()
        scale = norm["weight"] * (norm["running_var"] + self.norm.eps).rsqrt()
        shift = norm["bias"] - scale * norm["running_mean"]
        convolution = self.conv.state_dict()
        unit = TrainedUnit(*map(_copy_to_numpy, self.unit.state_dict().values())) if self.unit.learnable else None
        return HeadLevel(
            source,
            scale=_copy_to_numpy(scale * self._input_gain),
            shift=_copy_to_numpy(shift),
            weight=_copy_to_numpy(convolution["weight"] * self._output_gain),
            bias=_copy_to_numpy(convolution["bias"] * self._output_gain),
            unit=unit,
        )


def _copy_to_numpy(values: Tensor) -> Array:
    return values.cpu().numpy().copy()
