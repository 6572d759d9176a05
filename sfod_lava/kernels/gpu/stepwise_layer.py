"""The constants, state and launches of a layer that runs on `stepwise`'s kernels."""

from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from sfod_lava.compiler.schedule import count_memory_steps
from sfod_lava.graph import Conv, ConvTranspose, Dense, Layer
from sfod_lava.graph.geometry import get_ungrouped_weight
from sfod_lava.graph.nodes import CONV_BITS, DENSE_BITS, Array, Direct
from sfod_lava.kernels.gpu import stepwise, tiles
from sfod_lava.kernels.gpu.buffers import ROW_ALIGNMENT, ChannelView, SpikeBuffer, create_dense_view, round_up
from sfod_lava.kernels.gpu.geometry import describe_phases
from sfod_lava.kernels.gpu.inference_layer import pack_weight
from sfod_lava.kernels.gpu.tiles import Tile
from sfod_lava.kernels.plan import Operation

TILE = Tile(64, 32, 64)
POINTWISE_BLOCK = 512


class _WeightGroup(NamedTuple):
    """Synapses whose delay depends only on the output channel."""

    digits: Tensor  # int8 (digits, outputs, height, width, inputs), most significant first
    shift: int
    delays: Tensor  # int32 (outputs,)


def _create_weight_group(weight: Array, delays: Array, source: ChannelView, device: torch.device) -> _WeightGroup:
    """Split `weight` into int8 digits and a shift.

    Loihi's weights are a power of two times [-256, 255], so two digits suffice, and most layers need one.
    """
    set_bits = int(np.bitwise_or.reduce(weight, axis=None))
    shift = max(0, (set_bits & -set_bits).bit_length() - 1)
    mantissa = weight >> shift
    low = mantissa.astype(np.int8)
    high = (mantissa - low) >> 8
    digits = [pack_weight(digit, source) for digit in ([high, low] if high.any() else [low])]
    delays = np.broadcast_to(delays, len(weight)).astype(np.int32)
    return _WeightGroup(torch.tensor(np.stack(digits), device=device), shift, torch.tensor(delays, device=device))


class _SynapseKernels:
    """A convolution into `layer`'s neurons. `delays` broadcasts to (outputs, flattened inputs)."""

    def __init__(
        self,
        layer: Layer,
        synapse: Conv | ConvTranspose,
        delays: Array,
        source: ChannelView,
        image_count: int,
        device: torch.device,
    ) -> None:
        self._phases = describe_phases(synapse, source, create_dense_view(layer), image_count, ROW_ALIGNMENT, device)
        self._image_count = image_count
        self._shape = layer.shape
        self.bits = DENSE_BITS if isinstance(layer.synapse, Dense) else CONV_BITS
        weight = get_ungrouped_weight(synapse)
        if (delays == delays[:, :1]).all():
            self._groups = [_create_weight_group(weight, delays[:, 0], source, device)]
        else:
            delays = delays.reshape(-1, *weight.shape[1:])
            self._groups = [
                _create_weight_group(weight * (delays == delay), delay, source, device) for delay in np.unique(delays)
            ]

    def launch_kernels(self, digits: Tensor, steps: int, synaptic_input: Tensor) -> None:
        """Add the first `steps` steps of int8 (digits, T, N, H, W, C) to int64 (steps + delay, N, H, W, C)."""
        channel_count, height, width = self._shape
        image_count = steps * synaptic_input.shape[1]
        phases = self._phases._replace(row_count=self._phases.row_count // self._image_count * image_count)
        for group in self._groups:
            stepwise.add_synaptic_input[tiles.compute_grid(phases, TILE.rows, TILE.columns)](
                digits,
                group.digits,
                group.delays,
                synaptic_input,
                phases.table,
                image_count * height * width,
                channel_count,
                synaptic_input[0].numel(),
                len(group.digits),
                group.shift,
                32 - self.bits,
                len(digits),
                **TILE.get_options(),
            )


class StepwiseLayer:
    """Runs the layer of `operation` into `target`, a view of the int8 (T, N, H, W, C) `target_buffer`.

    `source` is the view from which it reads int8 spikes, or None if it reads int32 values.
    `current`, `voltage` and `bias` are int32 (N, H, W, C), `in_flight` is int64 (max delay, N, H, W, C), and
    `values` holds a graded layer's int32 (T, N, H, W, C) spikes.
    """

    def __init__(
        self, operation: Operation, source: ChannelView | None, target: ChannelView, target_buffer: Tensor
    ) -> None:
        layer = operation.layer
        source_shape = operation.source_shape
        device = target_buffer.device
        steps, sample_count = target_buffer.shape[:2]
        channel_count, height, width = layer.shape
        state_shape = (sample_count, height, width, channel_count)
        self.layer = layer
        self.reads_values = source is None
        self.current = target_buffer.new_zeros(state_shape, dtype=torch.int32)
        self.voltage = torch.zeros_like(self.current)
        self.bias = torch.zeros_like(self.current)
        self.in_flight = self.current.new_zeros((count_memory_steps(layer), *state_shape), dtype=torch.int64)
        self.values = self.current.new_zeros((steps, *state_shape)) if layer.graded else None
        self._target_buffer = target_buffer
        self._first_channel = int(target.channels[0])
        decays = [np.full(channel_count, decay) for decay in (layer.neuron.current_decay, layer.neuron.voltage_decay)]
        self._decays = torch.tensor(np.stack(decays), dtype=torch.int32, device=device)
        self.write_bias(layer.bias)

        synapse = layer.synapse
        delays = np.zeros((1, 1), int) if synapse.delay is None else synapse.delay
        self._synapses = None
        self._recurrence = None
        if isinstance(synapse, Direct):
            self._target_steps = torch.tensor(np.arange(steps)[:, None] + delays[:, 0], device=device)
        else:
            source = source or ChannelView(SpikeBuffer(*source_shape[1:], source_shape[0]), np.arange(source_shape[0]))
            self._synapses = _SynapseKernels(layer, operation.convolution, delays, source, steps * sample_count, device)
        if isinstance(synapse, Dense) and synapse.recurrent is not None:
            convolution = Conv(synapse.recurrent[..., None, None])
            self._recurrence = _SynapseKernels(layer, convolution, np.ones((1, 1), int), target, sample_count, device)

    def write_bias(self, bias: Array) -> None:
        """Set the bias from (C,), (C, H, W) or (N, C, H, W) integers."""
        channels_last = bias if bias.ndim == 1 else np.moveaxis(bias, -3, -1)
        self.bias.copy_(torch.from_numpy(channels_last.astype(np.int32)))

    def launch_kernels(self, inputs: Tensor, steps: int) -> None:
        """Advance by the first `steps` steps of (T, N, H, W, C) `inputs`: the source's buffer, or its int32 values."""
        max_delay = len(self.in_flight)
        synaptic_input = self.in_flight.new_zeros((steps + max_delay, *self.current.shape))
        synaptic_input[:max_delay] = self.in_flight
        if self._synapses is None:
            target_steps = self._target_steps[:steps, None, None, None].expand(steps, *self.current.shape)
            synaptic_input.scatter_add_(0, target_steps, inputs[:steps].long())
        else:
            digits = _split_digits(inputs, self._synapses.bits // 8) if self.reads_values else inputs[None]
            self._synapses.launch_kernels(digits, steps, synaptic_input)
        if self._recurrence is None:
            self._update_neurons(synaptic_input, range(steps))
        else:
            for step in range(steps):
                self._update_neurons(synaptic_input, range(step, step + 1))
                self._recurrence.launch_kernels(self._target_buffer[None, step : step + 1], 1, synaptic_input[step:])
        self.in_flight.copy_(synaptic_input[steps:])

    def _update_neurons(self, synaptic_input: Tensor, steps: range) -> None:
        neuron = self.layer.neuron
        stepwise.update_neurons[(triton.cdiv(self.current.numel(), POINTWISE_BLOCK),)](
            synaptic_input,
            self.current,
            self.voltage,
            self.bias,
            self._decays,
            self._target_buffer,
            self.values,
            self.current.numel(),
            self.layer.shape[0],
            self._first_channel,
            self._target_buffer.shape[-1],
            steps.start,
            len(steps),
            neuron.threshold,
            neuron.shift,
            int(neuron.dynamics),
            POINTWISE_BLOCK,
        )


def _split_digits(values: Tensor, digit_count: int) -> Tensor:
    """Return the low int8 (digit_count, ..., padded channels) digits of contiguous int32 (..., channels) `values`."""
    *pixel_shape, channel_count = values.shape
    padded_channel_count = round_up(channel_count, ROW_ALIGNMENT)
    digits = values.new_empty((digit_count, *pixel_shape, padded_channel_count), dtype=torch.int8)
    element_count = digits[0].numel()
    stepwise.split_digits[(triton.cdiv(element_count, POINTWISE_BLOCK),)](
        values, digits, element_count, channel_count, padded_channel_count, digit_count, POINTWISE_BLOCK
    )
    return digits
