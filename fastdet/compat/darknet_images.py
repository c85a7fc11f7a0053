"""Darknet's images: planes of floats from 0 to 1, which scripts reach through a C pointer."""

import ctypes
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fastdet.media.images import as_picture
from fastdet_kernels.errors import FastdetError

_FLOATS = ctypes.POINTER(ctypes.c_float)
_LETTERBOX_FILL = 0.5


@dataclass
class IMAGE:
    """Not a C structure, which would let go of the NumPy array that `data` points into."""

    w: int
    h: int
    c: int
    data: Any


def planes_of(image: IMAGE, count: int = 1) -> Tensor:
    """The [count, C, H, W] floats that `image` points to, without a copy."""
    shape, data = (count, image.c, image.h, image.w), image.data
    # NumPy's pointers know their array. Any other pointer has to be trusted.
    owner = data if isinstance(data, ctypes.Array) else getattr(data, "_arr", None)
    if not data or min(shape) < 1:
        raise FastdetError(f"image: expected pixels, got none for a shape of {shape}")
    if owner is not None and (held := memoryview(owner).nbytes // 4) < np.prod(shape):
        raise FastdetError(f"image: expected floats for a shape of {shape}, got only {held:,}")
    return torch.from_numpy(np.ctypeslib.as_array(ctypes.cast(data, _FLOATS), shape))


def _image_of(planes: Tensor) -> IMAGE:
    _, channels, height, width = planes.shape
    return IMAGE(width, height, channels, planes.contiguous().numpy().ctypes.data_as(_FLOATS))


def resized(planes: Tensor, size: tuple[int, int]) -> Tensor:
    """As Darknet resizes, with the centres of the corner pixels kept in place."""
    if planes.shape[2:] == size:
        return planes
    return functional.interpolate(planes, size, mode="bilinear", align_corners=True)


def fitted_size(size: tuple[int, int], box: tuple[int, int]) -> tuple[int, int]:
    """The (height, width) that a picture of this size has in a letterbox."""
    if box[1] * size[0] < box[0] * size[1]:
        return max(1, size[0] * box[1] // size[1]), box[1]
    return box[0], max(1, size[1] * box[0] // size[0])


def make_image(w: int, h: int, c: int) -> IMAGE:
    return _image_of(torch.from_numpy(np.zeros((1, c, h, w), np.float32)))


def copy_image_from_bytes(image: IMAGE, data: Any) -> None:
    """Fill `image` from the bytes of a uint8 [H, W, C] array, or from a C pointer to them."""
    shape, length = (image.h, image.w, image.c), image.h * image.w * image.c
    if isinstance(data, ctypes.c_char_p | ctypes.c_void_p):
        data = ctypes.string_at(data, length)
    if len(pixels := np.frombuffer(data, np.uint8)) != length:
        raise FastdetError(f"data: expected the {length:,} bytes of {shape}, got {len(pixels):,}")
    planes = planes_of(image)[0].numpy()
    planes[:] = pixels.reshape(shape).transpose(2, 0, 1)
    planes /= 255


def load_image(filename: str | bytes, w: int = 0, h: int = 0) -> IMAGE:
    """An image file as RGB, stretched to `w` by `h` unless they are 0."""
    picture = as_picture(os.fsdecode(filename), "rgb")
    pixels = torch.from_numpy(np.array(picture.pixels))
    planes = pixels.permute(2, 0, 1).expand(1, 3, -1, -1) / (
        1 if pixels.is_floating_point() else 255
    )
    planes = planes.flip(1) if picture.color == "bgr" else planes
    return _image_of(resized(planes, (h, w)) if w and h else planes)


def letterbox_image(image: IMAGE, w: int, h: int) -> IMAGE:
    rows, columns = size = fitted_size((image.h, image.w), (h, w))
    top, left = (h - rows) // 2, (w - columns) // 2
    margins = left, w - columns - left, top, h - rows - top
    return _image_of(
        functional.pad(resized(planes_of(image), size), margins, value=_LETTERBOX_FILL)
    )


def rgbgr_image(image: IMAGE) -> None:
    planes = planes_of(image)
    planes.copy_(planes.flip(1))
