"""Telling whether a frame shows anything that the last frame to be detected did not.

Both are shrunk to one value for each cell of a few pixels, in brightness and in colour. That
averages a sensor's noise away, and keeps a small object.
"""

import math
from functools import cached_property

import cv2
import numpy as np

from fastdet.inference.preprocess import Pixels
from fastdet.media.images import Picture
from fastdet.media.planes import YuvPlanes
from fastdet_kernels.cpu.cells import Change, cell_means, compare_cells

WINDOW_SECONDS = 2
"""The first frame in each window of video time is detected, whatever came before it."""

_LONGEST_SIDE_OF_SMALL_VIDEO = 1024  # Its cells have 4x4 pixels. Those of larger video have 8x8.
# The limits are in levels of 255, and rise with the noise. One cell's limit finds small objects.
_CELL_LIMIT, _CELL_LIMIT_PER_NOISE, _HIGHEST_CELL_LIMIT = 8, 4, 24
# The limit on the mean of 4x4 cells finds faint objects and changes of light.
_PATCH_LIMIT, _PATCH_LIMIT_PER_NOISE = 3, 0.8
_BAND_CELLS = 6


class StillFrames:
    """Judges one video's frames in order.

    A verdict depends only on the frame and on the last one that was not still. So a reading that
    begins at any frame that was not still, or at a window's start, gives the same verdicts.
    """

    def __init__(self) -> None:
        self._reference: _Cells | None = None
        self._window = math.nan
        self._busy_rows: slice | None = None

    def is_still(self, picture: Pixels, time: float) -> bool:
        cells, window = _Cells(picture), time // WINDOW_SECONDS
        if self._reference and window == self._window and self._alike(self._reference, cells):
            return True
        self._reference, self._window = cells, window
        return False

    def _alike(self, before: "_Cells", now: "_Cells") -> bool:
        if before.form != now.form or not now.fits_a_cell:
            return False
        # In busy video, a look at where the last change was spares shrinking the whole frames.
        if rows := self._busy_rows:
            if compare_cells(before.band(rows), now.band(rows)).in_a_cell > _HIGHEST_CELL_LIMIT:
                return False
            self._busy_rows = None
        for old, new in zip(before.planes, now.planes, strict=True):
            if _is_more_than_noise(change := compare_cells(old, new)):
                top = max(0, change.row - _BAND_CELLS // 2)
                self._busy_rows = slice(top, top + _BAND_CELLS)
                return False
        return True


class _Cells:
    """A picture's cells, which are computed only when asked for."""

    def __init__(self, picture: Pixels) -> None:
        self._picture, self._size = picture, picture.size
        if isinstance(picture, YuvPlanes):
            self._size = picture.layout[:2]  # As stored, since a turn changes nothing here.
        self._side = 4 if max(self._size) <= _LONGEST_SIDE_OF_SMALL_VIDEO else 8
        self.form, self.fits_a_cell = (type(picture), self._size), min(self._size) >= self._side

    @cached_property
    def planes(self) -> list[np.ndarray]:
        """Brightness and two planes of colour, with the same cells in each."""
        (height, width), side = self._size, self._side
        if not isinstance(self._picture, YuvPlanes):
            return self._of_rows(0, height)
        chroma = (x.reshape(height // 2, -1) for x in self._picture.buffers[1:])
        colour = (cell_means(x, height // 2, width // 2, side // 2) for x in chroma)
        return [*self._of_rows(0, height), *colour]

    def band(self, rows: slice) -> np.ndarray:
        """Some rows of the cells of brightness."""
        top = min(rows.start * self._side, self._size[0] - self._side)
        return self._of_rows(top, min(rows.stop * self._side, self._size[0]))[0]

    def _of_rows(self, top: int, bottom: int) -> list[np.ndarray]:
        """The brightness cells of these rows. Unless the picture is YUV, the colour cells too."""
        picture, shape = self._picture, (bottom - top, self._size[1], self._side)
        if isinstance(picture, YuvPlanes):
            return [cell_means(picture.buffers[0].reshape(self._size[0], -1)[top:bottom], *shape)]
        channels = cv2.split(Picture(picture.pixels[top:bottom], picture.color).bgr())
        cells = cv2.merge([cell_means(channel, *shape) for channel in channels])
        return list(cv2.split(cv2.cvtColor(cells, cv2.COLOR_BGR2YCrCb)))


def _is_more_than_noise(change: Change) -> bool:
    cell_limit = min(_CELL_LIMIT + _CELL_LIMIT_PER_NOISE * change.deviation, _HIGHEST_CELL_LIMIT)
    patch_limit = _PATCH_LIMIT + _PATCH_LIMIT_PER_NOISE * change.deviation
    return change.in_a_cell > cell_limit or change.in_a_patch > patch_limit
