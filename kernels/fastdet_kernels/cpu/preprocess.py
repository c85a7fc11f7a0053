"""uint8 images of any sizes to one float32 batch. Only the rows that it samples are converted.

An output row gathers its samples into short buffers first, so that the arithmetic is vectorised.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdet_kernels.cpu.codegen.jit import Array, compiled, flat_memory, inlined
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
# A stored row of up to so many times the output's width is quickest to convert whole.
_WIDEST_WHOLE_ROW = 3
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


@inlined
def _level(factors: tuple[int, ...], y: int, u: int, v: int) -> np.int32:
    total = (_narrow(factors[0] * y) >> COLOR_BITS) + (_narrow(factors[1] * u) >> COLOR_BITS)
    return min(
        max(_narrow(total + (_narrow(factors[2] * v) >> COLOR_BITS)), _narrow(0)), _narrow(255)
    )


@compiled
def _to_rgb(colors: tuple[int, ...], samples: Array, rgb: Array) -> None:
    for x in range(rgb.shape[1]):
        y, u, v = samples[0, x] - colors[0], samples[1, x] - colors[1], samples[2, x] - colors[2]
        rgb[0, x] = _level(colors[3:6], y, u, v)
        rgb[1, x] = _level(colors[6:9], y, u, v)
        rgb[2, x] = _level(colors[9:12], y, u, v)


@compiled
def _sample(
    planes: tuple[_Plane, ...], chroma_shift: int, row: int, offsets: Array, whole: bool, out: Array
) -> None:
    """A stored row's bytes at these offsets, which are those of all its pixels if it is `whole`."""
    for plane in range(3):
        (memory, first, row_step, step), shift = planes[plane], chroma_shift if plane else 0
        line, own = memory[(row >> shift) * row_step + first :], out[plane]
        if not whole or step != 1:
            for x in range(len(own)):
                own[x] = line[offsets[plane, x]]
        elif shift:
            for x in range(len(own) // 2):
                own[2 * x] = own[2 * x + 1] = line[x]
            own[-1] = line[(len(own) - 1) // 2]
        else:
            for x in range(len(own)):
                own[x] = line[x]


@compiled
def _blend_across(rgb: Array, weights: Array, out: Array) -> None:
    """`rgb` holds each output pixel's left neighbour, and then each one's right neighbour."""
    for channel in range(3):
        lefts, rights, line = rgb[channel], rgb[channel, len(weights) :], out[channel]
        for x in range(len(weights)):
            line[x] = _mixed(lefts[x], rights[x], weights[x])


@compiled
def _pick_across(rgb: Array, taps: Array, weights: Array, words: Array, out: Array) -> None:
    """As `_blend_across`, where `rgb` is a whole stored row. `words` is scratch memory."""
    packed, lefts, rights = words[0], words[1], words[2]
    for x in range(rgb.shape[1]):  # One read then fetches all of a pixel.
        packed[x] = rgb[0, x] | rgb[1, x] << 8 | rgb[2, x] << 16
    for x in range(len(weights)):
        lefts[x], rights[x] = packed[np.uint64(taps[0, x])], packed[np.uint64(taps[1, x])]
    for channel in range(3):
        shift, line = _narrow(8 * channel), out[channel]
        for x in range(len(weights)):
            line[x] = _mixed(lefts[x] >> shift & 255, rights[x] >> shift & 255, weights[x])


@inlined
def _mixed(left: int, right: int, weight: int) -> np.int32:
    return _narrow(left * (_WHOLE - weight) + right * weight) >> 4


@compiled
def _blend_down(above: Array, below: Array, lower: int, rgb: Array) -> None:
    for channel in range(3):
        for x in range(rgb.shape[1]):
            upper = _narrow(above[channel, x] * (_WHOLE - lower)) >> 16
            rgb[channel, x] = _narrow(upper + (_narrow(below[channel, x] * lower) >> 16) + 2) >> 2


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
    (row_taps, row_weights), (taps, weights), span = _taps(rows), _taps(columns), columns.span
    # Where the image shrinks by a whole odd factor, each output pixel lies on a stored one.
    blends = False
    for weight in weights:
        blends |= weight != 0
    for weight in row_weights:
        blends |= weight != 0
    whole = columns.length <= span * (_WIDEST_WHOLE_ROW if planes[0][3] == 1 else 2)
    whole = whole if blends else columns.length == span and not columns.flipped
    count = columns.length if whole else span * (1 + blends)
    offsets = np.empty((3, count), np.uint64)
    for x in range(count):
        column = x if whole else taps[x // span, x % span]
        for plane in range(3):
            offsets[plane, x] = (column >> (chroma_shift if plane else 0)) * planes[plane][3]
    samples, sampled = np.empty((3, count), np.uint8), np.empty((3, count), np.int32)
    words, lines = np.empty((3, max(count, span)), np.int32), np.empty((3, 3, span), np.int32)
    held = np.empty(2, np.int64)  # The stored rows in `lines`: an even one, and an odd one.
    held[0] = held[1] = -1
    for y in range(rows.span):
        for side in range(1 + blends):
            row = row_taps[side, y]
            if held[row % 2] != row:
                _sample(planes, chroma_shift, row, offsets, whole, samples)
                _to_rgb(colors, samples, sampled)
                if blends and whole:
                    _pick_across(sampled, taps, weights, words, lines[row % 2])
                elif blends:
                    _blend_across(sampled, weights, lines[row % 2])
                held[row % 2] = row if blends else -1
        if blends:
            _blend_down(
                lines[row_taps[0, y] % 2], lines[row_taps[1, y] % 2], row_weights[y], lines[2]
            )
        _store(lines[2] if blends else sampled, out, (rows.first + y) * out.width + columns.first)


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
