"""The modulator network, which computes each task's gates from its input spikes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sfod_lava.hybrid.recipes import ModulationRecipe
from sfod_lava.models.dense import Dense

GATED_LAYER_COUNT = 2
OPEN_FRACTION_WEIGHT = 10  # of the loss term for too few open gates
THRESHOLD = 0.2


class Modulator(nn.Module):
    """Maps (N, steps, inputs) spikes to (N, gated layers, neurons) gates in [0, 1]. `is_spiking` is for a baseline."""

    def __init__(self, recipe: ModulationRecipe, input_count: int, is_spiking: bool = False) -> None:
        super().__init__()
        self._is_spiking = is_spiking
        self._sharpness = recipe.sharpness
        self._min_open_fraction = recipe.open_share
        neuron_count = recipe.neurons
        gate_count = GATED_LAYER_COUNT * neuron_count
        self.first = Dense(input_count, neuron_count, THRESHOLD, centred=True)
        self.second = Dense(neuron_count, neuron_count, THRESHOLD, centred=True)
        # Removes the component common to all inputs, which would open the same gates for every task.
        self.norm = nn.BatchNorm1d(neuron_count, affine=False)
        self.heads = Dense(neuron_count, gate_count, THRESHOLD)
        self.bias = nn.Parameter(torch.full((gate_count,), self._min_open_fraction).logit() / self._sharpness)

    def forward(self, spikes: Tensor) -> Tensor:
        if self._is_spiking:
            features = self.second(self.first(spikes.transpose(0, 1))).mean(0)
        else:
            rates = spikes.sum(1, dtype=torch.int16) / spikes.shape[1]
            features = self.second.apply_float_weights(self.first.apply_float_weights(rates).relu()).relu()
        logits = self.heads.apply_float_weights(self.norm(features)) + self.bias
        return (self._sharpness * logits).sigmoid().unflatten(1, (GATED_LAYER_COUNT, -1))

    def compute_loss(self, spikes: Tensor, task_similarity: Tensor) -> Tensor:
        """Return the loss in the form of the paper's released code.

        It matches the gates' cosine similarity to the (N, N) `task_similarity`, and penalizes a fraction of open gates
        below the recipe's `open_share`.
        """
        gates = self(spikes).transpose(0, 1)
        directions = functional.normalize(gates, dim=2)
        gate_distance = 1 - directions @ directions.mT
        task_distance = 1 - task_similarity
        similarity_loss = ((gate_distance - task_distance).square() - gate_distance * task_distance).mean((1, 2))
        return (similarity_loss + OPEN_FRACTION_WEIGHT * (self._min_open_fraction - gates.mean(2)).relu().mean(1)).sum()
