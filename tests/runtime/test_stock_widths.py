"""The parameters that `stock` passes to Lava fit the widths that Lava declares."""

import h5py
import numpy as np
import pytest

from sfod_lava import netx
from sfod_lava.compiler.pipeline import lower_graph
from sfod_lava.engines import create_engine
from sfod_lava.errors import GraphError
from sfod_lava.graph import Conv, ConvTranspose, GraphBuilder, Neuron
from sfod_lava.graph.nodes import NO_THRESHOLD
from sfod_lava.runtime.recording import create_source, record_network
from sfod_lava.runtime.stock import StockProcessGraph

from lava.proc.conv.process import Conv as LavaConv  # isort: skip
from lava.proc.lif.process import LIF  # isort: skip


def create_processes(graph, process_type):
    process_graph = StockProcessGraph(lower_graph(graph))
    process_graph.add_network(create_source(np.zeros((1, *graph.input.shape[::-1]), np.int32)).out)
    return [process for process in process_graph.processes if isinstance(process, process_type)]


def write_dense_layer(path, weight, **neuron_fields):
    neuron = {"type": "CUBA", "vDecay": 0, "iDecay": 4096, **neuron_fields}
    with h5py.File(path, "w") as file:
        file.update({"layer/0/type": [b"dense"], "layer/0/shape": [len(weight)], "layer/0/weight": weight})
        file.update({f"layer/0/neuron/{key}": value for key, value in neuron.items()})


def test_convolution_weights_are_8_bit_mantissas_with_an_exponent():
    rng = np.random.default_rng(0)
    mantissas = rng.integers(-100, 127, (3, 2, 2, 3, 3)) | 1
    builder = GraphBuilder((2, 5, 5))
    builder.add_layer("large", "input", Conv(256 * mantissas[0], padding=(1, 1)), Neuron(30_000, 500))
    builder.add_layer("odd", "large", Conv(mantissas[1], padding=(1, 1)), Neuron(120, 500))
    builder.add_layer("transposed", "odd", ConvTranspose(8 * mantissas[2]), Neuron(900, 500))
    graph = builder.create_graph(["transposed"], 8)

    convolutions = create_processes(graph, LavaConv)
    assert [process.weight_exp.init for process in convolutions] == [7, -1, 2]
    for process, expected in zip(convolutions, 2 * mantissas, strict=True):
        np.testing.assert_array_equal(np.sort(process.weight.init, None), np.sort(expected, None))

    inputs = (rng.random((8, 2, 5, 5)) < 0.4).astype(np.uint8)
    stock_spikes = record_network(graph, inputs)
    for name, expected in create_engine(graph, "reference").run(inputs[None], record=["large", "odd"]).spikes.items():
        assert 0 < expected.mean() < 1
        np.testing.assert_array_equal(stock_spikes[name], expected[0])


@pytest.mark.parametrize("stored_threshold", [NO_THRESHOLD, (1 << 18) - 1])
def test_a_stored_18_bit_threshold_is_declared_in_17_bits_and_never_fires(stored_threshold, tmp_path):
    write_dense_layer(tmp_path / "a.net", [[32_000, 32_000]], vThMant=stored_threshold)
    graph = netx.load(tmp_path / "a.net").graph
    assert graph["0.dense"].neuron.threshold == NO_THRESHOLD
    assert max(process.vth.init for process in create_processes(graph, LIF)) == (1 << 17) - 1

    saturating_inputs = np.ones((8, 2, 1, 1), np.uint8)
    engine = create_engine(graph, "reference")
    result = engine.run(saturating_inputs[None], engine.initial_state())
    assert result.state.layers["0.dense"].voltage.item() == (1 << 23) - 1
    assert not result.spikes["0.dense"].any()
    assert not record_network(graph, saturating_inputs)["0.dense"].any()


def test_a_slayer_threshold_that_its_exponent_scales_past_17_bits_is_rejected(tmp_path):
    write_dense_layer(tmp_path / "a.net", [[64]], vThMant=20_000, weight_exp=3)
    with pytest.raises(GraphError, match="threshold from 20000 to 160000"):
        netx.load(tmp_path / "a.net")
