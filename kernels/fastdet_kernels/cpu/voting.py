"""The boxes that overlapping views of one picture found, as one box for each object.

A view is a tile or the whole picture. The best box that is left leads a group, and takes one
matching box from each other view. A side of a box that lies at an inner edge of its view is cut:
the object may go on there.

Each side of the group's box is the mean of the sides that are not cut, weighted by score. So
pieces join up, and a whole box completes a piece. The group's score is near the mean over the
views that show it, where a view without a box for it votes 0.
"""

from typing import NamedTuple

import numpy as np

from fastdet_kernels.cpu.jit import Array, compiled

Rect = tuple[float, float, float, float]
Sides = tuple[bool, bool, bool, bool]

# A box that ends within this share of a tile from an inner edge may have been cut there.
_EDGE = 0.03
# Two boxes are of one object if their IoU is above this, within the area that both views cover.
_SAME_OBJECT = 0.5
# The best vote's weight in a geometric mean with the mean vote, to keep what one tile is sure of.
_BEST_VOTE = 0.2
# A box with a side that no view has seen is often a mistake. Its score is multiplied by this.
_INCOMPLETE = 0.5
# The whole picture's vote counts in full for an object this share of its side, and less below that.
_SEEN_FROM_AFAR = 0.2


class _Sightings(NamedTuple):
    """Boxes in the picture's pixels, ordered by view, then by class, then best first."""

    boxes: Array
    scores: Array
    class_ids: Array
    view_ids: Array
    view_starts: Array
    """Each view's first row, and then the number of rows."""
    is_taken: Array


@compiled
def _rect(rects: Array, row: int) -> Rect:
    return rects[row, 0], rects[row, 1], rects[row, 2], rects[row, 3]


@compiled
def _shared(a: Rect, b: Rect) -> Rect:
    return max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])


@compiled
def _union(a: Rect, b: Rect) -> Rect:
    return min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])


@compiled
def _area(a: Rect) -> float:
    return max(a[2] - a[0], 0.0) * max(a[3] - a[1], 0.0)


@compiled
def _cut_sides(box: Rect, view: Rect, picture: Rect, margin: float) -> Sides:
    """The sides of `box` within `margin` of an edge of `view` that lies inside the picture."""
    return (
        view[0] > picture[0] and box[0] < view[0] + margin,
        view[1] > picture[1] and box[1] < view[1] + margin,
        view[2] < picture[2] and box[2] > view[2] - margin,
        view[3] < picture[3] and box[3] > view[3] - margin,
    )


@compiled
def _weight_of_whole(box: Rect, picture: Rect) -> float:
    """How much the whole picture's view counts for `box`, beside a tile that shows all of it."""
    return min(1.0, _area(box) / (_area(picture) * _SEEN_FROM_AFAR**2))


@compiled
def _tiles_touching(box: Rect, views: Array) -> list[int]:
    first, last = np.searchsorted(views[1:, 3], box[1]), np.searchsorted(views[1:, 1], box[3])
    return [view for view in range(first + 1, last + 1) if _area(_shared(box, _rect(views, view)))]


@compiled
def _best_match(found: _Sightings, view: int, class_id: int, box: Rect, common: Rect) -> int:
    """The row of the view's best free box that agrees with `box` within `common`, or -1."""
    start, stop = found.view_starts[view], found.view_starts[view + 1]
    ours = _shared(box, common)
    for row in range(start + np.searchsorted(found.class_ids[start:stop], class_id), stop):
        if found.class_ids[row] != class_id:
            break
        theirs = _shared(_rect(found.boxes, row), common)
        overlap = _area(_shared(ours, theirs))
        is_same = overlap > _SAME_OBJECT * (_area(ours) + _area(theirs) - overlap)
        if is_same and not found.is_taken[row]:
            return row
    return -1


@compiled
def _gather(
    found: _Sightings, leader: int, views: Array, margin: float, votes: Array
) -> tuple[Rect, bool]:
    """Take the boxes of the leader's group, and write each one's score at its view in `votes`.

    Returns the group's box, and whether some view has seen each of its sides.
    """
    outline, seen = _rect(found.boxes, leader), _rect(views, found.view_ids[leader])
    picture, sides, weights, row = _rect(views, 0), np.zeros(4), np.zeros(4), leader
    while row >= 0:
        member, view = _rect(found.boxes, row), found.view_ids[row]
        found.is_taken[row], votes[view] = True, found.scores[row]
        outline, seen = _union(outline, member), _union(seen, _rect(views, view))
        cut = _cut_sides(member, _rect(views, view), picture, margin)
        weight = votes[view] * (1.0 if view else _weight_of_whole(member, picture))
        for side in range(4):
            if not cut[side]:
                weights[side] += weight
                sides[side] += (member[side] - sides[side]) * (weight / weights[side])
            elif not weights[side]:
                sides[side] = outline[side]
        box, row = (sides[0], sides[1], sides[2], sides[3]), -1
        candidates = _tiles_touching(box, views)
        candidates.append(0)
        for other in candidates:
            if row < 0 and not votes[other]:
                common = _shared(seen, _rect(views, other))
                row = _best_match(found, other, found.class_ids[leader], box, common)
    return box, bool(weights.all())


@compiled
def _score(
    box: Rect, is_complete: bool, views: Array, votes: Array, best: float, margin: float
) -> float:
    """A group's score. In the mean vote, a tile weighs the square of its share of the box."""
    if not _area(box):  # The sides of boxes that hardly overlap can cross.
        return 0.0
    picture = _rect(views, 0)
    weights = _weight_of_whole(box, picture)
    total = weights * votes[0]
    for view in _tiles_touching(box, views):
        if not is_complete and True not in _cut_sides(box, _rect(views, view), picture, margin):
            return 0.0  # This tile shows the piece with its surroundings, and found no such object.
        weight = (_area(_shared(box, _rect(views, view))) / _area(box)) ** 2
        total, weights = total + weight * votes[view], weights + weight
    score = best * (total / weights / best) ** (1 - _BEST_VOTE)
    return float(score if is_complete else score * _INCOMPLETE)


@compiled
def _vote(found: _Sightings, leaders: Array, views: Array, margin: float) -> tuple[Array, Array]:
    boxes, scores = np.zeros((len(leaders), 4), np.float32), np.zeros(len(leaders), np.float32)
    votes = np.zeros(len(views))
    for leader in leaders:
        if not found.is_taken[leader]:
            votes[:] = 0
            box, is_complete = _gather(found, leader, views, margin, votes)
            for side in range(4):
                boxes[leader, side] = box[side]
            scores[leader] = _score(box, is_complete, views, votes, found.scores[leader], margin)
    return boxes, scores


def vote(
    boxes: Array, scores: Array, class_ids: Array, view_ids: Array, views: Array
) -> tuple[Array, Array, Array]:
    """The box, score and class of each object, in no order. Corners are in the picture's pixels.

    Args:
        view_ids: The row of `views` in which each box was found.
        views: The corners of the whole picture, and then of its tiles, row by row from the top.
    """
    order, views = np.lexsort((-scores, class_ids, view_ids)), views.astype(np.float64)
    boxes, scores = boxes[order].astype(np.float64), scores[order].astype(np.float64)
    class_ids, view_ids, margin = class_ids[order], view_ids[order], _EDGE * views[1, 2:].max()
    starts = np.searchsorted(view_ids, np.arange(len(views) + 1))
    found = _Sightings(boxes, scores, class_ids, view_ids, starts, np.zeros(len(scores), bool))
    boxes, scores = _vote(found, np.argsort(-scores, kind="stable"), views, margin)
    return boxes[scores > 0], scores[scores > 0], class_ids[scores > 0]
