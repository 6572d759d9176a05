"""The reasoner's neurons and prior connectivity: v = stimulus + A s, with a spike where v >= 100.

An item is an object, an event, or a pair of objects that could collide. Each item has a working neuron, whose
self-connection sustains its firing while the item is selected. Other connections have a weight of 1, so they have an
effect only while an input line gates their target neuron by raising it to 99.
"""

from collections.abc import Iterable
from itertools import combinations

import numpy as np

from sfod_lava.graph import Dense, Graph, GraphBuilder, Neuron
from sfod_lava.graph.nodes import FULL_DECAY, Array
from sfod_lava.hybrid.reasoning.scene import ATTRIBUTES

LAYER_NAME = "reasoner"
THRESHOLD = 100
GATE_WEIGHT = 99
EVIDENCE_WEIGHT = 1
WEIGHT_SCALE = 2  # Loihi's mixed-sign weights are even
LATCH_COUNT = 3  # selections that can be stored at once
CONCEPTS = (
    *("objects", "events", "all_events", "unseen_events", "start", "end", "in", "out", "collision"),
    *("moving", "stationary", *(value for values in ATTRIBUTES.values() for value in values)),
)
# "before" and "after" compare frames; "earlier" and "later" compare positions in the list of events.
EVENT_RELATIONS = ("participants", "before", "after", "earlier", "later", "ancestors", "moving_at", "stationary_at")


class NeuronLayout:
    """The indices of the reasoner's items and neurons, for scenes of up to `max_objects` and `max_events`.

    Attributes:
        relation_sources: For each relation, the items that have a relay neuron for it.
        populations: The neuron indices of each named population.
        input_lines: The weights from each named input line to all neurons.
    """

    def __init__(self, max_objects: int, max_events: int) -> None:
        self.object_pairs = list(combinations(range(max_objects), 2))
        pair_offset = max_objects + max_events + 2  # a video's start and end are events too
        self.items = np.arange(pair_offset + len(self.object_pairs))
        object_items, self.event_items, self.pair_items = np.split(self.items, [max_objects, pair_offset])
        self.relation_sources: dict[str, Array] = dict.fromkeys(EVENT_RELATIONS, np.asarray(self.event_items))
        self.relation_sources |= {
            "involving": object_items,
            "without": object_items,
            "alike": self.items[max_objects:],
            "others": self.items,
        }
        item_count = len(self.items)
        sizes = {"working": item_count, **{name: len(sources) for name, sources in self.relation_sources.items()}}
        sizes |= {f"{role}{slot}": item_count for slot in range(LATCH_COUNT) for role in ("latch", "recall")}
        sizes |= dict.fromkeys(CONCEPTS, 1) | {"counter": item_count}
        self.neuron_count = sum(sizes.values())
        boundaries = np.cumsum(list(sizes.values()))[:-1]
        self.populations = dict(zip(sizes, np.split(np.arange(self.neuron_count), boundaries), strict=True))
        self.input_lines = self._build_input_lines()

    def _build_input_lines(self) -> dict[str, Array]:
        # Line name -> (target populations, weight). The order of the lines is that of the graph's input channels.
        targets: dict[str, tuple[tuple[str, ...], Array | int]] = {name: ((name,), THRESHOLD) for name in CONCEPTS}
        targets |= {name: ((name,), THRESHOLD if name == "others" else GATE_WEIGHT) for name in self.relation_sources}
        targets |= {category: (values, GATE_WEIGHT) for category, values in ATTRIBUTES.items()}
        targets["keep"] = (("working",), -EVIDENCE_WEIGHT)
        targets["add"] = (("working",), GATE_WEIGHT)
        targets["clear"] = (("working",), -THRESHOLD)
        targets["count"] = (("counter",), GATE_WEIGHT - self.items)  # the kth neuron fires if k or more are selected
        for slot in range(LATCH_COUNT):
            targets[f"fill{slot}"] = ((f"latch{slot}",), GATE_WEIGHT)
            targets[f"empty{slot}"] = ((f"latch{slot}",), -THRESHOLD)
            targets[f"recall{slot}"] = ((f"recall{slot}",), GATE_WEIGHT)
        lines: dict[str, Array] = {name: np.zeros(self.neuron_count, int) for name in targets}
        for name, (population_names, weight) in targets.items():
            lines[name][self._gather_neurons(population_names)] = weight
        return lines

    def _gather_neurons(self, population_names: Iterable[str]) -> Array:
        return np.concatenate([self.populations[name] for name in population_names])

    def build_prior_weights(self) -> Array:
        """Return the recurrent weights A before binding, indexed by (target, source)."""
        weights = np.zeros((self.neuron_count, self.neuron_count), int)
        populations = self.populations
        working = populations["working"]
        weights[working, working] = THRESHOLD
        for name, sources in self.relation_sources.items():
            weights[populations[name], working[sources]] = -EVIDENCE_WEIGHT if name == "others" else EVIDENCE_WEIGHT
        weights[working, populations["others"]] = EVIDENCE_WEIGHT
        weights[np.ix_(populations["counter"], working)] = EVIDENCE_WEIGHT
        for slot in range(LATCH_COUNT):
            latch = populations[f"latch{slot}"]
            recall = populations[f"recall{slot}"]
            weights[latch, latch] = THRESHOLD
            weights[latch, working] = weights[recall, latch] = weights[working, recall] = EVIDENCE_WEIGHT
        return weights

    def build_plasticity_mask(self) -> Array:
        """Return the synapses that binding may create: relays to items, concepts to items, and items to concepts."""
        mask = np.zeros((self.neuron_count, self.neuron_count), bool)
        working = self.populations["working"]
        concepts = self._gather_neurons(CONCEPTS)
        relays = self._gather_neurons(self.relation_sources)
        mask[np.ix_(working, concepts)] = mask[np.ix_(concepts, working)] = mask[np.ix_(working, relays)] = True
        return mask

    def build_graph(self, step_count: int) -> Graph:
        """Return the reasoner before binding, as one recurrent layer with windows of `step_count` steps."""
        builder = GraphBuilder((len(self.input_lines), 1, 1))
        input_weights = np.stack(list(self.input_lines.values()), 1)
        synapse = Dense(WEIGHT_SCALE * input_weights, WEIGHT_SCALE * self.build_prior_weights())
        builder.add_layer(LAYER_NAME, builder.input, synapse, Neuron(WEIGHT_SCALE * THRESHOLD - 1, FULL_DECAY))
        return builder.create_graph([LAYER_NAME], step_count, reset=False)
