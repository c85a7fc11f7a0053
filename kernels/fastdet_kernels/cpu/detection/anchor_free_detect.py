"""Per-level boxes [B, 4 * bins, H, W] and logits [B, C, H, W] to padded detections.

Most cells cost one pass of comparisons over their logits, or one comparison of their objectness.
A cell's box is read only if its best score passes, so elsewhere it may hold anything. So may the
logits of a cell that fails on objectness.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fastdet_kernels.activations import SIGMOID
from fastdet_kernels.anchor_free_spec import AnchorFreeSpec
from fastdet_kernels.cpu.codegen.jit import (
    HALF,
    ONE,
    ZERO,
    Array,
    as_float32,
    compiled,
    read,
)
from fastdet_kernels.cpu.detection.addresses import (
    ADDRESS,
    CHANNEL_STEP,
    HEIGHT,
    IMAGE_STEP,
    WIDTH,
    X_STEP,
    Y_STEP,
    by_address,
    memory_at,
)
from fastdet_kernels.cpu.detection.batch import detect_batch
from fastdet_kernels.cpu.detection.candidates import (
    NON_FINITE,
    WHOLE_INPUT,
    Selection,
    allowed_classes,
    raw_floor,
    select_row,
    selection_of,
    sigmoid,
)
from fastdet_kernels.cpu.detection.comparison import LANES, any_outside
from fastdet_kernels.padded import PaddedDetections
from fastdet_kernels.settings import NmsSettings

_MINUS_INFINITY, _NAN = np.float32(-np.inf), np.float32(np.nan)


@compiled
def _scan(head: Array, table: Array | None, image: int, channels: int, floor: Any) -> Array:
    """The cells of a head that have a value above `floor`, or one that is not finite."""
    memory = memory_at(head[ADDRESS], image * head[IMAGE_STEP], table)
    height, width = head[HEIGHT], head[WIDTH]
    step, y_step, x_step = head[CHANNEL_STEP], head[Y_STEP], head[X_STEP]
    cells, count = np.empty(height * width, np.int32), 0
    if table is None and step == 1 and channels >= LANES:
        for y in range(height):
            for x in range(width):
                start = y * y_step + x * x_step
                last = start + channels - LANES  # It may overlap the vector before.
                passes = any_outside(memory, last, floor)
                while start < last:
                    passes |= any_outside(memory, start, floor)
                    start += LANES
                if passes:
                    cells[count] = y * width + x
                    count += 1
        return cells[:count]

    if x_step == 1 and y_step == width:  # One long line is vectorised better than many short ones.
        height, width = 1, height * width
    flags = np.empty(width, np.int32)
    for y in range(height):
        for x in range(width):
            flags[x] = 0
        for channel in range(channels):
            for x in range(width):
                raw = read(memory, table, y * y_step + channel * step + x * x_step)
                flags[x] |= (not raw <= floor) | (raw == _MINUS_INFINITY)
        for x in range(width):
            if flags[x]:
                cells[count] = y * width + x
                count += 1
    return cells[:count]


@compiled
def _cell_memory(heads: Array, head: int, table: Array | None, image: int, y: int, x: int) -> Any:
    offset = image * heads[head, IMAGE_STEP] + y * heads[head, Y_STEP] + x * heads[head, X_STEP]
    return memory_at(heads[head, ADDRESS], offset, table)


@compiled
def _highest(memory: Any, table: Array | None, start: Any, step: int, count: int) -> Any:
    """The highest of `count` values, or NaN if one of them is not finite."""
    highest, spoiled = _MINUS_INFINITY, False
    for index in range(count):
        raw = read(memory, table, start + index * step)
        highest = raw if raw > highest else highest
        spoiled |= ZERO * raw != ZERO
    return _NAN if spoiled else highest


@compiled
def _box_value(memory: Any, table: Array | None, step: int, bins: int, side: int) -> Any:
    """One of a box's four values, in cells. NaN if one of its bins is not finite."""
    start = side * bins * step
    peak = _highest(memory, table, start, step, bins)
    if bins == 1:
        return peak
    total = weighted = ZERO
    for index in range(bins):
        weight = np.exp(read(memory, table, start + index * step) - peak)
        total += weight
        weighted += weight * np.float32(index)
    return weighted / total


@compiled
def _edges(first: Any, second: Any, cell: int, yolox: bool) -> tuple[Any, Any]:
    """A box's two edges along one axis, in cells, from its two values for that axis."""
    if yolox:
        centre, half = np.float32(cell) + first, np.exp(second) * HALF
        return centre - half, centre + half
    centre = np.float32(cell) + HALF
    return centre - first, centre + second


@compiled
def _select(
    keys: Array,
    row_boxes: Array,
    selection: Selection,
    allowed: Array,
    content: Array,
    image: int,
    heads: Array,
    table: Array | None,
    strides: Array,
    input_size: tuple[int, int],
    bins: int,
    yolox: bool,
) -> tuple[int, bool]:
    """`heads` has the layouts of all levels' boxes, then of their logits, then any objectness."""
    levels, floor = len(strides), raw_floor(selection.conf, SIGMOID)
    has_objectness = len(heads) > 2 * levels
    scanned_channels = 1 if has_objectness else len(allowed)
    input_height, input_width = np.float32(input_size[0]), np.float32(input_size[1])
    left, width = content[0] * input_width, content[2] * input_width
    top, height = content[1] * input_height, content[3] * input_height
    count, non_finite, first_row, values = 0, False, 0, np.empty(4, np.float32)
    for level in range(levels):
        scanned, stride = len(heads) - levels + level, strides[level]
        box_step, step = heads[level, CHANNEL_STEP], heads[levels + level, CHANNEL_STEP]
        for cell in _scan(heads[scanned], table, image, scanned_channels, floor):
            y = cell // heads[level, WIDTH]
            x = cell - y * heads[level, WIDTH]
            objectness = ONE
            if has_objectness:
                raw = read(_cell_memory(heads, scanned, table, image, y, x), table, 0)
                objectness = sigmoid(raw)
                non_finite |= not math.isfinite(raw)
                if not (math.isfinite(raw) and objectness > selection.conf):
                    continue
            logits = _cell_memory(heads, levels + level, table, image, y, x)
            best = _highest(logits, table, np.int64(0), step, len(allowed))
            non_finite |= math.isnan(best)
            if not objectness * sigmoid(best) > selection.conf:
                continue
            box = _cell_memory(heads, level, table, image, y, x)
            for side in range(4):
                values[side] = _box_value(box, table, box_step, bins, side)
            x1, x2 = _edges(values[0], values[2], x, yolox)
            y1, y2 = _edges(values[1], values[3], y, yolox)
            corners = (
                (x1 * stride - left) / width, (y1 * stride - top) / height,
                (x2 * stride - left) / width, (y2 * stride - top) / height,
            )  # fmt: skip
            result = select_row(
                keys, count, row_boxes, selection, allowed, first_row + cell, corners,
                objectness, ONE, logits, table, 0, step, SIGMOID,
            )  # fmt: skip
            non_finite |= result == NON_FINITE
            count = max(count, result)
        first_row += heads[level, HEIGHT] * heads[level, WIDTH]
    return count, non_finite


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
    held, heads, table = by_address([*boxes, *logits, *objectness])
    contents = None if content is None else as_float32(content)
    selection, allowed = selection_of(settings), allowed_classes(class_mask, spec.num_classes)
    coding = np.array(spec.strides, np.float32), input_size, spec.bins, spec.coding == "yolox"

    def select(image: int, keys: Array, row_boxes: Array) -> tuple[int, bool]:
        area = WHOLE_INPUT if contents is None else contents[image]
        return _select(keys, row_boxes, selection, allowed, area, image, heads, table, *coding)

    num_rows = sum(row[HEIGHT] * row[WIDTH] for row in heads[: len(boxes)].tolist())
    shape = held[0].shape[0], num_rows, spec.num_classes
    return detect_batch(select, shape, settings, None, boxes[0].device)
