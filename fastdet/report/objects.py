"""One box for each object, where a model gave it boxes of several classes."""

from operator import itemgetter

from fastdet.plain_data import Detection
from fastdet.report.geometry import iou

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
