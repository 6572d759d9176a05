"""Energy and time of the lowered graph on a neuromorphic chip, including its relays and idle steps."""

from typing import NamedTuple

import numpy as np

from sfod_lava.compiler.fitting import Fit, fit_structure
from sfod_lava.energy.counts import Counts
from sfod_lava.energy.energy_estimate import HEAD_ROW, STATIC_ROW, STATIC_TERM, EnergyEstimate, Timing
from sfod_lava.energy.estimate import Estimate, accumulate_estimates, compute_maximum
from sfod_lava.energy.profiles import Chip, Processor, load_profile
from sfod_lava.energy.roofline import compute_head_work
from sfod_lava.errors import InputError
from sfod_lava.graph.fanout import ACTIVE, IDLE
from sfod_lava.graph.nodes import Array

SYNAPSE_TERMS = {"marginal": "synapses", "dynamic": "synapses, neurons and spikes", "all-in": "synapses and all else"}
HEAD_TERM = "head on the host"


class OperationCounts(NamedTuple):
    """The operations of each layer in one window. The fields are named like the energy constants of `Chip`."""

    accumulate: Array
    neuron_update: Array
    spike: Array

    def __add__(self, other: object) -> "OperationCounts":
        return OperationCounts(*np.add(self, other))  # type: ignore[call-overload]


def _count_layer_operations(counts: Counts, phase: int, step_count: int) -> OperationCounts:
    """Count the layers' operations in the `step_count` steps of `phase`, ACTIVE or IDLE. The input has none."""
    layers = counts.structure.layers
    is_layer = np.array([layer.kind != "input" for layer in layers])
    neuron_counts = np.array([layer.neuron_count for layer in layers]) * is_layer
    spike_counts = counts.mean.spikes[phase] * is_layer
    return OperationCounts(counts.mean.accumulates[phase], neuron_counts * step_count, spike_counts)


def _count_relay_operations(counts: Counts, phase: int, step_count: int) -> OperationCounts:
    """Count the operations of each layer's relays: one accumulate and one spike for each spike that one repeats."""
    spikes = counts.mean.spikes[phase]
    relayed_spikes = np.zeros(len(spikes))
    neuron_counts = np.zeros(len(spikes), np.int64)
    for index in range(len(spikes)):
        for chain in counts.structure.list_relays(index):
            relayed_spikes[index] += len(chain.hops) * spikes[list(chain.producers)].sum()
            neuron_counts[index] += chain.neuron_count
    return OperationCounts(relayed_spikes, neuron_counts * step_count, relayed_spikes)


def _estimate_step_seconds(counts: Counts, chip: Chip, fit: Fit | None) -> Estimate | None:
    """Return the duration of a step, which is that of the busiest core, or None if the profile gives no times.

    A layer's operations are assumed to be distributed evenly over its cores and steps.
    """
    if not ((chip.accumulate_time or chip.neuron_time) and fit):
        return chip.step_time.si if chip.step_time else None
    operations = _count_layer_operations(counts, ACTIVE, counts.structure.steps)
    core_steps = np.array([max(1, layer.cores) for layer in fit.layers]) * counts.structure.steps
    accumulate_time = chip.accumulate_time.si if chip.accumulate_time else Estimate()
    neuron_time = chip.neuron_time.si if chip.neuron_time else Estimate()
    accumulates_per_core = (operations.accumulate / core_steps).tolist()
    updates_per_core = (operations.neuron_update / core_steps).tolist()
    durations = [
        accumulate_time * accumulates + neuron_time * updates
        for accumulates, updates in zip(accumulates_per_core, updates_per_core, strict=True)
    ]
    if chip.step_time:
        durations.append(chip.step_time.si)
    longest = compute_maximum(durations)
    return longest if longest.value else None


def _estimate_static_power(chip: Chip, fit: Fit | None) -> Estimate | None:
    """Return the watts of all the chips that `fit` needs, with their idle clock cycles, or None if unknown."""
    if not (chip.static_power and fit):
        return None
    clock_power = chip.clock.si * chip.clock_energy.si if chip.clock and chip.clock_energy else Estimate()
    return (chip.static_power.si + clock_power) * fit.chips


def _estimate_dynamic_energy(
    counts: Counts, chip: Chip, layer_operations: OperationCounts, relay_operations: OperationCounts
) -> tuple[dict[str, Estimate | None], dict[str, float | None]]:
    """Return a window's dynamic joules by term and by layer. The operations are those of its active steps."""
    structure = counts.structure
    costs = {name: cost.si for name in OperationCounts._fields if (cost := getattr(chip, name))}
    terms: dict[str, Estimate | None] = {}
    layer_joules = np.zeros(len(structure.layers))

    def add_term(term: str, operations: OperationCounts, *fields: str) -> None:
        """Add the energy of those `fields` of `operations` whose cost is known. With none, `term` is unknown."""
        known = {field: getattr(operations, field) for field in fields if field in costs}
        terms[term] = (
            accumulate_estimates(costs[field] * float(count.sum()) for field, count in known.items()) if known else None
        )
        for field, count in known.items():
            layer_joules[:] += costs[field].value * count

    add_term(SYNAPSE_TERMS[chip.synaptic_cost], layer_operations, "accumulate")
    if chip.synaptic_cost == "marginal":
        add_term("neuron updates", layer_operations, "neuron_update")
        add_term("spike traffic", layer_operations, "spike")
    if relay_operations.neuron_update.any():
        add_term("relay neurons", relay_operations, *OperationCounts._fields)
    if idle_steps := structure.cycle - structure.steps:
        idle = _count_layer_operations(counts, IDLE, idle_steps) + _count_relay_operations(counts, IDLE, idle_steps)
        add_term("idle steps", idle, *(OperationCounts._fields if counts.description.idle_counted else ()))
    return terms, dict(zip((layer.name for layer in structure.layers), layer_joules.tolist(), strict=True))


def load_host_profile(chip: Chip) -> Processor | None:
    """Return the profile of the processor that runs the head beside `chip`, or None if it names none."""
    if chip.host is None:
        return None
    try:
        host = load_profile(chip.host)
    except InputError as error:
        raise InputError(f"the host of {chip.title}: {error}") from None
    if not isinstance(host, Processor):
        raise InputError(
            f"the host of {chip.title}, '{chip.host}', is not a profile of kind processor; set host to one that is"
        )
    return host


def estimate_chip_energy(counts: Counts, chip: Chip) -> EnergyEstimate:
    """Return the energy and timing of the mean window of `counts` on `chip`, at full speed."""
    structure = counts.structure
    fit = fit_structure(structure, chip.limits) if chip.limits else None
    layer_operations = _count_layer_operations(counts, ACTIVE, structure.steps)
    relay_operations = _count_relay_operations(counts, ACTIVE, structure.steps)
    terms, layers = _estimate_dynamic_energy(counts, chip, layer_operations, relay_operations)

    step_seconds = _estimate_step_seconds(counts, chip, fit)
    static_power = _estimate_static_power(chip, fit)
    static_step_joules = static_power * step_seconds if static_power and step_seconds else None
    if chip.synaptic_cost != "all-in":
        terms[STATIC_TERM] = static_step_joules * structure.cycle if static_step_joules else None
        layers[STATIC_ROW] = getattr(terms[STATIC_TERM], "value", None)
    head_time = Estimate()
    host_standby_power = None
    if structure.head_macs:
        host = load_host_profile(chip)
        head_time = compute_head_work(structure, host).estimate_seconds(host) if host else Estimate()
        host_standby_power = host.standby_power.si if host and host.standby_power else None
        terms[HEAD_TERM] = host.power.si * head_time if host else None
        layers[HEAD_ROW] = getattr(terms[HEAD_TERM], "value", None)
    if not (step_seconds and chip.accumulate):
        return EnergyEstimate(chip, terms, layers, {}, fit, static_power, host_standby_power=host_standby_power)

    joules = accumulate_estimates(terms.values()).value
    latency_steps = structure.latency + structure.steps
    latency = step_seconds * latency_steps + head_time
    timings = {"pipelined": Timing(joules, latency, compute_maximum([step_seconds * structure.cycle, head_time]))}
    if static_step_joules:  # otherwise the energy of the additional steps is unknown
        # Without pipelining, every neuron is updated until the window's last output has left the chip.
        serial_steps = max(structure.cycle, latency_steps)
        neuron_count = float((layer_operations + relay_operations).neuron_update.sum()) / structure.steps
        update_joules = chip.neuron_update.si * neuron_count if chip.neuron_update else None
        additional_joules = accumulate_estimates([static_step_joules, update_joules]).value * (
            serial_steps - structure.cycle
        )
        serial_seconds = step_seconds * serial_steps + head_time
        timings["one at a time"] = Timing(joules + additional_joules, latency, serial_seconds)
    return EnergyEstimate(chip, terms, layers, timings, fit, static_power, host_standby_power=host_standby_power)
