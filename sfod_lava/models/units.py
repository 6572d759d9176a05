"""Zhao et al.'s hybrid units, Y = Q(F((X W) * H)): a window W, a kernel H, a nonlinearity F and a discretisation Q.

Time is the last axis. All neurons or values share one unit's parameters.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sfod_lava.errors import InputError
from sfod_lava.models.presets import SPIKE_CODES

type Nonlinearity = Callable[[Tensor], Tensor]
FILTER_COUNT = 10
SURROGATE_WIDTH = 0.5


def _apply_identity(values: Tensor) -> Tensor:
    return values


class _Unit(nn.Module):
    """Holds `arrays` as parameters if `learnable`, and otherwise as buffers that checkpoints omit."""

    kernel: Tensor
    offset: Tensor

    def __init__(self, nonlinearity: Nonlinearity, learnable: bool, **arrays: Tensor) -> None:
        super().__init__()
        self.nonlinearity = nonlinearity
        self.learnable = learnable
        for name, values in arrays.items():
            if learnable:
                self.register_parameter(name, nn.Parameter(values))
            else:
                self.register_buffer(name, values, persistent=False)


class SpikeDecoder(_Unit):
    """Maps (..., T) spikes to (..., T / window) values.

    Each window is multiplied by the (window, filters) `kernel`, and Q is the sum of the filters weighted by `weights`.
    """

    weights: Tensor

    def __init__(
        self,
        kernel: Tensor,
        offset: Tensor,
        weights: Tensor,
        nonlinearity: Nonlinearity = torch.relu,
        learnable: bool = False,
    ) -> None:
        super().__init__(nonlinearity, learnable, kernel=kernel, offset=offset, weights=weights)

    def forward(self, spikes: Tensor) -> Tensor:
        windows = spikes.to(self.kernel).unflatten(-1, (-1, len(self.kernel)))
        return self.nonlinearity(windows @ self.kernel + self.offset) @ self.weights


class RateDecoder(SpikeDecoder):
    """Returns `gain` times the firing rate. A caller that has the rates can apply `gain` directly."""

    def __init__(self, window: int, gain: int) -> None:
        super().__init__(torch.full((window, 1), gain / window), torch.zeros(1), torch.ones(1), _apply_identity)
        self.gain = gain


class SpikeEncoder(_Unit):
    """Maps (..., K) values from 0 to 1 to (..., K * window) spikes.

    Each value is repeated for a window and scaled by `kernel`, and Q emits a spike where the result is positive.
    """

    def __init__(
        self, kernel: Tensor, offset: Tensor, nonlinearity: Nonlinearity = _apply_identity, learnable: bool = False
    ) -> None:
        super().__init__(nonlinearity, learnable, kernel=kernel, offset=offset)

    def forward(self, values: Tensor) -> Tensor:
        drive = self.nonlinearity(values[..., None] * self.kernel + self.offset).flatten(-2)
        spikes: Any = _Step.apply(drive)
        return spikes


class _Step(torch.autograd.Function):
    """The Heaviside step function, with the paper's rectangular surrogate gradient."""

    @staticmethod
    def forward(context: Any, drive: Tensor) -> Tensor:
        context.save_for_backward(drive)
        return (drive > 0).to(drive)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient * (context.saved_tensors[0].abs() < SURROGATE_WIDTH)


def _check_code(code: str, codes: tuple[str, ...], window: int) -> None:
    if code not in codes or window < 1:
        raise InputError(
            f"there is no code '{code}' of {window} steps; give 1 step or more, and one of: {', '.join(codes)}"
        )


def spike_decoder(code: str, window: int) -> SpikeDecoder:
    """Create the decoder of `code` for `window` steps. Spike times are decoded as fractions of the window.

    `code` is "rate", "count", "first-spike", "interval" or "learnable".
    """
    _check_code(code, (*SPIKE_CODES, "count"), window)
    if code in ("rate", "count"):
        return RateDecoder(window, window if code == "count" else 1)
    if code == "learnable":  # initially near the rate decoder; positive offsets activate filters without spikes
        kernel = (1 + torch.randn(window, FILTER_COUNT) / 2) / window
        offset = torch.linspace(0.25, -0.25, FILTER_COUNT)
        weights = torch.full((FILTER_COUNT,), 1 / FILTER_COUNT)
        return SpikeDecoder(kernel, offset, weights, learnable=True)
    cumulative_sum_kernel = torch.ones(window, window).triu()
    nonlinearity = {"first-spike": _mark_steps_before_first_spike, "interval": _mark_first_interval}[code]
    return SpikeDecoder(cumulative_sum_kernel, torch.zeros(window), torch.full((window,), 1 / window), nonlinearity)


def _mark_steps_before_first_spike(counts: Tensor) -> Tensor:
    return (counts == 0).to(counts)


def _mark_first_interval(counts: Tensor) -> Tensor:
    return ((counts == 1) & (counts[..., -1:] > 1)).to(counts)


def spike_encoder(code: str, window: int) -> SpikeEncoder:
    """Create the encoder of `code` for `window` steps: "rate", "first-spike", "interval" or "learnable"."""
    _check_code(code, SPIKE_CODES, window)
    steps = torch.arange(window, dtype=torch.float32)
    if code == "learnable":
        kernel = torch.randn(window) * 4
        return SpikeEncoder(kernel, -kernel * torch.rand(window), learnable=True)
    if code == "rate":
        return SpikeEncoder(steps + 1, torch.full((window,), 0.5), _mark_integer_crossings)
    if code == "first-spike":
        return SpikeEncoder(torch.full((window,), window - 1.0), -steps, _mark_nearest_to_zero)
    return SpikeEncoder((window - 2.0) * (steps > 0), (1 - steps) * (steps > 0), _mark_nearest_to_zero)


def _mark_integer_crossings(charge: Tensor) -> Tensor:
    """Return 1 at each step at which `charge` crosses an integer."""
    return charge.floor().diff(prepend=torch.zeros_like(charge[..., :1]))


def _mark_nearest_to_zero(distance: Tensor) -> Tensor:
    """Return 1 at each step at which `distance` rounds to 0."""
    return ((distance + 0.5).floor() == 0).to(distance)
