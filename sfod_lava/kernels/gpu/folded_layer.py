"""Fold one block's batch norm and leak into integers for one batch, by launching the kernels in `folding`."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from sfod_lava.graph import Layer
from sfod_lava.kernels.gpu import folding
from sfod_lava.kernels.gpu.training_layout import TrainingLayout

TILE_SIZE = 32
ROW_BLOCK = 512


class BlockParameters(NamedTuple):
    """A block's trainable float32 tensors, or their gradients."""

    weight: Tensor  # (outputs, inputs, height, width), with contiguous taps
    norm_weight: Tensor
    norm_bias: Tensor
    leak: Tensor


class BlockTensors(NamedTuple):
    """A `FoldedBlock`, as the kernels read it."""

    parameters: BlockParameters
    running_mean: Tensor
    running_variance: Tensor
    batch_count: Tensor
    tap_fraction: float  # of the kernel's taps that feed one neuron
    largest_input: int
    training: bool  # normalise by the batch's statistics, and update the running ones


class IntegerGradients(NamedTuple):
    """Float32 accumulators, which start at zero."""

    weight: Tensor  # laid out as `FoldedLayer.forward_weight`
    bias: Tensor
    decay: Tensor


class FoldedLayer:
    """Folds `block` on construction. `sample_count` is a float scalar on the device, over all processes."""

    def __init__(
        self,
        layout: TrainingLayout,
        layer: Layer,
        block: BlockTensors,
        statistics: Tensor,
        sample_count: Tensor,
        dtype: torch.dtype,
    ) -> None:
        weight = block.parameters.weight
        output_count, input_count, kernel_height, kernel_width = weight.shape
        tap_count = kernel_height * kernel_width
        _, source_height, source_width = layout.graph[layer.source].shape
        padded_output_count = layout.layers[layer.name].forward.column_count
        self.block = block
        self._channel_map = layout.layers[layer.name].channel_map
        self._indices = layout.statistics_indices[layer.source]
        self._sample_count = sample_count
        self._sizes = (output_count, input_count, tap_count, weight.stride(0), weight.stride(1))
        elements_per_sample = float(layout.graph.steps * source_height * source_width)
        self._normalisation = (layout.statistics_size, int(block.training), elements_per_sample, block.tap_fraction)
        span_size = len(self._channel_map)
        self._grid = (triton.cdiv(padded_output_count, TILE_SIZE), triton.cdiv(span_size, TILE_SIZE), tap_count)
        self._channel_table = weight.new_empty((folding.CHANNEL_TABLE_ROWS, input_count))
        self.forward_weight = weight.new_empty((padded_output_count, tap_count, span_size), dtype=dtype)
        self.backward_weight = weight.new_empty((span_size, tap_count, padded_output_count), dtype=dtype)
        self.bias = weight.new_empty(padded_output_count, dtype=torch.int32)
        self.neuron = weight.new_empty(2, dtype=torch.int32)  # decay, threshold
        row_table = weight.new_empty((folding.ROW_TABLE_ROWS, output_count))
        folding.measure_weights[(output_count + 1,)](
            weight,
            block.parameters.norm_weight,
            block.parameters.norm_bias,
            block.running_mean,
            block.running_variance,
            block.batch_count,
            statistics,
            self._indices,
            sample_count,
            self._channel_table,
            row_table,
            *self._sizes,
            *self._normalisation,
            ROW_BLOCK,
        )
        folding.quantise_weights[self._grid](
            weight,
            block.parameters.leak,
            self._channel_table,
            row_table,
            self._channel_map,
            self.forward_weight,
            self.backward_weight,
            self.bias,
            self.neuron,
            *self._sizes,
            span_size,
            padded_output_count,
            float(block.largest_input),
            TILE_SIZE,
        )

    def list_gradient_sizes(self) -> list[int]:
        """Return the element counts of `IntegerGradients`, and then of `BlockParameters`."""
        parameter_sizes = [parameter.numel() for parameter in self.block.parameters]
        return [self.forward_weight.numel(), self.bias.numel(), 1, *parameter_sizes]

    def propagate_gradients(self, integers: IntegerGradients, parameters: BlockParameters, statistics: Tensor) -> None:
        """Backpropagate the gradients in `integers`, and add the results to those in `parameters` and `statistics`."""
        folding.propagate_gradients[self._grid](
            self.block.parameters.weight,
            self.block.parameters.leak,
            self._channel_table,
            self.neuron,
            self._channel_map,
            self._indices,
            self._sample_count,
            *integers,
            *parameters,
            statistics,
            *self._sizes,
            len(self._channel_map),
            *self._normalisation,
            TILE_SIZE,
        )
