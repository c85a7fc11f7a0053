"""`--follow`: a line of JSON for each arrival, while the jobs of cameras run."""

import json
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from datetime import datetime, timedelta
from pathlib import Path

from fastdet.files import absolute, naming, replacing
from fastdet.report.arrivals import Arrival, ArrivalFinder
from fastdet.report.clocks import camera_clock
from fastdet.report.selection import Selection
from fastdet.store.feed_tail import FeedTail, record_stamps
from fastdet.store.kept_pictures import KeptPictures
from fastdet.store.locks import Busy, locked
from fastdet.store.paths import stamp_of
from fastdet.store.saved_results import SavedSource, feed_folders_in, is_from_camera
from fastdet_kernels.errors import FastdetError

SECONDS_BETWEEN_LOOKS = 0.1
_MARKS = ".fastdet-follow.json"
_FIRST_RUN_LOOKS_BACK = timedelta(minutes=5)
_WARM_UP = timedelta(minutes=10)  # Read again in silence, to learn what is parked where.

Mark = tuple[str, int]
"""A file's stamp and a frame's number. The arrivals up to that record have been announced."""


def announce_arrivals(selection: Selection, out: Path, announce: Callable[[str], None]) -> None:
    """Announce each arrival once, until interrupted. `out` keeps the place for the next run."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(out / _MARKS, seconds=0))
        except Busy:
            raise FastdetError(
                f"{out}: another --follow keeps its place here. Choose another --out"
            ) from None
        marks, cameras = _read_marks(out / _MARKS), dict[Path, _Camera]()
        while True:
            for folder in feed_folders_in(selection.results.path):
                if folder not in cameras:
                    cameras[folder] = _Camera(selection, folder, marks.get(folder.name))
                for mark, lines in cameras[folder].news():
                    # The place is saved first, so that a kill cannot make a line come twice.
                    before, marks = marks, marks | {folder.name: mark}
                    _write_marks(out / _MARKS, marks)
                    try:
                        announce(lines)
                    except (OSError, FastdetError):  # Nobody got it, so the next run tries again.
                        _write_marks(out / _MARKS, before)
                        raise
            time.sleep(SECONDS_BETWEEN_LOOKS)


class _Camera:
    def __init__(self, selection: Selection, folder: Path, mark: Mark | None) -> None:
        stamps = record_stamps(folder)
        self._mark = mark or (_earlier(max(stamps, default=""), _FIRST_RUN_LOOKS_BACK), -1)
        self._is_saved, self._is_catching_up = mark is not None, True
        too_old = [x for x in stamps if x < _earlier(self._mark[0], _WARM_UP)][:-1]
        self._tail, self._selection = FeedTail(folder, set(too_old)), selection
        self._finder, self._last_time = ArrivalFinder(selection), 0.0
        self._source = SavedSource("", Path(folder.name), True, iter(()), None, is_feed=True)
        self._source.pictures = KeptPictures(folder)

    def news(self) -> Iterator[tuple[Mark, str]]:
        """A mark to save and the lines up to it, for each new arrival and each new file."""
        if not self._is_saved:
            self._is_saved = True
            yield self._mark, ""
        for stamp, record in self._tail.new_records():
            if not is_from_camera(record):
                warnings.warn(f"{self._source.name}: only cameras are followed", stacklevel=1)
                continue
            self._source.label, now = record["source"], record["time"] or 0.0
            step, self._last_time = now - self._last_time, now
            new = []
            for arrival in self._finder.see(self._source, self._selection.merged(record), step):
                if not arrival.is_announced and self._finder.is_chosen(arrival):
                    arrival.is_announced = True
                    new.append(arrival)
            is_known = self._is_catching_up and (stamp, record["frame"]) <= self._mark
            if not is_known and (new or stamp != self._mark[0]):
                self._mark = stamp, record["frame"]
                yield self._mark, "".join(map(_line, new))
        self._is_catching_up = False


def _line(arrival: Arrival) -> str:
    source, kept_at = arrival.source, arrival.kept_at
    picture = source.pictures and kept_at and str(absolute(source.pictures.path(kept_at)))
    fields = {
        "source": source.label, "start": arrival.start, "name": arrival.name,
        "score": arrival.score, "clock": camera_clock(source).text(arrival.start),
        "zone": arrival.zone, "picture": picture,
    }  # fmt: skip
    return json.dumps(fields) + "\n"


def _earlier(stamp: str, span: timedelta) -> str:
    with suppress(ValueError):
        return stamp_of(datetime.fromisoformat(stamp) - span)
    return ""


def _read_marks(path: Path) -> dict[str, Mark]:
    with naming(path):
        content = path.read_bytes() if path.exists() else b"{}"
    try:
        return {name: (str(x[0]), int(x[1])) for name, x in json.loads(content).items()}
    except (ValueError, TypeError, LookupError, AttributeError):
        raise FastdetError(f"{path}: this file is damaged. Delete it to start anew") from None


def _write_marks(path: Path, marks: dict[str, Mark]) -> None:
    with replacing(path, durable=True) as partial:
        partial.write_text(json.dumps(marks))
