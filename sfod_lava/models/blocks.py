"""SFOD's block (batch norm, convolution, PLIF) as a SLAYER CUBA block that computes with Loihi's integers.

Every forward pass folds batch norm and the leak into the weights and rounds them, so export is lossless. Tensors have
SLAYER's shape (N, C, H, W, T) and the memory layout (T, N, H, W, C).
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sfod_lava import graph
from sfod_lava.errors import RunError
from sfod_lava.graph.nodes import FULL_DECAY, MAX_BIAS, MAX_WEIGHT, Array, Pair
from sfod_lava.kernels.constants import MAX_THRESHOLD, VARIANCE_FLOOR, VOLTAGE_BUDGET
from sfod_lava.models.moments import Moments
from sfod_lava.models.neuron import compute_spikes
from sfod_lava.models.presets import Neurons
from sfod_lava.models.slayer import cuba
from sfod_lava.models.tensor_layout import convert_from_images, convert_to_images

type IntOrPair = int | Pair
LEARNING_RATE_HINT = "Lower the learning rate, and train into a new --out directory"


class QuantisedParameters(NamedTuple):
    """A block's quantised parameters: integers in float tensors, with straight-through gradients."""

    weight: Tensor  # (out, in, height, width)
    bias: Tensor
    decay: Tensor
    threshold: int


class _Round(torch.autograd.Function):
    """Round to the nearest multiple of `step`, with a straight-through gradient."""

    @staticmethod
    def forward(context: Any, values: Tensor, step: int) -> Tensor:
        return values.round() if step == 1 else (values / step).round_().mul_(step)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def round_straight_through(values: Tensor, step: int) -> Tensor:
    """Round `values` to the nearest multiple of `step`. The gradient passes through unchanged."""
    result: Tensor = _Round.apply(values, step)
    return result


def _convert_to_pair(size: IntOrPair) -> Pair:
    return size if isinstance(size, tuple) else (size, size)


class FoldedBlock(nn.Module):
    """The base class of `Conv` and `ConvT`. SLAYER's `synapse` holds the weight before folding.

    `inputs` and `outputs` are channel counts. `kernel`, `stride` and `padding` are integers or (y, x) pairs.
    """

    synapse: Any
    running_mean: Tensor
    running_variance: Tensor
    batches_seen: Tensor

    def __init__(
        self, inputs: int, outputs: int, kernel: IntOrPair, stride: IntOrPair = 1, padding: IntOrPair = 0
    ) -> None:
        kernel = _convert_to_pair(kernel)
        stride = _convert_to_pair(stride)
        padding = _convert_to_pair(padding)
        neuron = {"threshold": 1, "current_decay": 1, "voltage_decay": 0.5, "requires_grad": False}
        super().__init__(neuron, inputs, outputs, kernel, stride, padding, delay_shift=False)
        self.stride = stride
        self.padding = padding
        self.neurons: Neurons = "loihi"
        self.largest_input = 1  # the largest input value; above 1 after a residual sum
        self.norm_weight = nn.Parameter(torch.ones(inputs))
        self.norm_bias = nn.Parameter(torch.zeros(inputs))
        self.leak = nn.Parameter(torch.zeros(()))  # its sigmoid is 1 / tau
        self.register_buffer("running_mean", torch.zeros(inputs))
        self.register_buffer("running_variance", torch.ones(inputs))
        self.register_buffer("batches_seen", torch.zeros(()))
        fan_in = inputs * kernel[0] * kernel[1] * self.get_tap_fraction()
        nn.init.normal_(self.synapse.weight, std=(2 / fan_in) ** 0.5)

    def get_float_weight(self) -> Tensor:
        """Return an (out, in, height, width) view of the weight before folding."""
        raise NotImplementedError

    def get_tap_fraction(self) -> float:
        """Return the fraction of the kernel's taps that feed one neuron."""
        return 1.0

    def _convolve_images(self, images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        raise NotImplementedError

    def quantise_parameters(self, moments: Moments | None = None) -> QuantisedParameters:
        """Fold batch norm and the leak into the weight and bias, which are rounded only for "loihi" neurons.

        Batch norm uses `moments`, or without them the running statistics.
        """
        mean, variance = moments or (self.running_mean, self.running_variance)
        gain = self.norm_weight * variance.clamp(min=VARIANCE_FLOOR).rsqrt()
        float_weight = self.get_float_weight()
        tap_sums = float_weight.sum((2, 3)) if float_weight[0, 0].numel() > 1 else float_weight[:, :, 0, 0]
        bias = (tap_sums * torch.addcmul(self.norm_bias, gain, mean, value=-1)).sum(1) * self.get_tap_fraction()
        decay = self.leak.sigmoid() * FULL_DECAY
        if self.neurons != "loihi":
            scale = decay / FULL_DECAY * (MAX_THRESHOLD if self.neurons == "float" else 1)
            return QuantisedParameters(float_weight * (gain * scale)[:, None, None], bias * scale, decay, MAX_THRESHOLD)
        decay = round_straight_through(decay, 1).clamp(min=1)
        threshold = self._compute_threshold(
            float_weight.detach(), gain.detach(), bias.detach(), float(decay.detach()) / FULL_DECAY
        )
        scale = decay * (threshold / FULL_DECAY)
        weight = round_straight_through(float_weight * (gain * scale)[:, None, None], 2)
        return QuantisedParameters(weight, round_straight_through(bias * scale, 1), decay, threshold)

    def _compute_threshold(self, float_weight: Tensor, gain: Tensor, bias: Tensor, leak: float) -> int:
        """Return the largest threshold at which the scaled weights, bias and worst-case voltage fit Loihi."""
        weight = (float_weight * gain[:, None, None]).flatten(1)
        abs_weight_sum = weight.sum(1).abs()
        peaks = torch.stack([(weight.abs_().sum(1) + abs_weight_sum).max() / 2, weight.max(), bias.abs().max()])
        max_synaptic_input, largest_weight, largest_bias = peaks.tolist()
        voltage = (
            max_synaptic_input * self.largest_input + largest_bias
        )  # the leak scales input and decay equally, so it cancels
        range_fraction = max(
            voltage / VOLTAGE_BUDGET, leak * largest_weight / MAX_WEIGHT, leak * largest_bias / MAX_BIAS
        )
        if not range_fraction <= 1:
            raise RunError(
                f"training diverged: a layer's weights reach {largest_weight:.3g} thresholds, and no longer fit Loihi. "
                f"{LEARNING_RATE_HINT}"
            )
        return MAX_THRESHOLD if range_fraction * MAX_THRESHOLD <= 1 else int(1 / range_fraction)

    def quantise_for_batch(self, moments: Moments | None) -> QuantisedParameters:
        """Update the running statistics with the batch's `moments`, which are None in evaluation, and quantise."""
        if moments:
            moments.update_running_statistics(self.running_mean, self.running_variance, self.batches_seen)
        return self.quantise_parameters(moments)

    def forward(self, spikes: Tensor, moments: Moments | None = None) -> Tensor:
        """Return the output spikes for (N, C, H, W, T) `spikes`.

        A caller can pass the input's `moments`, so that blocks with the same input compute them only once.
        """
        step_count = spikes.shape[-1]
        batch_moments = (moments or Moments.compute_from_values(spikes)) if self.training else None
        weight, bias, decay, threshold = self.quantise_for_batch(batch_moments)
        weight = weight.contiguous(memory_format=torch.channels_last)
        # cuDNN's faster algorithms round in TF32, which could change an integer sum. The backward pass may use them.
        allow_tf32 = self.neurons != "loihi"
        with torch.backends.cudnn.flags(enabled=True, benchmark=torch.backends.cudnn.benchmark, allow_tf32=allow_tf32):
            synaptic_input = self._convolve_images(convert_to_images(spikes), weight, bias).permute(0, 2, 3, 1)
        if self.neurons == "relu":
            output_spikes = synaptic_input.relu()
        else:
            output_spikes = compute_spikes(
                synaptic_input.reshape(step_count, -1), decay, threshold, rounded=self.neurons == "loihi"
            )
        return convert_from_images(output_spikes.reshape(synaptic_input.shape).permute(0, 3, 1, 2), step_count)

    def export_hdf5(self, handle: object) -> None:
        raise RunError("SLAYER's export_hdf5 would omit the folded batch norm; use sfod_lava.api.export")


class Conv(FoldedBlock, cuba.Conv):
    """A spiking convolution block."""

    def get_float_weight(self) -> Tensor:
        return self.synapse.weight.squeeze(-1)

    def _convolve_images(self, images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if weight.shape[2:] == (1, 1) and self.padding == (0, 0) and self.stride != (1, 1):
            # With a stride and fewer than 8 channels, torch's backward pass of a 1x1 kernel corrupts memory on AVX2.
            return nn.functional.conv2d(images[..., :: self.stride[0], :: self.stride[1]], weight, bias)
        return nn.functional.conv2d(images, weight, bias, self.stride, self.padding)

    def create_graph_synapse(self, weight: Array) -> graph.Conv:
        return graph.Conv(weight, self.stride, self.padding)


class ConvT(FoldedBlock, cuba.ConvT):
    """A spiking transposed convolution block. Its output is cropped or padded to `size`, (H, W)."""

    def __init__(
        self, inputs: int, outputs: int, kernel: IntOrPair, stride: IntOrPair, padding: IntOrPair, size: Pair
    ) -> None:
        super().__init__(inputs, outputs, kernel, stride, padding)
        self.size = size

    def get_float_weight(self) -> Tensor:
        return self.synapse.weight.squeeze(-1).transpose(0, 1)

    def get_tap_fraction(self) -> float:
        return 1 / (self.stride[0] * self.stride[1])

    def _convolve_images(self, images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        full_output = nn.functional.conv_transpose2d(images, weight.transpose(0, 1), None, self.stride)
        top, left = self.padding
        height, width = self.size
        edge_padding = (-left, left + width - full_output.shape[3], -top, top + height - full_output.shape[2])
        return nn.functional.pad(full_output, edge_padding) + bias[:, None, None]

    def create_graph_synapse(self, weight: Array) -> graph.ConvTranspose:
        return graph.ConvTranspose(weight, self.stride, self.padding)
