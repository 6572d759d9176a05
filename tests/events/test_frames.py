"""Tensors as the input of a network that has no encoder."""

import numpy as np
import pytest

from sfod_lava.errors import InputError
from sfod_lava.events.frames import open_frames
from sfod_lava.graph.graph_only import GraphOnlyNetwork, InputTransform, IoConfig
from tests.support.graphs import generate_foreign_case


def test_large_integers_for_a_slayer_input_block_need_an_option_unless_signed():
    graph, _ = generate_foreign_case(0)
    network = GraphOnlyNetwork(graph, IoConfig(transform=InputTransform(weight=64, bias=0, slayer=True)))
    image = np.full(graph.input.shape, 200)
    with pytest.raises(InputError, match=r"reaches 200.*--integers"):
        open_frames(network, image, "chw")
    assert np.unique(open_frames(network, image, "chw", integers=True)[0]).tolist() == [200]
    assert np.unique(open_frames(network, image, "chw", integers=False)[0]).tolist() == [254]
    assert np.unique(open_frames(network, -image, "chw")[0]).tolist() == [-200]
