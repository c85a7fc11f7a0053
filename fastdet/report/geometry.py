"""Measures of single boxes and of pairs, on plain lists, which is faster than NumPy for so few."""

import math
from collections.abc import Sequence

Box = Sequence[float]
Vector = tuple[float, float]


def iou(a: Box, b: Box) -> float:
    ax1, ay1, ax2, ay2 = a
    bx1, by1, bx2, by2 = b
    if bx1 >= ax2 or ax1 >= bx2 or by1 >= ay2 or ay1 >= by2:
        return 0.0
    # This runs for every box of every record, and `min` and `max` would take three times as long.
    width = (ax2 if ax2 < bx2 else bx2) - (ax1 if ax1 > bx1 else bx1)
    shared = width * ((ay2 if ay2 < by2 else by2) - (ay1 if ay1 > by1 else by1))
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared
    return shared / union if union > 0 else 0.0


def is_at_edge(box: Box, width: int, height: int) -> bool:
    return min(box[0], box[1], width - box[2], height - box[3]) < 0.2 * size_of(box)


def size_of(box: Box) -> float:
    """The side of a square with the box's area."""
    return math.sqrt(abs((box[2] - box[0]) * (box[3] - box[1]))) or 1.0


def shift_between(a: Box, b: Box) -> Vector:
    """From one box's centre to the other's."""
    return (b[0] + b[2] - a[0] - a[2]) / 2, (b[1] + b[3] - a[1] - a[3]) / 2


def off_course(shift: Vector, expected: Vector, size: float, slack: float = 0.6) -> float:
    """How far a shift is from the expected one, as a share of how far it may be.

    Speed is less certain than heading: along the way, it may be out by a further `slack`.
    """
    (dx, dy), (x, y), way = shift, expected, math.hypot(*expected)
    along, across = ((dx * x + dy * y) / way, (dx * y - dy * x) / way) if way else shift
    return math.hypot(
        (along - way) / (0.6 * size + slack * way), across / (0.6 * size + 0.08 * way)
    )


def have_one_shape(a: Box, b: Box) -> bool:
    """Whether they are as wide and as high. Such boxes may be one object under two names."""
    return iou((0, 0, a[2] - a[0], a[3] - a[1]), (0, 0, b[2] - b[0], b[3] - b[1])) > 0.7


def cover(a: Box, b: Box) -> float:
    """The share of the smaller box that lies in the other."""
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    return max(width, 0) * max(height, 0) / min(size_of(a), size_of(b)) ** 2
