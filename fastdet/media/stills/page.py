"""What every reader of image files gives, and the checks that they share."""

import struct
from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np

from fastdet.media.depth import Extent
from fastdet.media.tones import HDR_TRANSFERS, tone_mapped

_MAX_PIXELS, _MAX_SIDE = 2**30, 2**20  # The same limits as OpenCV has.
SIZE_LIMIT = f"expected at most {_MAX_PIXELS:,} pixels, and {_MAX_SIDE:,} along a side"
_ORIENTATION_TAG = 0x0112
# By EXIF orientation: whether to transpose, and then the code for cv2.flip.
_TURNS = {
    2: (False, 1), 3: (False, -1), 4: (False, 0),
    5: (True, None), 6: (True, 1), 7: (True, -1), 8: (True, 0),
}  # fmt: skip


class Unreadable(Exception):
    """Why a reader refuses a file. `images.read_pages` adds the file's name."""


class Page(NamedTuple):
    """One picture of an image file, as its reader decoded it."""

    pixels: np.ndarray
    """[H, W, 1 or 3], grey or BGR, with the file's own type of value."""
    orientation: int = 1
    """The EXIF orientation that is still to be applied."""
    bits: int = 16
    """The depth that the file declares, if the values are not bytes."""
    others: Extent | None = None
    """The extent of the file's other pages."""


def check_size(height: int, width: int) -> None:
    if height * width > _MAX_PIXELS or max(height, width) > _MAX_SIDE:
        raise Unreadable(SIZE_LIMIT)


def as_bgr(rgb: np.ndarray) -> np.ndarray:
    """Grey or RGB pixels, with or without alpha, as a page holds them."""
    rgb = with_stencil_shown(np.atleast_3d(rgb))
    if rgb.shape[2] < 3:
        return rgb[..., :1]
    if rgb.dtype in (np.uint8, np.uint16) and rgb.shape[2] <= 4:
        return cv2.cvtColor(rgb, cv2.COLOR_RGBA2BGR)  # Many times as fast as NumPy's copy.
    return rgb[..., 2::-1]


def with_stencil_shown(pixels: np.ndarray) -> np.ndarray:
    """A picture of one colour, drawn by its alpha alone, on white or black. Others are unchanged.

    Icons and QR codes are often stored so, and would be blank without their alpha.
    """
    if pixels.shape[2:] not in ((2,), (4,)) or pixels.dtype not in (np.uint8, np.uint16):
        return pixels
    ink, alpha = pixels[0, 0, :-1], pixels[..., -1:]
    # Checking one row first rules out most pictures quickly.
    is_one_colour = all((x[..., :-1] == ink).all() for x in (pixels[len(pixels) // 2], pixels))
    if not is_one_colour or alpha.min() == alpha.max():
        return pixels
    white = np.iinfo(pixels.dtype).max
    paper, shares = white if ink.mean() < white / 2 else 0, np.linspace(0, 1, white + 1)[:, None]
    by_alpha = np.rint(shares * ink + (1 - shares) * paper).astype(pixels.dtype)
    return np.asarray(by_alpha[alpha[..., 0]])


def for_ordinary_screen(page: Page, primaries: int, transfer: int) -> Page:
    """The page, tone-mapped if `transfer` is HDR. Both numbers are those of ITU-T H.273."""
    if transfer not in HDR_TRANSFERS:
        return page
    bits = 8 if page.pixels.dtype == np.uint8 else page.bits
    planes = cv2.split(page.pixels)[::-1] * (3 // page.pixels.shape[2])
    return page._replace(pixels=tone_mapped(planes, bits, transfer, primaries))


def exif_orientation(exif: bytes) -> int | None:
    """The orientation tag of an EXIF block. Pillow is slower, and warns of flaws in other tags."""
    order = "<" if exif.startswith(b"II") else ">"
    with suppress(struct.error):
        [directory] = struct.unpack_from(f"{order}I", exif, 4)
        [count] = struct.unpack_from(f"{order}H", exif, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, value = struct.unpack_from(f"{order}H6xH", exif, entry)
            if tag == _ORIENTATION_TAG:
                return int(value)
    return None


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """`pixels`, turned and mirrored as an EXIF orientation asks."""
    transpose, flip = _TURNS.get(orientation, (False, None))
    pixels = cv2.transpose(pixels) if transpose else pixels
    return pixels if flip is None else cv2.flip(pixels, flip, pixels if transpose else None)
