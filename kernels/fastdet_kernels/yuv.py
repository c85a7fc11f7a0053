"""Video frames as a decoder leaves them."""

from functools import cache
from typing import Literal, NamedTuple

from torch import Tensor

Matrix = Literal["bt601", "bt709", "bt2020"]
# Each term is rounded down by itself, as FFmpeg does on x86. That is about a level too dark, but
# exact arithmetic moves a small model's scores by up to 0.19 from those on FFmpeg's pixels.
COLOR_BITS = 13

# The shares of red and of blue in the luma.
_LUMA = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}


class Orientation(NamedTuple):
    """What makes stored pixels upright, in this order."""

    transpose: bool = False
    flip_y: bool = False
    flip_x: bool = False


class YuvImage(NamedTuple):
    """8-bit 4:2:0 planes: `y` is [H, W], and `u` and `v` are half that, rounded up."""

    y: Tensor
    u: Tensor
    v: Tensor
    matrix: Matrix = "bt601"
    full_range: bool = False
    orientation: Orientation = Orientation()
    pixel_aspect: float = 1.0
    """The width of a pixel over its height, in the upright picture. A letterbox honours it."""

    @property
    def size(self) -> tuple[int, int]:
        """The upright picture's (height, width)."""
        height, width = self.y.shape
        return (width, height) if self.orientation.transpose else (height, width)


@cache
def to_rgb(matrix: Matrix, full_range: bool) -> tuple[int, ...]:
    """The zero points of y, u and v, then their fixed-point weights in red, green and blue."""
    red, blue = _LUMA[matrix]
    green = 1 - red - blue
    black, luma, chroma = (0, 1, 2) if full_range else (16, 255 / 219, 255 / 112)
    from_u, from_v = chroma * (1 - blue), chroma * (1 - red)
    rows = (0, from_v), (-from_u * blue / green, -from_v * red / green), (from_u, 0)
    weights = (round(weight * 2**COLOR_BITS) for row in rows for weight in (luma, *row))
    return black, 128, 128, *weights
