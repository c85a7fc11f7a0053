"""Raw heads [B, A * fields, H, W] to dense rows [B, N, 5 + C] in fp32.

A [yolo] head goes through its sigmoid in whole vectors, straight into the output. For the rarer
kinds, PyTorch's activations work in place on a copy. A loop then overwrites the four box columns.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import types
from torch import Tensor

from fastdet_kernels.activations import SIGMOID, SOFTMAX
from fastdet_kernels.cpu.codegen.jit import Array, as_stored, compiled, row_start
from fastdet_kernels.cpu.codegen.tracing import Int, least, loop, traced
from fastdet_kernels.cpu.codegen.vectors import WIDTH, Floats
from fastdet_kernels.cpu.detection.addresses import by_address
from fastdet_kernels.cpu.detection.dense import CELLS, exp_in_place, read_cells
from fastdet_kernels.cpu.detection.yolo_math import (
    HeadConstants,
    centre,
    decode_box,
    head_constants,
    squash,
)
from fastdet_kernels.cpu.network.epilogue import logistic
from fastdet_kernels.cpu.threads import in_parallel
from fastdet_kernels.yolo_grid import YoloGrid, yolo_grids
from fastdet_kernels.yolo_spec import YoloSpec


@traced(types.void)
def _write_sigmoids(out: Any, memory: Any, count: Int) -> None:
    """The last vector overlaps the one before it, so that it ends with the last value."""
    target, source = Floats(out), Floats(memory)
    for step in loop(0, count, WIDTH):
        first = least(step, count - WIDTH)
        target[first] = logistic(source[first])


@compiled
def _write_activations(out: Array, raw: Array, growth: Array, head: HeadConstants) -> None:
    """Every field's sigmoid into `out`, and each row's factors of its anchor into `growth`."""
    if len(raw) >= WIDTH and not head.activated:
        _write_sigmoids(out, raw, len(raw))
    else:
        for index in range(len(raw)):
            out[index] = squash(raw[index], head)
    for index in range(len(growth)):
        size = raw[np.uint64(index // 2 * head.fields + 2 + index % 2)]
        growth[index] = np.float32(4) * size * size if head.activated else size
    if not head.activated:
        exp_in_place(growth)


@compiled
def _decode_usual_head(
    out: Array,
    image: int,
    layout: Array,
    table: Array | None,
    head: HeadConstants,
    anchors: Array,
    input_size: tuple[int, int],
) -> None:
    """One image's rows [N, fields], for a [yolo] section."""
    row, most, (height, width) = head.first_row, CELLS * len(anchors), input_size
    raw, growth = np.empty(most * head.fields, np.float32), np.zeros(2 * most + WIDTH, np.float32)
    for y in range(head.height):
        for first_x in range(0, head.width, CELLS):
            cells = min(CELLS, head.width - first_x)
            count, index = cells * len(anchors), 0
            spare, rows = raw[: count * head.fields], out[row : row + count]
            values = read_cells(spare, layout, table, image, y, first_x, cells)
            _write_activations(rows.reshape(-1), values, growth[: 2 * count], head)
            for x in range(first_x, first_x + cells):
                for anchor in range(len(anchors)):
                    w = growth[2 * index] * anchors[anchor, 0]
                    h = growth[2 * index + 1] * anchors[anchor, 1]
                    rows[index, 0] = centre(rows[index, 0], w, x, head.width, head) * width
                    rows[index, 1] = centre(rows[index, 1], h, y, head.height, head) * height
                    rows[index, 2], rows[index, 3] = w * width, h * height
                    index += 1
            row += count


@compiled
def _write_boxes(
    out: Array,
    memory: Array,
    table: Array | None,
    strides: tuple[int, ...],
    head: HeadConstants,
    anchors: Array,
    input_size: tuple[int, int],
) -> None:
    for image in range(len(out)):
        row = head.first_row
        for y in range(head.height):
            for x in range(head.width):
                for anchor in range(len(anchors)):
                    box, certainty, _ = decode_box(
                        memory, table, row_start(strides, image, anchor * head.fields, y, x),
                        strides[1], head, (anchors[anchor, 0], anchors[anchor, 1]), y, x,
                    )  # fmt: skip
                    for field in range(4):
                        out[image, row, field] = box[field] * input_size[1 - field % 2]
                    if head.gaussian:
                        for column in range(5, out.shape[2]):
                            out[image, row, column] *= certainty
                    row += 1


def yolo_decode(heads: Sequence[Tensor], spec: YoloSpec, input_size: tuple[int, int]) -> Tensor:
    grids, num_rows = yolo_grids(heads, spec, input_size)
    batch, columns = len(heads[0]), 5 + spec.num_classes
    # NumPy asks for huge pages. With small ones, page faults take most of a large batch's time.
    rows = np.empty((batch, num_rows, columns), np.float32)
    constants = [head_constants(grid, spec.format, spec.fields) for grid in grids]
    out = torch.from_numpy(rows)
    if spec.kind in ("yolo", "new_coords"):
        _held, layouts, table = by_address(heads)

        def decode(image: int) -> None:
            for layout, (head, anchors) in zip(layouts, constants, strict=True):
                _decode_usual_head(rows[image], image, layout, table, head, anchors, input_size)

        in_parallel(decode, range(batch), torch.get_num_threads())
    else:
        for head, grid, (own, anchors) in zip(heads, grids, constants, strict=True):
            _activate_in_pytorch(on_cpu := head.detach().cpu(), grid, spec, out)
            _write_boxes(rows, *as_stored(on_cpu), own, anchors, input_size)
    return out.to(heads[0].device)


def _activate_in_pytorch(head: Tensor, grid: YoloGrid, spec: YoloSpec, out: Tensor) -> None:
    raw = head.permute(0, 2, 3, 1).unflatten(3, (-1, spec.fields))[..., -out.shape[2] :]
    rows = out[:, grid.first_row : grid.first_row + grid.num_rows].view(raw.shape)
    rows.copy_(raw)
    if spec.format.activation == SIGMOID:
        rows.sigmoid_()  # Whole rows vectorise better than the class columns alone.
    else:
        rows[..., 4].sigmoid_()
    if spec.format.activation == SOFTMAX:
        rows[..., 5:] = rows[..., 5:].softmax(-1)
