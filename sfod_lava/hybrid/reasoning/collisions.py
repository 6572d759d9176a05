"""The learnable hybrid unit that detects collisions in the noisy trajectories of a pair of objects."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sfod_lava.graph.nodes import Array
from sfod_lava.hybrid.physics import Motion
from sfod_lava.hybrid.reasoning.dynamics import RADIUS

FEATURE_COUNT = 6
CLOSENESS_FEATURE = 1  # index among the features
POSITIVE_RADIUS = 2  # frames on either side of a collision that are labelled positive
CLASSIFICATION_WEIGHT = 5
MAX_DISTANCE = 3  # in diameters; closeness is 0 beyond it
DISPLACEMENT_SCALE = 10


def list_object_pairs(motion: Motion) -> Array:
    """Return the (pairs, 2) indices of all pairs of objects in `motion`."""
    return np.stack(np.triu_indices(motion.is_present.shape[1], 1), 1)


def compute_pair_features(motion: Motion, pairs: Array, noise: float, rng: np.random.Generator) -> Array:
    """Return (pairs, FEATURE_COUNT, frames) features that are invariant to rotation and translation.

    Gaussian noise with standard deviation `noise` is first added to every position.
    """
    positions = (motion.positions + rng.normal(0, noise, motion.positions.shape)).swapaxes(0, 1)[pairs.T]
    is_visible = np.logical_and(*motion.is_present.T[pairs.T])
    separation = positions[1] - positions[0]
    distance = np.linalg.norm(separation, axis=2)
    was_visible = np.roll(is_visible, 1, 1)[..., None]
    displacements = DISPLACEMENT_SCALE * np.diff(positions, axis=2, prepend=positions[:, :, :1]) * was_visible
    radial_speeds = (displacements * separation).sum(3) / distance.clip(1e-6)
    closeness = (MAX_DISTANCE - distance / (2 * RADIUS)).clip(0)
    features = [is_visible, closeness, radial_speeds[0], -radial_speeds[1], *np.linalg.norm(displacements, axis=3)]
    return (np.stack(features, 1) * is_visible[:, None]).astype(np.float32)


def compute_collision_offsets(motion: Motion, pair: Array) -> Array:
    """Return the signed number of frames from each frame to the nearest collision of `pair`; large if it has none."""
    frames = np.arange(len(motion.is_present))
    is_pair = (motion.collisions[:, 1:] == pair).all(1)
    collision_frames = np.append(motion.collisions[is_pair, 0], -len(frames))  # the last is a distant sentinel
    return collision_frames[np.abs(collision_frames - frames[:, None]).argmin(1)] - frames


def _build_conv_block(in_channels: int, out_channels: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (in_channels, out_channels):
        layers += [nn.Conv1d(channels, out_channels, 5, padding=2), nn.BatchNorm1d(out_channels), nn.ReLU()]
    return nn.Sequential(*layers)


class CollisionUnit(nn.Module):
    """A 1-D UNet that predicts, for each frame, whether a collision is near and its offset in frames."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.down = _build_conv_block(FEATURE_COUNT, channels)
        self.coarse = _build_conv_block(channels, 2 * channels)
        self.up = _build_conv_block(3 * channels, channels)
        self.heads = nn.Conv1d(channels, 2, 1)

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        """Return (N, frames) logits and offsets for (N, FEATURE_COUNT, frames) `features`."""
        fine = self.down(features)
        coarse = self.coarse(functional.max_pool1d(fine, 2, ceil_mode=True)).repeat_interleave(2, 2)
        return self.heads(self.up(torch.cat([fine, coarse[..., : fine.shape[2]]], 1))).unbind(1)

    def compute_loss(self, features: Tensor, target_offsets: Tensor) -> Tensor:
        """Return the cross-entropy over all frames, plus the squared offset error of the frames near a collision."""
        logits, offsets = self(features)
        is_near = (target_offsets.abs() <= POSITIVE_RADIUS).float()
        offset_loss = ((offsets - target_offsets).square() * is_near).mean()
        return CLASSIFICATION_WEIGHT * functional.binary_cross_entropy_with_logits(logits, is_near) + offset_loss

    @torch.no_grad()
    def detect_collisions(self, motion: Motion, noise: float, rng: np.random.Generator) -> Array:
        """Return collisions in the format of `Motion.collisions`, detected from positions with Gaussian `noise`."""
        pairs = list_object_pairs(motion)
        logits, offsets = self(torch.from_numpy(compute_pair_features(motion, pairs, noise, rng)))
        radius = POSITIVE_RADIUS
        scores = functional.avg_pool1d(logits.sigmoid(), 2 * radius + 1, 1, radius, count_include_pad=False)
        frame_count = scores.shape[1]
        _, peak_frames = functional.max_pool1d(scores, 4 * radius + 1, 1, 2 * radius, return_indices=True)
        pair_indices, frames = ((scores > 0.5) & (peak_frames == torch.arange(frame_count))).nonzero().T
        frames = (frames + offsets[pair_indices, frames].round().long()).clamp(0, frame_count - 1)
        return np.unique(np.column_stack([frames.numpy(), pairs[pair_indices.numpy()]]), axis=0)
