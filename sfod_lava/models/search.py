"""Search for the most capable architecture within a budget of cores. Does not import torch.

Cores are not monotonic in any size, so this is a local search. Every result is counted by the compiler.
"""

import bisect
import itertools
import json
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from statistics import harmonic_mean
from typing import NamedTuple

from pydantic import ValidationError

from sfod_lava.compiler.fitting import Fit, fit_structure
from sfod_lava.compiler.hardware import Limits
from sfod_lava.compiler.structure import compute_structure
from sfod_lava.errors import GraphError
from sfod_lava.events import Size
from sfod_lava.graph.graph import compute_reset_period
from sfod_lava.graph.nodes import Layer
from sfod_lava.models import scaling
from sfod_lava.models.presets import Architecture
from sfod_lava.models.scaling import ModelValues, ValuePath
from sfod_lava.models.topology import build_topology

MIN_UTILIZATION = 0.8  # of the budget
FACTORS = [2 ** (exponent / 8) for exponent in range(-48, 41)]  # from 1/64 to 32
UNIT_INDEX = FACTORS.index(1)
DEPTH_FACTORS = FACTORS[: UNIT_INDEX + 17 : 2]  # up to 4
MAX_STRIDE = 8  # the indices of FACTORS in one doubling
SIZE_RADIUS = 3  # the number of input sizes that are tried on each side of the uniformly scaled architecture
DEPTH_RADIUS = 2  # the same for depths
GROWTH_FACTORS = (1.25, 1.06)  # by which single values grow into the remaining cores
MAX_GROWTH = 1.5  # of a single value, once MIN_UTILIZATION is reached


class Candidate(NamedTuple):
    """An architecture's `[model]` values, and its capability relative to the original's."""

    values: ModelValues
    capability: float


class ArchitectureSearch:
    """Scales `architecture` to at most `core_budget` cores of a chip with `limits`.

    Args:
        sensor: The largest input size, which also gives the aspect ratio.
        fixed_keys: The keys of `[model]` that must not change, such as "growth" or "encoder.steps".
    """

    def __init__(
        self, architecture: Architecture, limits: Limits, core_budget: int, sensor: Size, fixed_keys: Collection[str]
    ) -> None:
        self._original: ModelValues = architecture.model_dump(mode="json")
        self._limits = limits
        self._core_budget = core_budget
        self._fixed_keys = fixed_keys
        self._original_size = Size(architecture.encoder.width, architecture.encoder.height)
        self._fits: dict[str, Fit | None] = {}
        self._allows_unverified_shapes = True
        # Shapes that are not known to compile are accepted only if the original has some.
        original_fit = self._compile(self._original, math.inf)
        self._allows_unverified_shapes = original_fit is None or bool(original_fit.unproven)

        has_fixed_size = "encoder.width" in fixed_keys or "encoder.height" in fixed_keys
        sizes = [] if has_fixed_size else scaling.iterate_input_sizes(sensor)
        self._sizes = [size for size in sizes if _validate(_resize(self._original, size))] or [self._original_size]
        depths = (self._restore_fixed(scaling.scale_depth(self._original, factor)) for factor in DEPTH_FACTORS)
        by_layer_count = {scaling.count_layers(values): values for values in [*depths, self._original]}
        self._depths = [by_layer_count[layer_count] for layer_count in sorted(by_layer_count)]

    def find_most_capable(self) -> Candidate | None:
        """Return the most capable candidate that was found within the budget, or None if none fits."""
        steps = self._select_steps()
        factor_index = self._find_uniform_factor(steps)
        if factor_index is None:
            return None
        best = self._scale_uniformly(factor_index, steps)
        size_index, depth_index = self._select_indices(factor_index)
        best_depth = self._depths[depth_index]
        sizes = self._sizes[max(0, size_index - SIZE_RADIUS) : size_index + SIZE_RADIUS + 1]
        depths = self._depths[max(0, depth_index - DEPTH_RADIUS) : depth_index + DEPTH_RADIUS + 1]
        for size, depth in itertools.product(sizes, depths):
            if candidate := self._widen_uniformly(depth, size, steps, best.capability):
                best = candidate
                best_depth = depth
        return self._fill_budget(best, best_depth)

    def list_smallest_changes(self) -> list[Candidate]:
        """Return the mildest reduction that fits of the input size, the widths and the depth, the most capable first.

        If none of them suffices alone, return the reduction of all three by one factor, if that fits.
        """
        steps = self._original["encoder"]["steps"]
        size = self._original_size
        layer_count = scaling.count_layers(self._original)
        axes = [
            [self._scale(self._original, other, steps, 1) for other in self._sizes if other.width < size.width],
            [self._scale(self._original, size, steps, factor) for factor in FACTORS[:UNIT_INDEX]],
            [self._scale(depth, size, steps, 1) for depth in self._depths if scaling.count_layers(depth) < layer_count],
        ]
        candidates = [
            axis[self._find_last_within_budget(axis.__getitem__, 0, len(axis))]
            for axis in axes
            if axis and self._is_within_budget(axis[0])
        ]
        if not candidates and (factor_index := self._find_uniform_factor(steps)) is not None:
            candidates = [self._scale_uniformly(factor_index, steps)]
        return sorted(candidates, key=lambda candidate: -candidate.capability)

    def get_fit(self, candidate: Candidate) -> Fit:
        """Return the core mapping of a `candidate` that this search returned."""
        fit = self._fits[json.dumps(candidate.values)]
        assert fit is not None
        return fit

    def _select_steps(self) -> int:
        """Return the steps that fill the reset period, which costs no cores, within the chip's longest period."""
        steps: int = self._original["encoder"]["steps"]
        if "encoder.steps" in self._fixed_keys:
            return steps
        period = compute_reset_period(steps)
        return min(period, 1 << (self._limits.reset_period or period).bit_length() - 1)

    def _select_indices(self, factor_index: int) -> tuple[int, int]:
        """Return the indices of the input size and the depth that are nearest to a factor times the original's."""
        factor = FACTORS[factor_index]
        pixel_counts = [math.prod(size) for size in self._sizes]
        layer_counts = [scaling.count_layers(depth) for depth in self._depths]
        return (
            _find_nearest(pixel_counts, factor * math.prod(self._original_size)),
            _find_nearest(layer_counts, factor * scaling.count_layers(self._original)),
        )

    def _scale_uniformly(self, factor_index: int, steps: int) -> Candidate:
        size_index, depth_index = self._select_indices(factor_index)
        return self._scale(self._depths[depth_index], self._sizes[size_index], steps, FACTORS[factor_index])

    def _find_uniform_factor(self, steps: int) -> int | None:
        """Return the index of the largest factor for the pixels, the widths and the depth that fits, if any does."""
        for start in range(0, UNIT_INDEX + 1, MAX_STRIDE):  # the smallest can be invalid, with a layer of no channels
            if self._is_within_budget(self._scale_uniformly(start, steps)):
                return self._find_last_within_budget(partial(self._scale_uniformly, steps=steps), start, len(FACTORS))
        return None

    def _widen_uniformly(self, depth: ModelValues, size: Size, steps: int, min_capability: float) -> Candidate | None:
        """Return the widest candidate of this `depth` and `size` that fits, if it exceeds `min_capability`."""

        def create_candidate(index: int) -> Candidate:
            return self._scale(depth, size, steps, FACTORS[index])

        indices = range(len(FACTORS))
        start = bisect.bisect_right(indices, min_capability, key=lambda index: create_candidate(index).capability)
        if start == len(FACTORS) or not self._is_within_budget(create_candidate(start)):
            return None
        return create_candidate(self._find_last_within_budget(create_candidate, start, len(FACTORS), 1))

    def _find_last_within_budget(
        self, create_candidate: Callable[[int], Candidate], start: int, stop: int, stride: int = MAX_STRIDE
    ) -> int:
        """Return an index in [start, stop) whose candidate fits and whose successor does not. `start` must fit.

        It advances by `stride`, which doubles up to MAX_STRIDE, before it bisects, because large graphs compile slowly.
        """
        while start + stride < stop and self._is_within_budget(create_candidate(start + stride)):
            start += stride
            stride = min(2 * stride, MAX_STRIDE)
        indices = range(start + 1, min(start + stride, stop))
        return start + bisect.bisect(indices, False, key=lambda i: not self._is_within_budget(create_candidate(i)))

    def _fill_budget(self, start: Candidate, depth: ModelValues) -> Candidate:
        """Grow single widths and dense blocks of `start`, in turn, while the result fits."""
        best = start
        paths = scaling.list_width_paths(depth) + scaling.list_depth_paths(depth)
        for factor in GROWTH_FACTORS:
            open_paths = [path for path in paths if path[0] not in self._fixed_keys]
            while open_paths:
                path = open_paths.pop(0)
                candidate = self._grow_value(best, depth, path, factor)
                limit = MAX_GROWTH if self.get_fit(best).cores >= MIN_UTILIZATION * self._core_budget else FACTORS[-1]
                max_value = limit * max(1, scaling.get_value(start.values, path))
                if scaling.get_value(candidate.values, path) <= max_value and self._is_within_budget(candidate):
                    best = candidate
                    open_paths.append(path)
        return best

    def _grow_value(self, candidate: Candidate, depth: ModelValues, path: ValuePath, factor: float) -> Candidate:
        value = scaling.get_value(candidate.values, path)
        # A core holds a layer's channels divided by a power of two, so three significant bits waste the fewest neurons.
        alignment = 1 << max(0, value.bit_length() - 3)
        grown_value = max(value // alignment + 1, round(value * factor / alignment)) * alignment
        return self._create_candidate(scaling.replace_value(candidate.values, path, grown_value), depth)

    def _scale(self, depth: ModelValues, size: Size, steps: int, width_factor: float) -> Candidate:
        values = self._restore_fixed(scaling.scale_widths(depth, width_factor))
        return self._create_candidate(scaling.replace_encoder_values(_resize(values, size), steps=steps), depth)

    def _restore_fixed(self, values: ModelValues) -> ModelValues:
        return values | {key: self._original[key] for key in self._fixed_keys if key in self._original}

    def _create_candidate(self, values: ModelValues, depth: ModelValues) -> Candidate:
        """Score `values`. `depth` has the same layers with the original's widths."""
        encoder = values["encoder"]
        paths = scaling.list_width_paths(values)
        ratios = [
            encoder["width"] * encoder["height"] / math.prod(self._original_size),
            harmonic_mean([scaling.get_value(values, path) / scaling.get_value(depth, path) for path in paths]),
            scaling.count_layers(values) / scaling.count_layers(self._original),
            encoder["steps"] / self._original["encoder"]["steps"],
        ]
        return Candidate(values, harmonic_mean(ratios))

    def _is_within_budget(self, candidate: Candidate) -> bool:
        key = json.dumps(candidate.values)
        if key not in self._fits:
            self._fits[key] = self._compile(candidate.values, self._core_budget)
        fit = self._fits[key]
        if fit is None or (fit.unproven and not self._allows_unverified_shapes):
            return False
        return fit.is_within_budget(self._core_budget)

    def _compile(self, values: ModelValues, max_cores: float) -> Fit | None:
        """Return the core mapping of `values`, or None if they are invalid or their neurons exceed `max_cores`."""
        if (architecture := _validate(values)) is None:
            return None
        try:
            builder, outputs = build_topology(architecture)
            shapes = [node.shape for node in builder.nodes.values() if isinstance(node, Layer)]
            if sum(math.ceil(math.prod(shape) / self._limits.neurons_per_core) for shape in shapes) > max_cores:
                return None
            graph = builder.build_graph(outputs, architecture.encoder.steps)
            return fit_structure(compute_structure(graph), self._limits)
        except GraphError:
            return None


def _resize(values: ModelValues, size: Size) -> ModelValues:
    return scaling.replace_encoder_values(values, width=size.width, height=size.height)


def _validate(values: ModelValues) -> Architecture | None:
    try:
        return Architecture.model_validate(values)
    except ValidationError:
        return None


def _find_nearest(numbers: Sequence[int], target: float) -> int:
    """Return the index of the number whose ratio to `target` is nearest to 1."""
    return min(range(len(numbers)), key=lambda index: abs(math.log(numbers[index] / target)))
