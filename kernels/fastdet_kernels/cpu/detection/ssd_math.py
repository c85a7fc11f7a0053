"""SSD's box arithmetic, shared by the dense decode and the fused selection."""

from typing import Any

import numpy as np

from fastdet_kernels.cpu.codegen.jit import HALF, ZERO, Array, compiled, inlined, read

Coding = tuple[float, float, float]


@compiled
def _decode_axis(
    raw_centre: Any, raw_size: Any, prior_centre: Any, prior_size: Any, coding: Coding
) -> tuple[Any, Any]:
    centre = prior_centre + raw_centre * np.float32(coding[0]) * prior_size
    exponent, limit = raw_size * np.float32(coding[1]), np.float32(coding[2])
    half = np.exp(limit if exponent > limit else exponent) * prior_size * HALF
    return centre - half, centre + half


@inlined
def decode_corners(
    memory: Array,
    table: Array | None,
    start: int,
    stride: int,
    priors: Array,
    row: int,
    coding: Coding,
) -> tuple[tuple[Any, Any, Any, Any], bool]:
    """(x1, y1, x2, y2), and whether all raw values are finite. Those begin at `start`."""
    raw_x = read(memory, table, start)
    raw_y = read(memory, table, start + stride)
    raw_width = read(memory, table, start + 2 * stride)
    raw_height = read(memory, table, start + 3 * stride)
    x1, x2 = _decode_axis(raw_x, raw_width, priors[row, 0], priors[row, 2], coding)
    y1, y2 = _decode_axis(raw_y, raw_height, priors[row, 1], priors[row, 3], coding)
    spoiled = ZERO * raw_x + ZERO * raw_y + ZERO * raw_width + ZERO * raw_height
    return (x1, y1, x2, y2), spoiled == ZERO
