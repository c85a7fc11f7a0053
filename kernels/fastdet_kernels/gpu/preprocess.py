"""uint8 images of any sizes to one batch of floats, in one launch.

A row of a table describes each image. A program owns a tile of one output image, and converts only
the pixels that it samples, so no RGB or float copy is ever made at full size.
"""

import struct
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdet_kernels import sampling
from fastdet_kernels.gpu.launch import ceil_div, dispatch, launch_options, on_device
from fastdet_kernels.gpu.upload import upload
from fastdet_kernels.sampling import (
    DARKNET_STYLE,
    ByteImage,
    InputStyle,
    Sampling,
    empty_batch,
    sampling_of,
)
from fastdet_kernels.yuv import COLOR_BITS, YuvImage

_TILE_ROWS, _TILE_COLUMNS = 4, 64
# Where each part begins in a row of the table. The three planes come first.
_SHIFT, _ZEROS, _WEIGHTS, _ROWS, _COLUMNS, _FIELDS = map(tl.constexpr, (9, 10, 13, 22, 27, 32))
_WHOLE, _COLOR_BITS = tl.constexpr(1 << sampling.WEIGHT_BITS), tl.constexpr(COLOR_BITS)
_RED, _GREEN, _BLUE = map(tl.constexpr, sampling.GREY_WEIGHTS)
_GREY_BITS, _GREY_HALF = map(tl.constexpr, (sampling.GREY_BITS, 2**sampling.GREY_BITS // 2))
ADDRESSES = (0, 3, 6)
"""The fields of a row that hold the planes' addresses."""
_ROUNDER = tl.constexpr(2.0**23)  # Adding it rounds an fp32 to the nearest even whole number.


@triton.jit
def _field(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.int32)


@triton.jit
def _taps(axis_ptr: tl.tensor, output: tl.tensor) -> tuple[tl.tensor, ...]:
    """The two stored neighbours, the weight of the second, and whether the image is there."""
    last, flipped = _field(axis_ptr) - 1, _field(axis_ptr + 1) != 0
    index, step = output - _field(axis_ptr + 2), tl.load(axis_ptr + 4).to(tl.float64, bitcast=True)
    inside = (index >= 0) & (index < _field(axis_ptr + 3))
    position = ((tl.where(inside, index, 0).to(tl.float64) + 0.5) * step - 0.5).to(tl.float32)
    before = tl.floor(position)
    weight = ((position - before) * _WHOLE + _ROUNDER - _ROUNDER).to(tl.int32)
    first = tl.minimum(tl.maximum(before.to(tl.int32), 0), last)
    second = tl.minimum(before.to(tl.int32) + 1, last)
    first, second = tl.where(flipped, last - first, first), tl.where(flipped, last - second, second)
    return first, second, weight, inside


@triton.jit
def _sample(plane_ptr: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Taps are clamped to the image, so no load needs a mask."""
    memory = tl.load(plane_ptr).to(tl.pointer_type(tl.uint8))
    return tl.load(memory + y * tl.load(plane_ptr + 1) + x * tl.load(plane_ptr + 2)).to(tl.int32)


@triton.jit
def _pixel(entry: tl.tensor, y: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, ...]:
    shift = _field(entry + _SHIFT)
    half_y, half_x = y >> shift, x >> shift
    return (
        _sample(entry, y, x) - _field(entry + _ZEROS),
        _sample(entry + 3, half_y, half_x) - _field(entry + _ZEROS + 1),
        _sample(entry + 6, half_y, half_x) - _field(entry + _ZEROS + 2),
    )


@triton.jit
def _color(row_ptr: tl.tensor, pixel: tl.tuple) -> tl.tensor:
    total = tl.zeros_like(pixel[0])
    for plane in tl.static_range(3):
        total += (_field(row_ptr + plane) * pixel[plane]) >> _COLOR_BITS
    return tl.minimum(tl.maximum(total, 0), 255)


@triton.jit
def _blend(row_ptr: tl.tensor, corners: tl.tuple, lower: tl.tensor, right: tl.tensor) -> tl.tensor:
    left = _WHOLE - right
    above = (_color(row_ptr, corners[0]) * left + _color(row_ptr, corners[1]) * right) >> 4
    below = (_color(row_ptr, corners[2]) * left + _color(row_ptr, corners[3]) * right) >> 4
    return ((above * (_WHOLE - lower) >> 16) + (below * lower >> 16) + 2) >> 2


@triton.jit
def _scaled(level: tl.tensor, inside: tl.tensor, fill: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.where(inside, level.to(tl.float32), fill), divisor)


@triton.jit(do_not_specialize=["height", "width"])
def _preprocess_kernel(
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    fill: tl.tensor,
    divisor: tl.tensor,
    CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,
    BGR: tl.constexpr,
    PLANAR: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    across, down = tl.cdiv(width, TILE_COLUMNS), tl.cdiv(height, TILE_ROWS)
    tile = tl.program_id(0)
    image = (tile // across // down).to(tl.int64)
    y = tile // across % down * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    x = tile % across * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    entry = table_ptr + image * _FIELDS
    y0, y1, lower, in_rows = _taps(entry + _ROWS, y)
    x0, x1, right, in_columns = _taps(entry + _COLUMNS, x)
    corners = (
        _pixel(entry, y0, x0), _pixel(entry, y0, x1), _pixel(entry, y1, x0), _pixel(entry, y1, x1)
    )  # fmt: skip
    red = _blend(entry + _WEIGHTS, corners, lower, right)
    green = _blend(entry + _WEIGHTS + 3, corners, lower, right)
    blue = _blend(entry + _WEIGHTS + 6, corners, lower, right)

    pointers = out_ptr + ((image * height + y) * width + x) * PADDED
    inside, live = in_rows & in_columns, (y < height) & (x < width)
    levels = red, green, blue
    if BGR:
        levels = blue, green, red
    if CHANNELS == 1:
        grey = (red * _RED + green * _GREEN + blue * _BLUE + _GREY_HALF) >> _GREY_BITS
        levels = grey, grey, grey
    if PLANAR:
        for channel in tl.static_range(CHANNELS):
            plane = out_ptr + ((image * CHANNELS + channel) * height + y) * width + x
            tl.store(plane, _scaled(levels[channel], inside, fill, divisor), mask=live)
    elif PADDED == CHANNELS:
        for channel in tl.static_range(CHANNELS):
            tl.store(pointers + channel, _scaled(levels[channel], inside, fill, divisor), mask=live)
    else:
        lane = tl.arange(0, PADDED)[None, None, :]
        pixels = tl.zeros((TILE_ROWS, TILE_COLUMNS, PADDED), tl.float32)
        for channel in tl.static_range(CHANNELS):
            values = _scaled(levels[channel], inside, fill, divisor)
            pixels = tl.where(lane == channel, values[:, :, None], pixels)
        tl.store(pointers[:, :, None] + lane, pixels, mask=live[:, :, None])


def table_row(source: Sampling, addresses: Sequence[int]) -> list[int]:
    """The description of an image whose planes' tensors start at these addresses."""
    row: list[int] = []
    for address, (_, offset, *steps) in zip(addresses, source.planes, strict=True):
        row += address + offset, *steps
    row += source.chroma_shift, *source.colors
    for *integers, step in source.rows, source.columns:
        row += *integers, *struct.unpack("q", struct.pack("d", step))
    return row


def _uploaded(images: Sequence[ByteImage], device: torch.device) -> list[ByteImage]:
    tensors = [
        x for image in images for x in (image[:3] if isinstance(image, YuvImage) else [image])
    ]
    moved = iter(upload(tensors, device))
    return [
        YuvImage(next(moved), next(moved), next(moved), *image[3:])
        if isinstance(image, YuvImage)
        else next(moved)
        for image in images
    ]


def render(
    size: tuple[int, int],
    channels: int,
    table: Tensor,
    dtype: torch.dtype,
    padded_channels: int | None = None,
    style: InputStyle = DARKNET_STYLE,
) -> Tensor:
    """The batch that `table` describes. `padded_channels` is a power of two."""
    padded = channels if style.planar else padded_channels or channels
    batch = empty_batch((len(table), padded, *size), style, dtype, table.device)
    tiles = ceil_div(size[0], _TILE_ROWS) * ceil_div(size[1], _TILE_COLUMNS)
    with on_device(table.device):
        dispatch(
            _preprocess_kernel, (len(table) * tiles,),
            table, batch, *size, float(style.fill), 255 / style.white,
            channels, padded, style.bgr, style.planar, _TILE_ROWS, _TILE_COLUMNS,
            **launch_options(enable_fp_fusion=False),
        )  # fmt: skip
    return batch


def preprocess(
    images: Sequence[ByteImage],
    size: tuple[int, int],
    channels: int,
    letterbox: bool,
    bgr: bool,
    style: InputStyle,
    device: torch.device,
) -> Tensor:
    with on_device(device):
        sources = [
            sampling_of(x, size, letterbox, bgr, style.placement) for x in _uploaded(images, device)
        ]
        rows = [table_row(x, [plane.tensor.data_ptr() for plane in x.planes]) for x in sources]
        [table] = upload([torch.tensor(rows, dtype=torch.int64, device="cpu")], device)
    return render(size, channels, table, torch.float32, None, style)
