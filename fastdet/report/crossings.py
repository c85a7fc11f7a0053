"""Where the path of one object crosses a line."""

from collections.abc import Iterator

import numpy as np

# A box's centre must clear a line by this share of the box, so jitter on the line does not count.
_DEAD_BAND = 0.15
_LEAP = 0.5  # Of the box, from one sighting to the next.
_SECONDS_AROUND_A_LEAP = 1.0
_MOST_SLOWING = 3


def find_crossings(
    times: np.ndarray, boxes: np.ndarray, ends: np.ndarray
) -> Iterator[tuple[int, str]]:
    """For each crossing, the number of the first sighting beyond the line, and the direction.

    Args:
        times: [N], the seconds at which the object was seen.
        boxes: [N, 4], its corners then.
        ends: [2, 2], the x and y of the line's ends.
    """
    dx, dy = ends[1] - ends[0]
    x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2 - ends[0]).T
    # The distance and the box's extent across the line are both times the line's length.
    distance, along = dx * y - dy * x, (dx * x + dy * y) / (dx * dx + dy * dy)
    extent = (boxes[:, 2:] - boxes[:, :2]) @ np.abs([dy, dx])
    is_beyond, clear = distance > 0, np.flatnonzero(np.abs(distance) > _DEAD_BAND * extent)
    for turn in np.flatnonzero(np.diff(is_beyond[clear])):
        start, end = clear[turn : turn + 2]
        before = int(start + np.flatnonzero(np.diff(is_beyond[start : end + 1]))[-1])
        share = distance[before] / (distance[before] - distance[before + 1])
        place = along[before] + share * (along[before + 1] - along[before])
        side = 1 if is_beyond[end] else -1
        if 0 <= place <= 1 and not _is_swap(times, side * distance, extent[before], before):
            yield before + 1, _direction(-dy * side, dx * side)


def _is_swap(times: np.ndarray, progress: np.ndarray, extent: float, before: int) -> bool:
    """Whether the step after sighting `before` is a leap that nothing leads up to or carries on.

    A tracker makes one when an object is missed just as its neighbour is found.
    """
    after = before + 1
    leap = progress[after] - progress[before]
    if leap <= _LEAP * extent:
        return False
    first = np.searchsorted(times, times[before] - _SECONDS_AROUND_A_LEAP)
    last = np.searchsorted(times, times[after] + _SECONDS_AROUND_A_LEAP, "right")
    enough = min(leap, extent) / 2
    if progress[before] - progress[first:after].min() >= enough:
        return False
    speeds = np.diff(progress[before:last]) / np.diff(times[before:last]).clip(1e-4)
    has_gone_on = progress[after:last].max() - progress[after] >= enough
    return not (has_gone_on and speeds[1:].max() * _MOST_SLOWING >= speeds[0])


def _direction(x: float, y: float) -> str:
    if abs(x) > abs(y):
        return "right" if x > 0 else "left"
    return "down" if y > 0 else "up"
