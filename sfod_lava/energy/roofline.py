"""The roofline model of a conventional processor, after Zhao et al. (2022), Supplementary Note 6."""

from typing import NamedTuple

import numpy as np

from sfod_lava.compiler.structure import Structure
from sfod_lava.energy.counts import Counts
from sfod_lava.energy.energy_estimate import HEAD_ROW, EnergyEstimate, Timing
from sfod_lava.energy.estimate import Estimate, accumulate_estimates
from sfod_lava.energy.profiles import Processor
from sfod_lava.graph.fanout import ACTIVE
from sfod_lava.graph.nodes import Array


class LayerWork(NamedTuple):
    """The arithmetic operations and the memory traffic of each layer, for one window."""

    operations: Array
    traffic_bytes: Array

    def compute_layer_seconds(self, processor: Processor, bound: str = "value") -> Array:
        """Return each layer's seconds by the note's equations 16 and 17: roofline-limited compute, then data transfer.

        `bound` selects the processor's "value", "low" or "high" throughput and bandwidth.
        """
        transfer_seconds = self.traffic_bytes / getattr(processor.bandwidth.si, bound)
        return np.maximum(self.operations / getattr(processor.peak.si, bound), transfer_seconds) + transfer_seconds

    def estimate_seconds(self, processor: Processor) -> Estimate:
        """Return the total seconds of all layers. The highest throughput gives the lower bound."""
        return Estimate(
            *(float(self.compute_layer_seconds(processor, bound).sum()) for bound in ("value", "high", "low"))
        )

    def concatenate_layers(self, other: "LayerWork") -> "LayerWork":
        """Return this work's layers followed by those of `other`."""
        return LayerWork(*map(np.concatenate, zip(self, other, strict=True)))


def compute_ann_work(macs: int, values: int, processor: Processor) -> LayerWork:
    """Return the work of one layer with `macs` multiply-accumulates on `values` weights and activations."""
    return LayerWork(np.array([2 * macs]), np.array([values * processor.bits / 8]))


def compute_head_work(structure: Structure, processor: Processor) -> LayerWork:
    """Return the work of the non-spiking head of `structure`, as one layer."""
    return compute_ann_work(structure.head_macs, structure.head_values, processor)


def compute_work_by_model(counts: Counts, processor: Processor) -> dict[str, LayerWork]:
    """Return the work of the topology as an "ANN", of its spiking layers ("SNN"), and of SNN and head ("hybrid")."""
    structure = counts.structure
    accumulates = counts.mean.accumulates[ACTIVE]
    bytes_per_value = processor.bits / 8
    weight_counts = np.array([layer.weights for layer in structure.layers])
    neuron_counts = np.array([layer.neuron_count for layer in structure.layers])
    ann_macs = np.array([layer.ann_macs for layer in structure.layers])
    ann = LayerWork(2 * ann_macs, (weight_counts + neuron_counts) * bytes_per_value)
    # A spike fetches its weights, but no weight is fetched twice in one step. Each spike is one bit.
    fetched_weights = np.minimum(accumulates, weight_counts * structure.steps)
    operations = accumulates * [1 + layer.graded for layer in structure.layers]
    snn = LayerWork(
        operations + counts.neuron_updates, fetched_weights * bytes_per_value + counts.mean.spikes[ACTIVE] / 8
    )
    head = compute_head_work(structure, processor)
    return {"ANN": ann.concatenate_layers(head), "SNN": snn, "hybrid": snn.concatenate_layers(head)}


def estimate_processor_energy(counts: Counts, processor: Processor) -> EnergyEstimate:
    """Return the energy and timing of the mean window of `counts` on `processor`, at full speed."""
    work = compute_work_by_model(counts, processor)
    power = processor.power.si
    seconds = work["hybrid"].compute_layer_seconds(processor)
    names = [*(layer.name for layer in counts.structure.layers), HEAD_ROW]
    terms = {"spiking layers": power * work["SNN"].estimate_seconds(processor)}
    if counts.structure.head_macs:
        terms["head"] = power * compute_head_work(counts.structure, processor).estimate_seconds(processor)
    total_seconds = float(seconds.sum())
    duration = Estimate(total_seconds, total_seconds, total_seconds)
    timing = Timing(accumulate_estimates(terms.values()).value, duration, duration)
    layers = dict(zip(names, (seconds * power.value).tolist(), strict=True))
    timings = {"pipelined": timing, "one at a time": timing}
    standby_power = processor.standby_power.si if processor.standby_power else None
    return EnergyEstimate(processor, dict(terms), layers, timings, standby_power=standby_power)
