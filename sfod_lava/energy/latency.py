"""The latency of a prediction on a hardware profile, for streaming evaluation."""

from sfod_lava.compiler.structure import Structure
from sfod_lava.energy.counts import Counts, CountsMetadata
from sfod_lava.energy.deployed import load_host_profile
from sfod_lava.energy.estimation import estimate_energy
from sfod_lava.energy.profiles import Chip, Processor, Profile
from sfod_lava.energy.roofline import compute_ann_work
from sfod_lava.errors import InputError
from sfod_lava.graph.fanout import Activity
from sfod_lava.graph.network import Provenance


def estimate_latency_seconds(structure: Structure, activity: Activity, profile: Profile) -> float:
    """Return the seconds from a window's last event to its prediction, for the mean of the windows in `activity`."""
    description = CountsMetadata(network=Provenance(), structure=structure, source="", backend="", idle_counted=False)
    if not (timings := estimate_energy(Counts(description, *activity), profile).timings):
        raise InputError(f"{profile.title} states no timing for this network; choose another profile, such as loihi2")
    return timings["pipelined"].latency_seconds


def estimate_ann_seconds(macs: int, values: int, profile: Profile) -> float:
    """Return the seconds of `macs` MACs on `values` weights and activations, on a processor or on a chip's host."""
    processor = load_host_profile(profile) if isinstance(profile, Chip) else profile
    if not isinstance(processor, Processor):
        raise InputError(f"{profile.title} has no processor to run an ANN on; choose another profile, such as tianjic")
    return compute_ann_work(macs, values, processor).estimate_seconds(processor).value
