"""The selection that every fused op shares: one row in, its candidate keys out."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fastdet_kernels.activations import SIGMOID, SOFTMAX, SOFTMAX_WITH_BACKGROUND
from fastdet_kernels.cpu.codegen.jit import ONE, ZERO, Array, compiled, inlined, read
from fastdet_kernels.cpu.detection.keys import make_key
from fastdet_kernels.settings import NmsSettings

NON_FINITE = -1
WHOLE_INPUT = np.array([0, 0, 1, 1], np.float32)
"""The `content` of an image that fills the input."""
_MARGIN = np.float32(0.001)
_INFINITY, _SMALLEST_NORMAL = np.float32(np.inf), np.finfo(np.float32).tiny


class Selection(NamedTuple):
    conf: np.float32
    lowest: np.float32
    highest_x: np.float32
    highest_y: np.float32
    best_class_only: bool
    by_objectness: bool


def selection_of(settings: NmsSettings) -> Selection:
    lowest, highest_x, highest_y = map(np.float32, settings.clip_bounds)
    return Selection(
        np.float32(settings.conf), lowest, highest_x, highest_y,
        settings.best_class_only, bool(settings.rank_by_objectness),
    )  # fmt: skip


def allowed_classes(class_mask: Tensor | None, num_classes: int) -> Array:
    return np.ones(num_classes, bool) if class_mask is None else class_mask.numpy(force=True)


@compiled
def sigmoid(raw: Any) -> Any:
    return ONE / (ONE + np.exp(-raw))


@compiled
def raw_floor(needed: Any, activation: int) -> Any:
    """A raw value safely below any whose probability exceeds `needed`."""
    slack = (ONE - _MARGIN) * needed
    if activation >= SOFTMAX or not slack > _SMALLEST_NORMAL:
        return -_INFINITY
    if activation == SIGMOID:
        slack = min(slack, ONE - _MARGIN)
        return np.log(slack / (ONE - slack))
    return slack


@compiled
def _probability(raw: Any, peak: Any, total: Any, activation: int) -> Any:
    if activation == SIGMOID:
        return sigmoid(raw)
    return np.exp(raw - peak) / total if activation >= SOFTMAX else raw


@inlined
def select_row(
    keys: Array,
    count: int,
    boxes: Array,
    selection: Selection,
    allowed: Array,
    row: int,
    corners: tuple[Any, Any, Any, Any],
    objectness: Any,
    certainty: Any,
    memory: Array,
    table: Array | None,
    start: int,
    stride: int,
    activation: int,
) -> int:
    """Append the row's candidates. Returns their new count, or NON_FINITE for a dropped row.

    The row's raw class values are in `memory`, from `start`.
    """
    x1, y1, x2, y2 = corners
    num_classes = len(allowed)
    floor = -_INFINITY
    if objectness > ZERO and not selection.by_objectness:
        floor = raw_floor(selection.conf / objectness, activation)
    # Zero times a finite number is zero; times anything else it is NaN.
    spoiled = ZERO * x1 + ZERO * y1 + ZERO * x2 + ZERO * y2 != ZERO
    # This loop is vectorised, and is all that most rows need.
    first, last = np.int32(num_classes), np.int32(-1)
    for class_id in range(num_classes):
        raw = read(memory, table, start + class_id * stride)
        spoiled |= ZERO * raw != ZERO
        first = min(first, np.int32(class_id if raw > floor else num_classes))
        last = max(last, np.int32(class_id if raw > floor else -1))
    if spoiled:
        return NON_FINITE
    if first > last:
        return count

    boxes[row, 0] = min(max(x1, selection.lowest), selection.highest_x)
    boxes[row, 1] = min(max(y1, selection.lowest), selection.highest_y)
    boxes[row, 2] = min(max(x2, selection.lowest), selection.highest_x)
    boxes[row, 3] = min(max(y2, selection.lowest), selection.highest_y)

    peak, total = -_INFINITY, ZERO
    if selection.best_class_only or activation >= SOFTMAX:
        best_class = first
        for class_id in range(first, last + 1):
            raw = read(memory, table, start + class_id * stride)
            if raw > peak:
                peak, best_class = raw, np.int32(class_id)
        if selection.best_class_only:
            first = last = best_class
    if activation == SOFTMAX_WITH_BACKGROUND:
        background = read(memory, table, start - stride)
        peak = max(peak, background)
        total = np.exp(background - peak)
    if activation >= SOFTMAX:
        for class_id in range(num_classes):
            total += np.exp(read(memory, table, start + class_id * stride) - peak)
        # Most classes then skip a second exponential. The margins cover the rounding.
        if not selection.by_objectness:
            floor = peak + np.log(selection.conf * total) - abs(peak) * _MARGIN - _MARGIN
    for class_id in range(first, last + 1):
        raw = read(memory, table, start + class_id * stride)
        if raw > floor and allowed[class_id]:
            score = objectness
            if not selection.by_objectness:
                score *= _probability(raw, peak, total, activation) * certainty
            if score > selection.conf:
                if count < len(keys):
                    keys[count] = make_key(score, row * num_classes + class_id)
                count += 1
    return count
