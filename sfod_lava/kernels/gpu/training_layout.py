"""The GPU memory layout of a training pass, which depends only on the execution plan and the batch size."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sfod_lava.errors import InputError
from sfod_lava.graph import Conv
from sfod_lava.kernels.gpu.buffers import (
    CHANNEL_GROUP,
    MAX_BUFFER_ELEMENTS,
    ChannelView,
    assign_buffers,
    create_dense_view,
)
from sfod_lava.kernels.gpu.geometry import PhaseTable, describe_phases
from sfod_lava.kernels.gpu.tiles import Tile
from sfod_lava.kernels.plan import ExecutionPlan, Operation, OperationKind

POINTWISE = Conv(np.ones((1, 1, 1, 1)))


@dataclass(frozen=True)
class LayerGeometry:
    """A layer's three products. The backward geometries count steps as samples, as does a pooling's forward one."""

    forward: PhaseTable
    input_gradient: PhaseTable
    weight_gradient: PhaseTable
    channel_map: Tensor  # int32: for each channel of the source's span, the layer's input channel, or -1


def is_supported(plan: ExecutionPlan) -> bool:
    """Return whether the GPU training kernels can run `plan`.

    Pooling and sums need sources in adjacent channels, and a concatenation may contain each source only once.
    """
    views = assign_buffers(plan)
    if any(view.repeats_channels for view in views.values()):
        return False
    channelwise_operations = plan.select_operations(OperationKind.MAX_POOL, OperationKind.SUM)
    return all(views[source].is_contiguous for operation in channelwise_operations for source in operation.sources)


class TrainingLayout:
    """The buffers, geometries and statistics columns with which `plan` trains on `sample_count` windows."""

    def __init__(self, plan: ExecutionPlan, sample_count: int, device: torch.device) -> None:
        graph = plan.graph
        self.plan = plan
        self.graph = graph
        self.sample_count = sample_count
        self.image_count = sample_count * graph.steps
        self.device = device
        self.views = assign_buffers(plan)
        self.buffers = list(dict.fromkeys(view.buffer for view in self.views.values()))
        largest_image = max(buffer.image_size for buffer in self.buffers)
        if largest_image * self.image_count > MAX_BUFFER_ELEMENTS:
            raise InputError(
                f"a batch of {sample_count} windows exceeds the GPU kernels' limit of "
                f"{MAX_BUFFER_ELEMENTS // (largest_image * graph.steps)} for this network; "
                "lower training.batch_size and raise training.accumulate"
            )
        *offsets, self.statistics_size = itertools.accumulate((buffer.channels for buffer in self.buffers), initial=0)
        self._statistics_offsets = dict(zip(self.buffers, offsets, strict=True))
        self.statistics_indices = {
            name: torch.tensor(view.channels + self._statistics_offsets[view.buffer], dtype=torch.int32, device=device)
            for name, view in self.views.items()
        }
        input_view = self.views[graph.input.name]
        self.input = describe_phases(POINTWISE, input_view, input_view, sample_count, CHANNEL_GROUP, device)
        self.layers = {operation.name: self._describe_layer(operation) for operation in plan.layer_operations}
        self.tiles: dict[str, dict[str, Tile]] = {}  # by product and shape, once tuned

    def get_statistics_span(self, name: str) -> slice:
        """Return the columns of the statistics table that span a node's channels."""
        view = self.views[name]
        span = view.get_span()
        offset = self._statistics_offsets[view.buffer]
        return slice(offset + span.start, offset + span.stop)

    def _describe_layer(self, operation: Operation) -> LayerGeometry:
        layer = operation.layer
        synapse = operation.convolution
        source = self.views[layer.source]
        target = self.views[layer.name]
        is_pooling = operation.kind == OperationKind.MAX_POOL
        # A pooling's gradient is read in place; a convolution's is computed into a dense buffer.
        gradient = target if is_pooling else create_dense_view(layer)
        forward_samples = self.image_count if is_pooling else self.sample_count
        return LayerGeometry(
            forward=describe_phases(synapse, source, target, forward_samples, CHANNEL_GROUP, self.device),
            input_gradient=describe_phases(
                operation.backward_convolution, gradient, source, self.image_count, CHANNEL_GROUP, self.device
            ),
            weight_gradient=describe_phases(synapse, source, gradient, self.image_count, CHANNEL_GROUP, self.device),
            channel_map=self._map_channels(source),
        )

    def _map_channels(self, view: ChannelView) -> Tensor:
        span = view.get_span()
        channel_map = np.full(len(span), -1, np.int32)
        channel_map[view.channels - span.start] = np.arange(len(view.channels))
        return torch.tensor(channel_map, device=self.device)
