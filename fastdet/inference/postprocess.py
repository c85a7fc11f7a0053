"""Padded detections, in fractions of each image, to `Detections` in its pixels."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch

from fastdet import ops
from fastdet.detections import Detections
from fastdet.options import DetectOptions
from fastdet_kernels.errors import FastdetError
from fastdet_kernels.padded import HostDetections


def check_class_ids(padded: HostDetections, names: tuple[str, ...]) -> None:
    used = padded.class_ids[np.arange(padded.class_ids.shape[1]) < padded.counts[:, None]]
    if len(unnamed := used[(used < 0) | (used >= len(names))]):
        raise FastdetError(
            f"names: the model found class {unnamed[0]}, and there are {len(names)} names. "
            "List all of its classes"
        )


def by_class_conf(
    padded: HostDetections, options: DetectOptions, diou_exponent: float | None
) -> HostDetections:
    """Empty the boxes below their class's threshold, and those that agnostic NMS then drops."""
    kept = padded.scores > np.array(options.class_conf, np.float32)[padded.class_ids]
    if options.agnostic:
        settings = ops.NmsSettings(
            max_det=kept.shape[1], conf=0.0, iou=options.iou, diou_exponent=diou_exponent
        )
        boxes, scores = map(torch.from_numpy, (padded.boxes, padded.scores * kept))
        rows = ops.padded_nms(boxes, scores, settings).rows.numpy()
        kept = np.stack([np.isin(np.arange(kept.shape[1]), own) for own in rows])
    return padded._replace(boxes=padded.boxes * kept[..., None])


def in_pixels(
    padded: HostDetections, sizes: Sequence[tuple[int, int]], names: tuple[str, ...]
) -> tuple[list[Detections] | None, list[int]]:
    """Each image's visible boxes, or None after NaN or infinity; and the slots that each used."""
    batch = len(sizes)  # Any further images only padded the batch.
    counts = padded.counts[:batch].tolist()
    if padded.non_finite[:batch].any():
        return None, counts
    class_ids, boxes, scores = (field[:batch, : max(counts)] for field in padded[:3])
    scale = np.array([(width, height) * 2 for height, width in sizes], np.float32)
    boxes = boxes.clip(0, 1) * scale[:, None]
    # An unused slot holds an empty box, so this drops those too.
    visible = (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1])
    boxes, scores, class_ids = boxes[visible], scores[visible], class_ids[visible]
    spans = pairwise([0, *visible.sum(1).cumsum().tolist()])
    return [
        Detections(boxes[start:end], scores[start:end], class_ids[start:end], names, size)
        for (start, end), size in zip(spans, sizes, strict=True)
    ], counts
