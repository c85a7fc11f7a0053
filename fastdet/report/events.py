"""Events: the stretches of one source in which one class is seen."""

import sys
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from fastdet.plain_data import Detection
from fastdet.report.pace import marking_outages
from fastdet.store.records import Record
from fastdet.store.saved_results import SavedSource

COLUMNS = "source", "start", "end", "name", "score", "frame", "time", "count"
_SLACK = 0.002  # Matroska rounds each time to a millisecond.


@dataclass(slots=True, eq=False)
class ClassEvent:
    """A stretch of a video in which one class is seen. On an image's page, its times are None."""

    source: SavedSource
    name: str
    start: float | None
    end: float | None = None
    count: int = 0
    """The most objects of the class in one frame."""
    score: float = -1.0
    """The best score. The fields below describe the first frame that has it."""
    frame: int = 0
    time: float | None = None
    width: int = 0
    height: int = 0
    boxes: "array[float]" = field(default_factory=lambda: array("f"))
    """The corners of each of the class's boxes, one after another. A list takes 8 times more."""

    def add(self, record: Record, found: list[Detection]) -> None:
        self.end, self.count = record["time"], max(self.count, len(found))
        if (score := max([x["score"] for x in found])) > self.score:
            self.score, self.frame, self.time = score, record["frame"], record["time"]
            self.width, self.height = record["width"], record["height"]
            self.boxes = array("f", [corner for x in found for corner in x["box"]])


@dataclass
class Timeline:
    """One source's events in order of their start, and the stretch that its records cover."""

    source: SavedSource
    events: list[ClassEvent] = field(default_factory=list)
    empty_pages: list[int] = field(default_factory=list)
    frames: int = 0
    start: float = 0.0
    end: float = 0.0

    def rows(self) -> Iterable[tuple[Any, ...]]:
        """`COLUMNS` for each event, and a row without a class for each empty page of an image."""
        label = self.source.label
        for x in self.events:
            yield label, x.start, x.end, x.name, x.score, x.frame, x.time, x.count
        for page in self.empty_pages:
            yield label, None, None, None, None, page, None, 0


def find_events(source: SavedSource, gap: float) -> Timeline:
    """A source's events. One goes on if its class returns within `gap` seconds of going missing.

    The gap counts from the first record that lacks the class. So consecutive records are in one
    event, however seldom the video was sampled, unless the recording stopped between them.
    """
    timeline, latest = Timeline(source), dict[str, ClassEvent]()
    missed_at: dict[str, float] = {}
    by_name: dict[str, list[Detection]] = {}
    for record, follows_outage in marking_outages(source.records, gap + _SLACK):
        time, before, by_name = record["time"] or 0.0, by_name, {}
        for found in record["detections"]:
            by_name.setdefault(found["name"], []).append(found)
        if follows_outage:
            latest.clear()
        for name in before:
            if name not in by_name:
                missed_at[name] = time
        for name, group in by_name.items():
            has_ended = time - missed_at.pop(name, time) > gap + _SLACK
            if has_ended or name not in latest or not source.is_video:
                latest[name] = ClassEvent(source, sys.intern(name), record["time"])
                timeline.events.append(latest[name])
            latest[name].add(record, group)
        if not by_name and not source.is_video:
            timeline.empty_pages.append(record["frame"])
        if not timeline.frames:
            timeline.start = time
        timeline.frames, timeline.end = timeline.frames + 1, time
    return timeline
