"""Derive a scene's observed, future and counterfactual events from its trajectories."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sfod_lava.graph.nodes import Array
from sfod_lava.hybrid.physics import Motion, SlidingSurface
from sfod_lava.hybrid.reasoning.scene import ObjectPair, SceneEvent, SymbolicScene

SURFACE = SlidingSurface(half_size=(2.4, 1.6), frame_seconds=1 / 25, friction=0.25, has_walls=False)
RADIUS = 0.2
FUTURE_FRAME_COUNT = 50
MAX_STATIONARY_SPEED = 0.02


@dataclass(frozen=True)
class Scene:
    """The objects of one video and their observed motion."""

    attributes: list[tuple[str, ...]]  # colour, material and shape of each object
    motion: Motion

    def _simulate_motion(self, entry_frames: Array, frame_count: int, start_frame: int = 0) -> Motion:
        """Simulate `frame_count` frames from `start_frame`.

        Each object enters with its observed state at its frame of `entry_frames`. A negative frame excludes it.
        """
        objects = np.arange(len(entry_frames))
        positions = self.motion.positions[entry_frames, objects]
        velocities = self.motion.velocities[entry_frames, objects]
        radii = np.full(len(entry_frames), RADIUS)
        relative_entry_frames = np.where(entry_frames < 0, -1, entry_frames - start_frame)
        return SURFACE.simulate_discs(positions, velocities, radii, relative_entry_frames, frame_count)

    def _simulate_future(self) -> Motion:
        """Return the observed motion, extended by FUTURE_FRAME_COUNT simulated frames."""
        observed = self.motion
        last_frame = len(observed.is_present) - 1
        entry_frames = np.where(observed.is_present[-1], last_frame, -1)
        future = self._simulate_motion(entry_frames, 1 + FUTURE_FRAME_COUNT, last_frame)
        future_collisions = future.collisions[future.collisions[:, 0] > 0] + (last_frame, 0, 0)
        return Motion(
            np.concatenate([observed.positions, future.positions[1:]]),
            np.concatenate([observed.velocities, future.velocities[1:]]),
            np.concatenate([observed.is_present, future.is_present[1:]]),
            np.concatenate([observed.collisions, future_collisions]),
        )

    def _simulate_removal(self, object_index: int) -> Motion:
        """Return the motion that would have occurred without one object."""
        is_present = self.motion.is_present
        entry_frames = np.where(is_present.any(0), is_present.argmax(0), -1)
        entry_frames[object_index] = -1
        return self._simulate_motion(entry_frames, len(is_present))

    def derive_symbolic_scene(
        self, detect_collisions: Callable[[Motion], Array] = lambda motion: motion.collisions
    ) -> SymbolicScene:
        """Return the scene's events, with the collisions from `detect_collisions` (by default, the ground truth)."""
        is_visible = self.motion.is_present
        frame_count, object_count = is_visible.shape
        collisions = detect_collisions(self._simulate_future()).tolist()
        future_collisions = _collect_pairs([collision for collision in collisions if collision[0] >= frame_count])
        counterfactual_collisions = [
            _collect_pairs(detect_collisions(self._simulate_removal(index)).tolist()) for index in range(object_count)
        ]
        events = [SceneEvent("start", (), 0)]
        for frame, object_index in np.argwhere(is_visible[1:] != is_visible[:-1]).tolist():
            kind = "in" if is_visible[frame + 1, object_index] else "out"
            events.append(SceneEvent(kind, (object_index,), frame + 1))
        events += [SceneEvent("collision", tuple(pair), frame) for frame, *pair in collisions if frame < frame_count]
        events.append(SceneEvent("end", (), frame_count - 1))
        events.sort(key=lambda event: event.frame)
        is_moving = is_visible & (np.linalg.norm(self.motion.velocities, axis=2) > MAX_STATIONARY_SPEED)
        return SymbolicScene(
            self.attributes, events, is_visible, is_moving, future_collisions, counterfactual_collisions
        )


def _collect_pairs(collisions: Sequence[Sequence[int]]) -> set[ObjectPair]:
    return {tuple(pair) for _, *pair in collisions}
