import dataclasses

import numpy as np
import pytest

from sfod_lava.errors import GraphError
from sfod_lava.graph import Conv, ConvTranspose, Dense, GraphBuilder, Neuron

NEURON = Neuron(10, 2048)


def create_weight(*shape):
    return np.full(shape, 2)


@pytest.mark.parametrize(
    ("synapse", "neuron", "bias", "message"),
    [
        (Conv(create_weight(3, 5, 1, 1)), NEURON, None, "does not fit its source"),
        (Conv(create_weight(3, 2, 9, 1)), NEURON, None, "not a positive"),
        (Conv(create_weight(3, 2, 1, 1) + 255), NEURON, None, "257, need more than"),
        (Conv(create_weight(3, 2, 1, 1)), NEURON, np.full(3, 4096), "bias 4096 is outside"),
        (Conv(create_weight(3, 2, 1, 1)), NEURON, np.zeros(2), "neither per channel nor per neuron"),
        (Conv(create_weight(3, 2, 1, 1)), Neuron(1 << 18, 0), None, "threshold"),
        (Dense(create_weight(3, 32), delay=np.full((3, 1), 63)), NEURON, None, "delay 63"),
    ],
)
def test_an_invalid_layer_is_named_in_the_error(synapse, neuron, bias, message):
    builder = GraphBuilder((2, 4, 4))
    builder.add_layer("invalid", "input", synapse, neuron, bias)
    with pytest.raises(GraphError, match=f"layer 'invalid'.*{message}"):
        builder.create_graph(["invalid"], 5)


def build_branched_graph():
    builder = GraphBuilder((2, 4, 4))
    builder.add_layer("down", "input", Conv(create_weight(2, 2, 2, 2), (2, 2)), NEURON)
    builder.add_layer("up", "down", ConvTranspose(create_weight(2, 2, 2, 2), (2, 2)), NEURON)
    builder.add_layer("out", builder.add_concat("both", ["input", "up"]), Conv(create_weight(1, 4, 1, 1)), NEURON)
    return builder.create_graph(["down", "out"], 5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"period": 1}, "reset period"),
        ({"period": 4}, "at least as long"),
        ({"outputs": ("both",)}, "layers of neurons"),
    ],
)
def test_an_invalid_graph_is_rejected(changes, message):
    with pytest.raises(GraphError, match=message):
        dataclasses.replace(build_branched_graph(), **changes)


def test_a_name_cannot_be_used_twice():
    builder = GraphBuilder((2, 4, 4))
    with pytest.raises(GraphError, match="two layers"):
        builder.add_layer("input", "input", Conv(create_weight(2, 2, 1, 1)), NEURON)
