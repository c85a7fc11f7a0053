"""`--every`: arrivals and crossings in each period, and how much of that period was watched."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from fastdet.report.clocks import Clocks, on_the_wall
from fastdet.store.saved_results import SavedSource

_HOUR = 3600


class Period(NamedTuple):
    start: float
    """As `on_the_wall` gives it. Without a clock, the seconds from the video's start."""
    clock: str
    """Its start as ISO 8601, or empty without a clock."""


class Counted(NamedTuple):
    """What a row counts."""

    name: str
    kind: str
    zone: str | None = None
    line: int | None = None
    direction: str | None = None


COLUMNS = "source", "clock", "start", "count", *Counted._fields, "watched"


class Counts:
    """Totals for each camera and period. Periods are laid out from midnight, by the clock.

    Attributes:
        watched: For each camera and period, the seconds that its records cover.
    """

    def __init__(self, seconds: int, clocks: Clocks) -> None:
        self.seconds, self._clocks = seconds, clocks
        self.watched = defaultdict[tuple[str, Period], float](float)
        self._totals = Counter[tuple[str, Period, Counted]]()

    def period(self, source: SavedSource, time: float) -> Period:
        clock = self._clocks.of(source)
        if not (clock and (moment := clock.at(time))):
            return Period(time // self.seconds * self.seconds, "")
        start = moment.replace(microsecond=0)
        start -= timedelta(seconds=on_the_wall(start) % self.seconds)
        if clock.zone is UTC and self.seconds > _HOUR:  # Summer time may have begun in between.
            start = start.replace(tzinfo=None).astimezone()
        return Period(on_the_wall(start), start.isoformat())

    def watch(self, source: SavedSource, start: float, end: float) -> None:
        clock, camera = self._clocks.of(source), self._camera(source)
        while True:
            moment = clock and clock.at(start)
            wall = on_the_wall(moment) if moment else start
            rest = min(self.seconds - wall % self.seconds, _HOUR - wall % _HOUR)
            self.watched[camera, self.period(source, start)] += min(rest, end - start)
            if (start := start + max(rest, 1e-3)) > end:
                return

    def add(self, source: SavedSource, time: float, counted: Counted) -> None:
        key = self._camera(source), self.period(source, time)
        self.watched.setdefault(key, 0.0)
        self._totals[*key, counted] += 1

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """`COLUMNS`. A period that was watched has its zeros, and one that was not has no row."""
        everything = sorted({counted for _, _, counted in self._totals}) or [Counted("", "")]
        for (camera, period), seconds in sorted(self.watched.items(), key=_in_order):
            when = (period.clock, None) if period.clock else (None, period.start)
            for counted in everything:
                total = self._totals[camera, period, counted]
                yield camera, *when, total, *counted, round(seconds, 1)

    def _camera(self, source: SavedSource) -> str:
        clock = self._clocks.of(source)
        return clock.camera if clock else source.label


def _in_order(item: tuple[tuple[str, Period], float]) -> tuple[str, float]:
    """When summer time ends, a clock on the wall shows one hour twice."""
    (camera, period), _ = item
    offset = datetime.fromisoformat(period.clock).utcoffset() if period.clock else None
    return camera, period.start - (offset.total_seconds() if offset else 0)
