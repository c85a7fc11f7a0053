"""Raw heads [B, A * fields, H, W] to dense rows [B, N, 5 + C] in fp32.

The usual heads, channels last with a sigmoid, go through it straight into the output. For others,
PyTorch's activations work in place on a copy. A loop then overwrites the four box columns.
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
from fastdet_kernels.cpu.detection.yolo_math import HeadConstants, decode_box, head_constants
from fastdet_kernels.cpu.network.epilogue import logistic
from fastdet_kernels.cpu.threads import in_parallel
from fastdet_kernels.yolo_grid import YoloGrid, yolo_grids
from fastdet_kernels.yolo_spec import YoloSpec


@traced(types.void)
def _sigmoid_of_cell(out: Any, start: Int, memory: Any, offset: Int, channels: Int) -> None:
    """The last vector overlaps the one before it, so that it ends with the last channel."""
    target, source = Floats(out) + start, Floats(memory) + offset
    for step in loop(0, channels, WIDTH):
        channel = least(step, channels - WIDTH)
        target[channel] = logistic(source[channel])


@compiled
def _write_sigmoids(
    out: Array, memory: Array, strides: tuple[int, ...], head: HeadConstants, channels: int
) -> None:
    for image, y, x in np.ndindex(len(out), head.height, head.width):
        start = head.first_row * head.fields + (y * head.width + x) * channels
        _sigmoid_of_cell(out[image], start, memory, row_start(strides, image, 0, y, x), channels)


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
    on_cpu, out = [head.detach().cpu() for head in heads], torch.from_numpy(rows)
    for head, grid in zip(on_cpu, grids, strict=True):
        if not _is_usual(head, spec):
            _activate_in_pytorch(head, grid, spec, out)
    stored = [as_stored(head) for head in on_cpu]

    def finish(image: int) -> None:
        for head, grid, (memory, table, strides) in zip(on_cpu, grids, stored, strict=True):
            constants, anchors = head_constants(grid, spec.format, spec.fields)
            own_rows, own = rows[image : image + 1], memory[image * strides[0] :]
            if _is_usual(head, spec):
                _write_sigmoids(own_rows, own, strides, constants, head.shape[1])
            _write_boxes(own_rows, own, table, strides, constants, anchors, input_size)

    in_parallel(finish, range(batch), torch.get_num_threads())
    return out.to(heads[0].device)


def _is_usual(head: Tensor, spec: YoloSpec) -> bool:
    in_vectors = head.dtype is torch.float32 and head.stride(1) == 1 and head.shape[1] >= WIDTH
    return in_vectors and spec.format.activation == SIGMOID and spec.fields == 5 + spec.num_classes


def _activate_in_pytorch(head: Tensor, grid: YoloGrid, spec: YoloSpec, out: Tensor) -> None:
    raw = head.permute(0, 2, 3, 1).unflatten(3, (-1, spec.fields))[..., -out.shape[2] :]
    rows = out[:, grid.first_row : grid.first_row + grid.num_rows].view(raw.shape)
    rows.copy_(raw)
    if spec.format.activation == SIGMOID:
        rows.sigmoid_()  # Whole rows vectorise better than the class columns alone.
    elif not spec.format.activated:
        rows[..., 4].sigmoid_()
    if spec.format.activation == SOFTMAX:
        rows[..., 5:] = rows[..., 5:].softmax(-1)
