"""Events: the stretches of one source in which one class is seen."""

import sys
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from fastdet.plain_data import Detection
from fastdet.report import clocks
from fastdet.report.clocks import Clock
from fastdet.report.pace import marking_outages
from fastdet.store.records import Record
from fastdet.store.saved_results import SavedSource

COLUMNS = "source", "start", "end", "name", "score", "frame", "time", "count", *clocks.COLUMNS
_SLACK = 0.002  # Matroska rounds each time to a millisecond.


@dataclass(slots=True, eq=False)
class ClassEvent:
    """A stretch of a video in which one class is seen. On an image's page, its times are None."""

    source: SavedSource
    name: str
    start: float | None
    end: float | None = None
    score: float = -1.0
    """The best score. `frame` and `time` tell the first frame that has it."""
    frame: int = 0
    time: float | None = None
    further_scores: tuple[float, ...] = ()
    """The best score that a frame's second best object had, that of a third, and so on."""
    kept_at: float | None = None
    """For a camera, the time of the best frame that was kept. The fields below then describe it."""
    width: int = 0
    height: int = 0
    boxes: "array[float]" = field(default_factory=lambda: array("f"))
    """The corners and the score of each box, one after another. A list takes 8 times more."""

    @property
    def count(self) -> int:
        """The most objects of the class in one frame."""
        return 1 + len(self.further_scores)

    def clip_span(self) -> tuple[float, float]:
        return self.start or 0, self.end or 0

    def add(self, record: Record, found: list[Detection]) -> None:
        time = self.end = record["time"]
        score = found[0]["score"]
        if len(found) > 1:
            score, *further = sorted([x["score"] for x in found], reverse=True)
            pairs = zip_longest(further, self.further_scores, fillvalue=0.0)
            self.further_scores = tuple([a if a > b else b for a, b in pairs])
        if score > self.score:
            self.score, self.frame, self.time = score, record["frame"], time
            if self.kept_at is None:
                self.show(record, found, is_kept=False)
        is_kept = self.source.pictures is not None and time in self.source.pictures
        if is_kept and (self.kept_at is None or score > max(self.boxes[4::5])):
            self.show(record, found, is_kept=True)

    def show(self, record: Record, found: list[Detection], is_kept: bool) -> None:
        """Make this frame the event's picture."""
        self.width, self.height = record["width"], record["height"]
        self.boxes = array("f", [value for x in found for value in (*x["box"], x["score"])])
        self.kept_at = record["time"] if is_kept else None


@dataclass
class Timeline:
    """One source's events in order of their start."""

    source: SavedSource
    events: list[ClassEvent] = field(default_factory=list)
    pages_without_events: list[int] = field(default_factory=list)
    frames: int = 0
    watched: list[list[float]] = field(default_factory=list)
    """The start and the end of each stretch that its records cover without an outage."""

    def rows(self, clock: Clock | None, empty_pages: Iterable[int]) -> Iterable[tuple[Any, ...]]:
        """`COLUMNS` for each event, and a row without a class for each empty page of an image."""
        label = self.source.label
        for x in self.events:
            when = clocks.clock_cells(clock, x.start, x.end)
            yield label, x.start, x.end, x.name, x.score, x.frame, x.time, x.count, *when
        for page in empty_pages:
            yield (
                label,
                None,
                None,
                None,
                None,
                page,
                None,
                0,
                *clocks.clock_cells(clock, None, None),
            )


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
            timeline.pages_without_events.append(record["frame"])
        if follows_outage or not timeline.frames:
            timeline.watched.append([time, time])
        timeline.frames, timeline.watched[-1][1] = timeline.frames + 1, time
    return timeline
