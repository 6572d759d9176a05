"""The hybrid ANN-SNN networks of Zhao et al. (2022), described in `docs/hybrid.md`.

The units that convert between real values and spikes are in `sfod_lava.models.units`.
"""
