"""What a report has found, gathered one source at a time for its page and its summary."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

from fastdet.report.arrivals import Arrival
from fastdet.report.clocks import ClockKind, Clocks
from fastdet.report.counts import Counts
from fastdet.report.events import ClassEvent, Timeline
from fastdet.report.pictures import Thumbnail
from fastdet.report.selection import Points, Selection
from fastdet.report.tracks import Crossing, Track
from fastdet.store.saved_results import SavedSource

MOST_SHOWN = 50_000
"""The page holds so many events and arrivals, those with the best scores. The tables have all."""
_Event = TypeVar("_Event", bound=ClassEvent)


class Findings:
    """What was not asked for is None.

    Attributes:
        videos: The stretches that each one's records cover.
        empty_photos: The name and the clock on the wall of each.
        clock_kinds: How many sources have each kind of clock, or none.
        linked: How many pictures and clips the page needs beside it, once it is written.
    """

    def __init__(self, selection: Selection, clocks: Clocks, lines: Sequence[Points]) -> None:
        self.selection, self.clocks, self.lines = selection, clocks, lines
        self.arrivals: list[Arrival] | None = None
        self.tracks: list[Track] | None = None
        self.counts: Counts | None = None
        self.videos: dict[SavedSource, list[list[float]]] = {}
        self.frames = self.photos = 0
        self.empty_photos: list[tuple[str, float | None]] = []
        self.photos_of_other_things: list[tuple[str, float | None]] = []
        self.event_totals, self.linked = Counter[str](), Counter[str]()
        self.clock_kinds = Counter[ClockKind | None]()
        self.thumbnails: dict[ClassEvent, Thumbnail] = {}
        self.clips: dict[ClassEvent, Path] = {}
        self._events: list[ClassEvent] = []

    def add(self, timeline: Timeline, is_empty: bool) -> None:
        """`is_empty` tells whether a photo without events shows nothing else either."""
        source, clock = timeline.source, self.clocks.of(timeline.source)
        self.clock_kinds[clock.kind if clock else None] += 1
        if source.is_video:
            self.videos[source] = timeline.watched
            self.frames += timeline.frames
        else:
            self.photos += 1
            if not timeline.events:
                photos = self.empty_photos if is_empty else self.photos_of_other_things
                photos.append((source.name.as_posix(), clock.on_the_wall(0) if clock else None))
        self.event_totals.update(x.name for x in timeline.events)
        self._events += timeline.events
        if len(self._events) > 2 * MOST_SHOWN:
            self._events = _best(self._events)

    def shown_events(self) -> list[ClassEvent]:
        return _best(self._events)

    def shown_arrivals(self) -> list[Arrival]:
        return _best(self.arrivals or [])

    def crossings(self) -> Iterator[tuple[Track, Crossing]]:
        return ((track, x) for track in self.tracks or () for x in track.crossings)


def _best(events: list[_Event]) -> list[_Event]:
    if len(events) <= MOST_SHOWN:
        return events
    best = set(heapq.nlargest(MOST_SHOWN, events, attrgetter("score")))
    return [x for x in events if x in best]
