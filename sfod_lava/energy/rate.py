"""Deployed energy at a window rate: a target draws power while it waits for the next window."""

from dataclasses import dataclass, replace
from typing import Literal

from sfod_lava.energy.energy_estimate import STANDBY_TERM, STATIC_ROW, STATIC_TERM, EnergyEstimate
from sfod_lava.energy.profiles import Arithmetic
from sfod_lava.errors import InputError

MIN_RATE = 1e-9  # windows per second; the bounds keep every product finite
MAX_RATE = 1e12


@dataclass(frozen=True)
class WindowRate:
    """The rate at which windows arrive. `windows_per_second` is None if `source` is "max" or "unknown"."""

    source: Literal["sensor", "requested", "max", "unknown"]
    windows_per_second: float | None = None

    def __str__(self) -> str:
        if self.source == "max":
            return "each target's maximum"
        if self.windows_per_second is None:
            return "each target's maximum, because the counts record no window duration; set a rate with --rate"
        source = "the sensor's" if self.source == "sensor" else "as requested"
        return f"{self.windows_per_second:.4g} windows a second, {source}"


def resolve_rate(rate: float | str | None, window_us: int | None) -> WindowRate:
    """Parse `rate`: windows per second, "max", or None for a sensor whose windows last `window_us` microseconds."""
    if rate is None:
        return WindowRate("unknown") if window_us is None else WindowRate("sensor", 1e6 / window_us)
    if str(rate).lower() == "max":
        return WindowRate("max")
    message = f"rate must be 'max' or a number of windows per second in [{MIN_RATE:g}, {MAX_RATE:g}], got {rate!r}"
    try:
        windows_per_second = float(rate)
    except (TypeError, ValueError, OverflowError):
        raise InputError(message) from None
    if not MIN_RATE <= windows_per_second <= MAX_RATE:
        raise InputError(message)
    return WindowRate("requested", windows_per_second)


def apply_rate(full_speed: EnergyEstimate, rate: WindowRate) -> EnergyEstimate:
    """Convert the energy of a window at `full_speed` to its energy at `rate`.

    A target that is slower than `rate` runs at its maximum rate, and gets `keeps_up=False`.
    """
    if isinstance(full_speed.profile, Arithmetic):
        return full_speed
    timing = full_speed.timings.get("pipelined")
    if rate.windows_per_second is None:
        energy_estimate = replace(full_speed, windows_per_second=full_speed.max_windows_per_second)
        return energy_estimate if rate.source == "max" else _add_standby_energy(energy_estimate, None)
    period_seconds = 1 / rate.windows_per_second
    energy_estimate = replace(full_speed, windows_per_second=rate.windows_per_second)
    if timing is None:
        return _add_standby_energy(energy_estimate, period_seconds)
    if timing.seconds_per_window <= period_seconds:
        return _add_standby_energy(replace(energy_estimate, keeps_up=True), period_seconds)
    energy_estimate = replace(energy_estimate, keeps_up=False, windows_per_second=timing.windows_per_second)
    if STATIC_TERM in energy_estimate.terms:
        return _add_standby_energy(energy_estimate, timing.seconds_per_window)
    return energy_estimate


def _add_standby_energy(energy_estimate: EnergyEstimate, period_seconds: float | None) -> EnergyEstimate:
    """Charge the power drawn between windows that start `period_seconds` apart; None is an unknown period."""
    has_static_term = STATIC_TERM in energy_estimate.terms
    if has_static_term and energy_estimate.standby_power is None:
        return energy_estimate  # the static term is unknown already
    if energy_estimate.standby_power is None or period_seconds is None:
        return replace(energy_estimate, terms=energy_estimate.terms | {STANDBY_TERM: None})
    if has_static_term:
        term = STATIC_TERM
        energy = energy_estimate.standby_power * period_seconds
    else:  # a processor's other terms cover the time in which it computes
        term = STANDBY_TERM
        standby_seconds = period_seconds - energy_estimate.timings["pipelined"].seconds_per_window
        energy = energy_estimate.standby_power * standby_seconds
    return replace(
        energy_estimate,
        terms=energy_estimate.terms | {term: energy},
        layers={**energy_estimate.layers, STATIC_ROW: energy.value},
    )
