"""Seeded chains of stock SLAYER blocks, and simulation through Lava's NetX loader."""

import h5py
import numpy as np
import torch

from sfod_lava.models.slayer import cuba
from sfod_lava.runtime import to_port_order
from sfod_lava.runtime.recording import create_source, record_port
from sfod_lava.runtime.supervisor import run_to_end

from lava.lib.dl import slayer  # isort: skip
from lava.lib.dl.netx.hdf5 import Network  # isort: skip


def generate_blocks(seed, neurons="cuba", norm=None):
    rng = np.random.default_rng(seed)
    family = cuba if neurons == "cuba" else slayer.block.sigma_delta
    torch.manual_seed(seed)

    def create_block(kind, *sizes, scale=3, **options):
        parameters = {"threshold": 0.05, "activation": torch.nn.functional.relu}
        if neurons == "cuba":
            parameters = {
                "threshold": rng.uniform(0.3, 1),
                "current_decay": rng.uniform(0.5, 1),
                "voltage_decay": rng.uniform(0.05, 0.6),
            }
        new_block = getattr(family, kind)(
            parameters | {"norm": norm}, *sizes, weight_scale=scale, delay=bool(rng.random() < 0.5), **options
        )
        if new_block.delay is not None:
            new_block.delay.register_forward_pre_hook(initialize_delays)
        return new_block

    def initialize_delays(module, inputs):
        if not module.init:
            module.init = True
            module.delay.data = 4 * torch.rand(inputs[0].shape[1])

    input_parameters = {"threshold": 0.05, "activation": torch.nn.functional.relu}
    if neurons == "cuba":
        input_parameters = {"threshold": 0.8, "current_decay": 0.75, "voltage_decay": 0.25}
    blocks = [family.Input(input_parameters, weight=1.25)] * (neurons != "cuba" or seed % 2)
    blocks.append(create_block("Conv", 2, 4, 3, stride=1, padding=2, dilation=2, groups=1 + seed % 2))
    blocks.append(create_block("Pool", 2, scale=1))
    blocks.append(
        create_block("Unpool", 2, scale=1.5) if seed % 2 else create_block("ConvT", 4, 4, (3, 2), stride=2, groups=2)
    )
    blocks += [family.Flatten(), create_block("Dense", 4 * 8 * 6 if seed % 2 else 4 * 9 * 6, 12)]
    if neurons == "cuba":
        blocks.append(create_block("Recurrent", 12, 12) if seed % 3 else create_block("Dense", 12, 12))
    return torch.nn.Sequential(*blocks)


def export_slayer_blocks(blocks, path, inputs):
    """Write `blocks` with SLAYER's exporter, and return each block's (T, C, H, W) output and its latency in steps."""
    outputs = {}
    latency = 0
    values = inputs
    with torch.no_grad(), h5py.File(path, "w") as file:
        for index, block in enumerate(blocks.eval()):
            values = block(values)
            block.export_hdf5(file.create_group(f"layer/{index}"))
            is_delta = isinstance(block, slayer.block.sigma_delta.Input)
            latency += getattr(block, "delay_shift", False) and not is_delta
            output_spikes = values[0].movedim(-1, 0).numpy()
            outputs[index] = (output_spikes.reshape(*output_spikes.shape, *[1] * (4 - output_spikes.ndim)), latency)
    return outputs


def run_stock_loader(path, frames, steps, **options):
    """Run (T, C, H, W) integer `frames` in Lava, and return each block's (steps, C, H, W) output, including latency."""
    network = Network(str(path), **options)
    first_layer = network.layers[0]
    source = create_source(to_port_order(frames).reshape(len(frames), *network.inp.shape))
    source.out.connect(network.inp if hasattr(first_layer, "synapse") else first_layer.neuron.a_in)
    ports = [layer.neuron.s_out for layer in network.layers]
    recorded = [record_port(port, steps, dtype=np.int32) for port in ports]
    run_to_end(source, steps, "stock")
    return [
        spikes.T.reshape(*spikes.T.shape[:-1], *[1] * (4 - spikes.ndim), steps).transpose(3, 0, 1, 2)
        for spikes in recorded
    ]
