"""The three energy figures: the SFOD paper's formula, exact arithmetic energy, and deployed energy."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sfod_lava.compiler.structure import Structure
from sfod_lava.energy.counts import Counts
from sfod_lava.energy.deployed import estimate_chip_energy
from sfod_lava.energy.energy_estimate import HEAD_ROW, EnergyEstimate
from sfod_lava.energy.estimate import Estimate
from sfod_lava.energy.profiles import Arithmetic, Chip, Profile, list_profile_names, load_profile
from sfod_lava.energy.rate import WindowRate, apply_rate, resolve_rate
from sfod_lava.energy.roofline import estimate_processor_energy
from sfod_lava.files import PathLike
from sfod_lava.files.display import Displayable
from sfod_lava.graph.fanout import ACTIVE

GRADED_TERM = "multiply-accumulates of graded spikes"
LITERATURE_PROFILE = "45nm-fp32"


@dataclass(frozen=True)
class PaperFormula:
    """The result of the SFOD paper's equations H and I, at 45 nm. They exclude the head."""

    connections: int
    firing_rate: float
    joules_per_window: float
    ann_joules_per_window: float  # for one pass


def apply_paper_formula(structure: Structure, firing_rate: float) -> PaperFormula:
    """Apply the paper's formula to `structure`, at `firing_rate` spikes per neuron and step."""
    costs = load_profile(LITERATURE_PROFILE).get_constants()
    connections = sum(layer.paper_connections for layer in structure.layers)
    snn_joules = structure.steps * firing_rate * costs["accumulate"].si.value * connections
    return PaperFormula(connections, firing_rate, snn_joules, costs["multiply_accumulate"].si.value * connections)


def estimate_ann_joules(structure: Structure, profile: Arithmetic) -> float:
    """Return the joules of one pass of the same topology with real-valued activations, including the head."""
    mac_count = sum(layer.ann_macs for layer in structure.layers) + structure.head_macs
    return mac_count * profile.multiply_accumulate.si.value


@dataclass(frozen=True, repr=False)
class EnergyReport(Displayable):
    """The energy of one simulation's `counts`: by the paper's formula, and on each profile at the window `rate`."""

    counts: Counts
    paper: PaperFormula
    profiles: dict[str, EnergyEstimate]
    rate: WindowRate

    def get_displayed_values(self) -> dict[str, object]:
        return {
            "network": self.counts.description.network.name,
            "rate": str(self.rate),
            "joules_per_window": {name: estimate.joules_per_window for name, estimate in self.profiles.items()},
            "watts": {name: estimate.watts for name, estimate in self.profiles.items() if estimate.watts},
        }


def energy(
    counts: Counts | PathLike, profiles: Sequence[PathLike] | PathLike = (), rate: float | str | None = None
) -> EnergyReport:
    """Estimate the energy of a simulation's `counts`, or its output directory, on `profiles` (default: all shipped).

    `rate` is the number of windows per second, or "max" for each target's full speed. The default is the sensor's rate.
    """
    counts = counts if isinstance(counts, Counts) else Counts.load(counts)
    window_rate = resolve_rate(rate, counts.description.window_us)
    profiles = [profiles] if isinstance(profiles, str | os.PathLike) else profiles
    paths = list(dict.fromkeys(map(str, profiles or list_profile_names())))
    stems = [Path(name).name.removesuffix(".toml") for name in paths]
    names = stems if len(set(stems)) == len(stems) else paths
    estimates = {
        name: apply_rate(estimate_energy(counts, load_profile(path)), window_rate)
        for name, path in zip(names, paths, strict=True)
    }
    firing_rate = counts.firing_rate("backbone")  # the paper uses the backbone's rate for all layers
    if firing_rate is None:
        firing_rate = counts.firing_rate() or 0
    paper = apply_paper_formula(counts.structure, firing_rate)
    return EnergyReport(counts, paper, estimates, window_rate)


def estimate_energy(counts: Counts, profile: Profile) -> EnergyEstimate:
    """Return the energy of the mean window of `counts` on `profile`, at full speed."""
    if isinstance(profile, Arithmetic):
        return _estimate_arithmetic_energy(counts, profile)
    if isinstance(profile, Chip):
        return estimate_chip_energy(counts, profile)
    return estimate_processor_energy(counts, profile)


def _estimate_arithmetic_energy(counts: Counts, profile: Arithmetic) -> EnergyEstimate:
    structure = counts.structure
    terms = {"accumulates": Estimate()}
    layers = {}
    for layer, count in zip(structure.layers, counts.mean.accumulates[ACTIVE].tolist(), strict=True):
        term = GRADED_TERM if layer.graded else "accumulates"
        cost = (profile.multiply_accumulate if layer.graded else profile.accumulate).si
        terms[term] = terms.get(term, Estimate()) + cost * count
        layers[layer.name] = cost.value * count
    if structure.head_macs:
        terms["head"] = profile.multiply_accumulate.si * structure.head_macs
        layers[HEAD_ROW] = terms["head"].value
    return EnergyEstimate(profile, dict(terms), layers)
