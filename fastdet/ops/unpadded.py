"""For callers whose results have no fixed length: more slots, until every detection has one."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

from torch import Tensor

from fastdet.ops.suppression import padded_nms
from fastdet.ops.tracing import refuse_export
from fastdet_kernels.padded import PaddedDetections
from fastdet_kernels.settings import MAX_SCORES, NmsSettings

_Result = TypeVar("_Result")

FIRST_SLOTS = 1024
_GROWTH = 8
# Making one costs a tenth of a small call.
cached_settings = lru_cache(maxsize=32, typed=True)(NmsSettings)


def first_slots(most: int) -> int:
    return min(FIRST_SLOTS, most)


def until_room(attempt: Callable[[int], tuple[_Result, bool]], slots: int, most: int) -> _Result:
    """`attempt` takes a number of slots, and returns its result and whether it ran out of them."""
    while True:
        result, ran_out = attempt(slots)
        if slots >= most or not ran_out:
            return result
        slots = min(slots * _GROWTH, most)


def all_of(
    detect: Callable[[NmsSettings], PaddedDetections], most: int | None, **rules: Any
) -> tuple[PaddedDetections, list[int]]:
    """A padded op's result, with room for up to `most` detections an image, and their counts."""

    def attempt(slots: int) -> tuple[tuple[PaddedDetections, list[int]], bool]:
        found = detect(cached_settings(max_det=slots, **rules))
        counts = found.counts.tolist()
        return (found, counts), slots in counts

    most = MAX_SCORES if most is None else most
    return until_room(attempt, first_slots(most), most)


def every_survivor(
    boxes: Tensor, scores: Tensor, objectness: Tensor | None = None, **rules: Any
) -> tuple[Tensor, PaddedDetections]:
    """For cx, cy, w, h boxes: each survivor's image, and their first four fields, unpadded."""
    refuse_export("unpadded NMS")
    rules |= {"centred": True, "conf": float(rules["conf"]), "iou": float(rules["iou"])}
    found, _ = all_of(lambda x: padded_nms(boxes, scores, x, objectness=objectness), None, **rules)
    used = (found.rows >= 0).nonzero(as_tuple=True)
    return used[0], PaddedDetections._make([*(field[used] for field in found[:4]), *found[4:]])
