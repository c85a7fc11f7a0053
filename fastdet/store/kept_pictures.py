"""The pictures that a camera's job keeps. Each is named by the time in its frame's record."""

import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from fastdet.store.paths import KEPT_PICTURES, stamp_of

_EPOCH = datetime.fromtimestamp(0, UTC)
_SECONDS_TO_SAVE = 60  # A frame's time is earlier than its picture's file, but by less than this.


def picture_path(feed_folder: Path, frame_time: float) -> Path:
    moment = _EPOCH + timedelta(milliseconds=round(frame_time * 1000))
    return feed_folder / KEPT_PICTURES / f"{stamp_of(moment)}.jpg"


class KeptPictures:
    """Tells which frames of a camera have a picture, even while its job adds more."""

    def __init__(self, feed_folder: Path) -> None:
        self._folder, self._listed_until = feed_folder, time.time() - _SECONDS_TO_SAVE
        self._milliseconds = set[int]()
        for file in (feed_folder / KEPT_PICTURES).glob("*Z.jpg"):
            with suppress(ValueError):
                self._milliseconds.add(round(datetime.fromisoformat(file.stem).timestamp() * 1000))

    def __contains__(self, frame_time: float | None) -> bool:
        if frame_time is None:
            return False
        if self._listed_until < frame_time < time.time() + _SECONDS_TO_SAVE:
            return self.path(frame_time).exists()
        return round(frame_time * 1000) in self._milliseconds

    def path(self, frame_time: float) -> Path:
        return picture_path(self._folder, frame_time)
