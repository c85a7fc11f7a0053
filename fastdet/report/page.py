"""The report's page. Python gathers its data, and page.js draws and filters it."""

import base64
import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from operator import attrgetter
from os import fsencode
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from fastdet.files import write_whole
from fastdet.report.events import ClassEvent, Timeline
from fastdet.report.selection import Points, Selection
from fastdet.report.tracks import Track
from fastdet.store.saved_results import SavedSource

MOST_EVENTS = 50_000
"""The page shows so many events, those with the best scores. The totals and events.csv have all."""
_MOST_EMBEDDED_BYTES = 10 * 2**20  # Up to here the page holds its thumbnails, and travels alone.


@dataclass
class _Total:
    events: int = 0
    seconds: float = 0.0
    photos: int = 0


class Page:
    """Gathers the totals and the events to show, one source at a time.

    Attributes:
        tracks: How many there were of each class, if they were asked for.
        crossings: How many there were, by line, class and direction.
    """

    def __init__(self, selection: Selection, lines: Sequence[Points], tracks: list[Track] | None):
        self._selection, self._lines = selection, lines
        self.totals = defaultdict[str, _Total](_Total)
        self.videos: dict[SavedSource, tuple[float, float]] = {}
        self.frames = self.photos = self.empty_photos = self.event_count = 0
        self.thumbnails: dict[ClassEvent, Path] = {}
        self.clips: dict[ClassEvent, Path] = {}
        self.tracks = None if tracks is None else Counter(track.name for track in tracks)
        self.crossings = Counter(
            (x.line, x.name, x.direction) for track in tracks or () for x in track.crossings
        )
        self._events: list[ClassEvent] = []

    def add(self, timeline: Timeline) -> None:
        events = timeline.events
        if timeline.source.is_video:
            self.videos[timeline.source] = timeline.start, timeline.end
            self.frames += timeline.frames
        else:
            self.photos, self.empty_photos = self.photos + 1, self.empty_photos + (not events)
            for name in {x.name for x in events}:
                self.totals[name].photos += 1
        for event in events:
            self.totals[event.name].events += 1
            self.totals[event.name].seconds += (event.end or 0) - (event.start or 0)
        self.event_count += len(events)
        self._events += events
        if len(self._events) > 2 * MOST_EVENTS:
            self._keep_best()

    def events_by_source(self) -> list[list[ClassEvent]]:
        """The events that the page shows."""
        self._keep_best()
        return [list(group) for _, group in groupby(self._events, attrgetter("source"))]

    def write(self, path: Path) -> None:
        results = self._selection.results
        loader = jinja2.PackageLoader("fastdet.report", ".")
        environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
        environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
        environment.filters["grouped"] = "{:,}".format
        text = environment.get_template("page.html").render(
            page=self, selection=self._selection, lines=self._lines, data=self._data(path.parent),
            title=results.path.resolve().name, problems=sorted(results.problems.items()),
        )  # fmt: skip
        write_whole(path, text.encode(errors="backslashreplace"))

    def _keep_best(self) -> None:
        if len(self._events) > MOST_EVENTS:
            best = set(heapq.nlargest(MOST_EVENTS, self._events, attrgetter("score")))
            self._events = [x for x in self._events if x in best]

    def _data(self, folder: Path) -> dict[str, Any]:
        self._keep_best()
        selection = self._selection
        totals = sorted(self.totals.items(), key=lambda item: (-item[1].events, item[0]))
        classes = _numbered(name for name, _ in totals)
        sources = _numbered(chain(self.videos, (x.source for x in self._events)))
        files = _numbered(self.thumbnails.values())
        embeds = sum(x.stat().st_size for x in files) <= _MOST_EMBEDDED_BYTES
        rows = [
            (
                sources[x.source], classes[x.name], x.start, x.end, x.score, x.frame, x.count,
                x.width, x.height, [round(corner) for corner in x.boxes],
                files.get(self.thumbnails.get(x)), x in self.clips and _link(self.clips[x], folder),
            )
            for x in self._events
        ]  # fmt: skip
        return {
            "classes": [{"name": name, **vars(total)} for name, total in totals],
            "sources": [{"name": x.name.as_posix(), "span": self.videos.get(x)} for x in sources],
            "thumbnails": [_embedded(x) if embeds else _link(x, folder) for x in files],
            "events": rows,
            "tracks": self.tracks and list(self.tracks.items()),
            "marks": {
                "zone": selection.zones,
                "excluded": selection.excluded_zones,
                "line": self._lines,
            },
        }


def _numbered(items: Iterable[Hashable]) -> dict[Any, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}


def _link(file: Path, folder: Path) -> str:
    return quote(fsencode(file.relative_to(folder).as_posix()))


def _embedded(jpeg: Path) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.read_bytes()).decode()}"
