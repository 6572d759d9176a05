"""A session whose results can stay on the GPU."""

from collections.abc import Iterator

from torch import Tensor

from sfod_lava.engines.gpu.engine import GpuEngine
from sfod_lava.engines.gpu.workspace import GpuWorkspace
from sfod_lava.engines.session import Session
from sfod_lava.graph.nodes import Array


class GpuSession(Session):
    """Adds a way to run windows without copying their spikes to the host, for a head that runs on `device`."""

    engine: GpuEngine

    def __init__(self, engine: GpuEngine) -> None:
        super().__init__(engine)
        self.device = engine.device

    def run_resident_batches(self, windows: Array | Tensor) -> Iterator[tuple[GpuWorkspace, Tensor]]:
        """Run binary uint8 (N, steps, C, H, W) `windows`, in batches that fit the device.

        Yields, for each batch, the workspace that holds its spikes and its int64 (batch, 2, 3, producers) counts.
        Both stay on the device, and the next batch overwrites them.
        """
        batch_size = max(1, self.engine.max_resident_windows)  # the engine rejects a graph that supports none
        for first in range(0, len(windows), batch_size):
            batch = windows[first : first + batch_size]
            self._reserve_windows(len(batch))
            yield self.engine.run_resident_batch(batch)
