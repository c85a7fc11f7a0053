"""Decoded boxes to padded detections.

boxes [B, N, 4] and scores [B, N, C] are read in place, by stride, in any float type. Where there
is an objectness, the rows that fail on it are not read. One program owns a block of rows.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdet_kernels.activations import LINEAR
from fastdet_kernels.box_coding import BoxCoding
from fastdet_kernels.gpu.candidates import as_fractions, flag_non_finite, select_rows
from fastdet_kernels.gpu.detection import DetectionPlan, Selector, plan_detection
from fastdet_kernels.gpu.launch import block_size, ceil_div
from fastdet_kernels.gpu.levels import load_field
from fastdet_kernels.gpu.plans import Layout, optional_layout, planner
from fastdet_kernels.gpu.probabilities import is_finite
from fastdet_kernels.padded import PaddedDetections
from fastdet_kernels.settings import NmsSettings

_LINEAR = tl.constexpr(LINEAR)


class _Source(NamedTuple):
    box_strides: tuple[int, ...]
    score_strides: tuple[int, ...]
    mask_length: int
    input_size: tuple[float, float] | None
    """The (width, height), if boxes are to leave as fractions of the image."""
    levels: tuple[Any, ...] | None
    """The `GridLevel`s, if boxes are relative to their cells."""
    CENTRED: Any
    BEST_CLASS: Any
    BY_OBJECTNESS: Any
    ROWS: Any
    CLASSES: Any


@triton.jit
def _from_grid(levels: tl.tuple, row: tl.tensor, box: tl.tuple) -> tuple[tl.tensor, ...]:
    """cx, cy, w, h in pixels."""
    cell, columns = row, tl.full(row.shape, 1, tl.int32)
    stride = tl.zeros(row.shape, tl.float32)
    for index in tl.static_range(len(levels)):
        reached = row >= levels[index].first_row
        cell = tl.where(reached, row - levels[index].first_row, cell)
        columns = tl.where(reached, levels[index].columns, columns)
        stride = tl.where(reached, levels[index].stride, stride)
    x, y = box[0] + (cell % columns).to(tl.float32), box[1] + (cell // columns).to(tl.float32)
    return x * stride, y * stride, tl.exp(box[2]) * stride, tl.exp(box[3]) * stride


@triton.jit
def _select_boxes(
    inputs: tl.tuple,
    source: tl.tuple,
    sink: tl.tuple,
    image: tl.tensor,
    block: tl.tensor,
    num_rows: tl.tensor,
    num_classes: tl.tensor,
) -> None:
    boxes_ptr, scores_ptr, class_ids_ptr = inputs[0], inputs[1], inputs[2]
    objectness_ptr, class_mask_ptr = inputs[3], inputs[4]
    row = block * source.ROWS + tl.arange(0, source.ROWS)
    live = row < num_rows
    if class_ids_ptr is not None:
        class_id = tl.load(class_ids_ptr + image * num_rows + row, mask=live, other=-1)
        tl.store(sink.scratch.row_classes + row, class_id, mask=live)
        if class_mask_ptr is not None:
            listed = (class_id >= 0) & (class_id < source.mask_length)
            live = tl.load(class_mask_ptr + class_id, mask=listed, other=0) != 0
    one = tl.full(row.shape, 1.0, tl.float32)
    objectness = one
    if objectness_ptr is not None:
        objectness = load_field(objectness_ptr + row, image * num_rows, live)
        flag_non_finite(sink, ~is_finite(objectness))
        live = live & is_finite(objectness) & (objectness > sink.conf)

    wide_row = row.to(tl.int64)
    box_ptrs = boxes_ptr + image * source.box_strides[0] + wide_row * source.box_strides[1]
    side_stride = tl.cast(source.box_strides[2], tl.int64)
    corners = (
        load_field(box_ptrs, 0, live),
        load_field(box_ptrs, side_stride, live),
        load_field(box_ptrs, 2 * side_stride, live),
        load_field(box_ptrs, 3 * side_stride, live),
    )
    if source.levels is not None:
        corners = _from_grid(source.levels, row, corners)
    if source.CENTRED:
        x, y, width, height = corners
        corners = x - width * 0.5, y - height * 0.5, x + width * 0.5, y + height * 0.5
    if source.input_size is not None:
        corners = as_fractions(corners, source.input_size, inputs[5], image)
    score_ptrs = scores_ptr + image * source.score_strides[0] + wide_row * source.score_strides[1]
    select_rows(
        sink, class_mask_ptr if class_ids_ptr is None else None, num_classes,
        row, live, corners, objectness, one, score_ptrs, source.score_strides[2],
        _LINEAR, source.BEST_CLASS, source.BY_OBJECTNESS, source.CLASSES,
    )  # fmt: skip


def box_selector(
    shape: tuple[int, ...],
    box_strides: tuple[int, ...],
    score_strides: tuple[int, ...],
    settings: NmsSettings,
    given_classes: bool,
    mask_length: int = 0,
    coding: BoxCoding | None = None,
) -> Selector:
    """For scores of this `shape`, and inputs in the order of `padded_nms`'s tensors."""
    batch, num_rows, num_classes = shape
    classes = block_size(num_classes, 128)
    rows = min(256, 2048 // classes)
    flags = settings.centred, settings.best_class_only, settings.rank_by_objectness
    constants = map(tl.constexpr, (*map(bool, flags), rows, classes))
    size = None if coding is None else (float(coding.width), float(coding.height))
    levels = coding.levels()[0] if coding and coding.strides else None
    source = _Source(box_strides, score_strides, mask_length, size, levels, *constants)
    blocks = ceil_div(num_rows, rows)
    return Selector(
        _select_boxes, source, batch, num_rows, num_classes, blocks, rows, given_classes
    )


@planner
def _plan(
    settings: NmsSettings,
    coding: BoxCoding | None,
    device: torch.device,
    boxes: Layout,
    scores: Layout,
    *more: Layout | None,
) -> DetectionPlan:
    class_ids, _, class_mask, _ = more
    mask_length = class_mask[0][0] if class_mask and class_ids else 0
    selector = box_selector(
        scores[0], boxes[1], scores[1], settings, bool(class_ids), mask_length, coding
    )
    return plan_detection(selector, settings, device)


def padded_nms(
    boxes: Tensor,
    scores: Tensor,
    settings: NmsSettings,
    class_ids: Tensor | None,
    objectness: Tensor | None,
    class_mask: Tensor | None,
    content: Tensor | None = None,
    coding: BoxCoding | None = None,
) -> PaddedDetections:
    inputs = boxes, scores, class_ids, objectness, class_mask, content
    layouts: Any = map(optional_layout, inputs)
    return _plan(settings, coding, boxes.device, *layouts).detect(inputs, settings)
