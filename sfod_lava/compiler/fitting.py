"""Core mapping: how many cores a network needs on a chip, and which of the chip's limits it violates.

The field names of these dataclasses are the keys of `sfod-lava fit --json`.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from sfod_lava.compiler.hardware import Limits
from sfod_lava.compiler.structure import LayerSummary, Structure
from sfod_lava.compiler.tiling import WEIGHT_BITS, ReceptiveField, Tiling, find_best_tiling
from sfod_lava.files.display import Displayable

STATE_BITS = 24
NETWORK = "(network)"  # the `layer` of a finding that concerns no single layer


@dataclass(frozen=True)
class Finding:
    """A `limit` that `layer` violates or may violate, with a suggested fix in `remedy`."""

    layer: str
    limit: str
    problem: str
    remedy: str


@dataclass(frozen=True)
class LayerFit:
    """The resources of one layer. `synapse_bytes` includes those of its relays."""

    name: str
    tile: tuple[int, int, int]  # (C, H, W)
    cores: int
    relay_cores: int
    synapse_bytes: int


@dataclass(frozen=True, repr=False)
class Fit(Displayable):
    """The result of mapping a network onto one type of chip."""

    displayed_attributes = ("verdict", "cores", "chips", "synapse_bytes")

    layers: list[LayerFit]
    cores_per_chip: int
    broken: list[Finding]  # violated limits
    unproven: list[Finding]  # shapes that are not known to compile
    unchecked: list[str]  # limits that the profile does not specify

    @property
    def cores(self) -> int:
        return sum(layer.cores + layer.relay_cores for layer in self.layers)

    @property
    def chips(self) -> int:
        return -(-self.cores // self.cores_per_chip)

    @property
    def synapse_bytes(self) -> int:
        return sum(layer.synapse_bytes for layer in self.layers)

    def is_within_budget(self, core_budget: int) -> bool:
        """Return whether the network violates no limit and needs at most `core_budget` cores."""
        return not self.broken and self.cores <= core_budget

    def list_costliest_layers(self, count: int = 5) -> list[LayerFit]:
        """Return the `count` layers that need most cores, including those of their relays, in descending order."""
        return sorted(self.layers, key=lambda layer: -layer.cores - layer.relay_cores)[:count]

    @property
    def verdict(self) -> str:
        """A one-line summary: the violated limits, or else the numbers of cores and chips."""
        if self.broken:
            return f"cannot run it ({', '.join(dict.fromkeys(finding.limit for finding in self.broken))})"
        size = f"{self.cores:,} cores on {self.chips:,} chip{'s' * (self.chips > 1)}"
        return f"{size}, with shapes not known to compile" if self.unproven else size


def fit_structure(structure: Structure, limits: Limits) -> Fit:
    """Tile every layer and relay of `structure` onto cores, and check them against a chip's `limits`."""
    layer_fits = []
    violations = list(_find_network_violations(structure, limits))
    unverified_shapes: list[Finding] = []
    consumer_counts = Counter(producer for layer in structure.layers for producer in set(layer.producers))
    for index, layer in enumerate(structure.layers):
        tiling = _compute_tiling(layer, limits)
        relay_cores = 0
        synapse_bytes = tiling.synapse_bytes
        longest_delay = layer.delay
        for chain in structure.list_relays(index):
            relay_tiling = find_best_tiling(chain.shape, ReceptiveField(), limits)
            relay_cores += len(chain.hops) * relay_tiling.cores
            synapse_bytes += len(chain.hops) * relay_tiling.synapse_bytes
            longest_delay = max(longest_delay, max(chain.hops) - 1)  # a synapse without a delay takes one step
        layer_fits.append(LayerFit(layer.name, tiling.tile, tiling.cores, relay_cores, synapse_bytes))
        violations += _find_exceeded_limits(
            layer.name,
            ("delay", longest_delay, limits.delay, "give the branches that merge after it equal depths"),
            (
                "destinations",
                consumer_counts[index],
                limits.destinations,
                "reduce its consumers: shorten the dense block",
            ),
        )
        if layer.kind != "input":
            violations += _find_layer_violations(layer, tiling, limits)
        if layer.kind not in ("input", "direct", "dense"):
            violations += _find_convolution_violations(layer, limits)
            unverified_shapes += _find_unverified_shapes(layer, limits)
    fit = Fit(layer_fits, limits.cores_per_chip, violations, unverified_shapes, limits.unchecked)
    if limits.chips and fit.chips > limits.chips:
        problem = f"{fit.cores:,} needed, {limits.chips * limits.cores_per_chip:,} available"
        violations.append(Finding(NETWORK, "cores", problem, "use fewer or smaller layers"))
    return fit


def _compute_tiling(layer: LayerSummary, limits: Limits) -> Tiling:
    if layer.kind == "input":  # it is generated off the chip, so only its relays need cores
        return Tiling(layer.shape, cores=0, synapse_bytes=0, fits_memory=True)
    field = ReceptiveField(
        layer.fan_in,
        layer.kernel,
        layer.lowered_stride,
        is_grouped=layer.groups > 1,
        is_convolution=layer.kind != "dense",
    )
    return find_best_tiling(layer.shape, field, limits)


def _find_exceeded_limits(layer_name: str, *checks: tuple[str, int, int | None, str]) -> Iterator[Finding]:
    """Yield a finding for each failed check: (limit name, required value, maximum or None, suggested fix)."""
    for limit, required, maximum, suggested_fix in checks:
        if maximum is not None and required > maximum:
            yield Finding(layer_name, limit, f"{required:,} needed, {maximum:,} allowed", suggested_fix)


def _find_network_violations(structure: Structure, limits: Limits) -> Iterator[Finding]:
    yield from _find_exceeded_limits(
        NETWORK,
        ("state bits", STATE_BITS, limits.state_bits, "the spikes would change; choose a target with 24-bit state"),
        ("reset period", structure.period or 0, limits.reset_period, "use fewer steps in a window"),
        ("input size", max(structure.layers[0].shape[1:]), limits.input_side, "make model.encoder smaller"),
    )
    if limits.graded_spikes is False and (structure.graded_input or any(layer.graded for layer in structure.layers)):
        problem = "the network has graded spikes, and the chip's are binary"
        yield Finding(NETWORK, "graded spikes", problem, "use binary spikes")
    if structure.period and structure.period.bit_count() != 1:
        problem = f"{structure.period} is not a power of two"
        yield Finding(NETWORK, "reset period", problem, "use a reset period that is a power of two")


def _find_layer_violations(layer: LayerSummary, tiling: Tiling, limits: Limits) -> Iterator[Finding]:
    weight_bits = 1 if layer.kind == "pool" else WEIGHT_BITS
    max_fan_in = limits.fan_in or limits.inputs_per_core
    max_cores = None if limits.splits_layers else 1
    yield from _find_exceeded_limits(
        layer.name,
        ("weight bits", weight_bits, limits.weight_bits, "the spikes would change; choose a target with 8-bit weights"),
        ("fan-in", layer.fan_in, max_fan_in, "use fewer input channels or a smaller kernel"),
        ("channels", layer.shape[0], limits.channels, "use fewer channels"),
        ("output size", max(layer.shape[1:]), limits.output_side, "make model.encoder smaller"),
        ("cores for a layer", tiling.cores, max_cores, "use fewer channels or a smaller input"),
    )
    if not tiling.fits_memory:
        yield Finding(layer.name, "synapse memory", "one neuron's synapses do not fit a core", "reduce its fan-in")
    if layer.leaks and layer.kind != "pool" and limits.leaky_neurons is False:
        problem = "its neurons are leaky, and the chip's are not"
        yield Finding(layer.name, "neuron model", problem, "choose a target with leaky neurons")


def _find_convolution_violations(layer: LayerSummary, limits: Limits) -> Iterator[Finding]:
    yield from _find_exceeded_limits(
        layer.name,
        ("kernel", max(layer.kernel), limits.kernel, "use a smaller kernel"),
        ("padding", max(layer.lowered_padding), limits.padding, "use less padding"),
    )
    if limits.strides and not set(layer.lowered_stride) <= set(limits.strides):
        problem = f"{layer.lowered_stride} needed, only {limits.strides} allowed"
        yield Finding(layer.name, "stride", problem, "change the stride")


def _find_unverified_shapes(layer: LayerSummary, limits: Limits) -> Iterator[Finding]:
    """Yield one finding if the convolution's geometry is outside that which is known to compile."""
    known = limits.known_shapes
    if not known:
        return
    is_unverified = {
        "kernel {}x{}".format(*layer.kernel): len(set(layer.kernel)) > 1 or layer.kernel[0] not in known.kernels,
        f"stride {layer.lowered_stride}": not set(layer.lowered_stride) <= set(known.strides),
        f"padding {layer.lowered_padding}": max(layer.lowered_padding) > known.padding,
        f"over {known.channels} channels": max(layer.shape[0], layer.source[0]) > known.channels,
        "groups": layer.groups > 1,
        f"dilation {layer.dilation}": max(layer.dilation) > 1,
    }
    if features := [feature for feature in is_unverified if is_unverified[feature]]:
        yield Finding(layer.name, "shape", ", ".join(features), "test it on the chip first")
