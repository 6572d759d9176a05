"""Tile sizes: the candidates that `tuning` times, and the launch grids. Each tile is one compilation."""

from typing import NamedTuple

import triton

from sfod_lava.kernels.gpu.geometry import PhaseTable

MULTIPROCESSOR_COUNT = 132  # an H100's; on another GPU it only changes how finely the weight gradient is split
MAX_STEP_GROUP = 8


class Tile(NamedTuple):
    rows: int  # pixels
    columns: int  # output channels
    depth: int  # taps and input channels
    warps: int = 4
    stages: int = 3
    all_steps: bool = False  # use an accumulator for every step, instead of one pass over the weights for each

    def get_options(self) -> dict[str, int]:
        """Return the keyword arguments of a launch."""
        blocks = {"BLOCK_M": self.rows, "BLOCK_N": self.columns, "BLOCK_K": self.depth}
        return blocks | {"num_warps": self.warps, "num_stages": self.stages}

    def get_step_group(self, steps: int) -> int:
        """Return how many of `steps` one pass over the weights computes."""
        return steps if self.all_steps and steps <= MAX_STEP_GROUP else 1


DEFAULT_TILE = Tile(64, 32, 64)  # for batches too small to tune
INFERENCE_CANDIDATES = (
    Tile(16, 16, 128, warps=1, stages=4, all_steps=True),
    Tile(16, 32, 128, stages=4, all_steps=True),
    Tile(16, 32, 256, all_steps=True),
    Tile(32, 32, 128, stages=4, all_steps=True),
    Tile(64, 16, 32, all_steps=True),
    Tile(64, 32, 64, all_steps=True),
    Tile(64, 32, 128, all_steps=True),
    Tile(64, 64, 128, warps=8, all_steps=True),
    Tile(64, 32, 64),
    Tile(64, 64, 64),
    Tile(64, 64, 128),
    Tile(64, 128, 128),
    Tile(128, 32, 128),
    Tile(128, 128, 128, warps=8),
)
FORWARD_CANDIDATES = (
    Tile(16, 16, 64, warps=1, all_steps=True),
    Tile(16, 32, 64, warps=2, all_steps=True),
    Tile(64, 16, 32, all_steps=True),
    Tile(64, 32, 32, all_steps=True),
    Tile(64, 32, 64),
    Tile(64, 64, 64),
    Tile(64, 128, 64, warps=8),
    Tile(128, 16, 32),
    Tile(128, 32, 32),
    Tile(128, 64, 64, warps=8),
    Tile(128, 128, 64, warps=8),
)
INPUT_GRADIENT_CANDIDATES = (
    Tile(64, 32, 64),
    Tile(64, 64, 32, stages=4),
    Tile(64, 64, 64),
    Tile(64, 128, 64),
    Tile(128, 16, 32),
    Tile(128, 32, 32),
    Tile(128, 64, 32),
    Tile(128, 64, 64),
    Tile(128, 128, 64, warps=8),
    Tile(128, 256, 64, warps=8),
)
WEIGHT_GRADIENT_CANDIDATES = (
    Tile(32, 64, 64, stages=4),
    Tile(64, 16, 128),
    Tile(64, 32, 64),
    Tile(64, 32, 128),
    Tile(64, 32, 256, warps=8),
    Tile(64, 64, 64),
    Tile(64, 64, 128),
    Tile(64, 128, 64),
    Tile(64, 128, 128, warps=8),
    Tile(64, 256, 128, warps=8),
)


def compute_grid(phases: PhaseTable, rows: int, columns: int) -> tuple[int, int]:
    """Return the launch grid that covers `phases` with tiles of `rows` pixels and `columns` channels."""
    return triton.cdiv(phases.row_count, rows) * triton.cdiv(phases.column_count, columns), len(phases.table)


def compute_weight_gradient_grid(phases: PhaseTable, tile: Tile) -> tuple[int, int, int]:
    """Return a grid that splits the pixels until the device is full, leaving each program at least four tiles."""
    tile_count = triton.cdiv(phases.depth, tile.depth) * triton.cdiv(phases.column_count, tile.columns)
    resident_programs = MULTIPROCESSOR_COUNT * 16 // tile.warps
    split_count = min(resident_programs // (tile_count * len(phases.table)), phases.row_count // (4 * tile.rows))
    return tile_count, len(phases.table), max(1, split_count)


def select_pointwise_tile(phases: PhaseTable) -> tuple[tuple[int, int], dict[str, int]]:
    """Return the grid and launch options of a kernel that has no product."""
    columns = 8 if phases.column_count <= 8 else 32
    rows = 1024 // columns
    return compute_grid(phases, rows, columns), {"BLOCK_M": rows, "BLOCK_N": columns}
