"""This project's topologies on other libraries' layers. Each maps (N, T, C, H, W) spikes to firing rates."""

import contextlib
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from cases import Variant
from torch import Tensor, nn

from sfod_lava.graph import Concat, ConvTranspose, Layer, Sum
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import get_sources

NORM_GAIN = 2.5  # gives about the paper's firing rate


class Peer(nn.Module):
    """Runs `graph` up to the nodes named in `outputs`. Tensors have their channels, height and width on axes 1 to 3."""

    def __init__(self, graph: Graph, outputs: Sequence[str]) -> None:
        super().__init__()
        self.step_count = graph.steps
        self.outputs = list(outputs)
        self.blocks = nn.ModuleList(self.create_block(layer, graph[layer.source].shape[0]) for layer in graph.layers)
        self._input_name = graph.input.name
        self._max_pool_flags = [layer.is_max_pool for layer in graph.layers]
        # Plain tuples, which torch.compile traces quickly. A tensor is freed after its last reader.
        last_readers = {source: node.name for node in graph.nodes for source in get_sources(node)}
        self._operations = []
        for node in graph.nodes[1:]:
            sources = tuple(get_sources(node))
            expired = tuple({name for name in sources if last_readers[name] == node.name} - set(outputs))
            size = tuple(map(int, node.shape[1:])) if isinstance(node, Layer) else None
            kind = "concat" if isinstance(node, Concat) else "sum" if isinstance(node, Sum) else "layer"
            self._operations.append((kind, node.name, sources, expired, size))

    def create_block(self, layer: Layer, input_channels: int) -> nn.Module:
        raise NotImplementedError

    def convert_input(self, windows: Tensor) -> Tensor:
        """Convert uint8 (N, T, C, H, W) `windows` to the library's layout."""
        raise NotImplementedError

    def compute_step_mean(self, spikes: Tensor) -> Tensor:
        """Return the float32 (N, C, H, W) firing rates of `spikes` in the library's layout."""
        raise NotImplementedError

    def prepare_for_device(self, device: torch.device) -> None:
        """Move to `device`, and apply the library's optimisations for the current training mode."""
        self.to(device)

    def calibrate_norms(self, windows: Tensor) -> float:
        """Set batch norm's statistics from (N, T, C, H, W) `windows`, and return the mean firing rate."""
        rates = []
        sizes = []

        def record_rate(block: nn.Module, inputs: tuple[Tensor], spikes: Tensor) -> None:
            rates.append(float(spikes.mean()))
            sizes.append(spikes.numel())

        with torch.no_grad(), contextlib.ExitStack() as hooks:
            for block, is_max_pool in zip(self.blocks, self._max_pool_flags, strict=True):
                if not is_max_pool:
                    hooks.enter_context(block.register_forward_hook(record_rate))
            self.run_graph(windows)
        return float(np.average(rates, weights=sizes))

    def run_graph(self, windows: Tensor) -> list[Tensor]:
        values = {self._input_name: self.convert_input(windows)}
        blocks = iter(self.blocks)
        for kind, name, sources, expired, size in self._operations:
            if kind == "concat":
                values[name] = torch.cat([values[source] for source in sources], 1)
            elif kind == "sum":
                values[name] = values[sources[0]] + values[sources[1]]
            else:
                values[name] = _resize_spikes(next(blocks)(values[sources[0]]), *size)
            for source in expired:
                del values[source]
        return [self.compute_step_mean(values[name]) for name in self.outputs]

    def forward(self, windows: Tensor) -> list[Tensor]:
        return self.run_graph(windows)

    def compute_rates(self, spikes: Tensor, output_names: Sequence[str], per_step: bool) -> tuple[list[Tensor], Tensor]:
        """Replace `SpikingModule.compute_rates`, for (N, C, H, W, T) `spikes`. A peer counts no synapses."""
        return self(spikes.permute(0, 4, 1, 2, 3)), torch.zeros((), device=spikes.device)


def _resize_spikes(spikes: Tensor, height: int, width: int) -> Tensor:
    """Crop or extend a transposed convolution's output, at sizes other than the paper's."""
    if spikes.shape[2:4] == (height, width):
        return spikes
    trailing_axes = [0, 0] * (spikes.ndim - 4)
    return nn.functional.pad(spikes, [*trailing_axes, 0, width - spikes.shape[3], 0, height - spikes.shape[2]])


class _PlifBlock(nn.Module):
    """The paper's block on (T * N, C, H, W) spikes: batch norm, convolution, PLIF."""

    def __init__(self, convolution: nn.Module, step_count: int, channels_last: bool) -> None:
        from spikingjelly.activation_based import neuron, surrogate

        super().__init__()
        self.step_count = step_count
        self.channels_last = channels_last
        # One batch sets the statistics. With momentum=None every step would wait for the device.
        self.norm = nn.BatchNorm2d(convolution.in_channels, momentum=1.0)
        self.convolution = convolution
        self.neuron = neuron.ParametricLIFNode(surrogate_function=surrogate.ATan(), detach_reset=True, step_mode="m")
        nn.init.kaiming_normal_(convolution.weight)
        nn.init.constant_(self.norm.weight, NORM_GAIN)

    def forward(self, spikes: Tensor) -> Tensor:
        currents = self.convolution(self.norm(spikes))
        if self.channels_last:  # the neuron stacks its steps contiguously, which would undo the memory format
            return self.run_neuron(currents.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self.run_neuron(currents)

    def run_neuron(self, currents: Tensor) -> Tensor:
        """Return the spikes for (T * N, ...) `currents`, from rest."""
        spikes = self.neuron(currents.unflatten(0, (self.step_count, -1)))
        self.neuron.reset()  # at once, so that the voltage is freed, and the compiler need not store it
        return spikes.flatten(0, 1)


class SpikingJelly(Peer):
    """SpikingJelly in multi-step mode, configured as `variant`."""

    def __init__(self, graph: Graph, outputs: Sequence[str], variant: Variant) -> None:
        self._variant = variant
        super().__init__(graph, outputs)
        self._memory_format = torch.channels_last if variant.channels_last else torch.contiguous_format
        self._dtype = torch.float32
        self._run: Callable[[Tensor], list[Tensor]] = self.run_graph
        self._autocast: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
        self.to(memory_format=self._memory_format)

    def create_block(self, layer: Layer, input_channels: int) -> nn.Module:
        synapse = layer.synapse
        geometry = (synapse.weight.shape[2:], synapse.stride, synapse.padding)
        if layer.is_max_pool:
            return nn.MaxPool2d(*geometry)
        kind = nn.ConvTranspose2d if isinstance(synapse, ConvTranspose) else nn.Conv2d
        convolution = kind(input_channels, layer.shape[0], *geometry, bias=False)
        return _PlifBlock(convolution, self.step_count, self._variant.channels_last)

    def convert_input(self, windows: Tensor) -> Tensor:
        return windows.transpose(0, 1).flatten(0, 1).contiguous(memory_format=self._memory_format).to(self._dtype)

    def compute_step_mean(self, spikes: Tensor) -> Tensor:
        return spikes.unflatten(0, (self.step_count, -1)).mean(0, dtype=torch.float32)

    def prepare_for_device(self, device: torch.device) -> None:
        from spikingjelly.activation_based.precision import PrecisionConfig, prepare_model_for_precision

        self.to(device)
        variant = self._variant
        mode = "bf16" if variant.bfloat16 else "fp32"
        config = PrecisionConfig(mode=mode, neuron_storage=mode if variant.triton_neurons else None)
        self._autocast = prepare_model_for_precision(self, device, config).autocast_context
        self._dtype = torch.bfloat16 if variant.bfloat16 else torch.float32
        plif_blocks = [block for block in self.blocks if isinstance(block, _PlifBlock)]
        if not self.training:  # or autocast would convert every weight in every call
            for block in plif_blocks:
                block.convolution.to(self._dtype)
        if variant.triton_neurons:  # the first call caches an execution plan, in code that cannot be compiled
            with torch.set_grad_enabled(self.training):
                plif_blocks[0].run_neuron(torch.zeros(self.step_count, 256, dtype=self._dtype, device=device))
        if variant.compiled:
            from torch._inductor import config as inductor_config

            inductor_config.freezing = variant.frozen
            # Without fullgraph, a graph break would silently leave most layers uncompiled.
            self._run = torch.compile(self.run_graph, fullgraph=True, dynamic=False)

    def forward(self, windows: Tensor) -> list[Tensor]:
        with self._autocast():
            return self._run(windows)


class Slayer(Peer):
    """lava-dl's own CUBA blocks, without batch norm, on (N, C, H, W, T) spikes."""

    def create_block(self, layer: Layer, input_channels: int) -> nn.Module:
        from sfod_lava.models.slayer import cuba

        synapse = layer.synapse
        geometry = (synapse.weight.shape[2:], synapse.stride, synapse.padding)
        if layer.is_max_pool:
            return nn.MaxPool3d(*((*pair, last) for pair, last in zip(geometry, (1, 1, 0), strict=True)))
        neuron = {"threshold": 1, "current_decay": 1, "voltage_decay": 0.5, "requires_grad": True}
        kind = cuba.ConvT if isinstance(synapse, ConvTranspose) else cuba.Conv
        return kind(neuron, input_channels, layer.shape[0], *geometry, weight_scale=16, delay_shift=False)

    def convert_input(self, windows: Tensor) -> Tensor:
        return windows.permute(0, 2, 3, 4, 1).float().contiguous()

    def compute_step_mean(self, spikes: Tensor) -> Tensor:
        return spikes.mean(-1)


def estimate_stock_lava_seconds(graph: Graph, sampled_channels: int = 16) -> float:
    """An extrapolation: each layer's convolution, timed on a few of its channel pairs with Lava's own function,
    which loops over those pairs. Lava's neurons, relays and messages would come on top."""
    from lava.proc.conv.utils import conv

    rng = np.random.default_rng(0)
    total = 0
    for layer in graph.layers:
        synapse = layer.synapse
        (_, height, width) = graph[layer.source].shape
        kernel = synapse.weight.shape[2:]
        stride = synapse.stride
        padding = synapse.padding
        if isinstance(synapse, ConvTranspose):
            height, width = (layer.shape[1 + axis] + kernel[axis] - 1 for axis in (0, 1))
            stride = (1, 1)
            padding = (0, 0)
        weight = synapse.weight[:sampled_channels, :sampled_channels].transpose(0, 3, 2, 1).astype(np.int32)
        spikes = rng.random((width, height, weight.shape[3])) < 0.24
        started = time.perf_counter()
        conv(spikes, weight, kernel[::-1], stride[::-1], padding[::-1], (1, 1), 1)
        pairs = synapse.weight[..., 0, 0].size * graph.compute_max_value(layer.source)
        total += (time.perf_counter() - started) * pairs / (weight.shape[0] * weight.shape[3])
    return total * graph.steps
