"""One box for each object, where a model gave it boxes of several classes."""

from collections.abc import Sequence
from operator import itemgetter

from fastdet.plain_data import Detection

# A pickup's boxes as a car and as a truck overlap by 0.6 or more. Two objects' seldom do.
_SAME_OBJECT_IOU = 0.55
_score_of = itemgetter("score")


def one_box_each(detections: list[Detection]) -> list[Detection]:
    """Best first, without the boxes that lie on a better one of another class."""
    if len(detections) < 2:
        return detections
    ranked, kept = sorted(detections, key=_score_of, reverse=True), []
    for found in ranked:
        box, name = found["box"], found["name"]
        for better in ranked:
            if better is found:
                kept.append(found)
                break
            if better["name"] != name and iou(better["box"], box) >= _SAME_OBJECT_IOU:
                break
    return kept


def iou(a: Sequence[float], b: Sequence[float]) -> float:
    ax1, ay1, ax2, ay2 = a
    bx1, by1, bx2, by2 = b
    if bx1 >= ax2 or ax1 >= bx2 or by1 >= ay2 or ay1 >= by2:
        return 0.0
    # This runs for every box of every record, and `min` and `max` would take three times as long.
    width = (ax2 if ax2 < bx2 else bx2) - (ax1 if ax1 > bx1 else bx1)
    shared = width * ((ay2 if ay2 < by2 else by2) - (ay1 if ay1 > by1 else by1))
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared
    return shared / union if union > 0 else 0.0
