"""Seeded random graphs in which every layer fires."""

import dataclasses

import numpy as np

from sfod_lava.compiler.structure import compute_structure
from sfod_lava.energy.counts import Counts, CountsMetadata
from sfod_lava.engines import create_engine
from sfod_lava.engines.engine import concatenate_windows
from sfod_lava.engines.reference import gather_spikes, run_layer
from sfod_lava.graph import Conv, ConvTranspose, Dense, GraphBuilder, Neuron
from sfod_lava.graph.network import Encoder, Network, Provenance
from sfod_lava.graph.nodes import FULL_DECAY, Direct, Dynamics
from sfod_lava.kernels.dynamics import LayerState
from sfod_lava.models.presets import PRESETS

KINDS = ("conv", "conv", "grouped", "pool", "transposed", "concat", "sum", "dense")


def generate_even_weights(rng, *shape, limit=128):
    weight = 2 * rng.integers(-limit, limit, shape)
    return weight * (rng.random(shape) > 0.1)


def generate_spikes(rng, graph, batch, steps, rate=0.35):
    shape = (batch, steps, *graph.input.shape)
    spikes = (rng.random(shape) < rate).astype(np.uint8)
    return spikes * rng.integers(-9, 10, shape) if graph.input.graded else spikes


def calibrate_biases(graph, spikes):
    """Shift each layer's bias until it is neither silent nor saturated on `spikes`."""
    output_spikes = {graph.input.name: spikes}
    resets = np.arange(spikes.shape[1]) % (graph.period or 1 << 30) == 0
    for layer in graph.layers:
        inputs = gather_spikes(graph, layer.source, output_spikes)
        low = -4000
        high = 4000
        for _ in range(12):
            output_spikes[layer.name], _ = run_layer(
                layer, inputs, LayerState.create_zeros(layer, len(spikes)), resets, layer.bias
            )
            rate = output_spikes[layer.name].mean()
            if layer.is_max_pool or 0.15 < rate < 0.5:
                break
            shift = int(layer.bias.mean())
            low, high = (shift, high) if rate <= 0.15 else (low, shift)
            layer = dataclasses.replace(layer, bias=(layer.bias - shift + (low + high) // 2).clip(-4095, 4095))
        graph = graph.replace_layer(layer)
    return graph


def generate_graph(rng, layers=5, channels=5, size=9, extended=False):
    """Return a calibrated random graph.

    `extended` adds features that SFOD does not use: current decay, delays, recurrence, graded input and no reset.
    """

    def generate_pair(low, high):
        return tuple(int(value) for value in rng.integers(low, high + 1, 2))

    def should_use_feature():
        return extended and rng.random() < 0.35

    def add_layer(name, source, synapse, size=None):
        decay = int(rng.choice([0, FULL_DECAY, *rng.integers(1, FULL_DECAY, 4)]))
        current_decay = int(rng.integers(500, FULL_DECAY)) if should_use_feature() else FULL_DECAY
        neuron = Neuron(int(rng.integers(1, 500)), decay, current_decay)
        builder.add_layer(name, source, synapse, neuron, size=size)
        layer = builder.nodes[name]
        bias = rng.integers(-40, 40, layer.shape if should_use_feature() else layer.shape[0])
        builder.nodes[name] = dataclasses.replace(layer, bias=bias)
        return name

    def add_same_size_layer(name, source, outputs):
        return add_layer(
            name, source, Conv(generate_even_weights(rng, outputs, builder.get_shape(source)[0], 3, 1), padding=(1, 0))
        )

    graded = should_use_feature()
    builder = GraphBuilder((2 * int(rng.integers(1, channels // 2 + 1)), *generate_pair(3, size)), graded)
    last = add_same_size_layer("first", builder.input, 3) if graded else builder.input
    for index in range(layers):
        name = f"layer{index}"
        kind = rng.choice(KINDS)
        outputs = int(rng.integers(2, channels + 1))
        inputs, height, width = builder.get_shape(last)
        kernel = generate_pair(1, 3)
        stride = generate_pair(1, 2)
        padding = tuple(int(rng.integers(k > n, k // 2 + 1)) for k, n in zip(kernel, (height, width), strict=True))
        if kind == "conv":
            dilation = tuple(
                1 + int(n > 2 * k and rng.random() < 0.3) for k, n in zip(kernel, (height, width), strict=True)
            )
            last = add_layer(
                name, last, Conv(generate_even_weights(rng, outputs, inputs, *kernel), stride, padding, dilation)
            )
        elif kind == "grouped":
            last = add_layer(
                name, last, Conv(generate_even_weights(rng, 2 * inputs, 1, *kernel), stride, padding, groups=inputs)
            )
        elif kind == "pool":
            last = builder.add_max_pool(name, last, kernel, stride, padding)
        elif kind == "transposed":
            synapse = ConvTranspose(
                generate_even_weights(rng, outputs, inputs, *generate_pair(1, 4)),
                generate_pair(1, 3),
                generate_pair(0, 1),
            )
            last = add_layer(name, last, synapse, generate_pair(3, size))
        elif kind == "dense":
            recurrent = generate_even_weights(rng, outputs, outputs) if should_use_feature() else None
            fan_in = inputs * height * width
            shapes = [(outputs, 1), (1, fan_in), (outputs, fan_in)]
            delay = rng.integers(0, 5, shapes[rng.integers(3)]) if should_use_feature() else None
            last = add_layer(name, last, Dense(generate_even_weights(rng, outputs, fan_in, limit=40), recurrent, delay))
        else:
            branch = add_same_size_layer(name, last, inputs if kind == "sum" else outputs)
            last = getattr(builder, f"add_{kind}")(f"{name}.{kind}", [last, branch])
    outputs = [add_same_size_layer("last", last, 3)]
    if rng.random() < 0.5:
        outputs.insert(0, next(name for name in builder.nodes if name.startswith("layer")))
    graph = builder.create_graph(outputs, steps=int(rng.integers(2, 7)), reset=not should_use_feature())
    return calibrate_biases(graph, generate_spikes(rng, graph, 2, graph.steps))


def generate_case(seed, batch=1, steps=24, **options):
    """Return a random graph, and (batch, steps, C, H, W) input spikes on which none of its layers is silent."""
    rng = np.random.default_rng(seed)
    while True:
        graph = generate_graph(rng, **options)
        spikes = generate_spikes(rng, graph, batch, steps)
        output_spikes = create_engine(graph, "reference").run(spikes, record=list_layer_names(graph)).spikes
        if all(0 < layer.mean() < 1 for layer in output_spikes.values()):
            return graph, spikes


def generate_foreign_case(seed, steps=14):
    """Return a branched graph with features that only imported networks use, and input on which every layer fires."""
    rng = np.random.default_rng(seed)
    graded = bool(seed % 2)

    def generate_neuron(channels):
        if graded:
            return Neuron(int(rng.integers(3)), dynamics=Dynamics.SIGMA_DELTA, shift=int(rng.integers(5, 8)))
        return Neuron(int(rng.integers(20, 150)), *(tuple(rng.integers(300, 4096, channels).tolist()) for _ in "vi"))

    def add_layer(name, source, synapse, size=None):
        channels = len(synapse.weight)
        delay = rng.integers(0, 4, (channels, 1)) if rng.random() < 0.5 else None
        synapse = dataclasses.replace(synapse, delay=delay)
        bias = rng.integers(0, 30, channels)
        return builder.add_layer(name, source, synapse, generate_neuron(channels), bias, size)

    while True:
        builder = GraphBuilder((2, 5, 6), graded=True)
        first = builder.add_layer(
            "first",
            "input",
            Direct.create_identity(2),
            Neuron(2, dynamics=Dynamics.DELTA) if graded else generate_neuron(2),
        )
        down = add_layer("down", first, Conv(rng.integers(-60, 70, (4, 1, 3, 2)), (2, 2), (1, 0), groups=2))
        up = add_layer("up", down, ConvTranspose(rng.integers(-60, 70, (2, 2, 2, 3)), (2, 2), groups=2), (5, 6))
        joined = builder.add_concat("joined", [first, builder.add_sum("sum", [first, up])])
        dense = add_layer("dense", joined, Dense(rng.integers(-9, 11, (5, 120))))
        last = Neuron(0, dynamics=Dynamics.SIGMA) if graded else Neuron(600, 100)
        builder.add_layer("last", dense, Dense(8 * rng.integers(-40, 128, (3, 5))), last)
        graph = dataclasses.replace(builder.create_graph(["last"], 5), period=[None, 7][seed // 2 % 2])
        spikes = rng.integers(-30, 60, (1, steps, 2, 5, 6))
        output_spikes = create_engine(graph, "reference").run(spikes, record=list_layer_names(graph)).spikes
        if all(layer.any() and np.ptp(layer) for layer in output_spikes.values()):
            return graph, spikes


def list_layer_names(graph):
    return [layer.name for layer in graph.layers]


def create_classifier(graph):
    channels, height, width = graph.input.shape
    graph = dataclasses.replace(graph, outputs=graph.outputs[-1:])
    encoder = Encoder(width=width, height=height, steps=graph.steps, micro_bins=channels // 2)
    return Network(graph, encoder, tuple(f"é{index}" for index in range(graph[graph.outputs[0]].shape[0])))


FAMILIES = ["sfod-r", "sfod-b", "sfod-d", "sfod-b4", "densenet121-24-ssd", "densenet169-16"]


def create_narrow_architecture(name, growth=2):
    architecture = PRESETS[name]
    changes = {"encoder": Encoder(width=75, height=54), "dense_layers": (1, 2, 1, 1)}
    changes |= {"growth": growth, "fusion_channels": 2 * growth}
    changes["extras"] = tuple((divisor, 4 * growth) for divisor, _ in architecture.extras)
    if architecture.pyramid:
        changes["pyramid"] = (4 * growth,) * 2
        changes["decoder"] = architecture.decoder.model_copy(update={"aspect_ratios": ((2,), (2, 3))})
    return architecture.model_copy(update=changes)


def create_counts(graph, spikes=None, accumulates=0, head_macs=0):
    """Return one window's counts: from simulating `spikes` for a full reset period, or else with `accumulates` active
    accumulates.
    """
    if spikes is None:
        activity = np.zeros((3, 1, 2, len(graph.producers)))
        activity[1, 0, 0] = accumulates
    else:
        activity = create_engine(graph).run(concatenate_windows(graph, spikes)).activity
    structure = compute_structure(graph, head_macs, head_values=head_macs)
    return Counts(
        CountsMetadata(network=Provenance(), structure=structure, source="a", backend="cpu", idle_counted=True),
        *activity,
    )


def build_zero_weight_chain(shape, convolutions, dense=(), steps=16):
    """Return a chain whose weights are zero. Each of `convolutions` is (channels, kernel, stride, padding)."""
    builder = GraphBuilder(shape)
    last = "input"
    for index, (channels, kernel, stride, padding) in enumerate(convolutions):
        weight = np.zeros((channels, builder.get_shape(last)[0], kernel, kernel))
        last = builder.add_layer(f"conv{index}", last, Conv(weight, stride, (padding, padding)), Neuron(1, 1))
    for index, outputs in enumerate(dense):
        last = builder.add_layer(
            f"dense{index}", last, Dense(np.zeros((outputs, np.prod(builder.get_shape(last))))), Neuron(1, 1)
        )
    return builder.create_graph([last], steps)


def build_pilotnet(input_neurons):
    """Return the PilotNet topology of lava-dl's tutorials. With `input_neurons`, a neuron layer encodes the frame."""
    strides = [(2, 2), (2, 2), (2, 2), (2, 1), (1, 1)]
    convolutions = [(channels, 3, stride, 0) for channels, stride in zip((24, 36, 48, 64, 64), strides, strict=True)]
    return build_zero_weight_chain((3, 66, 200), [(3, 1, (1, 1), 0)] * input_neurons + convolutions, (100, 50, 10, 1))
