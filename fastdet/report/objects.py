"""One box for each object, where a model gave it boxes of several classes."""

from operator import itemgetter

from fastdet.plain_data import Detection

# A pickup's boxes as a car and as a truck overlap by 0.6 or more. Two objects' seldom do.
_SAME_OBJECT_IOU = 0.55


def one_box_each(detections: list[Detection]) -> list[Detection]:
    """Best first, without the boxes that lie on a better one of another class."""
    ranked = sorted(detections, key=itemgetter("score"), reverse=True)
    return [
        found
        for place, found in enumerate(ranked)
        if not any(
            x["name"] != found["name"] and _iou(x["box"], found["box"]) >= _SAME_OBJECT_IOU
            for x in ranked[:place]
        )
    ]


def _iou(a: list[float], b: list[float]) -> float:
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    if width <= 0 or height <= 0:
        return 0.0
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return width * height / (areas - width * height)
