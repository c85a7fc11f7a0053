"""The boxes that overlapping views of one picture found, as one box for each object.

A view is a tile or the whole picture. The best box that is left leads a group, and takes at most
one matching box from each of the other views. A side of a box that lies at an inner edge of its
view is cut: the object may go on there.

Each side of the group's box is a weighted mean of the sides that are not cut. So pieces join up,
and a whole box completes a piece. The group's score is near the mean over the views that show
it, where a view without a box for it votes 0.
"""

from typing import NamedTuple

import numpy as np

from fastdet_kernels.cpu.codegen.jit import Array, compiled

_Corners = tuple[float, float, float, float]
"""x1, y1, x2, y2 of a box or a view."""

# A box that ends within this share of a tile from an inner edge may have been cut there.
_EDGE = 0.03
# Two boxes are of one object if their IoU is above this, within the area that both views cover.
_SAME_OBJECT = 0.5
# A score is best^0.2 * mean^0.8 of the votes, so that one sure tile is not outvoted entirely.
_BEST_VOTE_EXPONENT = 0.2
# A box with a side that no view has seen is often a mistake. Its score is multiplied by this.
_INCOMPLETE = 0.5
# The whole picture's view has full weight for a box that covers this share of it, and less below.
_AREA_SEEN_FROM_AFAR = 0.04


class _Sightings(NamedTuple):
    """Boxes in the picture's pixels, ordered by view, then by class, then best first."""

    boxes: Array
    scores: Array
    class_ids: Array
    view_ids: Array
    is_taken: Array
    views: Array
    view_starts: Array
    """Each view's first row, and then the number of rows."""
    margins: tuple[float, float]
    """A side that is this near to an inner edge of its view is cut: along x, and along y."""


@compiled
def _rect(rects: Array, row: int) -> _Corners:
    return rects[row, 0], rects[row, 1], rects[row, 2], rects[row, 3]


@compiled
def _shared(a: _Corners, b: _Corners) -> _Corners:
    return max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])


@compiled
def _union(a: _Corners, b: _Corners) -> _Corners:
    return min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])


@compiled
def _area(a: _Corners) -> float:
    return max(a[2] - a[0], 0.0) * max(a[3] - a[1], 0.0)


@compiled
def _cut_sides(found: _Sightings, box: _Corners, view_id: int) -> tuple[bool, bool, bool, bool]:
    """Which of the left, top, right and bottom of `box` lie at an inner edge of the view."""
    picture, view, (across, down) = (
        _rect(found.views, 0),
        _rect(found.views, view_id),
        found.margins,
    )
    return (
        view[0] > picture[0] and box[0] < view[0] + across,
        view[1] > picture[1] and box[1] < view[1] + down,
        view[2] < picture[2] and box[2] > view[2] - across,
        view[3] < picture[3] and box[3] > view[3] - down,
    )


@compiled
def _weight(view: int, box: _Corners, views: Array) -> float:
    """How much a view knows of `box`. A tile that shows all of it has a weight of 1."""
    if view == 0:
        return min(1.0, _area(box) / (_area(_rect(views, 0)) * _AREA_SEEN_FROM_AFAR))
    return (_area(_shared(box, _rect(views, view))) / _area(box)) ** 2


@compiled
def _tiles_touching(box: _Corners, views: Array) -> list[int]:
    """The views that are tiles and overlap `box`. They are sorted, so only a band is searched."""
    first, last = np.searchsorted(views[1:, 3], box[1]), np.searchsorted(views[1:, 1], box[3])
    return [view for view in range(first + 1, last + 1) if _area(_shared(box, _rect(views, view)))]


@compiled
def _best_match(found: _Sightings, view: int, class_id: int, box: _Corners, area: _Corners) -> int:
    """The row of the view's best free box of this class that matches `box` within `area`, or -1."""
    start, stop = found.view_starts[view], found.view_starts[view + 1]
    ids = found.class_ids[start:stop]
    first, last = np.searchsorted(ids, class_id), np.searchsorted(ids, class_id + 1)
    ours, boxes = _shared(box, area), found.boxes
    x, y = (ours[0] + ours[2]) / 2, (ours[1] + ours[3]) / 2
    for row in range(start + first, start + last):
        # A box that covers more than half of ours covers its centre, which is quicker to test.
        reach = min(x - boxes[row, 0], y - boxes[row, 1], boxes[row, 2] - x, boxes[row, 3] - y)
        if reach >= 0 and not found.is_taken[row]:
            theirs = _shared(_rect(boxes, row), area)
            overlap = _area(_shared(ours, theirs))
            if overlap > _SAME_OBJECT * (_area(ours) + _area(theirs) - overlap):
                return row
    return -1


@compiled
def _next_member(
    found: _Sightings, class_id: int, box: _Corners, seen: _Corners, votes: Array
) -> int:
    """The row of a box that matches the group's `box`, from a view that has not voted, or -1.

    `seen` bounds the views of the group's members. Boxes are compared only within it.
    """
    candidates = _tiles_touching(box, found.views)
    candidates.append(0)
    for view in candidates:
        if votes[view]:
            continue
        shown_by_both = _shared(seen, _rect(found.views, view))
        row = _best_match(found, view, class_id, box, shown_by_both)
        if row >= 0:
            return row
    return -1


@compiled
def _mean_box(found: _Sightings, members: list[int], union: _Corners) -> tuple[_Corners, bool]:
    """The box of a group, and whether each of its sides is uncut in some member."""
    sums, weights = np.zeros(4), np.zeros(4)
    for row in members:
        box, view = _rect(found.boxes, row), found.view_ids[row]
        # Half of an object tells a tile where that ends, but less is often just a limb. The whole
        # picture counts for up to four tiles, since it alone shows all of a large object.
        trust = 4 * _weight(view, union, found.views)
        weight = found.scores[row] * (min(trust, 1.0) ** 2 if view else trust)
        for side, is_cut in enumerate(_cut_sides(found, box, view)):
            sums[side] += 0.0 if is_cut else weight * box[side]
            weights[side] += 0.0 if is_cut else weight
    for side in range(4):
        sums[side] = sums[side] / weights[side] if weights[side] else union[side]
    return (sums[0], sums[1], sums[2], sums[3]), bool(weights.all())


@compiled
def _gather(found: _Sightings, leader: int, votes: Array) -> tuple[_Corners, bool]:
    """Take the leader's group, and return its `_mean_box`. `votes` gets each member's score."""
    union, seen = _rect(found.boxes, leader), _rect(found.views, found.view_ids[leader])
    members, row = [], leader
    while row >= 0:
        members.append(row)
        found.is_taken[row], votes[found.view_ids[row]] = True, found.scores[row]
        union = _union(union, _rect(found.boxes, row))
        seen = _union(seen, _rect(found.views, found.view_ids[row]))
        box, is_complete = _mean_box(found, members, union)
        row = _next_member(found, found.class_ids[leader], box, seen, votes)
    return box, is_complete


@compiled
def _score(found: _Sightings, box: _Corners, is_complete: bool, votes: Array, best: float) -> float:
    """A group's score, from each view's vote and the `best` of them. 0 drops the group."""
    if not _area(box):  # The sides of boxes that hardly overlap can cross.
        return 0.0
    weights = _weight(0, box, found.views)
    total = weights * votes[0]
    for view in _tiles_touching(box, found.views):
        if not is_complete and True not in _cut_sides(found, box, view):
            return 0.0  # This tile shows the piece with its surroundings, and found no such object.
        weight = _weight(view, box, found.views)
        total, weights = total + weight * votes[view], weights + weight
    score = best**_BEST_VOTE_EXPONENT * (total / weights) ** (1 - _BEST_VOTE_EXPONENT)
    return float(score if is_complete else score * _INCOMPLETE)


@compiled
def _vote(found: _Sightings, leaders: Array) -> tuple[Array, Array]:
    """A box and a score at the row of each group's leader. Other rows have a score of 0."""
    boxes, scores = np.zeros((len(leaders), 4), np.float32), np.zeros(len(leaders), np.float32)
    votes = np.zeros(len(found.views))
    for leader in leaders:
        if not found.is_taken[leader]:
            votes[:] = 0
            box, is_complete = _gather(found, leader, votes)
            for side in range(4):
                boxes[leader, side] = box[side]
            scores[leader] = _score(found, box, is_complete, votes, found.scores[leader])
    return boxes, scores


def vote(
    boxes: Array,
    scores: Array,
    class_ids: Array,
    view_ids: Array,
    views: Array,
    pixel_aspect: float,
) -> tuple[Array, Array, Array]:
    """The box, score and class of each object, in no order. Corners are in the picture's pixels.

    Args:
        view_ids: The row of `views` in which each box was found.
        views: The corners of the whole picture, and then of its tiles, row by row from the top.
        pixel_aspect: The width of a pixel over its height.
    """
    margin = _EDGE * float(max(views[1, 2] * pixel_aspect, views[1, 3]))
    order = np.lexsort((-scores, class_ids, view_ids))
    found = _Sightings(
        boxes=boxes[order].astype(np.float64),
        scores=scores[order].astype(np.float64),
        class_ids=class_ids[order],
        view_ids=view_ids[order],
        is_taken=np.zeros(len(order), bool),
        views=views.astype(np.float64),
        view_starts=np.searchsorted(view_ids[order], np.arange(len(views) + 1)),
        margins=(margin / pixel_aspect, margin),
    )
    boxes, scores = _vote(found, np.argsort(-found.scores, kind="stable"))
    return boxes[scores > 0], scores[scores > 0], found.class_ids[scores > 0]
