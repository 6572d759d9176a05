"""The neuron equations and a layer's state. The reference interpreter runs them in NumPy, and Numba compiles them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sfod_lava.compiler.schedule import count_memory_steps
from sfod_lava.graph.nodes import DECAY_BITS, FULL_DECAY, GRADED_SHIFT, STATE_LIMIT, STATE_SHIFT, Array, Dynamics, Layer

# Numba treats integer globals as compile-time constants.
CUBA = int(Dynamics.CUBA)
DELTA = int(Dynamics.DELTA)
SIGMA = int(Dynamics.SIGMA)


@dataclass(frozen=True)
class LayerState:
    """A layer's state between two steps, for each of N samples."""

    current: Array  # (N, C, H, W)
    voltage: Array  # (N, C, H, W)
    in_flight: Array  # (N, max delay, C, H, W): delayed and recurrent synaptic input for future steps

    @staticmethod
    def create_zeros(layer: Layer, sample_count: int) -> "LayerState":
        """Return an all-zero state of `layer`."""
        shape = (sample_count, *layer.shape)
        in_flight = np.zeros((sample_count, count_memory_steps(layer), *layer.shape), np.int64)
        return LayerState(np.zeros(shape, np.int32), np.zeros(shape, np.int32), in_flight)

    def select_samples(self, samples: slice) -> "LayerState":
        """Return a view of `samples`."""
        return LayerState(self.current[samples], self.voltage[samples], self.in_flight[samples])

    def copy_to_batch(self, sample_count: int) -> "LayerState":
        """Return a copy of a one-sample state for each of `sample_count` samples."""
        return LayerState(*(array.repeat(sample_count, 0) for array in (self.current, self.voltage, self.in_flight)))

    def assign_samples(self, samples: slice, state: "LayerState") -> None:
        """Overwrite `samples` with `state`."""
        self.current[samples] = state.current
        self.voltage[samples] = state.voltage
        self.in_flight[samples] = state.in_flight


def get_neuron_constants(layer: Layer) -> tuple[tuple[int, int, int], Array, Array]:
    """Return the `layer_constants` of `update_neurons`, and the (C,) current decays and voltage decays."""
    neuron = layer.neuron
    current_decays = np.full(layer.shape[0], neuron.current_decay, np.int64)
    voltage_decays = np.full(layer.shape[0], neuron.voltage_decay, np.int64)
    return (int(neuron.dynamics), neuron.threshold, neuron.shift), current_decays, voltage_decays


def update_neurons(
    layer_constants: Any,
    current_decay: Any,
    voltage_decay: Any,
    current: Any,
    voltage: Any,
    synaptic_input: Any,
    bias: Any,
) -> Any:
    """Return the current, voltage and spikes after one step of Lava's bit-accurate neurons.

    `layer_constants` is (dynamics, threshold, shift). The other arguments are int64 scalars or arrays that broadcast.
    A sigma-delta neuron's current is the sum of its input, and its voltage is the sum of its output.
    """
    dynamics, threshold, shift = layer_constants
    if dynamics == CUBA:
        current = wrap_signed(apply_decay(current, current_decay) + (synaptic_input << STATE_SHIFT), 32)
        # Lava wraps only once, so a current that exceeds 25 bits stays out of range.
        current = current + 2 * STATE_LIMIT * (current <= -STATE_LIMIT) - 2 * STATE_LIMIT * (current > STATE_LIMIT)
        voltage = apply_decay(voltage, voltage_decay) + current + (bias << STATE_SHIFT)
        voltage = np.minimum(np.maximum(voltage, 1 - STATE_LIMIT), STATE_LIMIT - 1)
        spikes = 1 * (voltage > threshold << STATE_SHIFT)
        return current, voltage * (1 - spikes), spikes
    current = wrap_signed(synaptic_input << GRADED_SHIFT if dynamics == DELTA else current + synaptic_input, 32)
    if dynamics == SIGMA:
        return current, voltage, current
    activation = current if dynamics == DELTA else np.maximum(wrap_signed(current + (bias << GRADED_SHIFT), 32), 0)
    delta = wrap_signed(activation - voltage, 32)
    output = delta * (np.abs(delta) >= threshold << STATE_SHIFT + shift)
    return current, wrap_signed(voltage + output, 32), output >> shift


def apply_decay(value: Any, decay: Any) -> Any:
    """Return `value * (1 - decay / 4096)`, rounded toward zero."""
    return np.sign(value) * (np.abs(value) * (FULL_DECAY - decay) >> DECAY_BITS)


def wrap_signed(value: Any, bit_count: int) -> Any:
    """Return `value` wrapped to a two's complement integer of `bit_count` bits."""
    half_range = 1 << bit_count - 1
    return (value + half_range & 2 * half_range - 1) - half_range
