"""Per-level locations [B, A * 4, H, W] and logits [B, A * C, H, W] to boxes and softmax scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from fastdet_kernels.cpu.codegen.jit import HALF, ONE, ZERO, Array, as_float32, compiled
from fastdet_kernels.cpu.codegen.tracing import INT32, Int, Variable, emit, least, loop, traced
from fastdet_kernels.cpu.codegen.vectors import WIDTH, Floats, Vector, as_vector
from fastdet_kernels.cpu.detection import addresses
from fastdet_kernels.cpu.detection.addresses import by_address
from fastdet_kernels.cpu.detection.dense import CELLS, all_within, copy_cells, exp_in_place
from fastdet_kernels.cpu.detection.ssd_math import Coding
from fastdet_kernels.cpu.threads import in_parallel
from fastdet_kernels.ssd_spec import SsdSpec

# Logits this near 0 need not have their row's peak subtracted: no sum or quotient can overflow.
_MODEST_LOGIT = np.float32(40)


def _total(vector: Vector) -> Vector:
    """The sum in every element, by halves. `Vector.total` adds the elements one after another."""
    lanes = ir.VectorType(INT32, WIDTH)
    for halving in range(WIDTH.bit_length() - 1):
        partners = lanes([lane ^ (1 << halving) for lane in range(WIDTH)])
        vector += Vector(emit().shuffle_vector(vector.llvm, vector.llvm, partners))
    return vector


@traced(types.void)
def _vector_shares(out: Any, memory: Any, count: Int, columns: Int, fresh: Any) -> None:
    """Each row over its sum. A row's last vector overlaps, and `fresh` is 1 where it does not."""
    last = columns - WIDTH
    for start in loop(0, count, columns):
        source, target = Floats(memory) + start, Floats(out) + start
        sums = Variable[Vector](source[last] * Floats(fresh)[0])
        for column in loop(0, last, WIDTH):
            sums.value += source[column]
        scale = as_vector(1) / _total(sums.value)
        for step in loop(0, columns, WIDTH):
            target[least(step, last)] = source[least(step, last)] * scale


@compiled
def _write_boxes(out: Array, raw: Array, growth: Array, priors: Array, coding: Coding) -> None:
    centre_variance, size_variance = np.float32(coding[0]), np.float32(coding[1])
    for index in range(len(raw)):
        exponent = raw[index] * size_variance
        growth[index] = np.float32(coding[2]) if exponent > np.float32(coding[2]) else exponent
    exp_in_place(growth)
    for row in range(len(out)):
        for axis in range(2):
            size, place = priors[row, 2 + axis], np.uint64(4 * row + axis)
            centre = priors[row, axis] + raw[place] * centre_variance * size
            half = growth[place + np.uint64(2)] * size * HALF
            out[row, axis], out[row, 2 + axis] = centre - half, centre + half


@compiled
def _write_softmax(out: Array, line: Array, fresh: Array) -> None:
    (count, columns), rows = out.shape, line.reshape(out.shape)
    if not all_within(line, _MODEST_LOGIT):
        for row in range(count):
            peak = rows[row, 0]
            for column in range(columns):
                peak = max(peak, rows[row, column])
            for column in range(columns):
                rows[row, column] -= peak
    exp_in_place(line)
    if columns >= WIDTH:
        _vector_shares(out, line, len(line), columns, fresh)
        return
    for row in range(count):
        total = ZERO
        for column in range(columns):
            total += rows[row, column]
        for column in range(columns):
            out[row, column] = rows[row, column] * (ONE / total)


@compiled
def _decode_image(
    boxes: Array,
    scores: Array,
    image: int,
    per_cell: Array,
    locations: Array,
    location_table: Array | None,
    logits: Array,
    logit_table: Array | None,
    priors: Array,
    coding: Coding,
) -> None:
    columns, first = scores.shape[1], 0
    fresh = np.ones(WIDTH, np.float32)
    for lane in range(-columns % WIDTH):
        fresh[lane] = ZERO
    buffers = np.zeros((2, CELLS * per_cell.max() * max(4, columns) + WIDTH), np.float32)
    for level in range(len(locations)):
        width = locations[level, addresses.WIDTH]
        for y in range(locations[level, addresses.HEIGHT]):
            for x in range(0, width, CELLS):
                cells = min(CELLS, width - x)
                count = cells * per_cell[level]
                rows, raw = slice(first, first + count), buffers[0, : 4 * count]
                copy_cells(raw, locations[level], location_table, image, y, x, cells)
                _write_boxes(boxes[rows], raw, buffers[1, : 4 * count], priors[rows], coding)
                raw = buffers[0, : count * columns]
                copy_cells(raw, logits[level], logit_table, image, y, x, cells)
                _write_softmax(scores[rows], raw, fresh)
                first += count


def ssd_decode(
    locations: Sequence[Tensor], logits: Sequence[Tensor], spec: SsdSpec
) -> tuple[Tensor, Tensor]:
    priors, rows = as_float32(spec.priors), (len(logits[0]), len(spec.priors))
    num_scores = logits[0].shape[1] * 4 // locations[0].shape[1]
    per_cell = np.array([location.shape[1] // 4 for location in locations])
    # NumPy asks for huge pages, which spares a large batch most of its page faults.
    boxes, scores = (np.empty((*rows, n), np.float32) for n in (4, num_scores))
    held_locations, held_logits = by_address(locations), by_address(logits)
    heads = per_cell, *held_locations[1:], *held_logits[1:]

    def decode(image: int) -> None:
        _decode_image(boxes[image], scores[image], image, *heads, priors, spec.coding)

    in_parallel(decode, range(rows[0]), torch.get_num_threads())
    device = spec.priors.device
    return torch.from_numpy(boxes).to(device), torch.from_numpy(scores).to(device)
