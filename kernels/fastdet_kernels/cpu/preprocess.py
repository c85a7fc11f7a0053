"""uint8 images of any sizes to one float32 batch. Only the pixels that it samples are converted.

An output row gathers its samples into short buffers first, so that the arithmetic is vectorised.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdet_kernels.cpu.codegen.jit import Array, compiled, flat_memory
from fastdet_kernels.sampling import (
    GREY_BITS,
    GREY_WEIGHTS,
    WEIGHT_BITS,
    Axis,
    ByteImage,
    InputStyle,
    sampling_of,
)
from fastdet_kernels.yuv import COLOR_BITS, YuvImage

_WHOLE = 1 << WEIGHT_BITS
_Plane = tuple[Array, int, int, int]
# Numba widens all integer arithmetic to 64 bits, and LLVM narrows it again only if told.
_narrow = np.int32


class _Output(NamedTuple):
    """One image of the batch, as flat memory."""

    memory: Array
    channels: int
    height: int
    width: int
    planar: bool
    bgr: bool
    divisor: np.float32


@compiled
def _taps(axis: Axis) -> tuple[Array, Array]:
    """Each output pixel's two stored neighbours, and the weight of the second."""
    taps, weights = np.empty((2, axis.span), np.int64), np.empty(axis.span, np.int32)
    for index in range(axis.span):
        position = np.float32((index + 0.5) * axis.step - 0.5)
        before = np.floor(position)
        weights[index] = np.rint((position - before) * np.float32(_WHOLE))
        for side in range(2):
            tap = min(max(int(before) + side, 0), axis.length - 1)
            taps[side, index] = axis.length - 1 - tap if axis.flipped else tap
    return taps, weights


@compiled
def _to_rgb(colors: tuple[int, ...], samples: Array, rgb: Array) -> None:
    for channel in range(3):
        for_y, for_u, for_v = (
            colors[3 * channel + 3],
            colors[3 * channel + 4],
            colors[3 * channel + 5],
        )
        for x in range(rgb.shape[1]):
            y = _narrow(for_y * (samples[0, x] - colors[0])) >> COLOR_BITS
            u = _narrow(for_u * (samples[1, x] - colors[1])) >> COLOR_BITS
            v = _narrow(for_v * (samples[2, x] - colors[2])) >> COLOR_BITS
            rgb[channel, x] = min(max(_narrow(y + u + v), _narrow(0)), _narrow(255))


@compiled
def _blend(corners: Array, lower: int, weights: Array, rgb: Array) -> None:
    for channel in range(3):
        for x in range(len(weights)):
            left, right = _WHOLE - weights[x], weights[x]
            above = _narrow(corners[0, channel, x] * left + corners[1, channel, x] * right) >> 4
            below = _narrow(corners[2, channel, x] * left + corners[3, channel, x] * right) >> 4
            total = (_narrow(above * (_WHOLE - lower)) >> 16) + (_narrow(below * lower) >> 16)
            rgb[channel, x] = _narrow(total + 2) >> 2


@compiled
def _store(rgb: Array, out: _Output, pixel: int) -> None:
    """Write a row of levels, from the output's pixel of this number on."""
    first, last = (2, 0) if out.bgr else (0, 2)
    if out.channels == 1:
        (red, green, blue), line = GREY_WEIGHTS, out.memory[pixel:]
        for x in range(rgb.shape[1]):
            total = red * rgb[0, x] + green * rgb[1, x] + blue * rgb[2, x] + 2**GREY_BITS // 2
            line[x] = np.float32(total >> GREY_BITS) / out.divisor
    elif out.planar:
        for plane, channel in enumerate((first, 1, last)):
            line, levels = out.memory[plane * out.height * out.width + pixel :], rgb[channel]
            for x in range(len(levels)):
                line[x] = np.float32(levels[x]) / out.divisor
    else:
        line, ordered = out.memory[3 * pixel :], (rgb[first], rgb[1], rgb[last])
        for x in range(rgb.shape[1]):
            line[3 * x] = np.float32(ordered[0][x]) / out.divisor
            line[3 * x + 1] = np.float32(ordered[1][x]) / out.divisor
            line[3 * x + 2] = np.float32(ordered[2][x]) / out.divisor


@compiled
def _resize(
    out: _Output,
    planes: tuple[_Plane, ...],
    chroma_shift: int,
    colors: tuple[int, ...],
    rows: Axis,
    columns: Axis,
) -> None:
    (row_taps, row_weights), (column_taps, weights) = _taps(rows), _taps(columns)
    offsets = np.empty((3, 2, columns.span), np.uint64)
    for plane, side, x in np.ndindex(offsets.shape):
        tap = column_taps[side, x] >> (chroma_shift if plane else 0)
        offsets[plane, side, x] = planes[plane][1] + tap * planes[plane][3]
    samples, rgb = np.empty((3, columns.span), np.uint8), np.empty((3, columns.span), np.int32)
    corners = np.empty((4, 3, columns.span), np.int32)
    # Where the image shrinks by a whole odd factor, each output pixel lies on a stored one.
    blends = weights.any() or row_weights.any()
    for y in range(rows.span):
        # Unless the image shrinks to half or less, a row's upper neighbours are often known.
        known = 2 if blends and y > 0 and row_taps[0, y] == row_taps[1, y - 1] else 0
        for corner, channel in np.ndindex(known, 3):
            for x in range(columns.span):
                corners[corner, channel, x] = corners[2 + corner, channel, x]
        for corner in range(known, 4 if blends else 1):
            for plane in range(3):
                memory, _, row_step, _ = planes[plane]
                tap = row_taps[corner // 2, y] >> (chroma_shift if plane else 0)
                for x in range(columns.span):
                    offset = np.uint64(tap * row_step) + offsets[plane, corner % 2, x]
                    samples[plane, x] = memory[offset]
            _to_rgb(colors, samples, corners[corner] if blends else rgb)
        if blends:
            _blend(corners, row_weights[y], weights, rgb)
        _store(rgb, out, (rows.first + y) * out.width + columns.first)


@compiled
def _scale(image: Array, canvas: Array, top: int, left: int, divisor: np.float32) -> None:
    """For an image that has its size and channel order already. Both arrays are rows of values."""
    for y in range(len(image)):
        line, levels = canvas[top + y, left:], image[y]
        for x in range(len(levels)):
            line[x] = np.float32(levels[x]) / divisor


def _fill_border(canvas: Array, rows: Axis, columns: Axis, value: np.float32) -> None:
    canvas[:, : rows.first] = canvas[:, rows.first + rows.span :] = value
    canvas[..., : columns.first] = canvas[..., columns.first + columns.span :] = value


def preprocess(
    images: Sequence[ByteImage],
    size: tuple[int, int],
    channels: int,
    letterbox: bool,
    bgr: bool,
    style: InputStyle,
    device: torch.device,
) -> Tensor:
    # With cold caches, a call to PyTorch costs several times as much as one to NumPy.
    shape = (len(images), channels, *size) if style.planar else (len(images), *size, channels)
    batch = np.empty(shape, np.float32).transpose((0, 1, 2, 3) if style.planar else (0, 3, 1, 2))
    divisor = np.float32(255 / style.white)
    for canvas, image in zip(batch, images, strict=True):
        if isinstance(image, YuvImage):
            image = YuvImage(image.y.cpu(), image.u.cpu(), image.v.cpu(), *image[3:])
        else:
            image = image.cpu()
        planes, shift, colors, rows, columns = sampling_of(
            image, size, letterbox, bgr, style.placement
        )
        if (rows.span, columns.span) != size:
            _fill_border(canvas, rows, columns, np.float32(style.fill) / divisor)
        is_ready = isinstance(image, Tensor) and image.shape == (rows.span, columns.span, channels)
        if is_ready and planes[0].tensor.is_contiguous() and bgr == style.bgr and not style.planar:
            values = planes[0].tensor.numpy().reshape(rows.span, -1)
            lines = canvas.ravel("K").reshape(size[0], -1)
            _scale(values, lines, rows.first, columns.first * channels, divisor)
            continue
        out = _Output(canvas.ravel("K"), channels, *size, style.planar, style.bgr, divisor)
        stored = tuple((flat_memory(plane.tensor), *plane[1:]) for plane in planes)
        _resize(out, stored, shift, colors, rows, columns)
    return torch.from_numpy(batch).to(device)
