"""Per-level boxes [B, 4 * bins, H, W] and logits [B, C, H, W] to padded detections.

One launch selects from every level. A program reads the logits of _ROWS cells, or only their
objectness where there is one. It then gathers the cells that pass into groups, and decodes only
those. A cell's box is read only if its best score passes, so elsewhere it may hold anything.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdet_kernels.activations import SIGMOID
from fastdet_kernels.anchor_free_spec import AnchorFreeSpec
from fastdet_kernels.gpu.candidates import (
    as_fractions,
    flag_non_finite,
    number_passing,
    rows_numbered,
    select_rows,
)
from fastdet_kernels.gpu.detection import DetectionPlan, Selector, plan_detection
from fastdet_kernels.gpu.launch import block_size
from fastdet_kernels.gpu.levels import (
    Strides,
    blocks_per_image,
    evenly_spaced,
    load_field,
    own_rows,
    pick,
    row_pointers,
    strides_of,
)
from fastdet_kernels.gpu.plans import Layout, optional_layout, planner
from fastdet_kernels.gpu.probabilities import LOWEST, highest_class, is_finite, load_classes
from fastdet_kernels.padded import PaddedDetections
from fastdet_kernels.settings import NmsSettings

_ROWS = tl.constexpr(128)
_GROUP = tl.constexpr(16)
_SIGMOID = tl.constexpr(SIGMOID)


class _Source(NamedTuple):
    box_strides: Strides
    logit_strides: Strides
    objectness_strides: Strides | None
    row_counts: tuple[int, ...]
    widths: tuple[int, ...]
    cell_sizes: tuple[float, ...]
    input_size: tuple[float, float]
    """The (width, height)."""
    num_classes: int
    """Triton specialises this copy, so a multiple of 16 lets the scan load 16 bytes at once."""
    BINS: Any
    BIN_LANES: Any
    YOLOX: Any
    BEST_CLASS: Any
    SCANNED_CLASSES: Any
    CLASSES: Any


@triton.jit
def _box_value(
    source: tl.tuple, box_ptrs: tl.tensor, step: tl.tensor, live: tl.tensor, SIDE: tl.constexpr
) -> tl.tensor:
    """One of a box's four values, in cells. NaN if one of its bins is not finite."""
    if source.BINS == 1:
        value = load_field(box_ptrs, SIDE * step, live)
        value = tl.where(is_finite(value), value, float("nan"))
    else:
        side_ptrs = box_ptrs + SIDE * source.BINS * step
        index, raw, present = load_classes(side_ptrs, step, live, 0, source.BINS, source.BIN_LANES)
        peak = tl.max(tl.where(present & is_finite(raw), raw, LOWEST), 1)
        weight = tl.where(present, tl.exp(raw - peak[:, None]), 0.0)
        weight = tl.where(is_finite(raw), weight, float("nan"))
        value = tl.sum(weight * index.to(tl.float32), 1) / tl.sum(weight, 1)
    return value


@triton.jit
def _edges(
    source: tl.tuple,
    box_ptrs: tl.tensor,
    step: tl.tensor,
    live: tl.tensor,
    cell: tl.tensor,
    AXIS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A box's two edges along one axis, in cells."""
    before = _box_value(source, box_ptrs, step, live, AXIS)
    after = _box_value(source, box_ptrs, step, live, AXIS + 2)
    centre = cell.to(tl.float32) + (before if source.YOLOX else 0.5)
    if source.YOLOX:
        after = tl.exp(after) * 0.5
        before = after
    return centre - before, centre + after


@triton.jit
def _cell_pointers(
    heads: tl.tuple, strides: tl.tuple, level: tl.tensor, image: tl.tensor, cell: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first channel of each cell, and the step between channels."""
    ptrs, step = row_pointers(heads, strides, level, image, cell, 1, 0)
    return ptrs, step


@triton.jit
def _select_anchor_free(
    inputs: tl.tuple,
    source: tl.tuple,
    sink: tl.tuple,
    image: tl.tensor,
    block: tl.tensor,
    num_rows: tl.tensor,
    num_classes: tl.tensor,
) -> None:
    boxes, logits, objectness = inputs[0], inputs[1], inputs[2]
    content_ptr, class_mask_ptr = inputs[3], inputs[4]
    level, rows_before, scanned, inside = own_rows(source.row_counts, block, _ROWS)
    if objectness is None:
        ptrs, stride = _cell_pointers(logits, source.logit_strides, level, image, scanned)
        raw = highest_class(ptrs, stride, inside, source.num_classes, source.SCANNED_CLASSES)
    else:
        ptrs, stride = _cell_pointers(objectness, source.objectness_strides, level, image, scanned)
        raw = load_field(ptrs, 0, inside)
    flag_non_finite(sink, ~is_finite(raw))
    place, passed = number_passing(inside & is_finite(raw) & (tl.sigmoid(raw) > sink.floor))

    for first in range(0, passed, _GROUP):
        cell, live = rows_numbered(scanned, place, passed, first, _GROUP)
        class_ptrs, class_step = _cell_pointers(logits, source.logit_strides, level, image, cell)
        one = tl.full((_GROUP,), 1.0, tl.float32)
        weight = one
        if objectness is not None:
            own = _cell_pointers(objectness, source.objectness_strides, level, image, cell)[0]
            weight = tl.sigmoid(load_field(own, 0, live))
            best = highest_class(class_ptrs, class_step, live, num_classes, source.CLASSES)
            flag_non_finite(sink, ~is_finite(best))
            live = live & is_finite(best) & (weight * tl.sigmoid(best) > sink.floor)
        box_ptrs, step = _cell_pointers(boxes, source.box_strides, level, image, cell)
        width, size = pick(source.widths, level), pick(source.cell_sizes, level)
        x1, x2 = _edges(source, box_ptrs, step, live, cell % width, 0)
        y1, y2 = _edges(source, box_ptrs, step, live, cell // width, 1)
        pixels = x1 * size, y1 * size, x2 * size, y2 * size
        corners = as_fractions(pixels, source.input_size, content_ptr, image)
        select_rows(
            sink, class_mask_ptr, num_classes,
            rows_before + cell, live, corners, weight, one, class_ptrs, class_step,
            _SIGMOID, source.BEST_CLASS, False, source.CLASSES,
        )  # fmt: skip


@planner
def _plan(
    layouts: tuple[Layout, ...],
    spec: AnchorFreeSpec,
    input_size: tuple[int, int],
    settings: NmsSettings,
    device: torch.device,
    *_other_inputs: Layout | None,
) -> DetectionPlan:
    """`layouts` are those of all levels' boxes, then of their logits, then of any objectness."""
    levels, classes = len(spec.strides), spec.num_classes
    boxes, logits, objectness = (layouts[levels * n : levels * (n + 1)] for n in range(3))
    row_counts = tuple(shape[2] * shape[3] for shape, *_ in boxes)
    source = _Source(
        box_strides=strides_of(boxes),
        logit_strides=strides_of(logits),
        objectness_strides=strides_of(objectness) if objectness else None,
        row_counts=row_counts,
        widths=tuple(shape[3] for shape, *_ in boxes),
        cell_sizes=tuple(map(float, spec.strides)),
        input_size=(float(input_size[1]), float(input_size[0])),
        num_classes=classes,
        BINS=tl.constexpr(spec.bins),
        BIN_LANES=tl.constexpr(triton.next_power_of_2(spec.bins)),
        YOLOX=tl.constexpr(spec.coding == "yolox"),
        BEST_CLASS=tl.constexpr(settings.best_class_only),
        SCANNED_CLASSES=tl.constexpr(block_size(classes, 16)),
        CLASSES=tl.constexpr(block_size(classes, 64)),
    )
    selector = Selector(
        _select_anchor_free, source, boxes[0][0][0], sum(row_counts), classes,
        blocks_per_image(row_counts, _ROWS.value), _ROWS.value,
    )  # fmt: skip
    return plan_detection(selector, settings, device)


def anchor_free_detect(
    boxes: Sequence[Tensor],
    logits: Sequence[Tensor],
    objectness: Sequence[Tensor],
    spec: AnchorFreeSpec,
    input_size: tuple[int, int],
    settings: NmsSettings,
    content: Tensor | None,
    class_mask: Tensor | None,
) -> PaddedDetections:
    (heads, layouts), levels = evenly_spaced([*boxes, *logits, *objectness]), len(boxes)
    others = optional_layout(content), optional_layout(class_mask)
    plan = _plan(layouts, spec, input_size, settings, heads[0].device, *others)
    by_kind = heads[:levels], heads[levels : 2 * levels], heads[2 * levels :] or None
    return plan.detect((*by_kind, content, class_mask), settings)
