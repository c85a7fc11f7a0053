"""Annotated copies of images and videos."""

import os
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from fastdet.detections import Detections
from fastdet.files import naming, write_whole
from fastdet.media.choice import FrameChoice
from fastdet.store.paths import output_path, piece_path
from fastdet.store.records import Record
from fastdet_kernels.errors import FastdetError

if TYPE_CHECKING:
    from fastdet.media.video.reader import VideoInfo
    from fastdet.media.video.writer import Piece

_LONGEST_JPEG_SIDE = 65500
# Shorter pieces litter the folder and restart the encoder more often. Longer ones are slow to redo.
_PIECE_FRAMES = 480


def draw_record(
    record: Record, names: tuple[str, ...], bgr: np.ndarray, labels: bool
) -> np.ndarray:
    """Draw a record's boxes. Their rounded corners are used, so a resumed run draws the same."""
    found, size = record["detections"], (record["height"], record["width"])
    if size != bgr.shape[:2]:
        raise FastdetError(
            f"{record['source']}: the picture's size differs from its record's. "
            "Delete its results to redo them"
        )
    return Detections.from_json(found, names, size).draw(bgr, labels=labels)


def save_drawn_image(bgr: np.ndarray, path: Path) -> None:
    if max(bgr.shape) > _LONGEST_JPEG_SIDE:
        raise FastdetError(f"{path}: the image is too large to draw as a JPEG file")
    write_whole(path, cv2.imencode(".jpg", bgr)[1].tobytes())


def pieces_of(base: Path) -> list[Path]:
    """The pieces of an unfinished drawn video that are on the disk, in order."""
    return list(takewhile(os.path.exists, (piece_path(base, x) for x in count(0, _PIECE_FRAMES))))


def remove_pieces(pieces: Sequence[Path]) -> None:
    """Delete pieces from the last one back, since a gap would hide those that follow it."""
    for piece in reversed(pieces):
        with naming(piece):
            piece.unlink(missing_ok=True)


class DrawnVideo:
    """A video that is encoded in pieces of a fixed length, which are joined at the end.

    A run goes on from the last whole piece. So the encoder meets the same frames in the same state
    however often the job was stopped, and gives the same pixels.

    Attributes:
        frames: How many frames are drawn.
    """

    def __init__(self, base: Path, recorded: int, choice: FrameChoice) -> None:
        """Keep the whole pieces that lie within the first `recorded` frames."""
        from fastdet.media.video.writer import measure_piece

        self._base, self._choice, self._size, self.frames = base, choice, None, 0
        self._piece: Piece | None = None
        self._times = array("d")
        pieces = pieces_of(base)
        for piece in pieces[: recorded // _PIECE_FRAMES]:
            frames, size = measure_piece(piece)
            if frames != _PIECE_FRAMES:
                break
            self.frames, self._size = self.frames + frames, size
        remove_pieces(pieces[self.frames // _PIECE_FRAMES :])

    def write(self, bgr: np.ndarray, time: float, info: "VideoInfo") -> None:
        if self._piece is None:
            from fastdet.media.video.writer import Piece

            path, self._size = piece_path(self._base, self.frames), self._size or bgr.shape[:2]
            with naming(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            self._piece = Piece(path, self._size, self._choice.rate(info.rate), info.pixel_aspect)
        self._piece.write(bgr, time)
        self._times.append(time)
        self.frames += 1
        if self.frames % _PIECE_FRAMES == 0:
            self._end_piece()

    def finish(self, info: "VideoInfo", times: Iterable[float] | None = None) -> None:
        """Join the pieces. A video that an earlier run began needs the `times` of all frames."""
        from fastdet.media.video.writer import join_pieces

        self._end_piece()
        pieces = [piece_path(self._base, x) for x in range(0, self.frames, _PIECE_FRAMES)]
        path = output_path(self._base, "drawn", is_video=True)
        join_pieces(pieces, times or self._times, self._choice.rate(info.rate), path)
        remove_pieces(pieces)

    def close(self) -> None:
        with suppress(FastdetError):  # The next run counts what did reach the disk.
            self._end_piece()

    def _end_piece(self) -> None:
        piece, self._piece = self._piece, None
        if piece:
            piece.close()
