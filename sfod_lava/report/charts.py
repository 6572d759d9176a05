"""The data of the charts that the HTML template draws without Matplotlib: energy by layer, and the core map."""

import math
from itertools import batched, chain, islice, repeat
from typing import NamedTuple

from sfod_lava.compiler.fitting import Fit
from sfod_lava.energy.energy_estimate import STATIC_ROW, EnergyEstimate

PALETTE = ("#3465c8", "#d9480f", "#12933c", "#8e44ad", "#c99700", "#0e8f9c", "#c2307a", "#7a5230", "#6f8f00", "#1c2330")
OTHER_COLOR = "#8a94a6"
MAX_BARS = 10
MAX_MAPPED_CORES = 8192


class Bar(NamedTuple):
    label: str
    value: float


class Core(NamedTuple):
    """One square of the core map."""

    label: str
    color: str
    is_relay: bool


class CoreMap(NamedTuple):
    chips: list[tuple[Core | None, ...]]  # None is a free core
    column_count: int
    legend: list[tuple[str, str]]  # colour and text
    is_truncated: bool


def build_energy_bars(target: EnergyEstimate) -> list[Bar]:
    """Return the joules per window of the layers that use most, then those of the rest. Static power is excluded."""
    if target.total_joules is None:
        return []
    bars = [Bar(name, joules) for name, joules in target.layers.items() if joules and name != STATIC_ROW]
    bars.sort(key=lambda bar: -bar.value)
    if len(bars) <= MAX_BARS:
        return bars
    remaining = bars[MAX_BARS - 1 :]
    return [*bars[: MAX_BARS - 1], Bar(f"{len(remaining)} other layers", sum(bar.value for bar in remaining))]


def build_core_map(fit: Fit) -> CoreMap:
    """Assign the first MAX_MAPPED_CORES cores to chips in layer order. The largest layers get their own colours."""
    core_counts = {layer.name: layer.cores + layer.relay_cores for layer in fit.layers}
    ranked_names = sorted(filter(core_counts.get, core_counts), key=lambda name: -core_counts[name])
    colors = dict(zip(ranked_names, PALETTE, strict=False))
    legend = [(color, f"{name}: {core_counts[name]:,}") for name, color in colors.items()]
    if other_names := ranked_names[len(PALETTE) :]:
        legend.append((OTHER_COLOR, f"{len(other_names)} more: {sum(core_counts[name] for name in other_names):,}"))
    used_cores = chain.from_iterable(
        repeat(Core(layer.name, colors.get(layer.name, OTHER_COLOR), is_relay), min(count, MAX_MAPPED_CORES))
        for layer in fit.layers
        for is_relay, count in ((False, layer.cores), (True, layer.relay_cores))
    )
    total_count = fit.chips * fit.cores_per_chip
    cores = islice(chain(used_cores, repeat(None)), min(total_count, MAX_MAPPED_CORES))
    chip_size = min(fit.cores_per_chip, MAX_MAPPED_CORES)
    chips = list(batched(cores, chip_size))
    return CoreMap(chips, math.isqrt(2 * chip_size), legend, total_count > MAX_MAPPED_CORES)
