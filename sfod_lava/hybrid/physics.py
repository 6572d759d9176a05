"""A 2-D simulation of sliding discs of equal mass, with friction and elastic collisions."""

from typing import NamedTuple

import numpy as np
from numba import njit

from sfod_lava.graph.nodes import Array


class Motion(NamedTuple):
    """The state of each disc in each frame, before that frame's collisions are resolved."""

    positions: Array  # (frames, discs, 2)
    velocities: Array  # (frames, discs, 2), in length units per second
    is_present: Array  # (frames, discs): whether the disc is on the surface
    collisions: Array  # (collisions, 3): the frame, then the two disc indices in ascending order


class SlidingSurface(NamedTuple):
    """A rectangle centred at the origin, with the simulation's time step and friction."""

    half_size: tuple[float, float]
    frame_seconds: float
    friction: float  # deceleration, in length units per second squared
    has_walls: bool  # if false, a disc that crosses the edge is removed permanently

    def simulate_discs(
        self, positions: Array, velocities: Array, radii: Array, entry_frames: Array, frame_count: int
    ) -> Motion:
        """Return the motion of the discs over `frame_count` frames.

        Each disc appears in its frame of `entry_frames` (never, if negative), with its row of the (discs, 2)
        `positions` and `velocities`.
        """
        position_history, velocity_history, is_present, has_collided = _simulate_discs(
            np.array(positions, np.float64),
            np.array(velocities, np.float64),
            np.array(radii, np.float64),
            np.array(self.half_size, np.float64),
            np.array(entry_frames, np.int64),
            frame_count,
            self.frame_seconds,
            self.friction,
            self.has_walls,
        )
        return Motion(position_history, velocity_history, is_present, np.argwhere(has_collided))


@njit(cache=True)
def _simulate_discs(
    positions: Array,
    velocities: Array,
    radii: Array,
    half_size: Array,
    entry_frames: Array,
    frame_count: int,
    frame_seconds: float,
    friction: float,
    has_walls: bool,
) -> tuple[Array, Array, Array, Array]:
    """Advance `positions` and `velocities` in place; return their histories, presence and a collision mask."""
    disc_count = len(positions)
    position_history = np.zeros((frame_count, disc_count, 2))
    velocity_history = np.zeros((frame_count, disc_count, 2))
    presence_history = np.zeros((frame_count, disc_count), np.bool_)
    has_collided = np.zeros((frame_count, disc_count, disc_count), np.bool_)
    is_present = np.zeros(disc_count, np.bool_)
    for frame in range(frame_count):
        for disc in range(disc_count):
            is_inside = abs(positions[disc, 0]) <= half_size[0] and abs(positions[disc, 1]) <= half_size[1]
            is_present[disc] = entry_frames[disc] == frame or (is_present[disc] and (has_walls or is_inside))
        position_history[frame] = positions
        velocity_history[frame] = velocities
        presence_history[frame] = is_present
        for disc in range(disc_count):
            for other in range(disc + 1, disc_count):
                if is_present[disc] and is_present[other]:
                    has_collided[frame, disc, other] = _resolve_collision(positions, velocities, radii, disc, other)
        for disc in range(disc_count):
            if is_present[disc]:
                speed = np.hypot(velocities[disc, 0], velocities[disc, 1])
                damping = max(0.0, 1 - friction * frame_seconds / max(speed, 1e-12))
                for axis in range(2):
                    forward_position = positions[disc, axis] * np.sign(velocities[disc, axis])
                    if has_walls and forward_position > half_size[axis] - radii[disc]:
                        velocities[disc, axis] *= -1
                    velocities[disc, axis] *= damping
                    positions[disc, axis] += velocities[disc, axis] * frame_seconds
    return position_history, velocity_history, presence_history, has_collided


@njit(cache=True)
def _resolve_collision(positions: Array, velocities: Array, radii: Array, disc: int, other: int) -> bool:
    """If two discs touch and are approaching, swap their velocities along the contact normal and return True."""
    dx = positions[other, 0] - positions[disc, 0]
    dy = positions[other, 1] - positions[disc, 1]
    approach = dx * (velocities[disc, 0] - velocities[other, 0]) + dy * (velocities[disc, 1] - velocities[other, 1])
    if np.hypot(dx, dy) > radii[disc] + radii[other] or approach <= 0:
        return False
    impulse = np.array([dx, dy]) * (approach / (dx * dx + dy * dy))
    velocities[disc] -= impulse
    velocities[other] += impulse
    return True
