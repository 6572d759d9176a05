"""Random street scenes: cars and pedestrians that move in front of a cluttered background, with a panning camera."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from sfod_lava.events.recording import Size
from sfod_lava.graph.nodes import Array

CAR = 0
PEDESTRIAN = 1
SUPERSAMPLING = 2  # scenes are drawn at this scale and then reduced, so that edges move by fractions of a pixel
MAX_OVERLAP = 0.25  # between two objects, as a fraction of the smaller box
PLACEMENT_ATTEMPTS = 20


@dataclass(frozen=True)
class MovingObject:
    """A car or a pedestrian. `position` is its top-left pixel at time 0, and `velocity` is in pixels per second."""

    class_id: int
    position: Array
    velocity: Array
    size: Array
    brightness: int  # 0 to 255
    is_facing_left: bool
    gait_phase: float  # radians

    def compute_box(self, seconds: float) -> Array:
        """Return x, y, width and height in pixels, at the time `seconds`."""
        return np.concatenate([self.position + self.velocity * seconds, self.size])

    def draw_shape(self, canvas: ImageDraw.ImageDraw, seconds: float) -> None:
        left, top, width, height = self.compute_box(seconds) * SUPERSAMPLING

        def compute_points(*fractions: float) -> list[tuple[float, float]]:
            """Convert alternating x and y, as fractions of the object's box, to points on the canvas."""
            pairs = zip(fractions[::2], fractions[1::2], strict=True)
            return [(left + width * (1 - x if self.is_facing_left else x), top + height * y) for x, y in pairs]

        def draw_disc(x: float, y: float, radius: float, brightness: int) -> None:
            ((x, y),) = compute_points(x, y)
            canvas.ellipse((x - radius, y - radius, x + radius, y + radius), brightness)

        if self.class_id == CAR:
            body = compute_points(0, 0.8, 0, 0.4, 0.12, 0.36, 0.24, 0, 0.62, 0, 0.78, 0.36, 1, 0.48, 1, 0.8)
            canvas.polygon(body, self.brightness)
            windscreen = compute_points(0.2, 0.38, 0.28, 0.1, 0.59, 0.1, 0.7, 0.38)
            canvas.polygon(windscreen, 255 - self.brightness)
            for wheel_x in (0.22, 0.78):
                draw_disc(wheel_x, 0.8, 0.2 * height, 10)
                draw_disc(wheel_x, 0.8, 0.09 * height, 190)
        else:
            swing = 0.2 + 0.22 * np.sin(self.gait_phase + 9 * seconds) ** 2
            for limb_offset in (-swing, swing):
                canvas.line(compute_points(0.5, 0.52, 0.5 + limb_offset, 1), self.brightness, round(0.22 * width))
                canvas.line(compute_points(0.5, 0.2, 0.5 - limb_offset, 0.55), self.brightness, round(0.16 * width))
            torso = compute_points(0.26, 0.18, 0.74, 0.18, 0.68, 0.58, 0.32, 0.58)
            canvas.polygon(torso, self.brightness)
            draw_disc(0.5, 0.085, 0.085 * height, self.brightness)


class StreetScene:
    """A scene of `size` pixels with one to three objects, which lasts `duration_s` seconds."""

    def __init__(self, size: Size, duration_s: float, rng: np.random.Generator) -> None:
        self.size = size
        self._rng = rng
        self._scale = min(size.height, size.width * 3 / 4) / 96  # relative to a 128x96 scene
        self._pan_velocity = rng.uniform(-1, 1, 2) * (25 * self._scale, 5 * self._scale)
        self._margin = int(np.abs(self._pan_velocity).max() * duration_s) + 2
        self._background = self._draw_background()
        self.objects: list[MovingObject] = []
        object_count = rng.integers(1, 4)
        for _ in range(PLACEMENT_ATTEMPTS):
            candidate = self._generate_object(duration_s)
            is_separate = all(
                _compute_overlap(candidate, other, t) < MAX_OVERLAP for other in self.objects for t in (0, duration_s)
            )
            if is_separate and len(self.objects) < object_count:
                self.objects.append(candidate)
        self.objects.sort(key=lambda item: item.position[1] + item.size[1])  # the nearest is drawn last

    def render_frame(self, seconds: float) -> Array:
        """Return the (H, W) brightness in [0, 1] at the time `seconds`."""
        left, top = ((self._margin + self._pan_velocity * seconds) * SUPERSAMPLING).round().astype(int).tolist()
        image = self._background.crop(
            (left, top, left + self.size.width * SUPERSAMPLING, top + self.size.height * SUPERSAMPLING)
        )
        canvas = ImageDraw.Draw(image)
        for moving_object in self.objects:
            moving_object.draw_shape(canvas, seconds)
        return np.asarray(image.reduce(SUPERSAMPLING), np.float32) / 255

    def _generate_object(self, duration_s: float) -> MovingObject:
        rng = self._rng
        class_id = int(self._rng.integers(2))
        if class_id == CAR:
            size = rng.uniform(32, 62) * np.array([1, rng.uniform(0.42, 0.6)])
            speed = rng.uniform(25, 80)
        else:
            size = rng.uniform(32, 56) * np.array([rng.uniform(0.36, 0.46), 1])
            speed = rng.uniform(15, 40)
        size = size * self._scale
        velocity = np.array([speed * rng.choice([-1, 1]), rng.uniform(-6, 6)]) * self._scale
        displacement = velocity * duration_s
        min_position = np.maximum(-displacement, 0) + np.array([0, 0.15 * self.size.height])
        position = rng.uniform(min_position, np.maximum(min_position, self.size - size - np.maximum(displacement, 0)))
        brightness = int(rng.choice([rng.integers(15, 60), rng.integers(200, 250)]))
        return MovingObject(
            class_id, position, velocity, size, brightness, bool(velocity[0] < 0), rng.uniform(0, np.pi)
        )

    def _draw_background(self) -> Image.Image:
        rng = self._rng
        scale = self._scale * SUPERSAMPLING
        width, height = ((dimension + 2 * self._margin) * SUPERSAMPLING for dimension in self.size)
        image = Image.new("L", (width, height), int(rng.integers(130, 170)))
        canvas = ImageDraw.Draw(image)
        horizon_y = height * rng.uniform(0.35, 0.55)

        def choose_brightness() -> int:
            return int(rng.integers(75, 175))

        canvas.rectangle((0, horizon_y, width, height), int(rng.integers(95, 130)))
        for left in rng.uniform(-10 * scale, width, rng.integers(2, 7)):
            right = left + rng.uniform(15, 45) * scale
            top = horizon_y * rng.uniform(0, 0.7)
            canvas.rectangle((left, top, right, horizon_y), choose_brightness())
            for x, y in rng.uniform((left, top), (right - 4 * scale, max(top, horizon_y - 5 * scale)), (5, 2)):
                canvas.rectangle((x, y, x + 4 * scale, y + 5 * scale), choose_brightness())
        for x in rng.uniform(0, width, rng.integers(1, 5)):  # poles and trees
            base_y = horizon_y + rng.uniform(0, 20) * scale
            length = rng.uniform(20, 45) * scale
            crown_radius = rng.uniform(1, 10) * scale
            canvas.line((x, base_y, x, base_y - length), choose_brightness(), round(2 * scale))
            canvas.ellipse(
                (x - crown_radius, base_y - length - crown_radius, x + crown_radius, base_y - length + crown_radius),
                choose_brightness(),
            )
        marking_y = rng.uniform(horizon_y, height)
        for x in np.arange(-rng.uniform(0, 24) * scale, width, 24 * scale):
            canvas.line((x, marking_y, x + 12 * scale, marking_y), 200, round(1.5 * scale))
        return image


def _compute_overlap(first: MovingObject, second: MovingObject, seconds: float) -> float:
    """Return the intersection of two objects' boxes at the time `seconds`, as a fraction of the smaller box."""
    boxes = np.stack([first.compute_box(seconds), second.compute_box(seconds)])
    top_left = boxes[:, :2]
    bottom_right = top_left + boxes[:, 2:]
    intersection = (bottom_right.min(0) - top_left.max(0)).clip(0)
    return float(intersection.prod() / min(first.size.prod(), second.size.prod()))
