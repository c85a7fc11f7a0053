"""Per-level locations [B, A * 4, H, W] and logits [B, A * C, H, W] to padded detections.

A class scores at most its sigmoid against the background. So most rows cost one pass of
comparisons over their logits, with no exponential and no box.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fastdet_kernels.activations import SIGMOID, SOFTMAX_WITH_BACKGROUND
from fastdet_kernels.cpu.codegen.jit import (
    ONE,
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
    Selection,
    allowed_classes,
    raw_floor,
    select_row,
    selection_of,
)
from fastdet_kernels.cpu.detection.comparison import LANES, any_outside
from fastdet_kernels.cpu.detection.ssd_math import Coding, decode_corners
from fastdet_kernels.padded import PaddedDetections
from fastdet_kernels.settings import NmsSettings
from fastdet_kernels.ssd_spec import SsdSpec

_MINUS_INFINITY, _ROUNDING = np.float32(-np.inf), np.float32(2**-22)


@compiled
def _scan(
    memory: Array,
    table: Array | None,
    strides: tuple[int, ...],
    image: int,
    grid: tuple[int, int, int],
    num_scores: int,
    floor: Any,
) -> Array:
    """The y, x and prior of each row with a logit that is not finite, or is `floor` ahead."""
    height, width, per_cell = grid
    rows = np.empty((height * width * per_cell, 3), np.int32)
    count = 0
    for y in range(height):
        for x in range(width):
            for prior in range(per_cell):
                start = row_start(strides, image, prior * num_scores, y, x)
                limit = read(memory, table, start) + floor
                limit -= abs(limit) * _ROUNDING  # NaN if the background is NaN or +inf.
                passes = False
                if table is None and strides[1] == 1 and num_scores > LANES:
                    last = start + num_scores - LANES  # It may overlap the step before.
                    passes = any_outside(memory, last, limit)
                    while start + 1 < last:
                        passes |= any_outside(memory, start + 1, limit)
                        start += LANES
                else:
                    for column in range(1, num_scores):
                        raw = read(memory, table, start + column * strides[1])
                        passes |= (not raw <= limit) | (raw == _MINUS_INFINITY)
                if passes:
                    rows[count, 0], rows[count, 1], rows[count, 2] = y, x, prior
                    count += 1
    return rows[:count]


@compiled
def _select(
    keys: Array,
    count: int,
    boxes: Array,
    selection: Selection,
    allowed: Array,
    priors: Array,
    coding: Coding,
    image: int,
    first_row: int,
    grid: tuple[int, int, int],
    locations: Array,
    location_table: Array | None,
    location_strides: tuple[int, ...],
    logits: Array,
    table: Array | None,
    strides: tuple[int, ...],
) -> tuple[int, bool]:
    num_scores = len(allowed) + 1
    rows = _scan(
        logits, table, strides, image, grid, num_scores, raw_floor(selection.conf, SIGMOID)
    )
    non_finite = False
    for index in range(len(rows)):
        y, x, prior = rows[index, 0], rows[index, 1], rows[index, 2]
        row = first_row + (y * grid[1] + x) * grid[2] + prior
        corners, finite = decode_corners(
            locations, location_table, row_start(location_strides, image, prior * 4, y, x),
            location_strides[1], priors, row, coding,
        )  # fmt: skip
        start = row_start(strides, image, prior * num_scores, y, x)
        result = NON_FINITE
        if finite and math.isfinite(read(logits, table, start)):
            result = select_row(
                keys, count, boxes, selection, allowed, row, corners, ONE, ONE,
                logits, table, start + strides[1], strides[1], SOFTMAX_WITH_BACKGROUND,
            )  # fmt: skip
        non_finite |= result == NON_FINITE
        count = max(count, result)
    return count, non_finite


def ssd_detect(
    locations: Sequence[Tensor],
    logits: Sequence[Tensor],
    spec: SsdSpec,
    settings: NmsSettings,
    class_mask: Tensor | None,
) -> PaddedDetections:
    levels, num_rows = [], 0
    for location, logit in zip(locations, logits, strict=True):
        batch, channels, height, width = location.shape
        grid = height, width, channels // 4
        levels.append((num_rows, grid, *as_stored(location), *as_stored(logit)))
        num_rows += math.prod(grid)
    num_classes = logits[0].shape[1] * 4 // locations[0].shape[1] - 1
    allowed = allowed_classes(class_mask, num_classes)
    selection, priors, coding = selection_of(settings), as_float32(spec.priors), spec.coding

    def select(image: int, keys: Array, boxes: Array) -> tuple[int, bool]:
        count, non_finite = 0, False
        for level in levels:
            count, dropped = _select(
                keys, count, boxes, selection, allowed, priors, coding, image, *level
            )
            non_finite |= dropped
        return count, non_finite

    return detect_batch(select, (batch, num_rows, num_classes), settings, None, spec.priors.device)
