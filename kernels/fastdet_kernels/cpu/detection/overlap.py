"""Whether a run of kept boxes suppresses a candidate. The arithmetic is that of `gpu.overlap`."""

from typing import Any, NamedTuple

import numpy as np

from fastdet_kernels.cpu.codegen.jit import HALF, ZERO, Array, compiled, inlined
from fastdet_kernels.settings import NmsSettings

Box = tuple[Any, Any, Any, Any]


class Measure(NamedTuple):
    limit: np.float32
    extent: np.float32
    """1 where corners are inclusive pixels, otherwise 0."""
    diou_exponent: np.float32
    """0 for plain IoU."""


def measure_of(settings: NmsSettings) -> Measure:
    values = settings.overlap_limit, settings.plus_one, settings.diou_exponent or 0
    return Measure(*map(np.float32, values))


@compiled
def shared_length(low: Any, high: Any, other_low: Any, other_high: Any, extent: Any) -> Any:
    return max(min(high, other_high) - max(low, other_low) + extent, ZERO)


@compiled
def _iou(a: Box, b: Box, extent: Any) -> Any:
    width = shared_length(a[0], a[2], b[0], b[2], extent)
    height = shared_length(a[1], a[3], b[1], b[3], extent)
    a_area = (a[2] - a[0] + extent) * (a[3] - a[1] + extent)
    b_area = (b[2] - b[0] + extent) * (b[3] - b[1] + extent)
    shared = width * height
    ratio = shared / (a_area + b_area - shared)
    return ratio if shared > ZERO else ZERO


@compiled
def _diou(a: Box, b: Box, measure: Measure) -> Any:
    dx = (a[0] + a[2]) * HALF - (b[0] + b[2]) * HALF
    dy = (a[1] + a[3]) * HALF - (b[1] + b[3]) * HALF
    width = max(a[2], b[2]) - min(a[0], b[0]) + measure.extent
    height = max(a[3], b[3]) - min(a[1], b[1]) + measure.extent
    distance = dx * dx + dy * dy
    apart = distance / (width * width + height * height) if distance > ZERO else ZERO
    return _iou(a, b, measure.extent) - apart**measure.diou_exponent


@inlined
def suppressed(box: Box, kept: Array, start: int, stop: int, measure: Measure) -> bool:
    """Whether any of columns start to stop of `kept` [4, n] suppresses `box`."""
    hit = False
    # With unsigned indices and no early exit, this loop is vectorised.
    for i in range(np.uint64(start), np.uint64(stop)):
        other = kept[0, i], kept[1, i], kept[2, i], kept[3, i]
        hit |= _iou(other, box, measure.extent) > measure.limit
    if hit and measure.diou_exponent:  # DIoU is never above IoU, so most pairs skip the power.
        hit = False
        for j in range(start, stop):
            other = kept[0, j], kept[1, j], kept[2, j], kept[3, j]
            if (
                _iou(other, box, measure.extent) > measure.limit
                and _diou(other, box, measure) > measure.limit
            ):
                hit = True
                break
    return hit
