"""The date and time of saved records, where their source tells it. None is ever guessed."""

import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from pathlib import Path
from typing import Literal

from fastdet.media.recording_times import exif_time, video_creation_time
from fastdet.report.name_times import pattern_of, time_in_name
from fastdet.report.selection import Selection
from fastdet.store.saved_results import SavedSource
from fastdet.wording import counted
from fastdet_kernels.errors import FastdetError

ClockKind = Literal["camera", "creation_time", "exif", "name"]
COLUMNS = "clock", "end_clock", "clock_from"
KINDS: dict[ClockKind, str] = {
    "camera": "the time at which a camera's frames came",
    "creation_time": "a video's creation_time",
    "exif": "a photo's EXIF time",
    "name": "the date and time in a file's name",
}
_EPOCH = datetime(1970, 1, 1)
_SECONDS_OF_AGREEMENT = 60
_SERIAL = re.compile(r"(?<![A-Za-z\d])(?=[A-F]*\d)[\dA-F]{4,}(?![A-Za-z\d])")
_DATE_FOLDERS = re.compile(r"(?<![^/])(19|20)\d\d([-_./]?\d\d){1,3}(?=/)")
_LAST_COUNTER = re.compile(r"\d{3,}(?=[^\d/]*\.\w+$)")


@dataclass(frozen=True, slots=True)
class Clock:
    """Turns the times in one source's records into dates."""

    kind: ClockKind
    origin: float
    """The seconds from 1970 to the source's time 0, as if in UTC where there is no `zone`."""
    zone: tzinfo | None
    """A time in UTC is shown in this computer's zone, and any other as it was written."""
    camera: str
    """The source's path, with `*` for what differs between the files of one camera."""
    is_named_by_time: bool = False
    """The source is named as a recorder names its files, so those of one `camera` show one view."""

    def at(self, time: float | None) -> datetime | None:
        seconds = self.origin + (time or 0)
        try:
            if self.zone is None:
                return _EPOCH + timedelta(seconds=seconds)
            moment = datetime.fromtimestamp(seconds, self.zone)
            return moment.astimezone() if self.zone is UTC else moment
        except (OverflowError, OSError, ValueError):  # A damaged video can give any time.
            return None

    def on_the_wall(self, time: float | None) -> float | None:
        moment = self.at(time)
        return round(on_the_wall(moment), 3) if moment else None

    def text(self, time: float | None) -> str | None:
        """As ISO 8601."""
        moment = self.at(time)
        detail = "seconds" if time is None else "milliseconds"
        return moment.isoformat(timespec=detail) if moment else None


def camera_clock(source: SavedSource) -> Clock:
    return Clock("camera", 0.0, UTC, source.label)


def on_the_wall(moment: datetime) -> float:
    """The seconds since 1970 that a clock on the wall shows, which need no zone to be read."""
    return (moment.replace(tzinfo=None) - _EPOCH).total_seconds()


def clock_cells(
    clock: Clock | None, start: float | None, end: float | None
) -> tuple[str | None, ...]:
    """A table's `COLUMNS`."""
    if clock is None:
        return None, None, None
    return clock.text(start), None if end is None else clock.text(end), clock.kind


class Clocks:
    """Finds each source's clock once. What a file states comes before what its name tells."""

    def __init__(self, selection: Selection, name_format: str | None = None) -> None:
        """Names that fit `name_format` come first instead."""
        self._selection, self._pattern = selection, pattern_of(name_format) if name_format else None
        self._known: dict[tuple[Path, str], Clock | None] = {}
        self._has_fitted, self._disputed = False, list[Path]()

    def of(self, source: SavedSource) -> Clock | None:
        if source.name in self._selection.lacking_rate:
            return None
        if (key := (source.name, source.label)) not in self._known:
            self._known[key] = self._find(source)
        return self._known[key]

    def warn_of_doubts(self) -> None:
        if self._pattern and not self._has_fitted:
            warnings.warn("--clock: no file's name fits this format", stacklevel=1)
        if self._disputed:
            files = counted(len(self._disputed), "file")
            warnings.warn(
                f"name and header tell different times in {files}, such as {self._disputed[0]}. "
                "The header's is used. To go by the names, give their format with --clock",
                stacklevel=1,
            )

    def _find(self, source: SavedSource) -> Clock | None:
        if source.is_camera:
            return camera_clock(source)
        if source.is_feed:
            return None
        path = source.label.replace("\\", "/")
        if self._pattern and (named := time_in_name(path, self._pattern)):
            self._has_fitted = True
            return _clock("name", *named)
        named, stated = time_in_name(path), self._stated_time(source)
        if stated is None:
            return named and _clock("name", *named)
        kind: ClockKind = "creation_time" if source.is_video else "exif"
        if not named:
            return _clock(kind, stated, _LAST_COUNTER.sub("*", path), is_named_by_time=False)
        if shown := (clock := _clock(kind, stated, named[1])).at(0):
            offs = (abs(on_the_wall(named[0]) - on_the_wall(x)) for x in (stated, shown))
            self._disputed += [source.name] * (min(offs) > _SECONDS_OF_AGREEMENT)
        return clock

    def _stated_time(self, source: SavedSource) -> datetime | None:
        results = self._selection.results
        with suppress(FastdetError):
            path = results.locate(source)
            if source.is_video:
                return video_creation_time(path, results.choice.track)
            return exif_time(path)
        return None


def _clock(kind: ClockKind, moment: datetime, path: str, is_named_by_time: bool = True) -> Clock:
    """`path` has a `*` in place of its time or its counter."""
    before, star, after = path.partition("*")
    camera = _DATE_FOLDERS.sub("*", before) + star + _SERIAL.sub("*", after)
    origin = moment.timestamp() if moment.tzinfo else on_the_wall(moment)
    return Clock(kind, origin, moment.tzinfo, camera, is_named_by_time)
