"""Every accepted kind of image as upright pixels. Alpha is not blended, as in Darknet."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from os import PathLike
from typing import NamedTuple

import cv2
import numpy as np
import PIL.Image
import torch
from PIL.ImageFile import ImageFile
from torch import Tensor

from fastdet.files import StrPath, naming
from fastdet.media.choice import ValueRange, checked_range
from fastdet.media.depth import to_bytes
from fastdet.media.stills.page import Page, Unreadable, upright, with_stencil_shown
from fastdet.options import Color
from fastdet_kernels.errors import FastdetError

Encoded = bytes | bytearray | memoryview
"""The contents of an image file."""
Image = StrPath | Encoded | PIL.Image.Image | np.ndarray | Tensor

_MAX_FILE_BYTES = 2**31 - 1  # Some of the decoders can address no more.
# A PIL image may be in a batch twice, and two threads would then move its file's position.
_PILLOW_FILE_LOCK = threading.Lock()
# A file's first bytes choose its reader in `stills`, since names often lie.
_SIGNATURES = re.compile(
    rb"(?P<jpeg>\xff\xd8\xff)"
    rb"|(?P<pillow>\x89PNG|GIF8|RIFF....WEBP|....ftyp(?:....){0,8}avi[fs])"
    rb"|(?P<tiff>II[*+]\0|MM\0[*+])"
    rb"|(?P<heif>....ftyp(?:he[iv][cxms]|m[is]f1))",
    re.DOTALL,
)


class Picture(NamedTuple):
    """An image's upright pixels, and the order of their channels."""

    pixels: np.ndarray | Tensor
    """[H, W, 1 or 3], as uint8 or as float32 from 0 to 1. A tensor only if it is on a GPU."""
    color: Color
    full_size: tuple[int, int] | None = None
    """The image's own (height, width), if it was decoded smaller than that."""

    @property
    def size(self) -> tuple[int, int]:
        return self.full_size or (self.pixels.shape[0], self.pixels.shape[1])

    @property
    def pixel_aspect(self) -> float:
        """The width of a pixel over its height."""
        return 1.0

    def bgr(self) -> np.ndarray:
        """The pixels as BGR bytes on the host, without a copy if that is what they are."""
        pixels, color, _ = self
        if pixels.dtype not in (np.uint8, torch.uint8):
            pixels = (pixels.clip(0, 1) * 255).round()
        # A device interleaves the bytes far faster than the host would.
        if isinstance(pixels, Tensor):
            pixels = pixels.byte().contiguous().numpy(force=True)
        pixels = pixels.astype(np.uint8, copy=False)
        if pixels.shape[2] == 1:
            return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR)
        return pixels if color == "bgr" else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)


class AnamorphicPicture(Picture):
    """A video's picture whose pixels are not square."""

    pixel_aspect: float = 1.0

    @classmethod
    def of(cls, picture: Picture, pixel_aspect: float) -> Picture:
        shaped = cls(*picture)
        shaped.pixel_aspect = pixel_aspect
        return picture if pixel_aspect == 1 else shaped


def read_pages(path: StrPath, value_range: ValueRange | None = None) -> Iterator[np.ndarray]:
    """Each page of an image file, or frame of an animation, lazily, as upright 8-bit BGR.

    Args:
        value_range: The values of black and white, for pages of more than 8 bits.
    """
    yield from (np.asarray(page.pixels) for page in read_pictures(path, value_range))


def read_image(file: StrPath | Encoded, value_range: ValueRange | None = None) -> np.ndarray:
    """The only page of an image file or of its contents, as `read_pages` gives it."""
    return np.asarray(read_picture(file, value_range).pixels)


def read_pictures(
    file: StrPath | Encoded, value_range: ValueRange | None = None, least_side: int | None = None
) -> Iterator[Picture]:
    """Each page of an image file or of its contents, in BGR.

    Args:
        least_side: Decode a large JPEG file at a half, a quarter or an eighth of its size, as long
            as both sides keep this length.
    """
    value_range, data = checked_range(value_range), _contents(file)
    if least_side:
        from fastdet.media.stills.jpeg import reduced

        if found := reduced(data, least_side):
            yield Picture(found[0], "bgr", full_size=found[1])
            return
    yield from (Picture(x, "bgr") for x in _decode_pages(data, _name_of(file), value_range))


def read_picture(
    file: StrPath | Encoded, value_range: ValueRange | None = None, least_side: int | None = None
) -> Picture:
    """As `read_pictures`, for a file of one page. A file of several pages is an error."""
    pages = read_pictures(file, value_range, least_side)
    picture = next(pages)
    if next(pages, None) is not None:
        raise FastdetError(
            f"{_name_of(file)}: expected one picture, and this file has several pages or frames. "
            "`fastdet detect` takes each, and `fastdet.media.images.read_pages` gives them"
        )
    return picture


def _name_of(file: StrPath | Encoded) -> StrPath:
    return "image" if isinstance(file, Encoded) else file


def _contents(file: StrPath | Encoded) -> bytes:
    def check(size: int) -> None:
        if size > _MAX_FILE_BYTES:
            raise FastdetError(f"{_name_of(file)}: expected an image file of under 2 GiB")

    if isinstance(file, Encoded):
        check(memoryview(file).nbytes)
        return bytes(file)
    with naming(file), open(file, "rb", buffering=0) as opened:  # noqa: PTH123
        check(os.fstat(opened.fileno()).st_size)
        return opened.readall()


@cache
def _reader(name: str) -> Callable[[bytes], Iterator[Page]]:
    """The `read` function of the module in `stills` with this name."""
    return import_module(f"fastdet.media.stills.{name}").read  # type: ignore[no-any-return]


def _decode_pages(
    data: bytes, name: StrPath, value_range: ValueRange | None
) -> Iterator[np.ndarray]:
    if not data:
        raise FastdetError(f"{name}: the file is empty")
    signature = _SIGNATURES.match(data)
    read = _reader(signature.lastgroup if signature else "opencv")
    try:
        for page in read(data):
            pixels = to_bytes(page.pixels, name, value_range, page.bits, page.others)
            pixels = upright(pixels, page.orientation)
            is_grey = pixels.ndim == 2 or pixels.shape[2] == 1
            yield (
                cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR)
                if is_grey
                else np.ascontiguousarray(pixels)
            )
    except Unreadable as error:
        raise FastdetError(f"{name}: {error}") from error
    except PIL.Image.DecompressionBombError as error:
        most = 2 * (PIL.Image.MAX_IMAGE_PIXELS or 0)
        raise FastdetError(
            f"{name}: expected at most {most:,} pixels in this kind of image. Save it as PNG"
        ) from error
    except (FastdetError, ImportError, MemoryError):
        raise
    except Exception as error:  # Decoders raise a dozen kinds for bad data.
        raise FastdetError(f"{name}: the file is damaged: {str(error).strip()}") from error


def as_picture(
    image: Image, color: Color, value_range: ValueRange | None = None, least_side: int | None = None
) -> Picture:
    """The upright pixels of any kind of image.

    `color` is the channel order of a NumPy array. Files are read as BGR; PIL images and tensors
    are RGB. `least_side` is that of `read_pictures`.
    """
    if isinstance(image, str | PathLike | Encoded):
        return read_picture(image, value_range, least_side)
    if isinstance(image, np.ndarray):
        return Picture(_from_array(image, value_range), color)
    if isinstance(image, PIL.Image.Image):
        return Picture(_from_pil(image, value_range), "rgb")
    if isinstance(image, Tensor):
        return Picture(_from_tensor(image, value_range), "rgb")
    hint = ", which is what cv2.imread gives for a file that it can't read" if image is None else ""
    raise FastdetError(
        "image: expected a path, a file's bytes, a PIL image, a NumPy array or a tensor, "
        f"got {type(image).__name__}{hint}"
    )


def _from_pil(image: PIL.Image.Image, value_range: ValueRange | None) -> np.ndarray:
    from fastdet.media.stills.pillow import orientation_of, values_of

    name = getattr(image, "filename", None) or "image"
    with naming(name):  # Pillow decodes at first use.
        if data := _undecoded_file(image):
            return cv2.cvtColor(next(_decode_pages(data, name, value_range)), cv2.COLOR_BGR2RGB)
        pixels = _from_array(with_stencil_shown(values_of(image)), value_range, name)
        return np.atleast_3d(upright(pixels, orientation_of(image)))


def _undecoded_file(image: PIL.Image.Image) -> bytes | None:
    """The file behind a newly opened image, if Pillow could hide its damage or its low bytes."""
    if not isinstance(image, ImageFile) or not image.tile or not image.fp or image.decoderconfig:
        return None
    if image.format not in ("JPEG", "MPO", "PNG", "TIFF", "AVIF") or image.tell():
        return None
    with _PILLOW_FILE_LOCK:
        image.fp.seek(0)
        return image.fp.read()


def _from_array(
    array: np.ndarray, value_range: ValueRange | None, name: StrPath = "image"
) -> np.ndarray:
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or not pixels.size or pixels.shape[2] > 4:
        raise FastdetError(f"image: expected shape [H, W, 1 to 4], got {list(array.shape)}")
    if pixels.dtype.kind not in "uif":
        raise FastdetError(f"image: expected integers or floats, got {pixels.dtype}")
    if pixels.dtype == np.uint8 and pixels.shape[2] == 4:
        return cv2.cvtColor(pixels, cv2.COLOR_BGRA2BGR)
    return to_bytes(pixels[..., : 3 if pixels.shape[2] > 2 else 1], name, value_range)


def _from_tensor(tensor: Tensor, value_range: ValueRange | None) -> np.ndarray | Tensor:
    if tensor.ndim != 3 or not tensor.numel() or len(tensor) > 4:
        raise FastdetError(f"image: expected shape [1 to 4, H, W], got {list(tensor.shape)}")
    pixels = tensor.detach()[: 3 if len(tensor) > 2 else 1].permute(1, 2, 0)
    if pixels.is_floating_point():
        pixels = pixels.float()
    if pixels.is_floating_point() and not value_range:
        low, high = torch.stack(pixels.aminmax()).tolist()
        if not -0.5 <= low <= high <= 1.5:  # Bicubic resizing overshoots a little.
            raise FastdetError(f"image: expected floats from 0 to 1, got {low:g} to {high:g}")
    elif pixels.dtype is not torch.uint8:
        return _from_array(pixels.numpy(force=True), value_range)
    return pixels if pixels.is_cuda else pixels.numpy(force=True)
