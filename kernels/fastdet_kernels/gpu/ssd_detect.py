"""Per-level locations [B, A * 4, H, W] and logits [B, A * C, H, W] to padded detections.

One launch selects from every level, with no permute, concatenation or dense scores. A program
reads the logits of a block of rows. A class scores at most its sigmoid against the background, so
most rows end there, without an exponential for each class and without their box being read.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdet_kernels.activations import SOFTMAX_WITH_BACKGROUND
from fastdet_kernels.gpu.candidates import flag_non_finite, select_rows
from fastdet_kernels.gpu.detection import DetectionPlan, Selector, plan_detection
from fastdet_kernels.gpu.launch import block_size
from fastdet_kernels.gpu.levels import (
    blocks_per_image,
    evenly_spaced,
    load_field,
    own_rows,
    pick,
    row_pointers,
)
from fastdet_kernels.gpu.plans import Layout, optional_layout, planner
from fastdet_kernels.gpu.probabilities import highest_class, is_finite
from fastdet_kernels.gpu.ssd_math import decode_corners, describe_levels
from fastdet_kernels.padded import PaddedDetections
from fastdet_kernels.settings import NmsSettings
from fastdet_kernels.ssd_spec import SsdSpec

_ACTIVATION = tl.constexpr(SOFTMAX_WITH_BACKGROUND)


@triton.jit
def _select_ssd(
    inputs: tl.tuple,
    source: tl.tuple,
    sink: tl.tuple,
    image: tl.tensor,
    block: tl.tensor,
    num_rows: tl.tensor,
    num_classes: tl.tensor,
) -> None:
    locations, logits, priors_ptr, class_mask_ptr = inputs
    levels = source[0]
    BEST_CLASS: tl.constexpr = source[1]
    ROWS: tl.constexpr = source[2]
    CLASSES: tl.constexpr = source[3]
    level, rows_before, row, inside = own_rows(levels.row_counts, block, ROWS)
    count = pick(levels.per_cell, level)
    logit_ptrs, stride = row_pointers(
        logits, levels.logit_strides, level, image, row, count, num_classes + 1
    )
    class_ptrs = logit_ptrs + stride
    best = highest_class(class_ptrs, stride, inside, num_classes, CLASSES)
    background = load_field(logit_ptrs, 0, inside)
    finite = is_finite(best) & is_finite(background)
    flag_non_finite(sink, ~finite)
    # The margins cover rounding, and the sigmoid reaching 0 before the softmax does.
    live = inside & finite & (tl.sigmoid(best - background) >= sink.floor * 0.999 - 1e-37)

    if tl.max(live.to(tl.int32), 0) > 0:
        box_ptrs, step = row_pointers(locations, levels.box_strides, level, image, row, count, 4)
        prior_ptrs = priors_ptr + (rows_before + row).to(tl.int64) * 4
        corners, box_finite = decode_corners(box_ptrs, step, prior_ptrs, live, levels.coding)
        # The exponential turns some infinite inputs into a plausible box, so spoil it again.
        x1 = tl.where(box_finite, corners[0], float("inf"))
        one = tl.full((ROWS,), 1.0, tl.float32)
        select_rows(
            sink, class_mask_ptr, num_classes,
            rows_before + row, live, (x1, corners[1], corners[2], corners[3]), one, one,
            class_ptrs, stride, _ACTIVATION, BEST_CLASS, False, CLASSES,
        )  # fmt: skip


@planner
def _plan(
    locations: tuple[Layout, ...],
    logits: tuple[Layout, ...],
    coding: tuple[float, float, float],
    settings: NmsSettings,
    device: torch.device,
    *_other_inputs: Layout | None,
) -> DetectionPlan:
    levels, num_scores = describe_levels(locations, logits, coding)
    classes = block_size(num_scores - 1, 32)
    rows = min(256, 2048 // classes)
    selector = Selector(
        _select_ssd, (levels, *map(tl.constexpr, (settings.best_class_only, rows, classes))),
        logits[0][0][0], sum(levels.row_counts), num_scores - 1,
        blocks_per_image(levels.row_counts, rows), rows,
    )  # fmt: skip
    return plan_detection(selector, settings, device)


def ssd_detect(
    locations: Sequence[Tensor],
    logits: Sequence[Tensor],
    spec: SsdSpec,
    settings: NmsSettings,
    class_mask: Tensor | None,
) -> PaddedDetections:
    locations, box_layouts = evenly_spaced(locations)
    logits, logit_layouts = evenly_spaced(logits)
    others = optional_layout(spec.priors), optional_layout(class_mask)
    plan = _plan(box_layouts, logit_layouts, spec.coding, settings, spec.priors.device, *others)
    return plan.detect((locations, logits, spec.priors, class_mask), settings)
