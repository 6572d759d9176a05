"""The branch network, which learns each task with only the neurons that the task's gates enable."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from sfod_lava.graph import Graph, GraphBuilder
from sfod_lava.graph.nodes import MAX_BIAS
from sfod_lava.hybrid.recipes import ModulationRecipe
from sfod_lava.models.dense import ALL_INDICES, Dense

LAYER_NAMES = ("hidden1", "hidden2", "output")
CLOSED_GATE_BIAS = -MAX_BIAS - 1  # prevents firing, in place of the paper's unreachable threshold


class BranchNetwork(nn.Module):
    """Three dense layers. With `is_spiking` false it is the ReLU baseline, whose input is the mean over the steps."""

    def __init__(self, recipe: ModulationRecipe, input_count: int, is_spiking: bool = True) -> None:
        super().__init__()
        self._is_spiking = is_spiking
        self._input_count = input_count
        self._step_count = recipe.encoder.steps
        sizes = pairwise((input_count, recipe.neurons, recipe.neurons, recipe.classes))
        self.layers: Any = nn.ModuleList(
            Dense(*size, recipe.thresholds[index], centred=index == 0) for index, size in enumerate(sizes)
        )

    def forward(self, spikes: Tensor, gates: Tensor) -> Tensor:
        """Return class logits for one task's (N, steps, inputs) `spikes` and (gated layers, neurons) boolean `gates`.

        Neurons whose gate is closed are not computed.
        """
        open_indices = [
            ALL_INDICES,
            *(layer_gates.nonzero()[:, 0].to(spikes.device) for layer_gates in gates),
            ALL_INDICES,
        ]
        layer_selections = zip(self.layers, pairwise(open_indices), strict=True)
        if self._is_spiking:
            values = spikes.transpose(0, 1)
            for layer, (columns, rows) in layer_selections:
                values = layer(values, rows, columns)
            return values.sum(0)
        values = spikes.sum(1, dtype=torch.int16) / self._step_count
        for layer, (columns, rows) in layer_selections:
            values = layer.apply_float_weights(values.relu(), rows, columns)
        return values

    @torch.no_grad()
    def record_spikes(self, spikes: Tensor, biases: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return each layer's (N, steps, neurons) spikes, with the gates applied as (N, neurons) `biases` by layer."""
        output_spikes = {}
        values = spikes.transpose(0, 1)
        for name, layer in zip(LAYER_NAMES, self.layers, strict=True):
            values = layer(values, bias=biases.get(name, 0))
            output_spikes[name] = values.transpose(0, 1)
        return output_spikes

    def build_graph(self) -> Graph:
        """Return the integer graph, with every gate open."""
        builder = GraphBuilder((self._input_count, 1, 1))
        output = builder.input
        for name, layer in zip(LAYER_NAMES, self.layers, strict=True):
            output = layer.add_to_graph(builder, name, output)
        return builder.create_graph([output], self._step_count)
