"""One layer's constants on the device, and its launch."""

import numpy as np
import torch
import triton
from torch import Tensor

from sfod_lava.graph import Conv, ConvTranspose, Layer
from sfod_lava.graph.geometry import get_ungrouped_weight
from sfod_lava.graph.nodes import Array
from sfod_lava.kernels.gpu import inference, tiles
from sfod_lava.kernels.gpu.buffers import CHANNEL_GROUP, ROW_ALIGNMENT, ChannelView, round_up
from sfod_lava.kernels.gpu.geometry import describe_phases
from sfod_lava.kernels.gpu.tiles import Tile


def pack_weight(weight: Array, source: ChannelView) -> Array:
    """Return (outputs, inputs, height, width) `weight` as int8 (padded outputs, height, width, span of `source`)."""
    span = source.get_span(ROW_ALIGNMENT)
    output_count, _, kernel_height, kernel_width = weight.shape
    packed = np.zeros((round_up(output_count, CHANNEL_GROUP), kernel_height, kernel_width, len(span)), np.int8)
    packed[:output_count, ..., source.channels - span.start] = weight.transpose(0, 2, 3, 1)
    return packed


class InferenceLayer:
    """`layer`, with `synapse` as its convolution, between two int8 (T, N, H, W, C) buffers and their views."""

    def __init__(
        self,
        layer: Layer,
        synapse: Conv | ConvTranspose,
        source: ChannelView,
        source_buffer: Tensor,
        target: ChannelView,
        target_buffer: Tensor,
    ) -> None:
        device = target_buffer.device
        self.phases = describe_phases(synapse, source, target, target_buffer.shape[1], ROW_ALIGNMENT, device)
        self.tile = tiles.DEFAULT_TILE
        self._neuron = layer.neuron
        # Programmatic dependent launch requires compute capability 9.0.
        self._overlap = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
        weight = pack_weight(get_ungrouped_weight(synapse) >> 1, source)
        bias = np.pad(layer.bias.astype(np.int32), (0, self.phases.column_count - len(layer.bias)))
        constants = [torch.tensor(values, device=device) for values in (weight, bias)]
        self._tensors = (source_buffer, *constants, target_buffer)

    def launch_kernel(
        self, steps: int, voltages: Tensor | None, tile: Tile | None = None, compile_only: bool = False
    ) -> None:
        """Compute the first `steps` steps. `voltages` is the target buffer's int32 (N, H, W, C) state, if carried."""
        tile = tile or self.tile
        grid = tiles.compute_grid(self.phases, tile.rows, tile.columns)
        kernel: triton.JITFunction = inference.run_layer
        kernel.run(
            *self._tensors,
            voltages,
            self.phases.table,
            self._neuron.voltage_decay,
            self._neuron.threshold,
            steps,
            tile.get_step_group(steps),
            self._overlap,
            grid=grid,
            warmup=compile_only,
            launch_pdl=self._overlap,
            **tile.get_options(),
        )
