"""The three matrix products of a block's training pass, as launches that take any tile."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import triton

from sfod_lava.kernels.gpu import tiles, training
from sfod_lava.kernels.gpu.geometry import PhaseTable
from sfod_lava.kernels.gpu.tiles import Tile


class ProductKernel(NamedTuple):
    name: str
    kernel: triton.JITFunction
    candidates: Sequence[Tile]
    compute_grid: Callable[[PhaseTable, Tile], tuple[int, ...]]


def _compute_output_grid(phases: PhaseTable, tile: Tile) -> tuple[int, int]:
    return tiles.compute_grid(phases, tile.rows, tile.columns)


FORWARD = ProductKernel("forward", training.run_layer_forward, tiles.FORWARD_CANDIDATES, _compute_output_grid)
INPUT_GRADIENT = ProductKernel(
    "input gradient", training.compute_input_gradient, tiles.INPUT_GRADIENT_CANDIDATES, _compute_output_grid
)
WEIGHT_GRADIENT = ProductKernel(
    "weight gradient",
    training.compute_weight_gradient,
    tiles.WEIGHT_GRADIENT_CANDIDATES,
    tiles.compute_weight_gradient_grid,
)
PRODUCTS = (FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT)


class ProductLaunch(NamedTuple):
    """`product` bound to its kernel's run-time `arguments`."""

    product: ProductKernel
    phases: PhaseTable
    steps: int
    arguments: tuple[Any, ...]

    def __call__(self, tile: Tile, compile_only: bool = False) -> None:
        options = tile.get_options()
        if self.product is FORWARD:
            options |= {"STEPS": self.steps, "STEP_GROUP": tile.get_step_group(self.steps)}
        grid = self.product.compute_grid(self.phases, tile)
        self.product.kernel.run(*self.arguments, grid=grid, warmup=compile_only, **options)
