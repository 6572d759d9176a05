"""Interval arithmetic for values that depend on uncertain hardware constants."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    """A nominal `value` and its bounds. All three are non-negative, so sums and products preserve their order."""

    value: float = 0
    low: float = 0
    high: float = 0

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value + other.value, self.low + other.low, self.high + other.high)

    def __mul__(self, other: "Estimate | float") -> "Estimate":
        factor = other if isinstance(other, Estimate) else Estimate(other, other, other)
        return Estimate(self.value * factor.value, self.low * factor.low, self.high * factor.high)

    def invert(self) -> "Estimate":
        """Return the reciprocal. A `low` of zero gives an infinite `high`."""
        return Estimate(*(1 / bound if bound else math.inf for bound in (self.value, self.high, self.low)))


def compute_maximum(parts: Sequence[Estimate]) -> Estimate:
    """Return the largest value, low bound and high bound of `parts`."""
    return Estimate(*(max(getattr(part, bound) for part in parts) for bound in ("value", "low", "high")))


def accumulate_estimates(parts: Iterable[Estimate | None]) -> Estimate:
    """Return the sum of the `parts` that are not None."""
    return sum((part for part in parts if part is not None), Estimate())
