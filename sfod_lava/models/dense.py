"""A dense block of integrate-and-fire neurons that computes with Loihi's integers.

It has no batch norm, bias or leak, because all tasks in continual learning would share those parameters.
"""

import torch
from torch import Tensor, nn

from sfod_lava import graph
from sfod_lava.graph.nodes import MAX_WEIGHT, MIN_WEIGHT
from sfod_lava.models.blocks import round_straight_through
from sfod_lava.models.neuron import compute_spikes
from sfod_lava.models.slayer import cuba

THRESHOLD = 128  # so the largest weight is 2 thresholds, and the most negative bias -32 thresholds
ALL_INDICES = slice(None)


class Dense(cuba.Dense):
    """Maps (T, N, inputs) spikes to (T, N, outputs) spikes. `threshold` is in the units of the float weights.

    If `centred`, each neuron's weights sum to 0, so that it responds to the input's pattern and not to its mean.
    """

    def __init__(self, inputs: int, outputs: int, threshold: float, centred: bool = False) -> None:
        neuron = {"threshold": 1, "current_decay": 1, "voltage_decay": 0, "requires_grad": False}
        super().__init__(neuron, inputs, outputs, delay_shift=False)
        self.scale = THRESHOLD / threshold
        self._centred = centred

    def get_float_weights(self, rows: Tensor | slice = ALL_INDICES, columns: Tensor | slice = ALL_INDICES) -> Tensor:
        """Return the float (outputs, inputs) weights, restricted to `rows` and `columns`."""
        weight: Tensor = self.synapse.weight.flatten(1)[rows]
        return (weight - weight.mean(1, keepdim=True) if self._centred else weight)[:, columns]

    def quantise_weights(self, rows: Tensor | slice = ALL_INDICES, columns: Tensor | slice = ALL_INDICES) -> Tensor:
        """Return the weights as Loihi's even integers, with straight-through gradients."""
        return round_straight_through(
            (self.get_float_weights(rows, columns) * self.scale).clamp(MIN_WEIGHT, MAX_WEIGHT), 2
        )

    def forward(
        self,
        spikes: Tensor,
        rows: Tensor | slice = ALL_INDICES,
        columns: Tensor | slice = ALL_INDICES,
        bias: Tensor | int = 0,
    ) -> Tensor:
        """Return the spikes of the neurons in `rows`. `spikes` holds only the inputs in `columns`."""
        synaptic_input = nn.functional.linear(spikes.float(), self.quantise_weights(rows, columns)) + bias
        return compute_spikes(synaptic_input.flatten(1), torch.zeros(()), THRESHOLD).reshape(synaptic_input.shape)

    def apply_float_weights(
        self, values: Tensor, rows: Tensor | slice = ALL_INDICES, columns: Tensor | slice = ALL_INDICES
    ) -> Tensor:
        """Apply the float weights to real `values`, without neurons, as an ANN layer does."""
        return nn.functional.linear(values, self.get_float_weights(rows, columns))

    def add_to_graph(self, builder: graph.GraphBuilder, name: str, source: str) -> str:
        """Add this block to `builder` as the layer `name` that reads `source`, and return its name."""
        synapse = graph.Dense(self.quantise_weights().detach().cpu().numpy())
        return builder.add_layer(name, source, synapse, graph.Neuron(THRESHOLD))
