"""Darknet's box arithmetic, shared by the dense decode and the fused selection."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastdet_kernels.cpu.codegen.jit import HALF, ONE, ZERO, Array, compiled, inlined, read
from fastdet_kernels.cpu.detection.candidates import sigmoid
from fastdet_kernels.yolo_grid import YoloGrid
from fastdet_kernels.yolo_spec import HeadFormat


class HeadConstants(NamedTuple):
    height: int
    width: int
    first_row: int
    fields: int
    box_fields: int
    activation: int
    activated: bool
    gaussian: bool
    scale_x_y: np.float32
    centre_shift: np.float32


@lru_cache(maxsize=256)
def head_constants(grid: YoloGrid, form: HeadFormat, fields: int) -> tuple[HeadConstants, Array]:
    """What the loops need of one head, and its anchors [A, 2] relative to the input."""
    constants = HeadConstants(
        grid.height, grid.width, grid.first_row, fields, form.box_fields,
        form.activation, form.activated, form.gaussian,
        np.float32(grid.scale_x_y), np.float32(grid.centre_shift),
    )  # fmt: skip
    return constants, np.column_stack([grid.anchor_widths, grid.anchor_heights]).astype(np.float32)


@compiled
def squash(raw: Any, head: HeadConstants) -> Any:
    return raw if head.activated else sigmoid(raw)


@compiled
def centre(squashed: Any, size: Any, cell: int, cells: int, head: HeadConstants) -> Any:
    offset = squashed * head.scale_x_y - (head.scale_x_y - ONE) * HALF
    shift = head.centre_shift * size if head.centre_shift else ZERO
    return (np.float32(cell) + offset) / np.float32(cells) + shift


@compiled
def _decode_axis(
    raw_centre: Any, raw_size: Any, cell: int, cells: int, anchor: Any, head: HeadConstants
) -> tuple[Any, Any]:
    size = (np.float32(4) * raw_size * raw_size if head.activated else np.exp(raw_size)) * anchor
    return centre(squash(raw_centre, head), size, cell, cells, head), size


@inlined
def decode_box(
    memory: Array,
    table: Array | None,
    start: int,
    stride: int,
    head: HeadConstants,
    anchor: tuple[Any, Any],
    y: int,
    x: int,
) -> tuple[tuple[Any, Any, Any, Any], Any, bool]:
    """(cx, cy, w, h) relative to the input, the certainty, and whether all raw values are finite.

    The row's channels are in `memory`, from `start`.
    """
    step = stride * (2 if head.gaussian else 1)
    raw_x = read(memory, table, start)
    raw_y = read(memory, table, start + step)
    raw_width = read(memory, table, start + 2 * step)
    raw_height = read(memory, table, start + 3 * step)
    spoiled = ZERO * raw_x + ZERO * raw_y + ZERO * raw_width + ZERO * raw_height
    uncertainty = ZERO
    if head.gaussian:
        for field in range(4):
            raw = read(memory, table, start + field * step + stride)
            spoiled += ZERO * raw
            uncertainty += sigmoid(raw)
    cx, w = _decode_axis(raw_x, raw_width, x, head.width, anchor[0], head)
    cy, h = _decode_axis(raw_y, raw_height, y, head.height, anchor[1], head)
    return (cx, cy, w, h), ONE - uncertainty * np.float32(0.25), spoiled == ZERO
