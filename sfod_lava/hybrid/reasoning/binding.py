"""Hebbian binding: a scene is encoded as patterns of co-active neurons, which become connected."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np

from sfod_lava.graph import Dense, Graph
from sfod_lava.graph.nodes import Array
from sfod_lava.hybrid.reasoning.connectivity import CONCEPTS, EVIDENCE_WEIGHT, WEIGHT_SCALE, NeuronLayout
from sfod_lava.hybrid.reasoning.scene import SceneEvent, SymbolicScene


def bind_scene(graph: Graph, layout: NeuronLayout, scene: SymbolicScene) -> Graph:
    """Return `graph` with `scene` stored in its plastic synapses: A = max(A, s s^T) for each pattern s."""
    is_coactive = np.zeros((layout.neuron_count, layout.neuron_count), bool)
    for neuron, items in _generate_patterns(layout, scene):
        pattern = np.append(layout.populations["working"][items], neuron)
        is_coactive[np.ix_(pattern, pattern)] = True
    layer = graph.layers[0]
    synapse = cast(Dense, layer.synapse)
    prior = np.asarray(synapse.recurrent)
    weights = np.where(
        is_coactive & layout.build_plasticity_mask(), np.maximum(prior, WEIGHT_SCALE * EVIDENCE_WEIGHT), prior
    )
    return graph.replace_layer(replace(layer, synapse=replace(synapse, recurrent=weights)))


def _generate_patterns(layout: NeuronLayout, scene: SymbolicScene) -> Iterator[tuple[int, Array]]:
    """Yield the index of each concept neuron and relay neuron, with the items that are co-active with it."""
    objects = np.flatnonzero(scene.is_visible.any(0)).tolist()
    observed = dict(zip(layout.event_items.tolist(), scene.events, strict=False))
    hypothetical = {
        item: SceneEvent("collision", pair)
        for item, pair in zip(layout.pair_items.tolist(), layout.object_pairs, strict=True)
        if set(pair) <= set(objects)
    }
    concepts_by_item = _collect_concepts(scene, objects, observed, hypothetical)
    for concept in CONCEPTS:
        items = [item for item, concepts in concepts_by_item.items() if concept in concepts]
        yield layout.populations[concept][0], np.array(items, int)
    for (relation, item), items in _collect_relations(scene, objects, observed, hypothetical).items():
        relay_index = item - layout.relation_sources[relation][0]
        yield layout.populations[relation][relay_index], np.array(items, int)


def _collect_concepts(
    scene: SymbolicScene, objects: list[int], observed: dict[int, SceneEvent], hypothetical: dict[int, SceneEvent]
) -> dict[int, set[str]]:
    """Return the concepts that apply to each item. `observed` and `hypothetical` map items to their events."""
    has_moved = scene.is_moving.any(0)
    concepts = {
        item: {"objects", "moving" if has_moved[item] else "stationary", *scene.attributes[item]} for item in objects
    }
    concepts |= {item: {"events", event.kind} for item, event in observed.items()}
    for item, event in hypothetical.items():
        concepts[item] = {"all_events", "collision"}
        if event.objects in scene.future_collisions:
            concepts[item].add("unseen_events")
    return concepts


def _collect_relations(
    scene: SymbolicScene, objects: list[int], observed: dict[int, SceneEvent], hypothetical: dict[int, SceneEvent]
) -> dict[tuple[str, int], list[int]]:
    """Return the target items for each (relation, source item)."""
    events = observed | hypothetical
    collisions = {item: event.objects for item, event in events.items() if event.kind == "collision"}
    targets: dict[tuple[str, int], list[int]] = {}
    for object_index in objects:
        counterfactual_pairs = scene.counterfactual_collisions[object_index]
        targets["involving", object_index] = [item for item, event in events.items() if object_index in event.objects]
        targets["without", object_index] = [item for item, pair in collisions.items() if pair in counterfactual_pairs]
    for item, event in events.items():
        equivalents = [other for other in events if events[other][:2] == event[:2]]  # same kind and objects
        targets["alike", item] = equivalents + list(event.objects)
    for item, event in observed.items():
        predecessors = [other for other in observed if observed[other].frame < event.frame]
        parents = [other for other in predecessors if set(observed[other].objects) & set(event.objects)]
        ancestors = set(parents).union(*(targets["ancestors", parent] for parent in parents))
        is_moving = scene.is_moving[event.frame]
        targets |= {
            ("participants", item): list(event.objects),
            ("before", item): predecessors,
            ("after", item): [other for other in observed if observed[other].frame > event.frame],
            ("earlier", item): [other for other in observed if other < item],
            ("later", item): [other for other in observed if other > item],
            ("ancestors", item): list(ancestors),
            ("moving_at", item): np.flatnonzero(is_moving).tolist(),
            ("stationary_at", item): np.flatnonzero(scene.is_visible[event.frame] & ~is_moving).tolist(),
        }
    return targets
