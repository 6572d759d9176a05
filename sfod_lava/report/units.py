"""Format numbers with SI prefixes or as percentages."""

import math

PREFIXES = dict(zip(range(-5, 6), ["f", "p", "n", "µ", "m", "", "k", "M", "G", "T", "P"], strict=True))


def format_si(value: float | None, unit: str = "") -> str:
    """Format `value` with three significant digits and an SI prefix, as in "7.26 mJ". None gives "unknown"."""
    if value is None:
        return "unknown"
    value = float(f"{value:.3g}")
    if not unit and abs(value) < 1000:
        return f"{value:g}"
    power = max(-5, min(5, math.floor(math.log10(abs(value)) / 3))) if value else 0
    return f"{value / 1000**power:.3g} {PREFIXES[power]}{unit}".strip()


def format_percent(fraction: float) -> str:
    """Format a `fraction` of 1 as a percentage with one decimal."""
    return f"{100 * fraction:.1f} %"
