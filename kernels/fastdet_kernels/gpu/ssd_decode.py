"""Per-level locations [B, A * 4, H, W] and logits [B, A * C, H, W] to boxes and softmax scores.

One launch writes each value straight into its place in boxes [B, N, 4] and scores [B, N, C], where
PyTorch would permute, concatenate and activate in separate passes. A program owns a block of rows.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdet_kernels.activations import SOFTMAX
from fastdet_kernels.gpu.launch import block_size
from fastdet_kernels.gpu.levels import (
    blocks_per_image,
    evenly_spaced,
    find_block,
    load_field,
    pick,
    row_pointers,
    rows_before_each,
    whole_blocks_per_anchor,
)
from fastdet_kernels.gpu.plans import Launch, LaunchPlan, Layout, layout_of, planner
from fastdet_kernels.gpu.probabilities import (
    LOWEST,
    is_finite,
    load_classes,
    probability,
    softmax_step,
)
from fastdet_kernels.gpu.ssd_math import decode_edges, describe_levels
from fastdet_kernels.ssd_spec import SsdSpec

_ROWS = tl.constexpr(256)
_SOFTMAX = tl.constexpr(SOFTMAX)


@triton.jit
def _centres_and_sizes(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[rows, 4] as its two halves."""
    centres, sizes = tl.split(tl.permute(tl.reshape(values, (values.shape[0], 2, 2)), 0, 2, 1))
    return centres, sizes


@triton.jit
def _store_softmax(
    logit_ptrs: tl.tensor,
    stride: tl.tensor,
    score_ptrs: tl.tensor,
    live: tl.tensor,
    num_scores: tl.tensor,
    CLASSES: tl.constexpr,
) -> None:
    """The first block of classes, which is usually all of them, is read only once."""
    column, raw, present = load_classes(logit_ptrs, stride, live, 0, num_scores, CLASSES)
    peak, total = tl.full(live.shape, LOWEST, tl.float32), tl.zeros(live.shape, tl.float32)
    peak, total = softmax_step(raw, present, peak, total)
    for first in range(CLASSES, num_scores, CLASSES):
        more = load_classes(logit_ptrs, stride, live, first, num_scores, CLASSES)
        peak, total = softmax_step(more[1], more[2], peak, total)
    total = tl.where(is_finite(total), total, float("nan"))  # Or the other classes would score 0.
    peaks, totals = peak[:, None], total[:, None]
    tl.store(score_ptrs + column, probability(raw, peaks, totals, _SOFTMAX), mask=present)
    for first in range(CLASSES, num_scores, CLASSES):
        more = load_classes(logit_ptrs, stride, live, first, num_scores, CLASSES)
        tl.store(score_ptrs + more[0], probability(more[1], peaks, totals, _SOFTMAX), mask=more[2])


@triton.jit
def _locate(
    heads: tl.tuple,
    strides: tl.tuple,
    place: tl.tuple,
    item: tl.tensor,
    fields: tl.tensor,
    BY_ANCHOR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The rows of some items, pointers to their first channels, and the step between channels."""
    level, image, per_cell, anchor = place
    if BY_ANCHOR:
        start, step = row_pointers(heads, strides, level, image, anchor, per_cell, fields)
        row, ptrs = item * per_cell + anchor, start + item.to(tl.int64) * pick(strides.cell, level)
    else:
        row = item
        ptrs, step = row_pointers(heads, strides, level, image, row, per_cell, fields)
    return row, ptrs, step


@triton.jit(do_not_specialize=["blocks", "num_rows", "num_scores"])
def _decode_kernel(
    inputs: tl.tuple,
    out: tl.tuple,
    num_rows: tl.tensor,
    levels: tl.tuple,
    item_counts: tl.tuple,
    first_rows: tl.tuple,
    blocks: tl.tensor,
    num_scores: tl.tensor,
    BY_ANCHOR: tl.constexpr,
    GROUP: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """A program decodes the boxes of _ROWS items together, and their scores GROUP at a time.

    Items are neighbours in memory: a level's rows, or with BY_ANCHOR one prior's cells.
    """
    locations, logits, priors_ptr = inputs
    boxes_ptr, scores_ptr = out
    image = (tl.program_id(0) // blocks).to(tl.int64)
    level, _, first_item = find_block(item_counts, tl.program_id(0) % blocks, _ROWS)
    per_cell, end = pick(levels.per_cell, level), pick(levels.row_counts, level)
    rows_before, anchor, items = pick(first_rows, level), first_item // _ROWS % per_cell, end
    if BY_ANCHOR:
        first_item, items = first_item // _ROWS // per_cell * _ROWS, end // per_cell
    place, out_row = (level, image, per_cell, anchor), image * num_rows + rows_before

    item, side = first_item + tl.arange(0, _ROWS)[:, None], tl.arange(0, 4)[None, :]
    row, box_ptrs, step = _locate(locations, levels.box_strides, place, item, 4, BY_ANCHOR)
    raw = _centres_and_sizes(load_field(box_ptrs, side * step, row < end))
    prior_ptrs = priors_ptr + (rows_before + row).to(tl.int64) * 4
    prior = _centres_and_sizes(load_field(prior_ptrs, side, row < end))
    low, high = decode_edges(raw, prior, levels.coding)
    corners = tl.reshape(tl.permute(tl.join(low, high), 0, 2, 1), (_ROWS, 4))
    tl.store(boxes_ptr + (out_row + row) * 4 + side, corners, mask=row < end)

    for first in range(first_item, tl.minimum(first_item + _ROWS, items), GROUP):
        group, logit_ptrs, stride = _locate(
            logits, levels.logit_strides, place, first + tl.arange(0, GROUP), num_scores, BY_ANCHOR
        )
        score_ptrs = scores_ptr + (out_row + group[:, None]) * num_scores
        _store_softmax(logit_ptrs, stride, score_ptrs, group < end, num_scores, CLASSES)


@planner
def _plan(
    locations: tuple[Layout, ...],
    logits: tuple[Layout, ...],
    coding: tuple[float, float, float],
    device: torch.device,
    _priors: Layout,
) -> tuple[LaunchPlan, tuple[int, int, int]]:
    """The plan, and the shape of its scores."""
    levels, num_scores = describe_levels(locations, logits, coding)
    by_anchor = set(levels.logit_strides.cell) == {1}
    classes, batch = block_size(num_scores, 32 if by_anchor else 128), logits[0][0][0]
    counts = levels.row_counts
    if by_anchor:
        counts = whole_blocks_per_anchor(counts, levels.per_cell, _ROWS.value)
    group = min(_ROWS.value, 1024 // classes)
    blocks = blocks_per_image(counts, _ROWS.value)
    launch = Launch(
        _decode_kernel, (batch * blocks,), levels, counts, rows_before_each(levels.row_counts),
        blocks, num_scores, by_anchor, group, classes,
    )  # fmt: skip
    return LaunchPlan(device, [launch]), (batch, sum(levels.row_counts), num_scores)


def ssd_decode(
    locations: Sequence[Tensor], logits: Sequence[Tensor], spec: SsdSpec
) -> tuple[Tensor, Tensor]:
    locations, box_layouts = evenly_spaced(locations)
    logits, logit_layouts = evenly_spaced(logits)
    device = spec.priors.device
    plan, shape = _plan(box_layouts, logit_layouts, spec.coding, device, layout_of(spec.priors))
    boxes = torch.empty(*shape[:2], 4, dtype=torch.float32, device=device)
    scores = torch.empty(*shape, dtype=torch.float32, device=device)
    plan.run((locations, logits, spec.priors), (boxes, scores), None, shape[1])
    return boxes, scores
