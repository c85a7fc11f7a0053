"""Telling which boxes of a fixed camera are one object, and whether that object came.

A tracker forgets what is hidden for a second and needs many frames, so it would make a parked car
arrive again and again. Here, boxes are linked into short `_Track`s. A track is believed once it has
travelled, or has stayed steady. It then continues a `Visitor` that was lost where it began, or else
is a new one. A visitor that stands keeps its place, and takes any box that is found there.

Nothing looks ahead, so a camera's job, `--follow` and a later report believe the same tracks.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from fastdet.plain_data import Detection
from fastdet.report.objects import iou, one_box_each
from fastdet.store.records import Record

Box = Sequence[float]
Vector = tuple[float, float]
Sighting = tuple[Any, Record, Detection]
"""The source that was given with a record, that record, and one of its detections."""

# Times are in seconds. Distances are in sizes, which are the square root of a box's area.
_OPENING, _OPENING_RECORDS = 0.99, 3
_OUTAGE, _STEPS_IN_AN_OUTAGE = 5.0, 5
_FEWEST_SIGHTINGS = 3
_TRAVEL = 0.75
_STEADY_TIME, _STEADY_SHARE = 0.95, 0.75
_LONGEST_DOUBT = 12.0
_TOP_SPEED = 6.0  # A car in town moves about so many sizes a second.
_STANDING_SPEED = 0.08
_COASTING, _COASTING_RECORDS = 0.6, 2
_LONGEST_HIDDEN_WALK = 8.0
_MEMORY = 300.0
_SAME_PLACE_IOU, _NEAR_IOU = 0.5, 0.25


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

    def __init__(self, has_come: bool, track: "_Track") -> None:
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


class _Track:
    """Boxes that follow each other closely. Until it is believed, they wait in `pending`."""

    __slots__ = (
        "anchor", "anchored", "began", "box", "first_number", "is_early", "name", "number",
        "origin", "pending", "seen", "stands", "steady_time", "velocity", "visitor",
    )  # fmt: skip

    def __init__(self, found: Detection, now: float, number: int, is_early: bool) -> None:
        self.box = self.origin = self.anchor = found["box"]
        self.seen = self.began = self.anchored = now
        self.number = self.first_number = number
        self.name, self.is_early, self.stands = found["name"], is_early, False
        self.velocity: Vector | None = None
        self.visitor: Visitor | None = None
        self.pending: list[Sighting] = []
        self.steady_time = _STEADY_TIME

    def move(self, box: list[float], now: float) -> None:
        (dx, dy), seconds = _shift(self.box, box), now - self.seen
        vx, vy = dx / seconds, dy / seconds
        if self.velocity:  # Over a short step, a box's jitter outweighs its motion.
            kept = 0.25 / (0.25 + seconds)
            vx, vy = vx + kept * (self.velocity[0] - vx), vy + kept * (self.velocity[1] - vy)
        self.box, self.velocity = box, (vx, vy)
        if iou(box, self.anchor) < 0.6:
            self.anchor, self.anchored = box, now
        elif self.visitor and (held := now - self.anchored) >= _STEADY_TIME:
            self.stands = math.hypot(*_shift(self.anchor, box)) < _STANDING_SPEED * held * size_of(
                box
            )

    def ahead(self, seconds: float) -> list[float]:
        """Where it should be, so long after it was last seen."""
        if not self.velocity:
            return self.box
        (x1, y1, x2, y2), dx, dy = self.box, self.velocity[0] * seconds, self.velocity[1] * seconds
        return [x1 + dx, y1 + dy, x2 + dx, y2 + dy]

    def has_travelled(self) -> bool:
        """Whether it has gone far, by way of a place in between. Noise only jumps."""
        way = math.hypot(*_shift(self.origin, self.box))
        if way < _TRAVEL * max(size_of(self.origin), size_of(self.box)):
            return False
        return any(
            max(math.hypot(*_shift(end, x["box"])) for end in (self.origin, self.box)) < 0.8 * way
            for _, _, x in self.pending
        )


class Visitors:
    """Follows the objects on one camera's timeline, a record at a time.

    Attributes:
        has_believed: The last record made a track believed, so it is worth a picture.
    """

    def __init__(self) -> None:
        self._now = self._opened = 0.0  # These clocks stand almost still during an outage.
        self._number = self._opening_number = 0
        self._step, self._picture = math.inf, (0, 0)
        self._tracks: list[_Track] = []
        self._lost: deque[_Track] = deque(maxlen=200)
        self._flickers: deque[_Track] = deque(maxlen=500)
        self.has_believed = False

    def see(self, source: Any, record: Record, step: float) -> list[tuple[Visitor, Sighting]]:
        """Take a record that comes `step` seconds after the last. Returns the believed sightings.

        When a track is first believed, its earlier sightings are among them, in order.
        """
        self._advance(record, step)
        detections, now, number = one_box_each(record["detections"]), self._now, self._number
        believed: list[tuple[Visitor, Sighting]] = []
        doubted = []
        for found, track in zip(detections, self._match(detections), strict=True):
            if track is None:
                track = self._begin(found)
            elif not track.stands:
                track.move(found["box"], now)
            track.seen, track.number, track.name = now, number, found["name"]
            if track.visitor:
                self._count(track.visitor, found)
                believed.append((track.visitor, (source, record, found)))
            else:
                track.pending.append((source, record, found))
                doubted.append(track)
        for track in doubted:
            if len(track.pending) >= _FEWEST_SIGHTINGS and (visitor := self._judge(track)):
                visitor.last_number = number  # The wait for belief is no break.
                for sighting in track.pending:
                    self._count(visitor, sighting[2])
                    believed.append((visitor, sighting))
                track.visitor, track.pending, self.has_believed = visitor, [], True
        if len(self._tracks) > len(detections):
            self._tracks = [x for x in self._tracks if x.number == number or self._lasts(x)]
        return believed

    def is_in_view(self, visitor: Visitor) -> bool:
        missed = self._number - visitor.last_number
        return missed < _COASTING_RECORDS or self._now - visitor.last_seen <= _COASTING

    def _advance(self, record: Record, step: float) -> None:
        self._number, self.has_believed = self._number + 1, False
        is_outage = step > _OUTAGE and step > _STEPS_IN_AN_OUTAGE * self._step
        self._now += 2 * _LONGEST_HIDDEN_WALK if is_outage else step if step > 1e-3 else 1e-3
        if (picture := (record["width"], record["height"])) != self._picture:
            self._picture, self._tracks = picture, []
            self._lost.clear()
        elif is_outage:
            self._lost += (x for x in self._tracks if x.visitor and not x.stands)
            self._tracks = [x for x in self._tracks if x.stands]
        else:
            self._step = step
            return
        # Nobody saw when the things that are in view now came.
        self._opened, self._opening_number = self._now, self._number

    def _begin(self, found: Detection) -> _Track:
        records = self._number - self._opening_number
        is_early = records < _OPENING_RECORDS or self._now - self._opened < _OPENING
        self._tracks.append(track := _Track(found, self._now, self._number, is_early))
        if not records:
            track.visitor = self._owner(track, has_travelled=False) or Visitor(False, track)
        return track

    def _count(self, visitor: Visitor, found: Detection) -> None:
        visitor.sightings += 1
        visitor.breaks += self._number - visitor.last_number > 2
        visitor.last_seen, visitor.last_number = self._now, self._number
        visitor.votes[found["name"]] = visitor.votes.get(found["name"], 0.0) + found["score"]

    def _match(self, detections: list[Detection]) -> list[_Track | None]:
        """Each box's track: first by overlap with where it should be, then by distance."""
        matched: list[_Track | None] = [None] * len(detections)
        fits = []
        for rank, track in enumerate(self._tracks if detections else ()):
            x1, y1, x2, y2 = box = (
                track.box if track.stands else track.ahead(self._now - track.seen)
            )
            for place, found in enumerate(detections):
                other = found["box"]
                if other[0] < x2 and x1 < other[2] and other[1] < y2 and y1 < other[3]:
                    fit = iou(box, other)
                    if fit >= (_SAME_PLACE_IOU if track.stands else _NEAR_IOU):
                        fit *= 1 if track.number + 1 == self._number else 0.7
                        fit *= 1 if track.name == found["name"] else 0.7
                        fits.append((-fit, place, rank, track))
        taken = _assign(fits, matched)
        if len(taken) < len(detections):
            free = [(place, x) for place, x in enumerate(detections) if matched[place] is None]
            fits = [
                (miss, place, rank, track)
                for rank, track in enumerate(self._tracks)
                if not track.stands and track not in taken
                for place, found in free
                if (miss := self._miss(track, found)) < 1
            ]
            _assign(fits, matched)
        return matched

    def _miss(self, track: _Track, found: Detection) -> float:
        """How far a box is from where the track should be, as a share of how far it may be."""
        seconds, missed = self._now - track.seen, self._number - track.number - 1
        box = found["box"]
        if missed > 1 and not track.velocity:
            return math.inf
        if found["name"] != track.name and not (track.velocity and _have_one_shape(track.box, box)):
            return math.inf
        (dx, dy), size, other_size = _shift(track.box, box), size_of(track.box), size_of(box)
        if not size / 3 < other_size < size * 3:
            return math.inf
        size = max(size, other_size)
        if not track.velocity:
            return math.hypot(dx, dy) / (size * min(1 + _TOP_SPEED * seconds, _TOP_SPEED))
        ahead_x, ahead_y = track.velocity[0] * seconds, track.velocity[1] * seconds
        miss = _off_course((dx, dy), (ahead_x, ahead_y), size)
        has_stopped = not missed and iou(track.box, box) >= _SAME_PLACE_IOU
        return min(miss, 0.9) if has_stopped else miss

    def _lasts(self, track: _Track) -> bool:
        """Whether a track that the record lacks may take boxes again. If not, it is put away."""
        unseen = self._now - track.seen
        if track.stands:
            return unseen < max(_MEMORY, track.seen - track.anchored)
        if unseen <= _COASTING or self._number - track.number <= _COASTING_RECORDS:
            return True
        # What is fast and seldom seen may need its sightings on both sides of a pillar.
        is_fast = track.velocity and math.hypot(*track.velocity) > size_of(track.box)
        if is_fast and unseen <= _LONGEST_HIDDEN_WALK / 3:
            return True
        (self._lost if track.visitor else self._flickers).append(track)
        track.pending = []
        return False

    def _judge(self, track: _Track) -> Visitor | None:
        """The visitor of a track that can now be believed. One that stays in doubt is dropped."""
        age, has_travelled = self._now - track.began, track.has_travelled()
        records = self._number - track.first_number + 1
        is_steady = age >= track.steady_time and len(track.pending) >= _STEADY_SHARE * records
        visitor = None
        if has_travelled or is_steady:
            visitor = self._owner(track, has_travelled) or self._newcomer(track, has_travelled)
        if visitor:
            visitor.has_travelled |= has_travelled or iou(track.origin, track.box) < _NEAR_IOU
        elif age > _LONGEST_DOUBT + track.steady_time and records > 4 * _FEWEST_SIGHTINGS:
            self._tracks.remove(track)
            self._flickers.append(track)
            track.pending = []
        return visitor

    def _newcomer(self, track: _Track, has_travelled: bool) -> Visitor | None:
        """A visitor for a track that continues none, unless what flickered there leaves doubt."""
        flickers = [
            x.seen
            for x in self._flickers
            if self._now - x.seen < _MEMORY and iou(x.box, track.origin) >= _SAME_PLACE_IOU
        ]
        if has_travelled:  # What flickered until it drove off was a poorly seen parked car.
            was_there = track.is_early or (len(flickers) > 4 and track.began - flickers[-1] < 5)
            return Visitor(is_at_edge(track.origin, *self._picture) or not was_there, track)
        # The more often something has flickered here, the longer it has to stay.
        track.steady_time = _STEADY_TIME * 3 ** min(len(flickers), 3)
        if self._now - track.began < track.steady_time or self._is_second_box(track):
            return None
        return Visitor(not track.is_early, track)

    def _owner(self, track: _Track, has_travelled: bool) -> Visitor | None:
        """The visitor that was lost where `track` began, if any. Its former track is dropped."""
        misses = [
            (miss, -x.number, rank, x)
            for rank, x in enumerate((*self._tracks, *self._lost))
            if x.visitor and x.number < track.first_number + 2 and x.number < self._number
            if (miss := self._miss_on_return(x, track, has_travelled)) < 1
        ]
        if not misses:
            return None
        former = min(misses)[-1]
        (self._tracks if former in self._tracks else self._lost).remove(former)
        return former.visitor

    def _miss_on_return(self, former: _Track, track: _Track, has_travelled: bool) -> float:
        """As `_miss`, for a believed track that may be an earlier one's object."""
        assert former.visitor
        unseen = max(track.began - former.seen, 0)
        if unseen > _MEMORY and not former.stands:
            return math.inf
        names = {track.name, *(x["name"] for _, _, x in track.pending)}
        is_alike = not names.isdisjoint(former.visitor.votes)
        overlap = (_cover(former.box, track.origin) / 2) * is_alike
        overlap = max(overlap, iou(former.box, track.origin))
        has_gone_out = former.visitor.has_travelled and any(
            is_at_edge(former.ahead(x), *self._picture) for x in (0, min(self._step, unseen))
        )
        is_at_rest = not has_travelled and iou(track.origin, track.box) >= _SAME_PLACE_IOU
        if overlap >= _NEAR_IOU and (former.stands or (is_at_rest and not has_gone_out)):
            return 1 - overlap
        sizes = size_of(former.box), size_of(track.box)
        if not is_alike or unseen > _LONGEST_HIDDEN_WALK or max(sizes) > 3 * min(sizes):
            return math.inf
        # Each of the two tracks has a velocity, by which it can lead to the other's end.
        age, (dx, dy) = max(self._now - track.began, 1e-3), _shift(former.box, track.origin)
        later = tuple(x / age for x in _shift(track.origin, track.box))
        earlier = former.velocity if former.velocity and not former.stands else later
        if former.stands and unseen > 2 * self._step + _COASTING:
            return math.inf
        if earlier[0] * later[0] + earlier[1] * later[1] < 0:  # It would have turned round.
            return math.inf if has_gone_out else max(math.hypot(dx, dy) / max(sizes), 0.9)
        # The clocks of two files can be a second out, so the time that it took is not exact.
        misses = []
        for vx, vy in earlier, later:
            seconds = (dx * vx + dy * vy) / (vx * vx + vy * vy or 1)
            seconds = min(max(seconds, 0.5 * unseen - 1), 1.3 * unseen + 1 - 0.7 * former.stands)
            misses.append(_off_course((dx, dy), (vx * seconds, vy * seconds), max(sizes), 0.2))
        return max(min(misses), 0.8)

    def _is_second_box(self, track: _Track) -> bool:
        """Whether the track lies on a standing object of its class, as a box of a part does."""
        return any(
            x.stands and x.visitor and track.name in x.visitor.votes
            and _cover(x.box, track.box) > 0.6
            for x in self._tracks
        )  # fmt: skip


def is_at_edge(box: Box, width: int, height: int) -> bool:
    return min(box[0], box[1], width - box[2], height - box[3]) < 0.2 * size_of(box)


def _assign(
    fits: list[tuple[float, int, int, _Track]], matched: list[_Track | None]
) -> set[_Track]:
    """Give boxes their tracks, from the lowest cost up. Returns the tracks that got one."""
    taken = set()
    for _, place, _, track in sorted(fits):
        if matched[place] is None and track not in taken:
            matched[place] = track
            taken.add(track)
    return taken


def size_of(box: Box) -> float:
    return math.sqrt(abs((box[2] - box[0]) * (box[3] - box[1]))) or 1.0


def _shift(a: Box, b: Box) -> Vector:
    """From one box's centre to the other's."""
    return (b[0] + b[2] - a[0] - a[2]) / 2, (b[1] + b[3] - a[1] - a[3]) / 2


def _off_course(shift: Vector, expected: Vector, size: float, slack: float = 0.6) -> float:
    """How far a shift is from the expected one, as a share of how far it may be.

    Speed is less certain than heading: along the way, it may be out by a further `slack`.
    """
    (dx, dy), (x, y), way = shift, expected, math.hypot(*expected)
    along, across = ((dx * x + dy * y) / way, (dx * y - dy * x) / way) if way else shift
    return math.hypot(
        (along - way) / (0.6 * size + slack * way), across / (0.6 * size + 0.08 * way)
    )


def _have_one_shape(a: Box, b: Box) -> bool:
    """Whether they are as wide and as high. Such boxes may be one object under two names."""
    return iou((0, 0, a[2] - a[0], a[3] - a[1]), (0, 0, b[2] - b[0], b[3] - b[1])) > 0.7


def _cover(a: Box, b: Box) -> float:
    """The share of the smaller box that lies in the other."""
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    return max(width, 0) * max(height, 0) / min(size_of(a), size_of(b)) ** 2
