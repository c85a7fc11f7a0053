"""Raw heads [B, A * fields, H, W] to padded detections, with no dense tensor in between.

One launch selects from every head. A program reads the objectness of _ROWS rows, which is all
that most rows cost. It then gathers the rows that pass into groups, and decodes only those.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdet_kernels.activations import LINEAR
from fastdet_kernels.gpu.candidates import (
    flag_non_finite,
    number_passing,
    rows_numbered,
    select_rows,
)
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
from fastdet_kernels.gpu.probabilities import is_finite
from fastdet_kernels.gpu.yolo_math import decode_boxes, describe_heads, squash
from fastdet_kernels.padded import PaddedDetections
from fastdet_kernels.settings import NmsSettings
from fastdet_kernels.yolo_spec import YoloSpec

_ROWS = tl.constexpr(256)
_GROUP = tl.constexpr(16)
_LINEAR = tl.constexpr(LINEAR)


@triton.jit
def _edges(
    centre: tl.tensor, size: tl.tensor, content_ptr: tl.tensor, offset: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A box's two edges along one axis, relative to the image instead of the padded input."""
    if content_ptr is not None:
        length = tl.load(content_ptr + offset + 2)
        centre = (centre - tl.load(content_ptr + offset)) / length
        size = size / length
    return centre - size * 0.5, centre + size * 0.5


@triton.jit
def _select_yolo(
    inputs: tl.tuple,
    source: tl.tuple,
    sink: tl.tuple,
    image: tl.tensor,
    block: tl.tensor,
    num_rows: tl.tensor,
    num_classes: tl.tensor,
) -> None:
    head_ptrs, content_ptr, class_mask_ptr = inputs
    heads = source[0]
    BEST_CLASS: tl.constexpr = source[1]
    BY_OBJECTNESS: tl.constexpr = source[2]
    CLASSES: tl.constexpr = source[3]
    head, rows_before, scanned, inside = own_rows(heads.row_counts, block, _ROWS)
    anchors, fields = pick(heads.anchor_counts, head), heads.BOX_FIELDS + 1 + num_classes
    ptrs, stride = row_pointers(head_ptrs, heads.strides, head, image, scanned, anchors, fields)
    raw = load_field(ptrs, heads.BOX_FIELDS * stride, inside)
    flag_non_finite(sink, ~is_finite(raw))
    # A score is at most its objectness, unless the class values are not bounded by 1.
    floor = sink.conf if heads.ACTIVATION == _LINEAR else sink.floor
    passes = inside & is_finite(raw) & (squash(raw, heads.ACTIVATED) > floor)
    place, passed = number_passing(passes)

    for first in range(0, passed, _GROUP):
        row, live = rows_numbered(scanned, place, passed, first, _GROUP)
        row_ptrs = row_pointers(head_ptrs, heads.strides, head, image, row, anchors, fields)[0]
        objectness = squash(load_field(row_ptrs, heads.BOX_FIELDS * stride, live), heads.ACTIVATED)
        box, certainty, finite = decode_boxes(heads, head, row, row_ptrs, stride, live)
        x1, x2 = _edges(box[0], box[2], content_ptr, image * 4)
        y1, y2 = _edges(box[1], box[3], content_ptr, image * 4 + 1)
        # The sigmoid turns an infinite input into a plausible box, so spoil it again.
        x1 = tl.where(finite, x1, float("inf"))
        select_rows(
            sink, class_mask_ptr, num_classes,
            rows_before + row, live, (x1, y1, x2, y2), objectness, certainty,
            row_ptrs + (heads.BOX_FIELDS + 1) * stride, stride,
            heads.ACTIVATION, BEST_CLASS, BY_OBJECTNESS, CLASSES,
        )  # fmt: skip


@planner
def _plan(
    layouts: tuple[Layout, ...],
    spec: YoloSpec,
    input_size: tuple[int, int],
    settings: NmsSettings,
    device: torch.device,
    *_other_inputs: Layout | None,
) -> DetectionPlan:
    heads = describe_heads(layouts, spec, input_size)
    classes = block_size(spec.num_classes, 64)  # 128 spills in some variants.
    constants = settings.best_class_only, bool(settings.rank_by_objectness), classes
    selector = Selector(
        _select_yolo, (heads, *map(tl.constexpr, constants)),
        layouts[0][0][0], sum(heads.row_counts), spec.num_classes,
        blocks_per_image(heads.row_counts, _ROWS.value), _ROWS.value,
    )  # fmt: skip
    return plan_detection(selector, settings, device)


def yolo_detect(
    heads: Sequence[Tensor],
    spec: YoloSpec,
    input_size: tuple[int, int],
    settings: NmsSettings,
    content: Tensor | None,
    class_mask: Tensor | None,
) -> PaddedDetections:
    heads, layouts = evenly_spaced(heads)
    others = optional_layout(content), optional_layout(class_mask)
    plan = _plan(layouts, spec, input_size, settings, heads[0].device, *others)
    return plan.detect((heads, content, class_mask), settings)
