"""Darknet's lists of candidate boxes, and the NMS that zeroes their scores in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fastdet import ops

Prediction = tuple[str, Any, tuple[float, ...]]
"""A class's name, its confidence, and the box as cx, cy, w, h."""


class BOX(NamedTuple):
    x: float
    y: float
    w: float
    h: float


class DETECTION(NamedTuple):
    bbox: BOX
    classes: int
    best_class_idx: int
    prob: memoryview
    objectness: float


@dataclass
class Candidates:
    """One image's rows of cx, cy, w, h, objectness and scores. Indexing gives a `DETECTION`."""

    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> DETECTION:
        (*box, objectness), scores = self.rows[index, :5].tolist(), self.rows[index, 5:]
        best = int(scores.argmax()) if scores.any() else -1
        return DETECTION(BOX(*box), len(scores), best, scores.data, objectness)


class DETNUMPAIR(NamedTuple):
    num: int
    dets: Candidates


def _dropped(rows: np.ndarray, scores: np.ndarray, groups: np.ndarray, iou: float) -> np.ndarray:
    """Which rows overlap a better survivor of their group."""
    centres, halves = rows[:, :2], rows[:, 2:4] / 2
    given = np.hstack([centres - halves, centres + halves]), scores, groups
    boxes, ranks, kinds = map(torch.from_numpy, given)
    dropped = np.ones(len(rows), bool)
    dropped[ops.batched_nms(boxes, ranks, kinds, float(np.float32(iou))).numpy()] = False
    return dropped


def do_nms_sort(dets: Candidates, total: int, classes: int, thresh: float) -> None:
    """NMS within each class, by score."""
    scores = dets.rows[:total, 5 : 5 + classes]
    numbers, class_ids = scores.nonzero()
    dropped = _dropped(dets.rows[numbers, :4], scores[numbers, class_ids], class_ids, thresh)
    scores[numbers[dropped], class_ids[dropped]] = 0


def do_nms_obj(dets: Candidates, total: int, classes: int, thresh: float) -> None:
    """NMS across classes, by objectness, in whose order it leaves the rows."""
    rows = dets.rows[:total]
    rows[:] = rows[np.argsort(-rows[:, 4], kind="stable")]
    rows[_dropped(rows, rows[:, 4], np.zeros(len(rows), np.int64), thresh), 4 : 5 + classes] = 0


def remove_negatives(
    detections: Candidates, class_names: Sequence[str], num: int
) -> list[Prediction]:
    """A prediction for each score that is not 0. Its confidence is a float from 0 to 1."""
    rows = detections.rows[:num, : 5 + len(class_names)]
    numbers, class_ids = rows[:, 5:].nonzero()
    names, boxes = [class_names[x] for x in class_ids.tolist()], rows[numbers, :4].tolist()
    return list(zip(names, rows[numbers, 5 + class_ids].tolist(), map(tuple, boxes), strict=True))


def remove_negatives_faster(
    detections: Candidates, class_names: Sequence[str], num: int
) -> list[Prediction]:
    """As `remove_negatives`, with only the best class of each box."""
    rows = detections.rows[:num].copy()
    scores = rows[:, 5:]
    scores[np.arange(scores.shape[1]) != scores.argmax(1)[:, None]] = 0
    return remove_negatives(Candidates(rows), class_names, num)
