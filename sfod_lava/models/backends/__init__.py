"""Training backends: the forward and backward pass of a `SpikingModule` on one device.

"reference" runs the blocks' own torch code on any device. "cpu" and "gpu" compute the same spikes and gradients faster,
on the kernels and the execution plan that inference uses.
"""

from typing import Literal

from sfod_lava.errors import InputError
from sfod_lava.models.backends.base import TrainingBackend
from sfod_lava.models.backends.cpu import CpuBackend
from sfod_lava.models.backends.reference import ReferenceBackend

__all__ = ["BackendName", "TrainingBackend", "create_backend"]

type BackendName = Literal["reference", "cpu", "gpu"]


def create_backend(name: BackendName) -> TrainingBackend:
    """Return a new backend for one module."""
    if name == "reference":
        return ReferenceBackend()
    if name == "cpu":
        return CpuBackend()
    if name == "gpu":
        from sfod_lava.models.backends.gpu import GpuBackend  # Triton may be missing where there is no GPU

        return GpuBackend()
    raise InputError(f"unknown training backend '{name}'; choose cpu, gpu or reference")
