"""Where each pixel of a network's input comes from. Both backends read images through this."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fastdet_kernels.yuv import COLOR_BITS, Orientation, YuvImage, to_rgb

ByteImage = Tensor | YuvImage
"""A tensor is uint8 [H, W, 1 or 3]."""

# OpenCV's fixed-point arithmetic, which gives its very pixels.
WEIGHT_BITS = 11
GREY_BITS, GREY_WEIGHTS = 15, (9798, 19235, 3735)

_ALREADY_RGB = (
    0,
    0,
    0,
    *((row == column) << COLOR_BITS for row in range(3) for column in range(3)),
)


Placement = Literal["darknet", "centre", "corner", "snug"]


class InputStyle(NamedTuple):
    """How a family of models wants its pixels. The defaults are Darknet's."""

    placement: Placement = "darknet"
    """Where a letterboxed image lies. "darknet" truncates its size and centres it. "centre" rounds
    its size, as Ultralytics does. "corner" truncates it and starts at the top left, as YOLOX does.
    "snug" is "centre" on a canvas that was cut down to the image's rounded size, or near it.
    """
    fill: float = 127.5
    """The grey around a letterboxed image, from 0 to 255."""
    white: float = 1.0
    """The value that a byte of 255 becomes."""
    bgr: bool = False
    """The network takes blue first."""
    planar: bool = False
    """The batch is stored a channel at a time, and not channels last."""


DARKNET_STYLE = InputStyle()


class Area(NamedTuple):
    """Where an image lies on the canvas."""

    start: tuple[int, int]
    """The top and left of its pixels."""
    size: tuple[int, int]
    """The height and width of its pixels."""
    content: tuple[float, float, float, float]
    """The left, top, width and height by which the model's own program maps boxes back."""


class Plane(NamedTuple):
    tensor: Tensor
    offset: int
    row_step: int
    column_step: int


class Axis(NamedTuple):
    length: int
    """Of the upright image."""
    flipped: int
    first: int
    """The image covers `span` output pixels from this one."""
    span: int
    step: float
    """Image pixels for each output pixel."""


class Sampling(NamedTuple):
    planes: tuple[Plane, ...]
    chroma_shift: int
    """1 if the second and third plane are of half the size."""
    colors: tuple[int, ...]
    rows: Axis
    columns: Axis


def shown_size(size: tuple[int, int], pixel_aspect: float) -> tuple[int, int]:
    """The (height, width) in square pixels, to which a player stretches a picture of this size."""
    height, width = size
    return round(height / min(pixel_aspect, 1)), round(width * max(pixel_aspect, 1))


def covered(image: tuple[int, int], canvas: tuple[int, int], letterbox: bool) -> tuple[int, int]:
    """The (height, width) that an image of this size takes on the canvas."""
    (height, width), (most_rows, most_columns) = image, canvas
    if not letterbox:
        return canvas
    if most_columns * height < most_rows * width:
        return max(1, height * most_columns // width), most_columns
    return most_rows, max(1, width * most_rows // height)


def area_of(
    image: tuple[int, int], canvas: tuple[int, int], letterbox: bool, placement: Placement
) -> Area:
    """The place of an image of this (height, width)."""
    if not letterbox or placement == "darknet":
        rows, columns = covered(image, canvas, letterbox)
        top, left = (canvas[0] - rows) / 2, (canvas[1] - columns) / 2
        # Darknet rounds the top and left down to place the image, but not to map boxes back.
        return Area((int(top), int(left)), (rows, columns), (left, top, columns, rows))
    scale = min(canvas[0] / image[0], canvas[1] / image[1])
    larger = max(canvas[0] / image[0], canvas[1] / image[1])
    if placement == "snug" and all(
        round(x * larger) <= y for x, y in zip(image, canvas, strict=True)
    ):
        scale = larger
    height, width = image[0] * scale, image[1] * scale
    if placement == "corner":
        return Area((0, 0), (max(1, int(height)), max(1, int(width))), (0, 0, width, height))
    rows, columns = max(1, round(height)), max(1, round(width))
    top, left = (canvas[0] - rows) // 2, (canvas[1] - columns) // 2
    return Area((top, left), (rows, columns), (left, top, columns, rows))


def empty_batch(
    shape: tuple[int, ...], style: InputStyle, dtype: torch.dtype, device: torch.device | str
) -> Tensor:
    """Room for [B, C, H, W], stored as `style` asks."""
    if style.planar:
        return torch.empty(shape, dtype=dtype, device=device)
    batch, channels, *size = shape
    return torch.empty(batch, *size, channels, dtype=dtype, device=device).permute(0, 3, 1, 2)


def sampling_of(
    image: ByteImage,
    canvas: tuple[int, int],
    letterbox: bool,
    bgr: bool,
    placement: Placement = "darknet",
) -> Sampling:
    """`bgr` is the channel order of a tensor."""
    if isinstance(image, YuvImage):
        size, turn, colors = image.size, image.orientation, to_rgb(image.matrix, image.full_range)
        shown = shown_size(size, image.pixel_aspect)
        planes = [Plane(x, 0, *x.stride()[:: -1 if turn.transpose else 1]) for x in image[:3]]
    else:
        size, turn, colors = (image.shape[0], image.shape[1]), Orientation(), _ALREADY_RGB
        shown, (down, across, deeper) = size, image.stride()
        channels = (0, 0, 0) if image.shape[2] == 1 else (2, 1, 0) if bgr else (0, 1, 2)
        planes = [Plane(image, channel * deeper, down, across) for channel in channels]
    start, span, _ = area_of(shown, canvas, letterbox, placement)
    rows, columns = (
        Axis(length, int(flipped), first, count, 1 / (count / length))
        for length, flipped, first, count in zip(size, turn[1:], start, span, strict=True)
    )
    return Sampling(tuple(planes), int(isinstance(image, YuvImage)), colors, rows, columns)
