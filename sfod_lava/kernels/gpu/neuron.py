"""The neuron's device functions, and the kernels that run only the neuron for the reference training backend."""

import math

import triton
import triton.language as tl

from sfod_lava.graph import nodes

# Triton reads only the globals that are marked constant.
DECAY_BITS = tl.constexpr(nodes.DECAY_BITS)
FULL_DECAY = tl.constexpr(nodes.FULL_DECAY)
STATE_SHIFT = tl.constexpr(nodes.STATE_SHIFT)
STATE_LIMIT = tl.constexpr(nodes.STATE_LIMIT)
PI = tl.constexpr(math.pi)


@triton.jit
def wrap_current(current: tl.tensor) -> tl.tensor:
    """Wrap at 24 bits once, as Lava does, so a `current` that exceeds 25 bits stays out of range."""
    underflow = tl.where(current <= -STATE_LIMIT, 2 * STATE_LIMIT, 0)
    overflow = tl.where(current > STATE_LIMIT, 2 * STATE_LIMIT, 0)
    return current + (underflow - overflow)


@triton.jit
def clamp_voltage(voltage: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(voltage, STATE_LIMIT - 1), 1 - STATE_LIMIT)


@triton.jit
def integrate_input(voltage: tl.tensor, synaptic_input: tl.tensor, bias: tl.tensor, decay: int) -> tl.tensor:
    """Return the voltage before the threshold test, as `dynamics.update_neurons` does if the current decays fully."""
    current = wrap_current(synaptic_input << STATE_SHIFT)
    magnitude = tl.abs(voltage)
    retention = FULL_DECAY - decay
    # Multiply in two halves, because 23 bits times 12 bits does not fit 32 bits.
    decayed = (magnitude >> DECAY_BITS) * retention + ((magnitude & FULL_DECAY - 1) * retention >> DECAY_BITS)
    return clamp_voltage(tl.where(voltage < 0, -decayed, decayed) + current + (bias << STATE_SHIFT))


@triton.jit
def is_above_threshold(voltage: tl.tensor, threshold: int) -> tl.tensor:
    return voltage > threshold << STATE_SHIFT


@triton.jit
def normalise_voltage(voltage: tl.tensor, threshold: int) -> tl.tensor:
    """Return the voltage's distance from the threshold, in thresholds. It is positive exactly where a spike occurs."""
    limit = threshold << STATE_SHIFT
    return (voltage - limit).to(tl.float32) * (1.0 / limit)


@triton.jit
def compute_step_gradients(
    spike_gradient: tl.tensor, next_gradient: tl.tensor, distance: tl.tensor, decay: int, threshold: int
) -> tuple[tl.tensor, tl.tensor]:
    """Return one step's gradients of the synaptic input and of `decay`: an arctangent surrogate, the reset detached.

    `next_gradient` is that of the next step's input, and `distance` comes from `normalise_voltage`.
    """
    after_reset = tl.where(distance > 0, 0.0, next_gradient)
    surrogate = spike_gradient / ((distance * distance * (PI * PI) + 1) * threshold)
    return surrogate + after_reset * (1 - decay / FULL_DECAY), after_reset * (distance + 1) * (-threshold / FULL_DECAY)


@triton.jit(do_not_specialize=["decay", "threshold"])
def run_forward(
    input_ptr: tl.tensor,
    spike_ptr: tl.tensor,
    voltage_ptr: tl.tensor,
    neuron_count: int,
    decay: int,
    threshold: int,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store the spikes and the voltages before the reset, from a zero state. All tensors are (STEPS, neuron_count)."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < neuron_count
    zeros = tl.zeros((BLOCK,), tl.int32)
    voltage = zeros
    for _ in tl.static_range(STEPS):
        synaptic_input = tl.floor(tl.load(input_ptr + index, mask, 0) + 0.5).to(tl.int32)
        voltage = integrate_input(voltage, synaptic_input, zeros, decay)
        spikes = is_above_threshold(voltage, threshold)
        tl.store(voltage_ptr + index, voltage, mask)
        tl.store(spike_ptr + index, spikes.to(tl.float32), mask)
        voltage = tl.where(spikes, 0, voltage)
        index += neuron_count


@triton.jit(do_not_specialize=["decay", "threshold"])
def run_backward(
    spike_gradient_ptr: tl.tensor,
    voltage_ptr: tl.tensor,
    input_gradient_ptr: tl.tensor,
    decay_gradient_ptr: tl.tensor,
    neuron_count: int,
    decay: int,
    threshold: int,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store the gradient of the input of `run_forward`, and this program's partial sum of the gradient of `decay`."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < neuron_count
    gradient = tl.zeros((BLOCK,), tl.float32)
    decay_gradient = tl.zeros((BLOCK,), tl.float32)
    for _ in tl.static_range(STEPS):
        index += neuron_count
    for _ in tl.static_range(STEPS):
        index -= neuron_count
        distance = normalise_voltage(tl.load(voltage_ptr + index, mask, 0), threshold)
        spike_gradient = tl.load(spike_gradient_ptr + index, mask, 0)
        gradient, decay_term = compute_step_gradients(spike_gradient, gradient, distance, decay, threshold)
        decay_gradient += decay_term
        tl.store(input_gradient_ptr + index, gradient, mask)
    tl.store(decay_gradient_ptr + tl.program_id(0), tl.sum(decay_gradient))
