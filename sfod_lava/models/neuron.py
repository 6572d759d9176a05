"""The integer neuron as a torch function, with the paper's arctangent surrogate and a detached reset."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from sfod_lava.graph.nodes import FULL_DECAY, STATE_SHIFT, Array
from sfod_lava.kernels.cpu import lanes
from sfod_lava.kernels.cpu.jit import parallel
from sfod_lava.kernels.cpu.lanes import LANES
from sfod_lava.kernels.cpu.neuron import apply_threshold, compute_step_gradients, integrate_input
from sfod_lava.models.threads import configure_kernel_threads

CHUNK_SIZE = 64 * LANES  # neurons that one thread runs through all steps while they are in its cache


def compute_spikes(synaptic_input: Tensor, decay: Tensor, threshold: int, rounded: bool = True) -> Tensor:
    """Return the (T, neurons) spikes of neurons whose voltage starts at zero.

    Args:
        synaptic_input: The (T, neurons) input, including the bias.
        decay: The voltage decay in 4096ths per step, as a scalar tensor that receives a gradient.
        threshold: In the units of `synaptic_input`.
        rounded: Use Loihi's integer arithmetic, for which the input and `decay` must hold integers.
    """
    function: Any = _CpuSpike
    if synaptic_input.is_cuda:
        from sfod_lava.models.neuron_gpu import GpuSpike as function
    else:
        configure_kernel_threads()
    neuron_count = synaptic_input.shape[1]
    padding = -neuron_count % LANES
    padded = torch.nn.functional.pad(synaptic_input, (0, padding)) if padding else synaptic_input
    arguments = (padded.float().contiguous(), decay, threshold)
    spikes: Tensor = function.apply(*arguments) if rounded else _FloatSpike.apply(*arguments, function)
    return spikes[:, :neuron_count] if padding else spikes


class _FloatSpike(torch.autograd.Function):
    """The same neuron without rounding or saturation. It reuses the backward pass of `integer_function`."""

    @staticmethod
    def forward(context: Any, synaptic_input: Tensor, decay: Tensor, threshold: int, integer_function: Any) -> Tensor:
        spikes = torch.empty_like(synaptic_input)
        voltages = torch.empty_like(synaptic_input, dtype=torch.int32)
        voltage = torch.zeros_like(synaptic_input[0])
        retention = 1 - float(decay) / FULL_DECAY
        for step, current in enumerate(synaptic_input):
            voltages[step] = voltage.mul_(retention).add_(current, alpha=1 << STATE_SHIFT)
            torch.gt(voltage, threshold << STATE_SHIFT, out=spikes[step])
            voltage.addcmul_(voltage, spikes[step], value=-1)
        context.constants = (round(float(decay)), threshold)
        context.integer_function = integer_function
        context.save_for_backward(voltages)
        return spikes

    @staticmethod
    def backward(context: Any, spike_gradient: Tensor) -> tuple[Any, ...]:
        return *context.integer_function.backward(context, spike_gradient), None


class _CpuSpike(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, synaptic_input: Tensor, decay: Tensor, threshold: int) -> Tensor:
        spikes = torch.empty_like(synaptic_input)
        voltages = torch.empty_like(synaptic_input, dtype=torch.int32)
        context.constants = (int(decay), threshold)
        _run_forward(synaptic_input.detach().numpy(), spikes.numpy(), voltages.numpy(), *context.constants)
        context.save_for_backward(voltages)
        return spikes

    @staticmethod
    def backward(context: Any, spike_gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (voltages,) = context.saved_tensors
        input_gradient = torch.empty(voltages.shape)
        decay_gradients = _run_backward(
            spike_gradient.contiguous().numpy(), voltages.numpy(), input_gradient.numpy(), *context.constants
        )
        return input_gradient, torch.tensor(decay_gradients.sum(), dtype=torch.float32), None


@parallel
def _run_forward(synaptic_input: Array, spikes: Array, voltages: Array, decay: int, threshold: int) -> None:
    """Fill the (T, neurons) `spikes`, and `voltages` with the voltages before the reset."""
    step_count, neuron_count = synaptic_input.shape
    for chunk in prange(-(-neuron_count // CHUNK_SIZE)):
        for first in range(chunk * CHUNK_SIZE, min(neuron_count, (chunk + 1) * CHUNK_SIZE), LANES):
            voltage = lanes.create_zeros()
            for index in range(first, step_count * neuron_count, neuron_count):
                step_input = lanes.round_to_integers(lanes.load_vector(synaptic_input, index))
                voltage_before_reset = integrate_input(voltage, step_input, 0, decay)
                step_spikes, voltage = apply_threshold(voltage_before_reset, threshold)
                lanes.store_vector(voltages, index, voltage_before_reset)
                lanes.store_vector(spikes, index, lanes.convert_to_floats(step_spikes))


@parallel
def _run_backward(spike_gradient: Array, voltages: Array, input_gradient: Array, decay: int, threshold: int) -> Array:
    """Fill the (T, neurons) `input_gradient`, and return partial sums of the gradient of `decay`."""
    step_count, neuron_count = voltages.shape
    decay_gradients = np.zeros((-(-neuron_count // CHUNK_SIZE), LANES), np.float32)
    for chunk in prange(len(decay_gradients)):
        total = lanes.create_float_zeros()
        for first in range(chunk * CHUNK_SIZE, min(neuron_count, (chunk + 1) * CHUNK_SIZE), LANES):
            gradient = lanes.create_float_zeros()
            for index in range(first + (step_count - 1) * neuron_count, -1, -neuron_count):
                voltage = lanes.load_vector(voltages, index)
                gradient, decay_gradient = compute_step_gradients(
                    lanes.load_vector(spike_gradient, index), gradient, voltage, decay, threshold
                )
                lanes.store_vector(input_gradient, index, gradient)
                total = total + decay_gradient
        lanes.store_vector(decay_gradients, chunk * LANES, total)
    return decay_gradients
