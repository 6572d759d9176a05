"""Worst-case bounds on a layer's current and voltage."""

from typing import NamedTuple

import numpy as np

from sfod_lava.exchange.folding import FloatLayer
from sfod_lava.graph.nodes import Array


class StateBounds(NamedTuple):
    """In the units of the layer's weights, with one value for each channel."""

    current: Array  # magnitude
    max_increase: Array  # the largest increase of the voltage in one step
    max_decrease: Array  # the largest decrease
    voltage_decay: Array
    is_spiking: bool

    def compute_peak_voltage(self, steps: float) -> float:
        """Return the highest voltage within `steps` steps."""
        return float((self.max_increase * _compute_decay_sum(self.voltage_decay, steps)).max())

    def compute_range(self, steps: float) -> float:
        """Return the magnitude that the state must hold for saturation to change no output within `steps` steps."""
        decay_sum = _compute_decay_sum(self.voltage_decay, steps)
        if not self.is_spiking:
            return float(np.maximum(self.current, np.maximum(self.max_increase, self.max_decrease) * decay_sum).max())
        # Without a leak, saturating at the minimum changes a spike only if the voltage also recovers within `steps`.
        falling_fraction = np.where(
            self.voltage_decay > 0, 1, self.max_increase / np.maximum(self.max_increase + self.max_decrease, 1e-30)
        )
        return float(np.maximum(self.current, self.max_decrease * decay_sum * falling_fraction).max())


def _compute_decay_sum(decay: Array, steps: float) -> Array:
    """Return a bound on the sum of (1 - decay) ** t over `steps` steps."""
    return 1 / np.maximum(decay, 1 / steps)


def compute_bounds(layer: FloatLayer, input_range: tuple[float, float], steps: float) -> StateBounds:
    """Return the bounds for inputs between the two values of `input_range`, over `steps` steps."""
    weight = layer.weight.reshape(len(layer.weight), -1)
    low, high = input_range
    excitation = weight.clip(min=0).sum(1)
    inhibition = -weight.clip(max=0).sum(1)
    max_input = high * excitation - low * inhibition + layer.current_bias
    min_input = low * excitation - high * inhibition + layer.current_bias
    if layer.recurrent is not None:
        max_input = max_input + layer.recurrent.clip(min=0).sum(1)
        min_input = min_input + layer.recurrent.clip(max=0).sum(1)
    decay_sum = _compute_decay_sum(layer.current_decay, steps)
    highest_current = max_input.clip(min=0) * decay_sum
    lowest_current = min_input.clip(max=0) * decay_sum
    return StateBounds(
        current=np.maximum(highest_current, -lowest_current),
        max_increase=(highest_current + layer.voltage_bias.max((1, 2))).clip(min=0),
        max_decrease=-(lowest_current + layer.voltage_bias.min((1, 2))).clip(max=0),
        voltage_decay=layer.voltage_decay,
        is_spiking=layer.threshold is not None,
    )
