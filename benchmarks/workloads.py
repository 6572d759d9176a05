"""Each contestant's work for a case, warmed up and ready to time. torch is imported only by those that need it."""

import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from cases import SFOD_LAVA, SFOD_LAVA_WITH_HEAD, Case, Contestant, Variant, list_contestants

from sfod_lava import netx
from sfod_lava.engines import create_engine
from sfod_lava.graph.network import Network
from sfod_lava.graph.nodes import Array

if TYPE_CHECKING:
    from peers import Peer
    from torch import Tensor

    from sfod_lava.models.model import Model

NETWORK_FILE = "network.net"
WINDOWS_FILE = "windows.npy"
LEARNING_RATE = 1e-5  # low, so that the firing rates stay as calibrated
BOXES_PER_WINDOW = 4


class TimedStep(NamedTuple):
    run_step: Callable[[], object]
    describe: Callable[[], str]  # called after timing


def prepare_case(case: Case, directory: Path, source: str | None) -> tuple[str, list[Contestant]]:
    """Save the network and the input of `case` in `directory`. Return the device's description and the contestants.

    `source` is a recording or a data set; None generates scenes.
    """
    import torch

    from sfod_lava import api
    from sfod_lava.datasets.samples import VoxelCubes, select_samples, select_spaced_indices
    from sfod_lava.events.generated import generate_windows
    from sfod_lava.kernels.cpu.product import ISA

    directory.mkdir()
    network = api.export(case.preset, directory / NETWORK_FILE)
    if source:
        samples = select_samples(source, network).samples
        indices = np.resize(select_spaced_indices(len(samples), case.batch_size + 2)[1:] or [0], case.batch_size)
        windows = VoxelCubes([samples[index] for index in indices])[:]
    else:
        windows = generate_windows(network.encoder, case.batch_size, seed=1)
    np.save(directory / WINDOWS_FILE, windows)

    if case.device == "gpu":
        return f"{torch.cuda.get_device_name()}; torch {torch.__version__}", list_contestants(case, has_bfloat16=True)
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    processor = f"{model[1] if model else platform.machine()}, {ISA.name}, {torch.get_num_threads()} threads"
    # oneDNN's own test is also true where it only emulates bfloat16, which would handicap the peer.
    has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    return f"{processor}; torch {torch.__version__}", list_contestants(case, has_bfloat16)


def create_timed_step(case: Case, contestant: Contestant, directory: Path) -> TimedStep:
    """Compile and warm up `contestant` on the files that `prepare_case` saved in `directory`."""
    network = netx.load(directory / NETWORK_FILE)
    windows = np.load(directory / WINDOWS_FILE)
    if contestant == SFOD_LAVA_WITH_HEAD:
        return _create_prediction(case, network, windows)
    if contestant == SFOD_LAVA and case.job == "simulate":
        return _create_simulation(case, network, windows)

    import torch

    from sfod_lava.models.presets import PRESETS
    from sfod_lava.models.untrained import create_seeded_model, create_untrained_model

    device_windows = torch.from_numpy(windows).to("cuda" if case.device == "gpu" else "cpu")
    if contestant == SFOD_LAVA:
        return _create_training(create_untrained_model(PRESETS[case.preset]), device_windows, [])
    peer, note = _create_peer(case, contestant, network, device_windows)
    if case.job == "simulate":
        return _create_peer_simulation(peer, device_windows, note)
    model = create_seeded_model(PRESETS[case.preset], seed=0)
    model.circuit = peer
    return _create_training(model, device_windows, [note])


def _create_simulation(case: Case, network: Network, windows: Array) -> TimedStep:
    engine = create_engine(network.graph, case.device)
    layers = network.graph.layers
    neuron_steps = sum(np.prod(layer.shape) for layer in layers) * windows.shape[0] * windows.shape[1]
    note = f"firing rate {engine.run(windows).activity.spikes[..., 1:].sum() / neuron_steps:.1%}"
    if case.device == "cpu":
        return TimedStep(lambda: engine.run(windows), lambda: note)

    import torch

    names = [layer.name for layer in layers]
    actual = engine.run(windows, record=names).spikes
    expected = create_engine(network.graph).run(windows, record=names).spikes
    mismatch_count = sum(np.count_nonzero(actual[name] != expected[name]) for name in names)
    note += f", {mismatch_count} of {neuron_steps} spikes differ from cpu"
    device_windows = torch.from_numpy(windows).to(engine.device)
    engine.run_resident_batch(device_windows)
    return TimedStep(lambda: engine.run_resident_batch(device_windows), lambda: note)


def _create_prediction(case: Case, network: Network, windows: Array) -> TimedStep:
    from sfod_lava.events.recording import Size
    from sfod_lava.inference.decoding import create_predictor

    predict = create_predictor(network, case.device)
    sensors = [Size(network.encoder.width, network.encoder.height)] * len(windows)
    predict(windows, sensors)
    return TimedStep(lambda: predict(windows, sensors), lambda: "with transfers, the head and NMS")


def _create_peer(case: Case, contestant: Contestant, network: Network, windows: "Tensor") -> tuple["Peer", str]:
    import torch
    from peers import Slayer, SpikingJelly

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    outputs = [level.source for level in network.head_levels] or network.graph.outputs
    if isinstance(contestant, Variant):
        peer = SpikingJelly(network.graph, outputs, contestant)
    else:
        peer = Slayer(network.graph, outputs)
    firing_rate = peer.calibrate_norms(windows[:2].cpu())
    peer.train(case.job == "train")
    peer.prepare_for_device(windows.device)
    return peer, f"firing rate {firing_rate:.1%}"


def _create_peer_simulation(peer: "Peer", windows: "Tensor", note: str) -> TimedStep:
    import torch

    from sfod_lava.kernels.gpu.replay import Replay

    run_step = Replay(torch.no_grad()(lambda: peer(windows)), windows.device)
    run_step()
    return TimedStep(run_step, lambda: note)


def _create_training(model: "Model", windows: "Tensor", notes: list[str]) -> TimedStep:
    """Every contestant has the same head, loss, clipping and fused AdamW; only `model.circuit` differs."""
    import torch

    from sfod_lava.training.batches import Batch
    from sfod_lava.training.objective import Objective
    from sfod_lava.training.optimizers import create_optimizer
    from sfod_lava.training.recipe import TrainingSettings
    from sfod_lava.training.update import WARMUP_STEPS, CudaGraphUpdater

    training = TrainingSettings(batch_size=len(windows), learning_rate=LEARNING_RATE, epochs=1)
    objective = Objective(model.to(windows.device).train(), training)
    optimizer = create_optimizer(objective, training)
    batch = Batch(windows.permute(0, 2, 3, 4, 1), _generate_labels(model, len(windows)).to(windows.device))

    def run_cpu_step() -> float:
        optimizer.zero_grad()
        result = objective(*batch)
        result.total_loss.backward()
        torch.nn.utils.clip_grad_norm_(objective.parameters(), training.clip_norm, foreach=True)
        optimizer.step()
        return result.loss.item()

    if windows.is_cpu:
        first_loss = run_cpu_step()
        return TimedStep(run_cpu_step, lambda: ", ".join([*notes, f"first loss {first_loss:.3g}"]))

    tensors = (batch.spikes, batch.labels)
    updater = CudaGraphUpdater(objective, optimizer, training.clip_norm, Batch)
    losses = [float(updater.run_step(tensors, LEARNING_RATE)[0]) for _ in range(WARMUP_STEPS)]
    if not updater.is_capturable:
        notes = [*notes, "NO CUDA GRAPH: the step synchronises with the host"]

    def run_gpu_step() -> "Tensor":
        return updater.run_step(tensors, LEARNING_RATE)

    return TimedStep(run_gpu_step, lambda: ", ".join([*notes, f"loss {losses[0]:.3g} to {run_gpu_step()[0]:.3g}"]))


def _generate_labels(model: "Model", window_count: int) -> "Tensor":
    import torch

    from sfod_lava.events.boxes import Boxes
    from sfod_lava.training.labels import pad_boxes

    architecture = model.architecture
    rng = np.random.default_rng(0)
    classes = rng.integers(len(architecture.classes), size=(window_count, BOXES_PER_WINDOW))
    if not architecture.decoder:
        return torch.from_numpy(classes[:, 0].copy())
    input_size = np.array([architecture.encoder.width, architecture.encoder.height])
    origins = rng.uniform(0, 0.6, (*classes.shape, 2)) * input_size
    sizes = rng.uniform(0.1, 0.4, (*classes.shape, 2)) * input_size
    corners = np.concatenate([origins, origins + sizes], -1)
    return pad_boxes(list(map(Boxes, corners, classes, np.ones(classes.shape))))
