"""Linking a video's boxes from record to record, which ByteTrack from `trackers` does."""

import math
from array import array
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np

from fastdet.plain_data import Detection
from fastdet.store.records import Record

# Boxes are widened by these shares before they are matched, since a fast one overlaps nothing.
_MARGIN, _FAST_MARGIN = 0.5, 3.0
_FEWEST_FAST_SIGHTINGS = 4
_STEADY = 0.35  # The share by which a fast object's velocity may change between records.

Sighting = tuple[Record, Detection]


class Trail:
    """The sightings of one object. They are packed, since it may stand there for days."""

    def __init__(self, first: Sighting) -> None:
        self.first, self.names = first, list[str]()
        self._values = array("d")
        self.add(*first)

    def add(self, record: Record, found: Detection) -> None:
        if found["name"] not in self.names:
            self.names.append(found["name"])
        kind = self.names.index(found["name"])
        self._values.extend((record["time"] or 0, record["frame"], found["score"], kind))
        self._values.extend(found["box"])

    def __len__(self) -> int:
        return len(self._values) // 8

    def columns(self) -> tuple[np.ndarray, ...]:
        """Each sighting's time, frame, score, place in `names`, and box."""
        table = np.array(self._values).reshape(-1, 8)
        return table[:, 0], table[:, 1], table[:, 2], table[:, 3].astype(int), table[:, 4:]


def follow(records: Iterable[Record], rate: float) -> Iterator[Trail]:
    """The trail of each object that is seen more than once, in no particular order."""
    frames = ([(record, found) for found in record["detections"]] for record in records)
    lone: list[Sighting] = []
    for trail in _link(frames, rate, _MARGIN):
        if len(trail) > 1:
            yield trail
        else:
            record, found = trail.first
            lone.append((record | {"detections": []}, found))
    # An object that outruns the margin leaves a row of lone boxes. Noise leaves them anywhere.
    lone.sort(key=lambda x: x[0]["frame"])
    frames = (list(group) for _, group in groupby(lone, lambda x: x[0]["frame"]))
    yield from filter(_is_steady, _link(frames, rate, _FAST_MARGIN))


def _link(frames: Iterable[list[Sighting]], rate: float, margin: float) -> Iterator[Trail]:
    import supervision
    from trackers import BIoU, ByteTrackTracker

    # Its thresholds suit other models, so it gets no scores, and any box starts a track.
    tracker = ByteTrackTracker(frame_rate=rate, minimum_consecutive_frames=0, iou=BIoU(margin))
    trails: dict[Any, Trail] = {}  # By the tracker's own object for a track.
    clock = -math.inf
    for sightings in filter(None, frames):
        clock = max(sightings[0][0]["time"] or 0, clock + 1e-4)  # It needs a time that rises.
        boxes = np.array([found["box"] for _, found in sightings], float)
        rows = supervision.Detections(boxes, data={"row": np.arange(len(boxes))})
        linked: Any = tracker.update(rows, timestamp=clock)
        earlier, trails = trails, {}
        # A track gets its number at its second box. New ones are listed in their boxes' order.
        row_of = dict(zip(linked.tracker_id, linked.data["row"], strict=True))
        new_rows = iter(linked.data["row"][linked.tracker_id < 0])
        for track in tracker.tracks:
            if track not in earlier:
                trails[track] = Trail(sightings[next(new_rows)])
                continue
            trails[track] = earlier.pop(track)
            if track.tracker_id >= 0 and track.tracker_id in row_of:
                trails[track].add(*sightings[row_of[track.tracker_id]])
        yield from earlier.values()
    yield from trails.values()


def _is_steady(trail: Trail) -> bool:
    """Whether the object keeps its speed and heading from most sightings to the next."""
    if len(trail) < _FEWEST_FAST_SIGHTINGS:
        return False
    times, *_, boxes = trail.columns()
    velocity = np.diff(boxes, axis=0) / np.diff(times).clip(1e-4)[:, None]
    change, speed = (np.linalg.norm(x, axis=1) for x in (np.diff(velocity, axis=0), velocity[1:]))
    return bool(np.mean(change < _STEADY * speed) > 2 / 3)
