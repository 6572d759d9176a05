"""Greedy non-maximum suppression with static shapes, so that a CUDA graph can hold it."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["box_count", "max_selected"])
def _select_boxes(
    box_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    selected_ptr: tl.tensor,
    box_count: int,
    max_selected: int,
    max_iou: float,
    BLOCK: tl.constexpr,
) -> None:
    """Set `selected_ptr` to 1 for the boxes of this program's list that greedy suppression selects."""
    index = tl.arange(0, BLOCK)
    first = tl.program_id(0) * box_count
    mask = index < box_count
    corners = box_ptr + (first + index) * 4
    left = tl.load(corners, mask, 0)
    top = tl.load(corners + 1, mask, 0)
    right = tl.load(corners + 2, mask, 0)
    bottom = tl.load(corners + 3, mask, 0)
    area = (right - left) * (bottom - top)
    is_candidate = tl.load(valid_ptr + first + index, mask, 0) != 0
    selected = tl.zeros((BLOCK,), tl.int8)
    best = tl.min(tl.where(is_candidate, index, BLOCK))
    selected_count = 0
    while (best < BLOCK) & (selected_count < max_selected):
        best_corners = box_ptr + (first + best) * 4
        best_left = tl.load(best_corners)
        best_top = tl.load(best_corners + 1)
        best_right = tl.load(best_corners + 2)
        best_bottom = tl.load(best_corners + 3)
        width = tl.maximum(tl.minimum(right, best_right) - tl.maximum(left, best_left), 0)
        height = tl.maximum(tl.minimum(bottom, best_bottom) - tl.maximum(top, best_top), 0)
        union = area + (best_right - best_left) * (best_bottom - best_top) - width * height
        selected += (index == best).to(tl.int8)
        is_candidate = is_candidate & (index != best) & (width * height <= max_iou * union)
        best = tl.min(tl.where(is_candidate, index, BLOCK))
        selected_count += 1
    tl.store(selected_ptr + first + index, selected, mask)


def select_nonoverlapping_boxes(boxes: Tensor, valid: Tensor, max_iou: float, max_selected: int) -> Tensor:
    """Return a bool mask of the `valid` boxes that are not suppressed, at most `max_selected` of each list.

    `boxes` are float32 (..., count, 4) corners, each list sorted by descending score; `valid` is bool (..., count).
    """
    box_count = valid.shape[-1]
    selected = torch.empty(valid.shape, dtype=torch.int8, device=valid.device)
    block = triton.next_power_of_2(box_count)
    _select_boxes[(valid.numel() // box_count,)](
        boxes.contiguous(),
        valid.to(torch.int8).contiguous(),
        selected,
        box_count,
        max_selected,
        float(max_iou),
        block,
        num_warps=1 if block <= 256 else 8,
    )
    return selected.bool()
