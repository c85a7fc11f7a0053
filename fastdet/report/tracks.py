"""The tracks of saved videos: each object's class and crossings, and what could not be counted."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from fastdet.report.crossings import find_crossings
from fastdet.report.following import Trail, follow
from fastdet.report.pace import LEAST_RATE, marking_sparse, steps_between
from fastdet.report.rates import ASK_FOR_RATE
from fastdet.report.selection import Points, Selection, in_pixels
from fastdet.store.records import Record
from fastdet.store.saved_results import SavedSource
from fastdet_kernels.errors import FastdetError

_RATE_SAMPLE = 200
_SECONDS_AROUND_A_CROSSING = 2.0
_LIKE_AREA = 3
_MOST_NAMED_STRETCHES = 5


class Crossing(NamedTuple):
    time: float
    name: str
    direction: str
    line: int
    frame: int


@dataclass
class Track:
    source: SavedSource
    start: float
    end: float
    name: str
    """The class with the highest sum of scores. A model may waver between a car and a truck."""
    score: float
    crossings: list[Crossing]
    number: int = 0


@dataclass
class _SparseStretch:
    first: Record
    last: Record
    steps: int


def find_tracks(
    selection: Selection, lines: Sequence[Points]
) -> tuple[list[Track], dict[Path, str]]:
    """The tracks of every video, and by a video's name why some or all of it has none.

    Raises if no video can be followed at all. Every box takes part, and the selection then
    applies to a track's class and best score. So a weak or a mislabelled box holds it together.
    """
    if not find_spec("trackers"):
        raise FastdetError("--tracks and --line need trackers. Run: pip install trackers")
    tracks, refusals, has_followed = list[Track](), dict[Path, str](), False
    for source in (x for x in selection.objects_to_track() if x.is_video):
        if source.name in selection.lacking_rate:
            refusals[source.name] = ASK_FOR_RATE
            continue
        sparse: list[_SparseStretch] = []
        own, is_all_sparse = list[Track](), True
        for records, rate in _dense_runs(source, sparse):
            own += (_track(source, trail, lines) for trail in follow(records, rate))
            has_followed, is_all_sparse = True, False
        if sparse:
            refusals[source.name] = _too_sparse(source, sparse, is_all_sparse)
        for number, track in enumerate(sorted(own, key=lambda x: x.start), 1):
            track.number = number
            track.crossings = [x for x in track.crossings if selection.has_class(x.name)]
            is_chosen = track.crossings or selection.has_class(track.name)
            if is_chosen and selection.passes(track.name, track.score):
                tracks.append(track)
    if not has_followed:
        name, problem = next(iter(refusals.items()), (selection.results.path, "no video to track"))
        raise FastdetError(f"{name}: {problem}")
    return tracks, refusals


def _dense_runs(
    source: SavedSource, sparse: list[_SparseStretch]
) -> Iterator[tuple[Iterator[Record], float]]:
    """The runs of records that can be followed, with their rates. The rest go to `sparse`."""
    follows_sparse = False
    for is_sparse, marked in groupby(marking_sparse(source.records), itemgetter(1)):
        records = map(itemgetter(0), marked)
        first = list(islice(records, _RATE_SAMPLE))
        rate = 1 / max(median(steps_between(first) or [1e9]), 1e-3)
        # `--fps 5` takes slightly fewer from a video of 29.97.
        if not is_sparse and rate >= LEAST_RATE * 0.95:
            yield chain(first, records), rate
            follows_sparse = False
            continue
        ((steps, last),) = deque(enumerate(chain(first, records)), maxlen=1)
        if follows_sparse:
            sparse[-1].last, sparse[-1].steps = last, sparse[-1].steps + 1 + steps
        else:
            sparse.append(_SparseStretch(first[0], last, steps))
        follows_sparse = True


def _too_sparse(source: SavedSource, stretches: list[_SparseStretch], is_all: bool) -> str:
    spans = [(x.first["time"] or 0, x.last["time"] or 0) for x in stretches]
    steps = sum(x.steps for x in stretches)
    rate = steps / max(sum(end - start for start, end in spans), 1e-3)
    problem = f"tracks need {LEAST_RATE} frames a second, and its records have {rate:.2g}"
    if not is_all:
        named = [f"from {start:.1f} to {end:.1f} s" for start, end in spans[:_MOST_NAMED_STRETCHES]]
        rest = len(spans) - len(named)
        where = ", ".join(named) + f" and in {rest:,} more stretches" * bool(rest)
        return f"nothing is counted {where}: {problem} there"
    if steps and sum(x.last["frame"] - x.first["frame"] for x in stretches) <= steps:
        return f"{problem}, which is every frame. The video is too sparse to count in"
    flags = "no --fps" if source.given_rate else "--fps 10"
    return f"{problem}. Run `fastdet detect` with {flags}, no --stride, and another --out"


def _track(source: SavedSource, trail: Trail, lines: Sequence[Points]) -> Track:
    times, frames, scores, kinds, boxes = trail.columns()
    record, crossings = trail.first[0], []
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)

    def votes(voters: np.ndarray | slice) -> np.ndarray:
        return np.bincount(kinds[voters], scores[voters], len(trail.names))

    for number, line in enumerate(lines, 1):
        ends = in_pixels(line, record["width"], record["height"]).astype(float)
        for at, direction in find_crossings(times, boxes, ends):
            # A track may pass from one object to another, as when one leaves and another enters.
            # So only boxes of a like size vote, and only for a class that is seen near the line.
            alike = (areas < areas[at] * _LIKE_AREA) & (areas[at] < areas * _LIKE_AREA)
            near = np.abs(times - times[at]) <= _SECONDS_AROUND_A_CROSSING
            name = trail.names[(votes(alike) * (votes(near) > 0)).argmax()]
            crossings.append(Crossing(float(times[at]), name, direction, number, int(frames[at])))
    start, end, name = float(times[0]), float(times[-1]), trail.names[votes(slice(None)).argmax()]
    return Track(source, start, end, name, float(scores.max()), crossings)
