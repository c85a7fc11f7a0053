"""Arrivals: a row for each object that comes into view, or that enters a zone."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastdet.report import clocks
from fastdet.report.clocks import Clock, Clocks
from fastdet.report.events import ClassEvent
from fastdet.report.geometry import is_at_edge, size_of
from fastdet.report.selection import Selection, Zone, depth_in
from fastdet.report.tracklets import Sighting, Visitor
from fastdet.report.visitors import Visitors
from fastdet.store.records import Record
from fastdet.store.saved_results import SavedSource

COLUMNS = (
    *("source", "start", "end", "name", "score", *clocks.COLUMNS),
    *("zone", "still_there", "frame", "time"),
)
_DEAD_BAND = 0.2  # To leave a zone, a box's centre must get clear by this share of its size.
_SECONDS_TO_CHOOSE_A_PICTURE = 10.0
_LONGEST_CLIP = 30.0
# In seconds. A name holds whole ones, and a recorder may repeat a few at the start of a file.
_ROUNDING, _LONGEST_JOIN, _LONGEST_OVERLAP = 1.0, 5.0, 15.0
_THERE_BEFORE = object()


@dataclass(slots=True, eq=False, kw_only=True)
class Arrival(ClassEvent):
    """One object's stay. `source` is where it began, and `frame` and `time` tell its picture.

    If it goes on in a camera's later files, `end` lies beyond the end of its source.
    """

    visitor: Visitor
    zone: str | None
    last_source: SavedSource
    clip_end: float
    is_still_there: bool = True
    """It was in view, and in its zone, when the timeline ended."""
    is_announced: bool = False
    picture_rank: float = -math.inf

    def row(self, clock: Clock | None) -> tuple[Any, ...]:
        return (
            self.source.label, self.start, self.end, self.name, self.score,
            *clocks.clock_cells(clock, self.start, self.end),
            self.zone, int(self.is_still_there), self.frame, self.time,
        )  # fmt: skip

    def clip_span(self) -> tuple[float, float]:
        return self.start or 0, self.clip_end

    def extend(self, sighting: Sighting) -> None:
        source, record, found = sighting
        time = self.end = record["time"] or 0.0
        self.last_source = source
        if found["score"] > self.score:
            self.score = found["score"]
        if source is self.source and (age := time - (self.start or 0)) <= _LONGEST_CLIP:
            self.clip_end = time
            if age <= _SECONDS_TO_CHOOSE_A_PICTURE and found["score"] > self.picture_rank:
                is_cut = is_at_edge(found["box"], record["width"], record["height"])
                self.offer_picture(sighting, found["score"] - is_cut)

    def offer_picture(self, sighting: Sighting, rank: float) -> None:
        source, record, found = sighting
        is_kept = source.pictures is not None and record["time"] in source.pictures
        rank -= 4 * (source.pictures is not None and not is_kept)
        if rank > self.picture_rank:
            self.picture_rank, self.frame, self.time = rank, record["frame"], record["time"]
            self.show(record, [found], is_kept)


class ArrivalFinder:
    """Finds the arrivals on one timeline. Every box takes part, whatever its class and score."""

    def __init__(self, selection: Selection) -> None:
        self._selection, self.visitors = selection, Visitors()
        self._zones: list[Zone | None] = [*selection.zones] or [None]
        self._has_borders = bool(selection.zones or selection.excluded_zones)

    def see(self, source: SavedSource, record: Record, step: float) -> list[Arrival]:
        """Take a record that comes `step` seconds after the last. Returns the arrivals in it."""
        seen = []
        for visitor, sighting in self.visitors.see(source, record, step):
            if not (visitor.has_come or self._has_borders):
                continue
            # Its stay in each zone, and last, its latest sighting of which a picture is kept.
            stays = visitor.notes = visitor.notes or self._first_stays(visitor, sighting)
            for place, zone in enumerate(self._zones):
                depth = self._depth(zone, sighting) if self._has_borders else 0
                stay = stays[place]
                if stay is None and depth >= 0:
                    stay = stays[place] = _begin(visitor, zone, sighting, stays[-1])
                if stay is not None and depth < -_DEAD_BAND:
                    stays[place] = None
                    if stay is not _THERE_BEFORE:
                        stay.is_still_there = False
                elif stay is not None and stay is not _THERE_BEFORE:
                    stay.extend(sighting)
                    seen.append(stay)
            if self._has_borders and source.pictures and sighting[1]["time"] in source.pictures:
                stays[-1] = sighting
        return seen

    def is_chosen(self, arrival: Arrival) -> bool:
        """Whether its best score and its likeliest class so far are selected. This names it."""
        name = arrival.name = arrival.visitor.name
        return self._selection.passes(name, arrival.score) and self._selection.has_class(name)

    def _first_stays(self, visitor: Visitor, sighting: Sighting) -> list[Any]:
        def was_in(zone: Zone | None) -> bool:
            return not visitor.has_come and self._depth(zone, sighting) >= -_DEAD_BAND

        return [*(_THERE_BEFORE if was_in(zone) else None for zone in self._zones), None]

    def _depth(self, zone: Zone | None, sighting: Sighting) -> float:
        """How far the box is inside the zone and outside the excluded ones, in its own sizes."""
        _, record, found = sighting
        depth = depth_in(zone.points, found["box"], record) if zone else math.inf
        for excluded in self._selection.excluded_zones:
            depth = min(depth, -depth_in(excluded, found["box"], record) - 1e-6)
        return depth / size_of(found["box"])


def _begin(visitor: Visitor, zone: Zone | None, first: Sighting, kept: Sighting | None) -> Arrival:
    source, record, found = first
    time = record["time"] or 0.0
    arrival = Arrival(
        source, found["name"], time,
        visitor=visitor, zone=zone and zone.name, last_source=source, clip_end=time,
    )  # fmt: skip
    if kept:  # From before it entered the zone, so any later picture is better.
        arrival.offer_picture(kept, -2)
    return arrival


class Timelines:
    """Finds the arrivals of saved videos. A camera's consecutive files are one timeline.

    Files follow each other if their clocks do, and their names differ only in their last number.
    Where they differ only in the time that they tell, there may be any pause between them.
    """

    def __init__(self, selection: Selection, clocks: Clocks) -> None:
        self._selection, self._clocks = selection, clocks
        self._finder, self._open = ArrivalFinder(selection), dict[Arrival, None]()
        self._last: Clock | None = None
        self._end = self._step = 0.0
        self._found: list[Arrival] = []
        self._places: dict[Path, tuple[Any, ...]] = {}
        for source in selection.results.first_sources():
            if source.is_video and (clock := clocks.of(source)):
                place = _series(clock), len(clock.camera), clock.camera, clock.origin
                self._places[source.name] = place

    def order(self, name: Path) -> tuple[Any, ...]:
        """A key for sources' names that puts each camera's files together, by their clocks."""
        return self._places.get(name, ())

    def watching(self, source: SavedSource) -> SavedSource:
        """Make a source's records count towards the arrivals, as they are read."""
        if source.is_video:
            source.records = self._watched(source, source.records)
        return source

    def arrivals(self) -> list[Arrival]:
        """The selected arrivals, timeline by timeline. Call this after the last source."""
        self._end_timeline()
        return self._found

    def _watched(self, source: SavedSource, records: Iterator[Record]) -> Iterator[Record]:
        clock, last_time = self._clocks.of(source), None
        origin, repeats_until = clock.origin if clock else 0.0, -math.inf
        for record in records:
            time = record["time"] or 0.0
            if last_time is not None:
                step = self._step = time - last_time
            elif not self._goes_on(clock, step := origin + time - self._end):
                self._end_timeline()
            elif abs(step - self._step) < _ROUNDING:
                step = self._step
            elif step <= 0:
                repeats_until = time - step
            if time > repeats_until:
                for arrival in self._finder.see(source, record, step):
                    self._open[arrival] = None
            last_time = time
            yield record
        self._last, self._end = clock, origin + (last_time or 0)

    def _goes_on(self, clock: Clock | None, pause: float) -> bool:
        if not (clock and (last := self._last)) or pause < -_LONGEST_OVERLAP:
            return False
        # Two cameras' short files may lie within the overlap, but they begin together.
        if clock.origin <= last.origin + _ROUNDING * (clock.camera != last.camera):
            return False
        if clock.is_named_by_time and clock.camera == last.camera:
            return True
        is_next = abs(pause) < _LONGEST_JOIN + self._step
        return is_next and _series(clock) == _series(last)

    def _end_timeline(self) -> None:
        finder, by_time = self._finder, []
        for arrival in self._open:
            if finder.is_chosen(arrival) and not arrival.visitor.only_flickered:
                first, last = map(self._clocks.of, (arrival.source, arrival.last_source))
                if first and last:
                    arrival.end = round((arrival.end or 0) + (last.origin - first.origin), 6)
                arrival.is_still_there &= finder.visitors.is_in_view(arrival.visitor)
                by_time.append(((first.origin if first else 0) + (arrival.start or 0), arrival))
        self._found += (arrival for _, arrival in sorted(by_time, key=lambda x: x[0]))
        self._finder, self._open = ArrivalFinder(self._selection), {}


def _series(clock: Clock) -> str:
    """The camera's path without the number at the end of its files' names, if there is one."""
    return re.sub(r"\d+(?=[^\d/*]*\.\w+$)", "*", clock.camera)
