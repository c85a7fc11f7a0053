"""One image's boxes [N, 4] and scores [N] to the indices of the survivors.

This skips the padded output, whose set-up costs more than NMS on a few hundred boxes.
"""

import math

import numpy as np
import torch
from torch import Tensor

from fastdet_kernels.cpu.codegen.jit import ZERO, Array, as_float32, compiled
from fastdet_kernels.cpu.detection.keys import INDEX_BITS, make_key
from fastdet_kernels.cpu.detection.overlap import Measure
from fastdet_kernels.cpu.detection.suppress import NO_CLASS_IDS, suppress


@compiled
def _finite_keys(boxes: Array, scores: Array) -> Array:
    keys = np.empty(len(scores), np.int64)
    count = 0
    for row, score in enumerate(scores):
        finite = math.isfinite(score)
        for corner in range(4):
            finite &= math.isfinite(boxes[row, corner])
        keys[count] = make_key(score, row)
        count += finite
    return keys[:count]


@compiled
def _survivors(keys: Array, boxes: Array, class_ids: Array, iou: float) -> Array:
    measure = Measure(np.float32(iou), ZERO, ZERO)
    # Typed values, since Numba would compile `suppress` again for literals.
    one, zero = np.int64(1), np.int64(0)
    count = suppress(keys, boxes, class_ids, one, len(keys), zero, np.bool_(False), measure)  # type: ignore[arg-type]
    rows = np.empty(count, np.int64)
    for slot in range(count):
        rows[slot] = keys[slot] & INDEX_BITS
    return rows


def nms(boxes: Tensor, scores: Tensor, class_ids: Tensor | None, iou: float) -> Tensor:
    box_array = as_float32(boxes)
    keys = _finite_keys(box_array, as_float32(scores))
    keys.sort()
    labels = NO_CLASS_IDS if class_ids is None else class_ids.numpy(force=True)
    rows = torch.from_numpy(_survivors(keys, box_array, labels, iou))
    return rows if boxes.is_cpu else rows.to(boxes.device)
