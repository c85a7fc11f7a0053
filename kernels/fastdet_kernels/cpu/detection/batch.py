"""Select, order and suppress a batch one image at a time, into padded output."""

import time
from collections.abc import Callable

import numpy as np
import torch

from fastdet_kernels.cpu.codegen.jit import Array, compiled
from fastdet_kernels.cpu.detection.keys import key_score
from fastdet_kernels.cpu.detection.overlap import measure_of
from fastdet_kernels.cpu.detection.suppress import NO_CLASS_IDS, row_and_class, suppress
from fastdet_kernels.cpu.threads import in_parallel
from fastdet_kernels.padded import PaddedDetections
from fastdet_kernels.settings import NmsSettings

Select = Callable[[int, Array, Array], tuple[int, bool]]
"""Fills (image, keys, boxes). Returns the candidates found, and whether a row was non-finite."""

_SECONDS_FOR_A_THREAD = 50e-6  # Of one image. With less, threads only queue for Python's lock.


@compiled
def _write(
    keys: Array,
    row_boxes: Array,
    row_class_ids: Array,
    num_classes: int,
    image: int,
    boxes: Array,
    scores: Array,
    class_ids: Array,
    rows: Array,
) -> None:
    for slot, key in enumerate(keys):
        row, class_id = row_and_class(key, num_classes)
        for corner in range(4):
            boxes[image, slot, corner] = row_boxes[row, corner]
        scores[image, slot] = key_score(key)
        class_ids[image, slot] = row_class_ids[row] if len(row_class_ids) else class_id
        rows[image, slot] = row
    for slot in range(len(keys), rows.shape[1]):
        class_ids[image, slot] = rows[image, slot] = -1


def _shared_out(detect: Callable[[range], None], batch: int) -> None:
    """The first image shows whether the rest is worth waking other threads for."""
    started = time.perf_counter()
    detect(range(min(batch, 1)))
    if batch > 1:
        each = time.perf_counter() - started
        threads = min(torch.get_num_threads(), 1 + int(each / _SECONDS_FOR_A_THREAD))
        shares = [range(1 + first, batch, threads) for first in range(min(threads, batch - 1))]
        in_parallel(detect, shares, threads)


def detect_batch(
    select: Select,
    shape: tuple[int, int, int],
    settings: NmsSettings,
    class_ids: Array | None,
    device: torch.device,
) -> PaddedDetections:
    """Run `select` and NMS on a batch whose scores have `shape`: images, rows, classes."""
    batch, num_rows, num_classes = shape
    slots = batch, settings.max_det
    fields = (
        *(np.zeros((*slots, 4), np.float32), np.zeros(slots, np.float32)),
        *(np.empty(slots, np.int64), np.empty(slots, np.int64)),
    )
    counts = np.empty(batch, np.int32)
    non_finite, overflowed = np.empty(batch, bool), np.empty(batch, bool)
    rules = settings.top_k_per_class or 0, bool(settings.agnostic), measure_of(settings)

    def detect(images: range) -> None:
        keys = np.empty(settings.capacity(num_rows, num_classes), np.int64)
        boxes = np.empty((num_rows, 4), np.float32)
        for image in images:
            found, non_finite[image] = select(image, keys, boxes)
            overflowed[image] = found > len(keys)
            ordered = keys[: 0 if found > len(keys) else found]
            ordered.sort()  # NumPy's SIMD sort is many times faster than Numba's.
            labels = NO_CLASS_IDS if class_ids is None else class_ids[image]
            counts[image] = kept = suppress(
                ordered, boxes, labels, num_classes, settings.max_det, *rules
            )
            _write(ordered[:kept], boxes, labels, num_classes, image, *fields)

    _shared_out(detect, batch)
    tensors = map(torch.from_numpy, (*fields, counts, non_finite, overflowed))
    return PaddedDetections(*(tensors if device.type == "cpu" else (t.to(device) for t in tensors)))
