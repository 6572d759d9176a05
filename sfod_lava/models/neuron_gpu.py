"""The integer neuron as a torch function on the Triton kernels."""

from typing import Any

import torch
import triton
from torch import Tensor

from sfod_lava.kernels.gpu import neuron

BLOCK_SIZE = 1024  # neurons per program


class GpuSpike(torch.autograd.Function):
    """Takes contiguous float32 (T, neurons) input, the decay and the threshold, and returns the spikes."""

    @staticmethod
    def forward(context: Any, synaptic_input: Tensor, decay: Tensor, threshold: int) -> Tensor:
        spikes = torch.empty_like(synaptic_input)
        voltages = torch.empty_like(synaptic_input, dtype=torch.int32)
        step_count, neuron_count = synaptic_input.shape
        context.constants = (int(decay), threshold)
        neuron.run_forward[(triton.cdiv(neuron_count, BLOCK_SIZE),)](
            synaptic_input.detach(), spikes, voltages, neuron_count, *context.constants, step_count, BLOCK_SIZE
        )
        context.save_for_backward(voltages)
        return spikes

    @staticmethod
    def backward(context: Any, spike_gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (voltages,) = context.saved_tensors
        spike_gradient = spike_gradient.contiguous()
        step_count, neuron_count = spike_gradient.shape
        program_count = triton.cdiv(neuron_count, BLOCK_SIZE)
        input_gradient = torch.empty_like(spike_gradient)
        decay_gradients = spike_gradient.new_empty(program_count)
        tensors = (spike_gradient, voltages, input_gradient, decay_gradients)
        neuron.run_backward[(program_count,)](*tensors, neuron_count, *context.constants, step_count, BLOCK_SIZE)
        return input_gradient, decay_gradients.sum(), None
