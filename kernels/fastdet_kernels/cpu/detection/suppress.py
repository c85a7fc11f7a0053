"""Exact greedy NMS over one image's sorted keys, in memory proportional to their number."""

from typing import Any

import numpy as np

from fastdet_kernels.cpu.codegen.jit import Array, compiled
from fastdet_kernels.cpu.detection.buckets import fill_buckets, number_classes
from fastdet_kernels.cpu.detection.keys import INDEX_BITS
from fastdet_kernels.cpu.detection.overlap import Measure, shared_length, suppressed

NO_CLASS_IDS = np.empty(0, np.int64)


@compiled
def row_and_class(key: int, num_classes: int) -> tuple[Any, Any]:
    index = key & INDEX_BITS
    if num_classes == 1:
        return index, 0
    row = np.int64(np.uint32(index) // np.uint32(num_classes))  # 32-bit division is faster.
    return row, index - row * num_classes


@compiled
def _greedy(
    keys: Array, boxes: Array, groups: Array, num_groups: int, max_det: int, measure: Measure
) -> int:
    # Under a negative limit boxes that don't touch suppress each other: use a single bucket.
    buckets, grids, starts = fill_buckets(
        boxes, groups, num_groups, max_det if measure.limit >= 0 else 0
    )
    stops = starts.copy()
    kept = np.empty((4, len(boxes)), np.float32)
    # Per bucket, the bounds of its kept boxes; at a grid row's first bucket, the row's too.
    low, high = (
        np.full((len(starts), 3), np.float32(np.inf)),
        np.full((len(starts), 3), np.float32(-np.inf)),
    )
    extent = measure.extent
    count = 0
    for i in range(len(boxes)):
        box = x1, y1, x2, y2 = boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3]
        own = buckets[i]
        if suppressed(box, kept, starts[own], stops[own], measure):
            continue
        first, side = grids[groups[i], 0], grids[groups[i], 1]
        if side > 1:
            hit = False
            for row in range(first, first + side * side, side):
                if not shared_length(y1, y2, low[row, 2], high[row, 2], extent):
                    continue
                for other in range(row, row + side):
                    if (
                        shared_length(x1, x2, low[other, 0], high[other, 0], extent)
                        and shared_length(y1, y2, low[other, 1], high[other, 1], extent)
                        and other != own
                    ):
                        hit = suppressed(box, kept, starts[other], stops[other], measure)
                        if hit:
                            break
                if hit:
                    break
            if hit:
                continue
            row = own - (own - first) % side
            low[own, 0], high[own, 0] = min(low[own, 0], x1), max(high[own, 0], x2)
            low[own, 1], high[own, 1] = min(low[own, 1], y1), max(high[own, 1], y2)
            low[row, 2], high[row, 2] = min(low[row, 2], y1), max(high[row, 2], y2)
        for corner in range(4):
            kept[corner, stops[own]] = box[corner]
        stops[own] += 1
        keys[count] = keys[i]
        count += 1
        if count == max_det:
            break
    return count


@compiled
def suppress(
    keys: Array,
    row_boxes: Array,
    row_class_ids: Array,
    num_classes: int,
    max_det: int,
    top_k: int,
    agnostic: bool,
    measure: Measure,
) -> int:
    """Move the survivors' keys to the front and count them.

    `row_class_ids` replace the keys' own classes unless they are NO_CLASS_IDS. A `top_k` of 0
    means all.
    """
    if len(row_class_ids):
        class_ids = np.empty(len(keys), np.int64)
        for i, key in enumerate(keys):
            class_ids[i] = row_class_ids[key & INDEX_BITS]
        groups, num_groups = number_classes(class_ids)
    else:
        groups, num_groups = np.empty(len(keys), np.int32), num_classes
    boxes = np.empty((len(keys), 4), np.float32)
    seen = np.zeros(num_groups, np.int32)
    count = 0
    for i in range(len(keys)):
        row, class_id = row_and_class(keys[i], num_classes)
        group = groups[i] if len(row_class_ids) else class_id
        seen[group] += 1
        if not top_k or seen[group] <= top_k:
            keys[count], groups[count] = keys[i], 0 if agnostic else group
            for corner in range(4):
                boxes[count, corner] = row_boxes[row, corner]
            count += 1
    return _greedy(keys, boxes[:count], groups[:count], num_groups, max_det, measure)
