"""How closely a video's records follow each other: its outages, and its sparse stretches."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise, tee
from statistics import median_low

from fastdet.store.records import Record

LEAST_RATE = 5
"""Frames a second. With fewer, a tracker loses people who walk, and counts come out too low."""
_LONGEST_DENSE_STEP = 1.2 / LEAST_RATE  # A camera at that rate may still drop the odd frame.
_STEPS_IN_A_STRETCH = 10
_STEPS_IN_AN_OUTAGE = 3
_NEIGHBOURS = 5


def steps_between(records: Iterable[Record]) -> list[float]:
    """The seconds from each record to the next."""
    return [(b["time"] or 0) - (a["time"] or 0) for a, b in pairwise(records)]


def marking_outages(records: Iterable[Record], gap: float) -> Iterator[tuple[Record, bool]]:
    """Each record, and whether nothing was recorded for over `gap` seconds before it.

    A step is judged against the steps on both sides, so a low or a falling rate is no outage.
    """
    earlier: deque[float] = deque(maxlen=_NEIGHBOURS)
    (records,), last, shortest = tee(records, 1), None, math.inf
    for record in records:
        time, is_outage = record["time"] or 0.0, False
        if last is not None:
            if (step := time - last) < shortest:
                shortest = step
            # The first test spares nearly all records the closer look.
            if step > gap + _STEPS_IN_AN_OUTAGE * shortest or not earlier:
                is_outage = _is_outage(step - gap, earlier, chain([record], tee(records)[1]))
            earlier.append(step)
        last = time
        yield record, is_outage


def _is_outage(excess: float, earlier: Sequence[float], following: Iterator[Record]) -> bool:
    """Whether a step that is `excess` longer than the gap stands out among its neighbours."""
    if excess <= _STEPS_IN_AN_OUTAGE * min(earlier, default=0):
        return False
    later = steps_between(islice(following, _NEIGHBOURS + 1))
    sides = [x for x in (earlier, later) if len(x) == _NEIGHBOURS] or [[*earlier, excess, *later]]
    return excess > _STEPS_IN_AN_OUTAGE * max(map(median_low, sides))


def marking_sparse(records: Iterable[Record]) -> Iterator[tuple[Record, bool]]:
    """Each record, and whether it lies in a stretch that is too sparse for tracks.

    One long step among short ones is an outage or a dropped frame, and no such stretch.
    """
    held: deque[tuple[Record, bool]] = deque()
    for record in records:
        held.append((record, False))
        if len(held) > 2 and steps_between([held[-2][0], record])[0] > _LONGEST_DENSE_STEP:
            steps = steps_between(x for x, _ in held)
            if (sum(steps) - max(steps)) / (len(steps) - 1) > _LONGEST_DENSE_STEP:
                first = next(place for place, x in enumerate(steps) if x > _LONGEST_DENSE_STEP)
                held = deque((x, was or place >= first) for place, (x, was) in enumerate(held))
        if len(held) > _STEPS_IN_A_STRETCH:
            yield held.popleft()
    yield from held
