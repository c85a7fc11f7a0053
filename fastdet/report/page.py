"""The report's page. This packs its data, and page.js draws and filters it."""

import base64
from collections import Counter
from collections.abc import Hashable, Iterable
from itertools import chain
from operator import attrgetter
from os import fsencode
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from fastdet.files import write_whole
from fastdet.report import findings
from fastdet.report.arrivals import Arrival
from fastdet.report.clocks import KINDS
from fastdet.report.events import ClassEvent
from fastdet.report.findings import Findings
from fastdet.report.pictures import close_up_region
from fastdet.store.saved_results import SavedSource
from fastdet.wording import counted

_MOST_EMBEDDED_BYTES = 10 * 2**20  # With these as text, the page still fits in an email.
_MOST_PERIODS = 5000


def write_page(found: Findings, path: Path) -> None:
    results, data = found.selection.results, _PageData(found, path.parent).packed()
    loader = jinja2.PackageLoader("fastdet.report", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"grouped": "{:,}".format, "counted": counted}
    text = environment.get_template("page.html").render(
        found=found, selection=found.selection, data=data, clock_kinds=KINDS,
        title=results.path.resolve().name, problems=sorted(results.problems.items()),
    )  # fmt: skip
    write_whole(path, text.encode(errors="backslashreplace"))


class _PageData:
    """The findings as lists, in which classes, sources, periods and pictures are numbers.

    Times by the clock are those on the wall, so the page shows the same in any time zone.
    """

    def __init__(self, found: Findings, folder: Path) -> None:
        self._found, self._folder = found, folder
        self._arrivals, self._events = found.shown_arrivals(), found.shown_events()
        commonest = Counter(x.name for x in self._arrivals).most_common()
        commonest += found.event_totals.most_common()
        crossers = (x.name for _, x in found.crossings())
        self._classes = _numbered(chain((name for name, _ in commonest), crossers))
        self._sources = _numbered(chain(found.videos, (x.source for x in self._events)))
        # Tracks are found in a pass of their own, which has other objects for the same sources.
        self._by_name = {(x.name, x.label): number for x, number in self._sources.items()}
        self._cameras: dict[str, int] = {}  # The number of each one's first source.
        watched = found.counts.watched if found.counts else {}
        periods = sorted({(not period.clock, period.start) for _, period in watched})
        self._periods = _numbered(periods if len(periods) <= _MOST_PERIODS else ())
        # Arrivals lead the page, so their pictures are the first to go inside it.
        ranked = *self._arrivals, *sorted(self._events, key=attrgetter("score"), reverse=True)
        pictures = [found.thumbnails[x] for x in ranked if x in found.thumbnails]
        close_ups = (x.close_up for x in pictures if x.close_up)
        self._files = _numbered(chain((x.whole for x in pictures), close_ups))

    def packed(self) -> dict[str, Any]:
        found, selection = self._found, self._found.selection
        crossings = Counter(
            (
                self._by_name.get((track.source.name, track.source.label)), self._classes[x.name],
                _percent(track.score), self._period(track.source, x.time), x.line, x.direction,
            )
            for track, x in found.crossings()
        )  # fmt: skip
        has_arrivals = found.arrivals is not None and found.videos
        data = {
            "classes": list(self._classes),
            "sources": list(map(self._source, self._sources)),
            "pictures": self._pictures(),
            "events": list(map(self._event, self._events)),
            "arrivals": list(map(self._event, self._arrivals)) if has_arrivals else None,
            "crossings": [(*key, count) for key, count in crossings.items()],
            "empty": found.empty_photos[: findings.MOST_SHOWN],
            "others": found.photos_of_other_things[: findings.MOST_SHOWN],
            "every": found.counts and found.counts.seconds,
            "periods": [(start, not lacks_clock) for lacks_clock, start in self._periods],
            "zones": selection.zones,
            "excluded": selection.excluded_zones,
            "lines": found.lines,
        }
        if clips := {found.clips[x] for x in (*self._arrivals, *self._events) if x in found.clips}:
            found.linked["clip"] = len(clips)
        return data

    def _source(self, source: SavedSource) -> dict[str, Any]:
        clock, watched = self._found.clocks.of(source), self._found.videos.get(source)
        packed: dict[str, Any] = {
            "name": source.label if source.is_feed else source.name.as_posix()
        }
        if clock:
            packed["clock"] = clock.kind
        if clock and watched:
            watched = [[clock.on_the_wall(time) or 0 for time in x] for x in watched]
            if clock.is_named_by_time:  # A recorder's files share a timeline.
                packed["camera"] = self._cameras.setdefault(clock.camera, self._sources[source])
        return packed | {"watched": watched} if watched else packed

    def _event(self, x: ClassEvent) -> tuple[Any, ...]:
        clock, picture = self._found.clocks.of(x.source), self._found.thumbnails.get(x)
        clip, files = self._found.clips.get(x), self._files
        row = (
            self._sources[x.source], self._classes[x.name], x.start, x.end,
            clock and clock.on_the_wall(x.start), clock and clock.on_the_wall(x.end),
            _percent(x.score), list(map(_percent, x.further_scores)), x.frame, x.width, x.height,
            [_percent(y) if place % 5 == 4 else round(y) for place, y in enumerate(x.boxes)],
            picture and [files[picture.whole], files.get(picture.close_up), *close_up_region(x)],
            clip and self._link(clip),
        )  # fmt: skip
        if isinstance(x, Arrival):
            return *row, x.zone, self._period(x.source, x.start or 0), x.is_still_there
        return row

    def _period(self, source: SavedSource, time: float) -> int | None:
        period = self._found.counts and self._found.counts.period(source, time)
        return self._periods.get((not period.clock, period.start)) if period else None

    def _pictures(self) -> list[str]:
        """The address of each picture. As many as fit are inside the page."""
        addresses, room = [], _MOST_EMBEDDED_BYTES
        for file in self._files:
            if (room := room - file.stat().st_size) >= 0:
                text = base64.b64encode(file.read_bytes()).decode()
                addresses.append(f"data:image/jpeg;base64,{text}")
            else:
                addresses.append(self._link(file))
                self._found.linked["picture"] += 1
        return addresses

    def _link(self, file: Path) -> str:
        return quote(fsencode(file.relative_to(self._folder).as_posix()))


def _numbered(items: Iterable[Hashable]) -> dict[Any, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}


def _percent(score: float) -> int:
    """A score as the page shows and filters it: rounded down, so that 0.70 passes at 0.70."""
    return int(score * 100 + 2e-5)  # The addend makes up for a float32.
