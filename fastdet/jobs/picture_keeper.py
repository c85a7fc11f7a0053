"""Choosing the few frames of a camera to keep as pictures, for its report and for `--follow`."""

import math
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fastdet.media.jpeg_files import save_jpeg, shrunk
from fastdet.report.geometry import iou
from fastdet.report.visitors import Visitors
from fastdet.store.kept_pictures import picture_path
from fastdet.store.records import Record

_LONGEST_SIDE, _QUALITY = 1920, 80
_MOST_OF_ONE_OBJECT = 4
_ROOM_FOR_RECORDS = 2**30  # In bytes. Pictures must not fill the disk that the records need.
_SECONDS_BETWEEN_MOVES, _SECONDS_BETWEEN_RETURNS = 2.0, 30.0


class PictureKeeper:
    """Keeps a frame when an object comes or sets off, and a few more as it moves on.

    For events, it also keeps one when a class is seen again, which flicker would do too often.
    """

    def __init__(self, feed_folder: Path) -> None:
        self._folder, self._visitors = feed_folder, Visitors()
        self._last_time, self._last_kept, self._last_names = 0.0, -math.inf, set[str]()
        self._kept_for: dict[str, float] = {}

    def offer(self, record: Record, bgr: Callable[[], np.ndarray]) -> None:
        """Call this for each record, before it is written. A reader then finds its picture."""
        now, names = record["time"] or 0.0, {x["name"] for x in record["detections"]}
        believed = self._visitors.see(None, record, now - self._last_time)
        boxes = {visitor: found["box"] for visitor, (_, _, found) in believed}
        has_returned = any(
            abs(now - self._kept_for.get(name, 0)) >= _SECONDS_BETWEEN_RETURNS
            for name in names - self._last_names
        )
        has_moved_on = now - self._last_kept >= _SECONDS_BETWEEN_MOVES and any(
            0 < len(x.notes) < _MOST_OF_ONE_OBJECT and not iou(x.notes[-1], box)
            for x, box in boxes.items()
        )
        self._last_time, self._last_names = now, names
        if self._visitors.has_believed or has_returned or has_moved_on:
            if _free_bytes(self._folder) > _ROOM_FOR_RECORDS:
                save_jpeg(shrunk(bgr(), _LONGEST_SIDE), picture_path(self._folder, now), _QUALITY)
            self._last_kept = now
            self._kept_for |= dict.fromkeys(names, now)
            for visitor, box in boxes.items():
                if len(visitor.notes) < _MOST_OF_ONE_OBJECT:
                    visitor.notes.append(box)


def _free_bytes(folder: Path) -> int:
    """On the disk where `folder` is, or will be."""
    return shutil.disk_usage(next(x for x in (folder, *folder.parents) if x.exists())).free
