"""A video frame's YUV 4:2:0 planes, as its decoder left them."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from fastdet_kernels.yuv import Matrix, Orientation, YuvImage


class YuvLayout(NamedTuple):
    """All that stays the same from frame to frame. The stored height and width are even."""

    height: int
    width: int
    lengths: tuple[int, int, int]
    """The bytes in each plane, with the padding that follows each of its rows."""
    matrix: Matrix
    full_range: bool
    orientation: Orientation
    pixel_aspect: float = 1.0
    """The width of a pixel over its height, in the upright picture."""

    @property
    def size(self) -> tuple[int, int]:
        """The upright picture's (height, width)."""
        return (self.width, self.height) if self.orientation.transpose else self[:2]

    def image(self, y: Tensor, u: Tensor, v: Tensor) -> YuvImage:
        """A view of three flat planes."""
        y = y.view(self.height, -1)[:, : self.width]
        u, v = (x.view(self.height // 2, -1)[:, : self.width // 2] for x in (u, v))
        return YuvImage(y, u, v, self.matrix, self.full_range, self.orientation, self.pixel_aspect)


class YuvPlanes(NamedTuple):
    buffers: list[np.ndarray]
    """Flat bytes for y, u and v."""
    layout: YuvLayout

    @property
    def size(self) -> tuple[int, int]:
        """The upright picture's (height, width)."""
        return self.layout.size

    @property
    def pixel_aspect(self) -> float:
        return self.layout.pixel_aspect
