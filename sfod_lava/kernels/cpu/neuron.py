"""The fused kernels' neuron on vectors of 16 lanes, shared by inference and training."""

import math
from typing import Any

from sfod_lava.graph.nodes import DECAY_BITS, FULL_DECAY, STATE_LIMIT, STATE_SHIFT
from sfod_lava.kernels.cpu.jit import inlined
from sfod_lava.kernels.cpu.lanes import convert_to_floats, maximum, minimum


@inlined
def integrate_input(voltage: Any, synaptic_input: Any, bias: Any, voltage_decay: int) -> Any:
    """Return the voltage before the threshold test, as `dynamics.update_neurons` does if the current decays fully."""
    current = synaptic_input << STATE_SHIFT
    current = current + ((current < (1 - STATE_LIMIT)) & 2 * STATE_LIMIT) - ((current > STATE_LIMIT) & 2 * STATE_LIMIT)
    sign = voltage >> 31
    magnitude = (voltage ^ sign) - sign
    retention = FULL_DECAY - voltage_decay
    # Multiply in two halves, because 23 bits times 12 bits does not fit a 32-bit lane.
    decayed = (magnitude >> DECAY_BITS) * retention + ((magnitude & FULL_DECAY - 1) * retention >> DECAY_BITS)
    total = (decayed ^ sign) - sign + current + (bias << STATE_SHIFT)
    return maximum(minimum(total, STATE_LIMIT - 1), 1 - STATE_LIMIT)


@inlined
def apply_threshold(voltage: Any, threshold: int) -> tuple[Any, Any]:
    """Return the spikes as 0 or 1, and the voltage with the spiking neurons reset to 0."""
    spike_mask = voltage > threshold << STATE_SHIFT
    return spike_mask & 1, voltage & (spike_mask ^ -1)


@inlined
def compute_step_gradients(
    spike_gradient: Any, next_current_gradient: Any, voltage: Any, voltage_decay: int, threshold: int
) -> tuple[Any, Any]:
    """Return the gradients of one step's input current and of `voltage_decay`.

    `voltage` is the result of `integrate_input`. The surrogate is the arctangent's derivative, and the reset is
    detached.
    """
    scaled_threshold = threshold << STATE_SHIFT
    float_voltage = convert_to_floats(voltage)
    gradient_after_reset = next_current_gradient * (1 - apply_threshold(voltage, threshold)[0])
    distance = (float_voltage - scaled_threshold) * (math.pi / scaled_threshold)
    surrogate_gradient = spike_gradient / ((distance * distance + 1) * threshold)
    current_gradient = surrogate_gradient + gradient_after_reset * (1 - voltage_decay / FULL_DECAY)
    return current_gradient, gradient_after_reset * float_voltage * (-1 / (FULL_DECAY << STATE_SHIFT))
