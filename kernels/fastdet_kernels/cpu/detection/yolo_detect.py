"""Raw heads [B, A * fields, H, W] to padded detections, with no dense tensor in between.

Most rows cost one read and one comparison, of their raw objectness.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fastdet_kernels.activations import LINEAR, SIGMOID
from fastdet_kernels.cpu.codegen.jit import (
    HALF,
    Array,
    as_float32,
    as_stored,
    compiled,
    read,
    row_start,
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
)
from fastdet_kernels.cpu.detection.yolo_math import (
    HeadConstants,
    decode_box,
    head_constants,
    squash,
)
from fastdet_kernels.padded import PaddedDetections
from fastdet_kernels.settings import NmsSettings
from fastdet_kernels.yolo_grid import yolo_grids
from fastdet_kernels.yolo_spec import YoloSpec


@compiled
def _scan(
    memory: Array,
    table: Array | None,
    strides: tuple[int, ...],
    image: int,
    head: HeadConstants,
    num_anchors: int,
    floor: Any,
) -> Array:
    """The y, x and anchor of each row whose objectness is above `floor` or not finite."""
    rows = np.empty((head.height * head.width * num_anchors, 3), np.int32)
    count = 0
    for y in range(head.height):
        for anchor in range(num_anchors):
            line = row_start(strides, image, anchor * head.fields + head.box_fields, y, 0)
            for x in range(head.width):
                raw = read(memory, table, line + x * strides[3])
                if not -np.inf < raw <= floor:
                    rows[count, 0], rows[count, 1], rows[count, 2] = y, x, anchor
                    count += 1
    return rows[:count]


@compiled
def _select(
    keys: Array,
    count: int,
    boxes: Array,
    selection: Selection,
    allowed: Array,
    content: Array,
    image: int,
    memory: Array,
    table: Array | None,
    strides: tuple[int, ...],
    head: HeadConstants,
    anchors: Array,
) -> tuple[int, bool]:
    stride = strides[1]
    floor = raw_floor(selection.conf, LINEAR if head.activated else SIGMOID)
    rows = _scan(memory, table, strides, image, head, len(anchors), floor)
    non_finite = False
    for index in range(len(rows)):
        y, x, anchor = rows[index, 0], rows[index, 1], rows[index, 2]
        start = row_start(strides, image, anchor * head.fields, y, x)
        raw = read(memory, table, start + head.box_fields * stride)
        if not math.isfinite(raw):
            non_finite = True
            continue
        objectness = squash(raw, head)
        if objectness <= selection.conf:
            continue
        box, certainty, finite = decode_box(
            memory, table, start, stride, head, (anchors[anchor, 0], anchors[anchor, 1]), y, x
        )
        cx, half_width = (box[0] - content[0]) / content[2], box[2] / content[2] * HALF
        cy, half_height = (box[1] - content[1]) / content[3], box[3] / content[3] * HALF
        result = NON_FINITE
        if finite:
            result = select_row(
                keys, count, boxes, selection, allowed,
                head.first_row + (y * head.width + x) * len(anchors) + anchor,
                (cx - half_width, cy - half_height, cx + half_width, cy + half_height),
                objectness, certainty,
                memory, table, start + (head.box_fields + 1) * stride, stride, head.activation,
            )  # fmt: skip
        non_finite |= result == NON_FINITE
        count = max(count, result)
    return count, non_finite


def yolo_detect(
    heads: Sequence[Tensor],
    spec: YoloSpec,
    input_size: tuple[int, int],
    settings: NmsSettings,
    content: Tensor | None,
    class_mask: Tensor | None,
) -> PaddedDetections:
    grids, num_rows = yolo_grids(heads, spec, input_size)
    levels = [
        (*as_stored(head), *head_constants(grid, spec.format, spec.fields))
        for head, grid in zip(heads, grids, strict=True)
    ]
    contents = None if content is None else as_float32(content)
    selection, allowed = selection_of(settings), allowed_classes(class_mask, spec.num_classes)

    def select(image: int, keys: Array, boxes: Array) -> tuple[int, bool]:
        count, non_finite = 0, False
        area = WHOLE_INPUT if contents is None else contents[image]
        for level in levels:
            count, dropped = _select(keys, count, boxes, selection, allowed, area, image, *level)
            non_finite |= dropped
        return count, non_finite

    shape = heads[0].shape[0], num_rows, spec.num_classes
    return detect_batch(select, shape, settings, None, heads[0].device)
