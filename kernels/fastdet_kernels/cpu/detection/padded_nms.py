"""Decoded boxes [B, N, 4] and scores [B, N, C] to padded detections."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from fastdet_kernels.activations import LINEAR
from fastdet_kernels.box_coding import BoxCoding
from fastdet_kernels.cpu.codegen.jit import (
    HALF,
    ONE,
    Array,
    as_float32,
    as_stored,
    compiled,
    inlined,
    read,
)
from fastdet_kernels.cpu.detection.batch import detect_batch
from fastdet_kernels.cpu.detection.candidates import (
    NON_FINITE,
    WHOLE_INPUT,
    Selection,
    allowed_classes,
    select_row,
    selection_of,
)
from fastdet_kernels.padded import PaddedDetections
from fastdet_kernels.settings import NmsSettings

_Box = tuple[Any, Any, Any, Any]
_CLASSES_AT_ONCE = 8
_NO_LEVELS, _NO_FRAME = np.empty((0, 3), np.int64), np.empty(0, np.float32)


@compiled
def _scan(num_rows: int, objectness: Array, wanted: Array, conf: Any) -> Array:
    """The wanted rows whose objectness passes or is not finite. An empty array passes all."""
    rows = np.empty(num_rows, np.int32)
    count = 0
    for row in range(num_rows):
        fails = len(objectness) > 0 and -np.inf < objectness[row] <= conf
        if not fails and (not len(wanted) or wanted[row]):
            rows[count] = row
            count += 1
    return rows[:count]


@compiled
def _may_pass(
    scores: Array,
    signed: Array,
    table: Array | None,
    start: int,
    step: int,
    shape: tuple[int, int],
    conf: Any,
) -> Array:
    """For scores stored a class at a time, where reading along a row would miss the cache.

    `signed` is the same memory as integers, so 16-bit floats need no conversion. Those order the
    positive floats. With the sign bit flipped, -inf and the negative NaNs come after all others.
    """
    (num_rows, num_classes), sign = shape, signed.dtype.type(np.iinfo(signed.dtype).min)
    highest, flipped = np.zeros(num_rows, signed.dtype), np.full(num_rows, sign, signed.dtype)
    for first in range(0, num_classes, _CLASSES_AT_ONCE):
        for row in range(num_rows):
            high, flip = highest[row], flipped[row]
            for number in range(_CLASSES_AT_ONCE):
                bits = signed[np.uint64(start + min(first + number, num_classes - 1) * step + row)]
                high, flip = max(high, bits), max(flip, signed.dtype.type(bits ^ sign))
            highest[row], flipped[row] = high, flip
    highs, lows = highest.view(scores.dtype), flipped.view(scores.dtype)
    flags = np.empty(num_rows, np.bool_)
    for row in range(num_rows):
        flipped[row] ^= sign
    for row in range(num_rows):
        flags[row] = (not read(highs, table, row) <= conf) | (not read(lows, table, row) > -np.inf)
    return flags


@inlined
def _from_grid(levels: Array, row: int, box: _Box) -> _Box:
    """cx, cy, w, h in pixels. `levels` has the fields of a `GridLevel` in each row."""
    level = len(levels) - 1
    while levels[level, 0] > row:
        level -= 1
    y, x = divmod(row - levels[level, 0], levels[level, 1])
    stride = np.float32(levels[level, 2])
    centre = (box[0] + np.float32(x)) * stride, (box[1] + np.float32(y)) * stride
    return centre[0], centre[1], np.exp(box[2]) * stride, np.exp(box[3]) * stride


@inlined
def _in_frame(frame: Array, box: _Box) -> _Box:
    """Corners as fractions of the area with this left, top, width and height."""
    left, top, width, height = frame[0], frame[1], frame[2], frame[3]
    x1, y1, x2, y2 = box
    return (x1 - left) / width, (y1 - top) / height, (x2 - left) / width, (y2 - top) / height


@compiled
def _select(
    keys: Array,
    row_boxes: Array,
    selection: Selection,
    allowed: Array,
    boxes: Array,
    centred: bool,
    levels: Array,
    frame: Array,
    objectness: Array,
    wanted: Array,
    image: int,
    signed: Array,
    scores: Array,
    table: Array | None,
    strides: tuple[int, ...],
) -> tuple[int, bool]:
    count, non_finite = 0, False
    if strides[1] == 1 and len(allowed) > 1 and not len(objectness):
        shape, start = (len(boxes), len(allowed)), image * strides[0]
        wanted = _may_pass(scores, signed, table, start, strides[2], shape, selection.conf)
        for row in range(len(boxes)):  # A broken box is flagged whatever its scores.
            wanted[row] |= not math.isfinite(
                boxes[row, 0] + boxes[row, 1] + boxes[row, 2] + boxes[row, 3]
            )
    for row in _scan(len(boxes), objectness, wanted, selection.conf):
        weight = objectness[row] if len(objectness) else ONE
        if not math.isfinite(weight):
            non_finite = True
        else:
            corners = boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]
            if len(levels):
                corners = _from_grid(levels, row, corners)
            if centred:
                x, y, width, height = corners
                corners = x - width * HALF, y - height * HALF, x + width * HALF, y + height * HALF
            if len(frame):
                corners = _in_frame(frame, corners)
            result = select_row(
                keys, count, row_boxes, selection, allowed,
                row, corners, weight, ONE,
                scores, table, image * strides[0] + row * strides[1], strides[2], LINEAR,
            )  # fmt: skip
            non_finite |= result == NON_FINITE
            count = max(count, result)
    return count, non_finite


@lru_cache(maxsize=16)
def _levels(coding: BoxCoding) -> Array:
    return np.array(coding.levels()[0], np.int64).reshape(-1, 3)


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
    batch, num_rows, num_classes = scores.shape
    box_array, stored = as_float32(boxes), as_stored(scores)
    signed = stored[0].view(np.int32 if stored[1] is None else np.int16)
    labels = None if class_ids is None else class_ids.numpy(force=True)
    weights = np.empty((batch, 0), np.float32) if objectness is None else as_float32(objectness)
    wanted = np.empty((batch, 0), bool)
    if labels is not None and class_mask is not None:
        wanted = np.isin(labels, np.flatnonzero(class_mask.numpy(force=True)))
    allowed = allowed_classes(class_mask if labels is None else None, num_classes)
    selection, centred = selection_of(settings), bool(settings.centred)
    levels, frames = _NO_LEVELS, None
    if coding is not None:
        levels = _levels(coding)
        areas = np.tile(WHOLE_INPUT, (batch, 1)) if content is None else as_float32(content)
        frames = areas * np.array((coding.width, coding.height) * 2, np.float32)

    def select(image: int, keys: Array, row_boxes: Array) -> tuple[int, bool]:
        return _select(
            keys, row_boxes, selection, allowed,
            box_array[image], centred, levels, _NO_FRAME if frames is None else frames[image],
            weights[image], wanted[image], image, signed, *stored,
        )  # fmt: skip

    return detect_batch(select, (batch, num_rows, num_classes), settings, labels, boxes.device)
