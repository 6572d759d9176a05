"""Each compiler pass, and the verification that follows it."""

from dataclasses import replace

import numpy as np
import pytest

from sfod_lava.compiler.lowered import Connection, InputPort, MaxPool, OutputGather, Population, Relay, ZeroInsertion
from sfod_lava.compiler.passes import (
    align_branches,
    assign_reset_offsets,
    lower_max_pools,
    lower_transposed_convolutions,
)
from sfod_lava.compiler.pipeline import PASSES, lower_graph, lower_layer, run_passes, translate_graph
from sfod_lava.compiler.schedule import compute_depths, compute_latency
from sfod_lava.compiler.structure import compute_structure
from sfod_lava.errors import GraphError
from sfod_lava.graph import Conv, ConvTranspose, GraphBuilder, Neuron
from sfod_lava.graph.nodes import RELAY, Dynamics
from tests.support.graphs import generate_case, generate_foreign_case

NEURON = Neuron(10, 2048)
TRANSPOSED_WEIGHT = 2 * np.arange(24).reshape(2, 2, 2, 3)


def build_branched_graph(reset=True):
    """Return a graph that needs every pass: a max pool, a transposed convolution, a shortcut and two outputs."""
    builder = GraphBuilder((2, 4, 4))
    builder.add_max_pool("down", "input", (2, 2), (2, 2))
    builder.add_layer("up", "down", ConvTranspose(TRANSPOSED_WEIGHT, (2, 2), (0, 1)), NEURON, size=(4, 4))
    builder.add_layer("out", builder.add_concat("both", ["input", "up"]), Conv(np.full((1, 4, 1, 1), 2)), NEURON)
    return builder.create_graph(["down", "out"], 5, reset)


def build_shortcut_graph(*branch_lengths):
    """Return a chain of layers, in which one more layer reads the input together with each of these depths."""
    builder = GraphBuilder((1, 1, 1))
    chain = ["input"]
    for index in range(max(branch_lengths)):
        chain.append(builder.add_layer(f"chain{index}", chain[-1], Conv(np.full((1, 1, 1, 1), 2)), NEURON))
    for length in branch_lengths:
        merged = builder.add_concat(f"merged{length}", ["input", chain[length]])
        output = builder.add_layer(f"out{length}", merged, Conv(np.full((1, 2, 1, 1), 2)), NEURON)
    return builder.create_graph([output], 4)


def test_the_schedule_counts_two_steps_for_a_transposed_convolution_and_one_for_the_gather():
    graph = build_branched_graph()
    assert compute_depths(graph) == {"input": 0, "down": 1, "up": 3, "out": 4}
    assert (compute_latency(graph), graph.period) == (5, 8)


def test_several_outputs_are_gathered_end_to_end():
    lowered = translate_graph(build_branched_graph())
    (gather,) = lowered.select_nodes(OutputGather)
    assert lowered.output == gather.key
    assert gather.inputs == (Connection("down", slice(0, 8)), Connection("out", slice(8, 24)))


def test_a_max_pool_becomes_a_depthwise_convolution_into_relay_neurons():
    builder = GraphBuilder((3, 9, 9))
    builder.add_layer("pool", "input", Conv(np.full((3, 1, 3, 2), 2), (2, 1), (1, 0), (1, 2), groups=3), RELAY)
    translated = translate_graph(builder.create_graph(["pool"], 4))
    assert [node.key for node in translated.select_nodes(MaxPool)] == ["pool"]
    lowered = lower_max_pools(translated)
    assert not lowered.select_nodes(MaxPool)
    layer = lowered.nodes_by_key["pool"].layer
    synapse = layer.synapse
    assert (synapse.stride, synapse.padding, synapse.dilation, synapse.groups) == ((2, 1), (1, 0), (1, 2), 3)
    np.testing.assert_array_equal(synapse.weight, np.full((3, 1, 3, 2), 2))
    assert layer.neuron == RELAY
    assert not layer.bias.any()


def test_short_branches_and_outputs_are_delayed_by_relays():
    lowered = align_branches(translate_graph(build_branched_graph()))
    input_relay, output_relay = lowered.select_nodes(Relay)
    assert (input_relay.producer, input_relay.steps, input_relay.shape) == ("input", 3, (2, 4, 4))
    assert (output_relay.producer, output_relay.steps, output_relay.shape) == ("down", 3, (2, 2, 2))
    assert [source for source, _ in lowered.nodes_by_key["out"].inputs] == [input_relay.key, "up"]
    assert [source for source, _ in lowered.nodes_by_key[lowered.output].inputs] == [output_relay.key, "out"]


@pytest.mark.parametrize(
    ("branch_lengths", "expected_steps"),
    [((0,), []), ((2, 5), [2, 3]), ((62,), [62]), ((66,), [62, 4]), ((3, 130), [3, 62, 62, 3])],
)
def test_consumers_use_one_relay_chain_with_hops_of_at_most_62_steps(branch_lengths, expected_steps):
    relays = align_branches(translate_graph(build_shortcut_graph(*branch_lengths))).select_nodes(Relay)
    assert [relay.steps for relay in relays] == expected_steps
    assert [relay.inputs[0].source for relay in relays] == ["input", *(relay.key for relay in relays)][:-1]


def test_a_transposed_convolution_becomes_zero_insertion_and_a_flipped_kernel():
    lowered = lower_transposed_convolutions(translate_graph(build_branched_graph()))
    (insertion,) = lowered.select_nodes(ZeroInsertion)
    assert (insertion.shape, insertion.stride, insertion.offset) == ((2, 5, 6), (2, 2), (1, 1))
    population = lowered.nodes_by_key["up"]
    synapse = population.layer.synapse
    assert population.inputs == (Connection(insertion.key, slice(0, 2)),)
    assert (type(synapse), synapse.stride, synapse.padding) == (Conv, (1, 1), (0, 0))
    np.testing.assert_array_equal(synapse.weight, np.flip(TRANSPOSED_WEIGHT, (2, 3)))


@pytest.mark.parametrize(("reset", "expected"), [(True, [2, 4, 5]), (False, [None] * 3)])
def test_the_reset_offset_is_one_more_than_the_depth(reset, expected):
    lowered = assign_reset_offsets(lower_max_pools(translate_graph(build_branched_graph(reset))))
    assert [node.reset_offset for node in lowered.select_nodes(Population)] == expected


def test_sigma_delta_neurons_get_no_reset_offset():
    builder = GraphBuilder((1, 1, 1), graded=True)
    builder.add_layer("sigma", "input", Conv(np.ones((1, 1, 1, 1))), Neuron(0, dynamics=Dynamics.SIGMA))
    assert lower_graph(builder.create_graph(["sigma"], 4)).nodes_by_key["sigma"].reset_offset is None


def test_a_single_layer_has_a_port_for_each_producer_and_no_relays():
    graph = build_branched_graph()
    lowered = lower_layer(graph, graph["out"], input_depth=3)
    assert [type(node) for node in lowered.nodes] == [InputPort, InputPort, Population]
    assert lowered.nodes_by_key["out"].reset_offset == 5


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("create_case", [generate_case, generate_foreign_case], ids=["random", "foreign"])
def test_the_lowered_graph_agrees_with_the_schedule_and_the_structure(create_case, seed):
    graph, _ = create_case(seed)
    lowered = lower_graph(graph)
    assert compute_depths(graph).items() <= lowered.depths.items()
    assert lowered.depths[lowered.output] == compute_latency(graph)
    structure = compute_structure(graph)
    for layer in structure.layers:
        expected = [relay.steps for relay in lowered.select_nodes(Relay) if relay.producer == layer.name]
        assert list(layer.relay_hops) == expected
    chains = [chain for index in range(len(structure.layers)) for chain in structure.list_relays(index)]
    relays = [*lowered.select_nodes(Relay), *lowered.select_nodes(ZeroInsertion)]
    assert sum(chain.neuron_count for chain in chains) == sum(np.prod(relay.shape) for relay in relays)


@pytest.mark.parametrize(
    ("omitted_pass", "message"),
    [
        (lower_max_pools, "max pool 'down' was not lowered"),
        (align_branches, r"inputs of 'out' are not aligned: their lags are \[3, 0\]"),
        (lower_transposed_convolutions, "transposed convolution 'up' was not lowered"),
        (assign_reset_offsets, "'down' has no reset_offset"),
    ],
)
def test_a_graph_is_not_executable_without_every_pass(omitted_pass, message):
    passes = [compiler_pass for compiler_pass in PASSES if compiler_pass is not omitted_pass]
    with pytest.raises(GraphError, match=message):
        run_passes(translate_graph(build_branched_graph()), passes)


@pytest.mark.parametrize(
    ("node_type", "changes", "message"),
    [
        (Relay, {"steps": 4}, "the depth of 'out' changed from 4 to 5"),
        (Relay, {"steps": 63}, "must take from 1 to 62 steps, got 63"),
        (Relay, {"shape": (2, 4, 5)}, "cannot read 'input'"),
        (Relay, {"key": "input"}, "two nodes have the key 'input'"),
        (Relay, {"inputs": (Connection("out", slice(0, 2)),)}, "reads 'out', which does not precede it"),
        (ZeroInsertion, {"shape": (2, 5, 5)}, "'up' cannot read"),
        (Population, {"shape": (2, 1, 1)}, "the synapses of 'down' give shape"),
    ],
)
def test_a_pass_that_violates_an_invariant_is_named(node_type, changes, message):
    def inject_fault(lowered):
        target = lowered.select_nodes(node_type)[0]
        return lowered.replace_nodes(replace(node, **changes) if node is target else node for node in lowered.nodes)

    with pytest.raises(GraphError, match=f"compiler pass inject_fault: .*{message}"):
        run_passes(translate_graph(build_branched_graph()), [*PASSES, inject_fault])
