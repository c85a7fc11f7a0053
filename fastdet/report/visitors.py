"""Telling which boxes of a fixed camera are one object, and whether that object came.

A tracker forgets what is hidden for a second, so it would make a parked car arrive again and again.
Here, a tracklet is believed once it has travelled, or has stayed steady. It then continues a
visitor that was lost where it began, or else is a new one. A visitor that stands keeps its place,
and takes any box that is found there.

Nothing looks ahead, so a camera's job, `--follow` and a later report believe the same tracklets.
"""

import math
from collections import deque
from typing import Any

from fastdet.plain_data import Detection
from fastdet.report.geometry import cover, iou, is_at_edge, off_course, shift_between, size_of
from fastdet.report.objects import one_box_each
from fastdet.report.tracklets import (
    NEAR_IOU,
    SAME_PLACE_IOU,
    STEADY_TIME,
    Sighting,
    Tracklet,
    Visitor,
    match,
)
from fastdet.store.records import Record

# These are seconds, unless their names say otherwise.
_OPENING, _OPENING_RECORDS = 0.99, 3
_OUTAGE, _STEPS_IN_AN_OUTAGE = 5.0, 5
_FEWEST_SIGHTINGS, _SHORTEST_SIGHT, _STEADY_SHARE = 3, 0.35, 0.75
_LONGEST_DOUBT = 12.0
_COASTING, _COASTING_RECORDS = 0.6, 2
_LONGEST_HIDDEN_WALK, _LONGEST_IN_A_CROWD, _MEMORY = 8.0, 20.0, 300.0


class Visitors:
    """Follows the objects on one camera's timeline, a record at a time.

    Attributes:
        has_believed: The last record made a tracklet believed, so it is worth a picture.
    """

    def __init__(self) -> None:
        self._now = self._opened = 0.0  # An outage counts for little, however long it is.
        self._number = self._opening_number = 0
        self._step, self._picture = math.inf, (0, 0)
        self._tracks: list[Tracklet] = []
        self._lost: deque[Tracklet] = deque(maxlen=200)
        self._flickers: deque[Tracklet] = deque(maxlen=500)
        self.has_believed = False

    def see(self, source: Any, record: Record, step: float) -> list[tuple[Visitor, Sighting]]:
        """Take a record that comes `step` seconds after the last. Returns the believed sightings.

        When a tracklet is first believed, its earlier sightings are among them, in order.
        """
        self._advance(record, step)
        detections, now, number = one_box_each(record["detections"]), self._now, self._number
        believed: list[tuple[Visitor, Sighting]] = []
        matched = match(self._tracks, detections, now, number) if detections else []
        doubted = []
        for found, track in zip(detections, matched, strict=True):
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
        self._step = step if self._number > 1 else math.inf
        self._now += 2 * _LONGEST_HIDDEN_WALK if is_outage else step if step > 1e-3 else 1e-3
        if (picture := (record["width"], record["height"])) != self._picture:
            self._picture, self._tracks = picture, []
            self._lost.clear()
        elif is_outage:
            self._lost += (x for x in self._tracks if x.visitor and not x.stands)
            self._tracks = [x for x in self._tracks if x.stands]
        else:
            return
        # Nobody saw when the things that are in view now came.
        self._opened, self._opening_number = self._now, self._number

    def _begin(self, found: Detection) -> Tracklet:
        records = self._number - self._opening_number
        is_early = records < _OPENING_RECORDS or self._now - self._opened < _OPENING
        self._tracks.append(track := Tracklet(found, self._now, self._number, is_early))
        if not records:
            track.visitor = self._owner(track, has_travelled=False) or Visitor(False, track)
        elif self._lies_on_another(track) and not is_at_edge(track.box, *self._picture):
            track.crowded = self._now
        return track

    def _count(self, visitor: Visitor, found: Detection) -> None:
        visitor.sightings += 1
        visitor.breaks += self._number - visitor.last_number > 2
        visitor.last_seen, visitor.last_number = self._now, self._number
        visitor.votes[found["name"]] = visitor.votes.get(found["name"], 0.0) + found["score"]

    def _lasts(self, track: Tracklet) -> bool:
        """Whether a tracklet that the record lacks may take boxes again. If not, it is put away."""
        unseen = self._now - track.seen
        if track.stands:  # A car that is parked all evening is still known after a dark night.
            return unseen < max(_MEMORY, 10 * (track.seen - track.anchored))
        if unseen <= _COASTING or self._number - track.number <= _COASTING_RECORDS:
            return True
        # What is fast and seldom seen may need its sightings on both sides of a pillar.
        is_fast = track.velocity and math.hypot(*track.velocity) > size_of(track.box)
        if is_fast and unseen <= _LONGEST_HIDDEN_WALK / 3:
            return True
        (self._lost if track.visitor else self._flickers).append(track)
        track.pending = []
        return False

    def _judge(self, track: Tracklet) -> Visitor | None:
        """The visitor of a tracklet that can now be believed. One long in doubt is dropped."""
        age, records = self._now - track.began, self._number - track.first_number + 1
        in_sight = len(track.pending) * age / (records - 1)
        has_travelled = in_sight >= _SHORTEST_SIGHT and track.has_travelled()
        is_steady = age >= track.steady_time and len(track.pending) >= _STEADY_SHARE * records
        visitor = None
        if track.crowded is not None and self._lies_on_another(track):
            track.crowded = self._now
        if has_travelled or is_steady:
            visitor = self._owner(track, has_travelled)
            if not visitor and (track.crowded is None or self._now - track.crowded >= STEADY_TIME):
                former = self._lost_in_a_crowd(track)
                visitor = self._take_over(former) or self._newcomer(track, has_travelled)
        if visitor:
            visitor.has_travelled |= has_travelled or iou(track.origin, track.box) < NEAR_IOU
        elif age > _LONGEST_DOUBT + track.steady_time and records > 4 * _FEWEST_SIGHTINGS:
            self._tracks.remove(track)
            self._flickers.append(track)
            track.pending = []
        return visitor

    def _newcomer(self, track: Tracklet, has_travelled: bool) -> Visitor | None:
        """A visitor for a tracklet that continues none, unless flicker there leaves doubt."""
        flickers = [
            x.seen
            for x in self._flickers
            if self._now - x.seen < _MEMORY and iou(x.box, track.origin) >= SAME_PLACE_IOU
        ]
        if has_travelled:  # What flickered until it drove off was a poorly seen parked car.
            was_there = track.is_early or (len(flickers) > 4 and track.began - flickers[-1] < 5)
            return Visitor(is_at_edge(track.origin, *self._picture) or not was_there, track)
        # The more often something has flickered here, the longer it has to stay.
        track.steady_time = STEADY_TIME * 3 ** min(len(flickers), 3)
        if self._now - track.began < track.steady_time or self._lies_on_another(track):
            return None
        return Visitor(not track.is_early, track)

    def _owner(self, track: Tracklet, has_travelled: bool) -> Visitor | None:
        """The visitor that was lost where `track` began, if any."""
        self._lost = deque(filter(self._may_return, self._lost), self._lost.maxlen)
        misses = [
            (miss, -x.number, rank, x)
            for rank, x in enumerate((*self._tracks, *self._lost))
            if x.visitor and x.number < track.first_number + 2 and x.number < self._number
            if (miss := self._miss_on_return(x, track, has_travelled)) < 1
        ]
        return self._take_over(min(misses)[-1] if misses else None)

    def _take_over(self, former: Tracklet | None) -> Visitor | None:
        """Drop a tracklet whose visitor goes on in another."""
        if former:
            (self._tracks if former in self._tracks else self._lost).remove(former)
        return former.visitor if former else None

    def _miss_on_return(self, former: Tracklet, track: Tracklet, has_travelled: bool) -> float:
        """How badly `track` fits as the rest of `former`. From 1 on, it is another object."""
        assert former.visitor
        unseen = max(track.began - former.seen, 0)
        if unseen > _LONGEST_HIDDEN_WALK and not iou(former.box, track.origin):
            return math.inf
        names = {track.name, *(x["name"] for _, _, x in track.pending)}
        is_alike = not names.isdisjoint(former.visitor.votes)
        overlap = (cover(former.box, track.origin) / 2) * is_alike
        overlap = max(overlap, iou(former.box, track.origin))
        has_gone_out = self._has_gone_out(former)
        is_at_rest = not has_travelled and iou(track.origin, track.box) >= SAME_PLACE_IOU
        if overlap >= NEAR_IOU and (former.stands or (is_at_rest and not has_gone_out)):
            return 1 - overlap
        sizes = size_of(former.box), size_of(track.box)
        if not is_alike or unseen > _LONGEST_HIDDEN_WALK or max(sizes) > 3 * min(sizes):
            return math.inf
        # Each of the two tracklets has a velocity, by which it can lead to the other's end.
        age, (dx, dy) = max(self._now - track.began, 1e-3), shift_between(former.box, track.origin)
        if former.number + 1 == track.first_number and former.may_hop_to(track.origin):
            return 0.85
        later = tuple(x / age for x in shift_between(track.origin, track.box))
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
            misses.append(off_course((dx, dy), (vx * seconds, vy * seconds), max(sizes), 0.2))
        return max(min(misses), 0.8)

    def _lies_on_another(self, track: Tracklet) -> bool:
        """Whether it lies on a known object of its class, as a second box of that object does."""
        return any(
            x.visitor and track.name in x.visitor.votes and cover(x.box, track.box) > 0.5
            for x in self._tracks
            if x.stands or x.number + 1 >= self._number
        )

    def _lost_in_a_crowd(self, track: Tracklet) -> Tracklet | None:
        """The nearest one of its class that was lately lost on the move, within the picture.

        What comes out from behind another object may have walked far with it.
        """
        if is_at_edge(track.origin, *self._picture):
            return None
        seconds, sizes = (3.0, 2.5) if track.crowded is None else (_LONGEST_IN_A_CROWD, math.inf)
        near = [
            (way, rank, x)
            for rank, x in enumerate((*self._tracks, *self._lost))
            if track.began - seconds < x.seen < self._now - _COASTING and not x.stands
            if x.visitor and track.name in x.visitor.votes and not self._has_gone_out(x)
            if (way := math.hypot(*shift_between(x.box, track.origin))) < sizes * size_of(x.box)
        ]
        return min(near)[-1] if near else None

    def _may_return(self, lost: Tracklet) -> bool:
        unseen = self._now - lost.seen
        return unseen < _LONGEST_IN_A_CROWD or (unseen < _MEMORY and not self._has_gone_out(lost))

    def _has_gone_out(self, track: Tracklet) -> bool:
        places = track.box, track.ahead(min(self._step, self._now - track.seen))
        has_travelled = track.visitor is not None and track.visitor.has_travelled
        return has_travelled and any(is_at_edge(x, *self._picture) for x in places)
