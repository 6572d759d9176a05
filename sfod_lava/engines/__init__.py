"""Bit-exact integer engines. None imports Lava, and only the GPU engine imports torch."""

from sfod_lava.engines.engine import Engine, Result, State
from sfod_lava.errors import InputError
from sfod_lava.graph import Graph

__all__ = ["Engine", "Result", "State", "create_engine"]


def create_engine(graph: Graph, backend: str = "cpu") -> Engine:
    """Return an engine that runs `graph` on batches of spikes, without Lava's runtime.

    `backend` is "cpu", "gpu", or the slow "reference" that defines their results.
    """
    if backend == "reference":
        return Engine(graph)
    if backend == "cpu":
        from sfod_lava.engines.cpu import CpuEngine  # Numba is slow to import

        return CpuEngine(graph)
    if backend == "gpu":
        from sfod_lava.engines.gpu.engine import GpuEngine

        return GpuEngine(graph)
    raise InputError(f"unknown backend '{backend}'; choose cpu, gpu or reference")
