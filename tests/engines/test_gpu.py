"""The GPU engine against the CPU engine: on a GPU if there is one, and otherwise under Triton's interpreter."""

from unittest import mock

import numpy as np
import pytest
import torch
from torchvision.ops import nms

from sfod_lava.engines import create_engine
from sfod_lava.engines.gpu import get_gpu_device
from sfod_lava.events import Size
from sfod_lava.events.generated import generate_windows
from sfod_lava.graph import Conv, GraphBuilder, Neuron
from sfod_lava.graph.network import Encoder
from sfod_lava.inference.decoding import create_predictor
from sfod_lava.inference.gpu_detector import GpuDetector
from sfod_lava.kernels.gpu.suppression import select_nonoverlapping_boxes
from sfod_lava.models.neuron import compute_spikes
from sfod_lava.models.untrained import create_untrained_model
from tests.support.cross_compile import compile_launches, run_in_subprocess
from tests.support.graphs import create_narrow_architecture, generate_case, generate_spikes, list_layer_names
from tests.support.lava_stream import run_stream

REPEAT_COUNT = 3 if torch.cuda.is_available() else 1  # launched, captured, replayed


def assert_gpu_agrees(graph, spikes):
    gpu = create_engine(graph, "gpu")
    cpu = create_engine(graph)
    names = list_layer_names(graph)
    expected = cpu.run(spikes, record=names)
    assert all(values.any() for values in expected.spikes.values())
    for _ in range(REPEAT_COUNT):
        actual = gpu.run(spikes, record=names)
        np.testing.assert_equal(actual.spikes, expected.spikes)
        np.testing.assert_array_equal(actual.activity, expected.activity)


@pytest.mark.parametrize("seed", range(12))
def test_gpu_matches_cpu_on_random_graphs(seed):
    assert_gpu_agrees(
        *generate_case(seed, 1 + seed % 2, 4 + seed, channels=[5, 20, 80][seed % 3], size=7, extended=seed > 7)
    )


def test_gpu_matches_cpu_at_the_24_bit_limits():
    builder = GraphBuilder((1100, 1, 1))
    weight = np.array([-256, 254, 128, -128])[:, None, None, None].repeat(1100, 1)
    builder.add_layer("out", "input", Conv(weight), Neuron(131_000, 3), np.array([0, 0, 0, 4095]))
    active = np.array([511, 511, 512, 513, 516, 517, 1024, 1025, 1023, 1100, 400, 400, 400, 1030, 1030, 0])
    assert_gpu_agrees(builder.create_graph(["out"], 16), (np.arange(1100) < active[:, None])[None, ..., None, None])


def test_gpu_carries_state_across_a_split():
    graph, spikes = generate_case(3, batch=2, steps=7, layers=2, size=5)
    engine = create_engine(graph, "gpu")
    first = engine.run(spikes[:, :1], engine.initial_state(2))
    remaining_spikes = engine.run(spikes[:, 1:], first.state).spikes["last"]
    assert remaining_spikes.any()
    assert np.array_equal(remaining_spikes, create_engine(graph).run(spikes).spikes["last"][:, 1:])


def test_the_gpu_model_runs_inside_lava():
    graph, _ = generate_case(301, layers=3, size=6)
    windows = generate_spikes(np.random.default_rng(0), graph, 3, graph.steps)
    actual_results = list(run_stream(graph, windows, "gpu", True))
    expected_results = list(run_stream(graph, windows, "cpu", True))
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert expected.activity.any()
        np.testing.assert_equal(vars(actual), vars(expected))


def test_the_gpu_neuron_matches_the_cpu_neuron_forward_and_backward():
    from sfod_lava.models.neuron_gpu import GpuSpike

    generator = torch.Generator().manual_seed(0)
    synaptic_input = torch.randint(-300, 400, (6, 1500), generator=generator).float()
    spike_gradient = torch.randn(6, 1500, generator=generator)
    results = []
    for function, device in ((compute_spikes, "cpu"), (GpuSpike.apply, get_gpu_device())):
        inputs = [value.to(device).requires_grad_() for value in (synaptic_input, torch.tensor(1700.0))]
        spikes = function(*inputs, 250)
        results.append(
            [value.cpu() for value in (spikes, *torch.autograd.grad(spikes, inputs, spike_gradient.to(device)))]
        )
    assert 0.1 < results[0][0].mean() < 0.5
    torch.testing.assert_close(results[1], results[0], rtol=1e-3, atol=1e-7)


def create_detector_case(sample_count):
    model = create_untrained_model(
        create_narrow_architecture("sfod-r").model_copy(update={"encoder": Encoder(width=32, height=32, steps=2)})
    )
    with torch.no_grad():
        for predictor in model.predictors:
            predictor.conv.weight.normal_(std=0.3, generator=torch.Generator().manual_seed(0))
    network = model.export_network()
    return network, generate_windows(network.encoder, sample_count, 1), [Size(64, 48)] * sample_count


def test_the_head_and_suppression_on_the_gpu_match_the_cpu_boxes(monkeypatch):
    network, windows, sensors = create_detector_case(2)
    expected_boxes, expected_activity = create_predictor(network, "cpu")(windows, sensors)
    predict = create_predictor(network, "gpu")
    monkeypatch.delattr("sfod_lava.inference.decoding.decode_predictions")  # the host's decoder
    for _ in range(REPEAT_COUNT):
        actual_boxes, actual_activity = predict(windows, sensors)
        np.testing.assert_array_equal(actual_activity, expected_activity)
        for actual, expected in zip(actual_boxes, expected_boxes, strict=True):
            assert len(expected.classes) > 3
            np.testing.assert_array_equal(actual.classes, expected.classes)
            np.testing.assert_allclose(actual.scores, expected.scores, rtol=1e-4)
            np.testing.assert_allclose(actual.corners, expected.corners, atol=1e-3)


def test_suppression_matches_torchvision():
    generator = torch.Generator().manual_seed(0)
    top_left = torch.rand(3, 70, 2, generator=generator) * 30
    boxes = torch.cat([top_left, top_left + 10 + torch.rand(3, 70, 2, generator=generator) * 20], 2)
    valid = torch.arange(70) < torch.tensor([[70], [20], [0]])
    selected = select_nonoverlapping_boxes(boxes.to(get_gpu_device()), valid.to(get_gpu_device()), 0.4, 15).cpu()
    for corners, is_valid, is_selected in zip(boxes, valid, selected, strict=True):
        expected = nms(corners[is_valid], -torch.arange(70.0)[is_valid], 0.4)[:15]
        assert is_selected.nonzero()[:, 0].tolist() == expected.tolist()
    assert selected.sum(1).tolist()[::2] == [15, 0]


def test_gpu_runs_concatenations_that_overlap_or_repeat():
    rng = np.random.default_rng(0)
    builder = GraphBuilder((3, 5, 6))

    def add_layer(name, source, channels):
        weight = rng.integers(-20, 40, (channels, builder.get_shape(source)[0], 3, 3)) * 2
        return builder.add_layer(name, source, Conv(weight, padding=(1, 1)), Neuron(150, 2000))

    first = add_layer("first", "input", 5)
    second = add_layer("second", "input", 9)
    reversed_order = builder.add_concat("reversed", [second, first, "input"])
    total = builder.add_sum("total", [reversed_order, builder.add_concat("forward", ["input", first, second])])
    outputs = [
        add_layer("after_total", total, 4),
        add_layer("after_repeat", builder.add_concat("repeat", [first, first]), 4),
        builder.add_max_pool("pool", reversed_order, (2, 2), (2, 2), (0, 0)),
        builder.add_max_pool("pool_of_sum", total, (2, 2), (2, 2), (0, 0)),
    ]
    graph = builder.create_graph(outputs, 3)
    assert_gpu_agrees(graph, generate_spikes(rng, graph, 2, 4))


def check_compiled_kernels():
    network, windows, _ = create_detector_case(1)
    with mock.patch("sfod_lava.engines.gpu.engine.get_gpu_device", lambda: torch.device("cpu")):
        engine = create_engine(network.graph, "gpu")
    for capability in (80, 90):
        kernels = compile_launches(
            lambda: GpuDetector(network, engine).detect_objects(windows, [Size(32, 32)]), capability
        )
        assert len(kernels) == len(network.graph.layers) + 3  # two launches count, and one suppresses
        assembly = {kernel.name: kernel.asm["ptx"] for kernel in kernels}
        assert "s32.s8.s8" in assembly["run_layer"]  # a tensor-core product
        assert "cp.async.cg" in assembly["run_layer"]  # which copies 16 bytes
        assert ("wgmma" in assembly["run_layer"]) == (capability == 90)


def test_the_kernels_compile_to_int8_tensor_core_products():
    """The interpreter accepts code that the compiler does not."""
    run_in_subprocess(check_compiled_kernels)


def test_a_missing_gpu_is_an_error(finished_run, scenes, tmp_path, command, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for arguments in (["simulate", "--out", tmp_path / "out"], ["evaluate"], ["verify"]):
        status, message = command(*arguments, finished_run.network, scenes, "--backend", "gpu")
        assert status == 2
        assert "finds none" in message
        assert not (tmp_path / "out").exists()
