"""Generate clips of coloured shapes that collide on a textured background."""

import numpy as np
from PIL import Image, ImageDraw

from sfod_lava.events import Size
from sfod_lava.graph.nodes import Array
from sfod_lava.hybrid.physics import SlidingSurface
from sfod_lava.hybrid.sensing.clips import Clip, simulate_camera

OBJECT_COUNT = 3
RADIUS_RANGE = (0.11, 0.17)  # as a fraction of the smaller image dimension
# In diameters per second. At 30 ms per frame, ground-truth boxes delayed by one frame then have a mean IoU of 0.39,
# which equals the paper's ratio of streaming to offline IoU (0.33 / 0.85).
SPEED_RANGE = (6.5, 12.0)
COLORS = [
    (70, 70, 70),
    (180, 35, 35),
    (40, 70, 210),
    (30, 120, 30),
    (125, 75, 25),
    (165, 150, 0),
    (0, 150, 160),
    (130, 40, 190),
]
# For a circle, a square and a rounded rectangle:
HALF_SIZES = np.array([(1, 1), (0.9, 0.9), (0.75, 1)])  # half width and half height, in radii
CORNER_RADII = (0.5, 0, 0.3)  # as a fraction of the width
BACKGROUND_RANGE = (183, 227)  # grey levels
SUPERSAMPLING = 2  # shapes are drawn at this scale, so that edges move by fractions of a pixel


def generate_clip(name: str, size: Size, tick_count: int, tick_us: int, rng: np.random.Generator) -> Clip:
    """Return a random clip of `tick_count` ticks, `tick_us` apart, in which every shape is a target."""
    half_size = np.array(size) / 2
    radii = rng.uniform(*RADIUS_RANGE, OBJECT_COUNT) * min(size)
    start_positions = _draw_start_positions(half_size, radii, rng)
    angles = rng.uniform(0, 2 * np.pi, OBJECT_COUNT)
    speeds = rng.uniform(*SPEED_RANGE, OBJECT_COUNT) * 2 * radii
    velocities = speeds[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
    surface = SlidingSurface((half_size[0], half_size[1]), tick_us * 1e-6, friction=0.0, has_walls=True)
    motion = surface.simulate_discs(start_positions, velocities, radii, np.zeros(OBJECT_COUNT), tick_count)
    centers = motion.positions + half_size
    shape_indices = rng.integers(len(HALF_SIZES), size=OBJECT_COUNT)
    color_indices = rng.permutation(len(COLORS))[:OBJECT_COUNT]
    half_extents = radii[:, None] * HALF_SIZES[shape_indices]
    boxes = np.concatenate([centers - half_extents, centers + half_extents], 2).astype(np.float32)
    texture = Image.fromarray(rng.integers(*BACKGROUND_RANGE, (size.height // 8, size.width // 8), np.uint8))
    background = texture.resize((size.width * SUPERSAMPLING, size.height * SUPERSAMPLING)).convert("RGB")

    def render_image(corners: Array) -> Array:
        image = background.copy()
        canvas = ImageDraw.Draw(image)
        pixel_boxes = (corners * SUPERSAMPLING - (0, 0, 1, 1)).round().tolist()
        for box, shape_index, color_index in zip(pixel_boxes, shape_indices, color_indices, strict=True):
            canvas.rounded_rectangle(box, (box[2] - box[0]) * CORNER_RADII[shape_index], COLORS[color_index])
        return np.asarray(image.reduce(SUPERSAMPLING))

    images, events = simulate_camera(map(render_image, boxes), tick_us, rng)
    return Clip(images, events, boxes, name, size)


def _draw_start_positions(half_size: Array, radii: Array, rng: np.random.Generator) -> Array:
    """Return (OBJECT_COUNT, 2) centres at which no two discs overlap, by rejection sampling."""
    while True:
        positions = rng.uniform(-1, 1, (OBJECT_COUNT, 2)) * (half_size - radii[:, None])
        gaps = np.linalg.norm(positions - positions[:, None], axis=2) - radii - radii[:, None]
        if gaps[np.triu_indices(OBJECT_COUNT, 1)].min() > 0:
            return positions
