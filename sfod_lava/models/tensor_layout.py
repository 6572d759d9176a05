"""SLAYER's (N, C, H, W, T) tensors, laid out in memory as (T, N, H, W, C)."""

from torch import Tensor


def convert_to_images(spikes: Tensor) -> Tensor:
    """Reshape (N, C, H, W, T) to channels-last (T * N, C, H, W). For a block's output this is a view."""
    return spikes.permute(4, 0, 2, 3, 1).contiguous().flatten(0, 1).permute(0, 3, 1, 2)


def convert_from_images(images: Tensor, steps: int) -> Tensor:
    """Return (T * N, C, H, W) `images` as an (N, C, H, W, T) view, where T is `steps`."""
    return images.unflatten(0, (steps, -1)).permute(1, 2, 3, 4, 0)
