"""Per-layer counts, hardware profiles and energy estimates. It imports neither torch nor Lava."""

from sfod_lava.energy.estimation import EnergyReport, energy
from sfod_lava.energy.profiles import list_profile_names, load_profile

__all__ = ["EnergyReport", "energy", "list_profile_names", "load_profile"]
