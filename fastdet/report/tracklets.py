"""Linking the boxes of consecutive records into tracklets, which `visitors` then judges.

Times are in seconds. Distances are in sizes, as `size_of` gives them.
"""

import math
from collections.abc import Iterator
from typing import Any

from fastdet.plain_data import Detection
from fastdet.report.geometry import Vector, have_one_shape, iou, off_course, shift_between, size_of
from fastdet.store.records import Record

Sighting = tuple[Any, Record, Detection]
"""The source that was given with a record, that record, and one of its detections."""

SAME_PLACE_IOU, NEAR_IOU = 0.5, 0.25
STEADY_TIME = 0.95
_LONGEST_HOP = 1.2
_TRAVEL = 0.75
_TOP_SPEED = 6.0  # A car in town moves about so many sizes a second.
_STANDING_SPEED = 0.08
_DISCOUNT = 0.7  # For a tracklet that the last record lacked, and for a box of another class.


class Visitor:
    """One object.

    Attributes:
        has_come: It was not there when the watch began.
        votes: For each class, the sum of its scores.
        notes: For the caller's own use.
    """

    __slots__ = (
        "breaks",
        "first_number",
        "first_seen",
        "has_come",
        "has_travelled",
        "last_number",
        "last_seen",
        "notes",
        "sightings",
        "votes",
    )  # fmt: skip

    def __init__(self, has_come: bool, track: "Tracklet") -> None:
        self.has_come, self.has_travelled = has_come, False
        self.first_seen = self.last_seen = track.began
        self.first_number = self.last_number = track.first_number
        self.sightings = self.breaks = 0
        self.votes: dict[str, float] = {}
        self.notes: list[Any] = []

    @property
    def name(self) -> str:
        return max(self.votes, key=self.votes.__getitem__)

    @property
    def only_flickered(self) -> bool:
        """Whether, in hindsight, it never moved and was only seen in short bursts."""
        records = self.last_number - self.first_number + 1
        if self.has_travelled or self.breaks < 3 or self.sightings > 0.7 * records:
            return False
        burst = self.sightings / (self.breaks + 1)
        return burst < 6 or burst * (self.last_seen - self.first_seen) / records < 2.5


class Tracklet:
    """Boxes that follow each other closely. Until it is believed, they wait in `pending`.

    Attributes:
        origin, began, first_number: Its first box, with that box's time and its record's number.
        box, seen, number: The same for its latest one. While it `stands`, `box` stays as it is.
        anchor, anchored: The box around which it has lately stayed, and since when.
        is_early: It began so soon after the watch did that it may have been there before.
        steady_time: How long it must stay to be believed, if it does not travel.
        crowded: If it began on another object, when it last lay on one.
    """

    __slots__ = (
        "anchor", "anchored", "began", "box", "crowded", "first_number", "is_early", "name",
        "number", "origin", "pending", "seen", "stands", "steady_time", "velocity", "visitor",
    )  # fmt: skip

    def __init__(self, found: Detection, now: float, number: int, is_early: bool) -> None:
        self.box = self.origin = self.anchor = found["box"]
        self.seen = self.began = self.anchored = now
        self.number = self.first_number = number
        self.name, self.is_early, self.stands = found["name"], is_early, False
        self.velocity: Vector | None = None
        self.visitor: Visitor | None = None
        self.pending: list[Sighting] = []
        self.steady_time = STEADY_TIME
        self.crowded: float | None = None

    def move(self, box: list[float], now: float) -> None:
        (dx, dy), seconds = shift_between(self.box, box), now - self.seen
        # Over a short step, a box's jitter outweighs its motion, so the earlier velocity counts.
        (vx, vy), past = self.velocity or (0, 0), 0.25 if self.velocity else 0
        self.velocity = (dx + vx * past) / (seconds + past), (dy + vy * past) / (seconds + past)
        self.box = box
        if iou(box, self.anchor) < 0.6:
            self.anchor, self.anchored = box, now
        elif self.visitor and (held := now - self.anchored) >= STEADY_TIME:
            self.stands = math.hypot(
                *shift_between(self.anchor, box)
            ) < _STANDING_SPEED * held * size_of(box)

    def ahead(self, seconds: float) -> list[float]:
        """Where it should be, so long after it was last seen."""
        if not self.velocity:
            return self.box
        (x1, y1, x2, y2), dx, dy = self.box, self.velocity[0] * seconds, self.velocity[1] * seconds
        return [x1 + dx, y1 + dy, x2 + dx, y2 + dy]

    def may_hop_to(self, box: list[float]) -> bool:
        """Whether it can be there in the very next record, by stopping or starting at once."""
        if self.anchored < self.seen and iou(self.box, self.anchor) > 0.8:
            return math.hypot(*shift_between(self.box, box)) < _LONGEST_HOP * size_of(self.box)
        return iou(self.box, box) >= SAME_PLACE_IOU

    def has_travelled(self) -> bool:
        """Whether it has gone far, by way of a place in between. Noise only jumps."""
        way = math.hypot(*shift_between(self.origin, self.box))
        if way < _TRAVEL * max(size_of(self.origin), size_of(self.box)):
            return False
        return any(
            max(math.hypot(*shift_between(end, x["box"])) for end in (self.origin, self.box))
            < 0.8 * way
            for _, _, x in self.pending
        )


_Fit = tuple[float, int, int, Tracklet]
"""A cost, a box's place in its record, and a tracklet with its place in the list."""


def match(
    tracks: list[Tracklet], detections: list[Detection], now: float, number: int
) -> list[Tracklet | None]:
    """Each box's tracklet: first by overlap with where that should be, then by distance."""
    matched: list[Tracklet | None] = [None] * len(detections)
    fits: list[_Fit] = []
    for rank, track in enumerate(tracks):
        x1, y1, x2, y2 = box = track.box if track.stands else track.ahead(now - track.seen)
        for place, found in enumerate(detections):
            other = found["box"]
            if other[0] < x2 and x1 < other[2] and other[1] < y2 and y1 < other[3]:
                fit = iou(box, other)
                if fit >= (SAME_PLACE_IOU if track.stands else NEAR_IOU):
                    if track.number + 1 < number:  # Of two that stood here, the later is likelier.
                        fit *= _DISCOUNT / (1 + math.log1p(now - track.seen) / 20)
                    fit *= 1 if track.name == found["name"] else _DISCOUNT
                    fits.append((-fit, place, rank, track))
    if len(taken := _assign(fits, matched)) < len(detections):
        free = [(i, x, size_of(x["box"])) for i, x in enumerate(detections) if not matched[i]]
        fits = []
        for rank, track in enumerate(tracks):
            missed = number - track.number - 1
            if not track.stands and track not in taken and (track.velocity or missed < 2):
                near = _within_reach(track, now - track.seen, missed, free)
                fits += [(miss, place, rank, track) for miss, place in near]
        _assign(fits, matched)
    return matched


def _within_reach(
    track: Tracklet, seconds: float, missed: int, free: list[tuple[int, Detection, float]]
) -> Iterator[tuple[float, int]]:
    """The cost and the place of the boxes, given with places and sizes, that it could be now."""
    (x1, y1, x2, y2), velocity, own_size = track.box, track.velocity, size_of(track.box)
    ahead = (velocity[0] * seconds, velocity[1] * seconds) if velocity else (0, 0)
    sizes, way = 1.0 if velocity else min(1 + _TOP_SPEED * seconds, _TOP_SPEED), math.hypot(*ahead)
    for place, found, size in free:
        box, reach = found["box"], sizes * (size if size > own_size else own_size)
        dx, dy = (box[0] + box[2] - x1 - x2) / 2, (box[1] + box[3] - y1 - y2) / 2
        off = math.hypot(dx - ahead[0], dy - ahead[1])
        if off > _LONGEST_HOP * reach + way or not own_size / 3 < size < own_size * 3:
            continue
        if found["name"] == track.name or (velocity and have_one_shape(track.box, box)):
            miss = off_course((dx, dy), ahead, reach) if velocity else off / reach
            if miss < 1 or (not missed and track.may_hop_to(box)):
                yield miss, place


def _assign(fits: list[_Fit], matched: list[Tracklet | None]) -> set[Tracklet]:
    """Give boxes their tracklets, from the lowest cost up. Returns those that got one."""
    taken = set()
    for _, place, _, track in sorted(fits):
        if matched[place] is None and track not in taken:
            matched[place] = track
            taken.add(track)
    return taken
