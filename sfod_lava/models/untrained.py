"""Seeded, untrained models in which every layer spikes, for benchmarks and checks that need no training."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sfod_lava.events.generated import generate_windows
from sfod_lava.models.model import Model
from sfod_lava.models.presets import Architecture

CALIBRATION_PIXELS = 150_000
TARGET_RATE = 0.24
RATE_TOLERANCE = 0.03
INITIAL_GAIN = 2.5
MAX_CALIBRATION_STEPS = 4


def create_seeded_model(architecture: Architecture, seed: int) -> Model:
    """Create a model with the initial weights of `seed`, leaving torch's global random state unchanged."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return Model(architecture)


def create_untrained_model(architecture: Architecture, seed: int = 0) -> Model:
    """Create a seeded model, and calibrate each block on generated scenes to spike at about the paper's firing rate."""
    model = create_seeded_model(architecture, seed)
    encoder = architecture.encoder
    window_count = int(np.clip(CALIBRATION_PIXELS // (encoder.width * encoder.height), 1, 16))
    windows = torch.from_numpy(generate_windows(encoder, window_count, seed))
    with torch.no_grad(), ExitStack() as hooks:
        for block in model.circuit.blocks.values():
            block.get_parameter("norm_weight").fill_(INITIAL_GAIN)
            hooks.enter_context(block.register_forward_hook(_calibrate_gain))
        model.circuit(windows.permute(0, 2, 3, 4, 1))
    return model.eval()


def _calibrate_gain(block: Any, inputs: tuple[Any, ...], spikes: Tensor) -> Tensor:
    """Scale the batch norm weight of `block` toward TARGET_RATE, and return its new spikes. This is a forward hook."""
    for _ in range(MAX_CALIBRATION_STEPS):
        rate = float(spikes.mean())
        if abs(rate - TARGET_RATE) < RATE_TOLERANCE:
            break
        block.norm_weight *= np.clip(TARGET_RATE / max(rate, 1e-3), 0.7, 1.6) ** 1.5
        spikes = block.forward(*inputs)
    return spikes
