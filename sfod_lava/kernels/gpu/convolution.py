"""Device functions of the implicit GEMM that every convolution kernel is built on.

A row of the product is an output pixel, a column is an output channel, and the reduction runs over taps and input
channels as one axis, so that narrow layers fill the tensor cores too. Buffers are (steps * samples, H, W, C).
The second axis of a launch grid selects the phase.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sfod_lava.kernels.gpu import buffers
from sfod_lava.kernels.gpu.geometry import PhaseGeometry

FIELD_COUNT = tl.constexpr(len(PhaseGeometry._fields))
CHANNEL_GROUP = tl.constexpr(buffers.CHANNEL_GROUP)


class OutputPixels(NamedTuple):
    """Output pixels. Pixel indices count through the samples of one step."""

    mask: tl.tensor
    output_pixel: tl.tensor
    input_pixel: tl.tensor  # at the first tap, as are the coordinates
    input_y: tl.tensor
    input_x: tl.tensor


class TapPositions(NamedTuple):
    """Positions on the reduction axis."""

    mask: tl.tensor
    shift_y: tl.tensor
    shift_x: tl.tensor
    input_index: tl.tensor  # elements from the start of `OutputPixels.input_pixel`
    weight_index: tl.tensor  # elements from the start of an output channel's weights


@triton.jit
def load_geometry(geometry_ptr: tl.tensor) -> PhaseGeometry:
    """Load this program's phase."""
    fields = ()
    for index in tl.static_range(FIELD_COUNT):
        fields = fields + (tl.load(geometry_ptr + tl.program_id(1) * FIELD_COUNT + index),)  # type: ignore[assignment]
    return PhaseGeometry(*fields)  # type: ignore[call-arg]


@triton.jit
def map_rows_to_pixels(geometry: PhaseGeometry, row: tl.tensor) -> OutputPixels:
    """Map row indices of the product to pixels."""
    image_row = row // geometry.grid_width
    grid_x = row - image_row * geometry.grid_width
    sample = image_row // geometry.grid_height
    grid_y = image_row - sample * geometry.grid_height
    output_y = geometry.output_y + grid_y * geometry.output_step_y
    output_x = geometry.output_x + grid_x * geometry.output_step_x
    input_y = geometry.input_y + grid_y * geometry.input_step_y
    input_x = geometry.input_x + grid_x * geometry.input_step_x
    output_pixel = (sample * geometry.output_height + output_y) * geometry.output_width + output_x
    input_pixel = (sample * geometry.input_height + input_y) * geometry.input_width + input_x
    return OutputPixels(sample < geometry.sample_count, output_pixel, input_pixel, input_y, input_x)


@triton.jit
def get_program_tile(
    geometry: PhaseGeometry, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[OutputPixels, tl.tensor]:
    """Return this program's rows and output channels. Adjacent programs read the same cached input rows."""
    column_blocks = tl.cdiv(geometry.output_groups * CHANNEL_GROUP, BLOCK_N)
    row = tl.program_id(0) // column_blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tl.program_id(0) % column_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    return map_rows_to_pixels(geometry, row), column


@triton.jit
def compute_output_indices(
    geometry: PhaseGeometry, rows: OutputPixels, column: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile's element indices in the output buffer at step 0, their mask, and the elements in one step."""
    first = (rows.output_pixel * geometry.output_stride + geometry.output_offset) * CHANNEL_GROUP
    mask = rows.mask[:, None] & (column < geometry.output_groups * CHANNEL_GROUP)[None, :]
    pixel_count = geometry.sample_count * geometry.output_height * geometry.output_width
    return first[:, None] + column[None, :], mask, pixel_count * geometry.output_stride * CHANNEL_GROUP


@triton.jit
def map_positions_to_taps(geometry: PhaseGeometry, position: tl.tensor, VECTOR: tl.constexpr) -> TapPositions:
    """Map positions on the reduction axis to taps and channels. VECTOR is the number of channels in 16 bytes."""
    tap = position // VECTOR // geometry.input_vectors
    vector = position // VECTOR - tap * geometry.input_vectors
    tap_y = tap // geometry.tap_columns
    tap_x = tap - tap_y * geometry.tap_columns
    shift_y = tap_y * geometry.tap_step_y
    shift_x = tap_x * geometry.tap_step_x
    input_vector = (shift_y * geometry.input_width + shift_x) * geometry.input_stride + geometry.input_offset + vector
    element = geometry.weight_y + tap_y * geometry.weight_step_y + geometry.weight_x + tap_x * geometry.weight_step_x
    weight_vector = element * geometry.input_vectors + vector
    lane = position % VECTOR
    mask = tap < geometry.tap_rows * geometry.tap_columns
    return TapPositions(mask, shift_y, shift_x, input_vector * VECTOR + lane, weight_vector * VECTOR + lane)


@triton.jit
def compute_input_indices(
    geometry: PhaseGeometry, rows: OutputPixels, taps: TapPositions, VECTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the (rows, taps) element indices in the input buffer at step 0, and a mask that excludes the padding."""
    y = rows.input_y[:, None] + taps.shift_y[None, :]
    x = rows.input_x[:, None] + taps.shift_x[None, :]
    is_inside = (y >= 0) & (y < geometry.input_height) & (x >= 0) & (x < geometry.input_width)
    index = (rows.input_pixel * geometry.input_stride * VECTOR)[:, None] + taps.input_index[None, :]
    return index, is_inside & rows.mask[:, None] & taps.mask[None, :]


@triton.jit
def accumulate_products(
    input_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    geometry: PhaseGeometry,
    rows: OutputPixels,
    column: tl.tensor,
    first_step: int,
    STEP_GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    VECTOR: tl.constexpr,
    SUM_TYPE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return a (rows, columns) sum for each of STEP_GROUP steps from `first_step`. Each weight tile is loaded once."""
    pixel_count = geometry.sample_count * geometry.input_height * geometry.input_width
    step_size = pixel_count * geometry.input_stride * VECTOR
    weight_offset = column * geometry.tap_count * geometry.input_vectors * VECTOR
    column_mask = column < geometry.output_groups * CHANNEL_GROUP
    depth = geometry.tap_rows * geometry.tap_columns * geometry.input_vectors * VECTOR
    sums = ()
    for _ in tl.static_range(STEP_GROUP):
        sums = sums + (tl.zeros((rows.mask.shape[0], column.shape[0]), SUM_TYPE),)  # type: ignore[assignment]
    for block in range(tl.cdiv(depth, BLOCK_K)):
        taps = map_positions_to_taps(geometry, block * BLOCK_K + tl.arange(0, BLOCK_K), VECTOR)
        weight_index = taps.weight_index[:, None] + weight_offset[None, :]
        weight = tl.load(weight_ptr + weight_index, taps.mask[:, None] & column_mask[None, :], 0)
        index, mask = compute_input_indices(geometry, rows, taps, VECTOR)
        updated_sums = ()
        for step in tl.static_range(STEP_GROUP):
            inputs = tl.load(input_ptr + (index + (first_step + step) * step_size), mask, 0)
            updated_sums = updated_sums + (tl.dot(inputs, weight, sums[step], out_dtype=SUM_TYPE),)  # type: ignore[assignment]
        sums = updated_sums
    return sums
