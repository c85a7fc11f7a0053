"""Cutting a large picture into overlapping tiles, and joining what is found in them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch

from fastdet import ops
from fastdet.detections import Detections
from fastdet.media.images import Picture
from fastdet.options import DetectOptions
from fastdet.wording import counted
from fastdet_kernels.cpu.detection.voting import vote
from fastdet_kernels.errors import FastdetError
from fastdet_kernels.yuv import YuvImage

Rect = tuple[int, int, int, int]
"""x1, y1, x2, y2 in the upright picture."""

OVERLAP = 0.3
MOST_TILES = 10_000
# Tiles report scores down to this share of `conf`, so that a vote just below it is not taken for 0.
_LOWEST_VOTE = 0.2
# A tile keeps this many boxes whatever `max_det` is, because the vote may lower its best ones.
_FEWEST_SLOTS = 1000
# A picture's tiles may find so many boxes beyond `_FEWEST_SLOTS` each. Joining those takes seconds.
_MOST_EXTRA_BOXES = 1_000_000
# Past this, a network misses most of the objects that are small in a picture.
NOTABLE_SHRINKING = 6


class TooManyTiles(FastdetError):
    """A fault of one picture, which need not end a job."""


@lru_cache(maxsize=16)
def tiles_of(size: tuple[int, int], tile: int, pixel_aspect: float = 1.0) -> tuple[Rect, ...]:
    """The whole picture, then evenly spaced tiles that overlap by at least OVERLAP.

    A tile is `tile` pixels a side as a player shows the picture.
    """
    height, width = size
    rows = _spans(height, round(tile * min(pixel_aspect, 1)))
    columns = _spans(width, round(tile / max(pixel_aspect, 1)))
    if len(rows) * len(columns) > MOST_TILES:
        raise TooManyTiles(
            f"tile: expected at most {MOST_TILES:,} tiles in a picture, and tiles of {tile} make "
            f"{len(rows) * len(columns):,} in one of {width}x{height}"
        )
    tiles = ((x1, y1, x2, y2) for y1, y2 in rows for x1, x2 in columns)
    return tuple(dict.fromkeys([(0, 0, width, height), *tiles]))


def _spans(length: int, tile: int) -> list[tuple[int, int]]:
    """Tiles start and end at even pixels where they can, as a video's chroma does."""
    if length <= tile:
        return [(0, length)]
    tile -= tile % 2
    steps = int(np.ceil((length - tile) / (tile * (1 - OVERLAP))))
    starts = [(length - tile) * step // steps // 2 * 2 for step in range(steps)]
    return [(start, start + tile) for start in [*starts, length - tile]]


def cropped(picture: Picture | YuvImage, rect: Rect) -> Picture | YuvImage:
    """A view of part of a picture."""
    x1, y1, x2, y2 = rect
    if isinstance(picture, Picture):
        return Picture(picture.pixels[y1:y2, x1:x2], picture.color)
    (height, width), (transpose, flip_y, flip_x) = picture.size, picture.orientation
    y1, y2 = (height - y2, height - y1) if flip_y else (y1, y2)
    x1, x2 = (width - x2, width - x1) if flip_x else (x1, x2)
    y1, y2, x1, x2 = (x1, x2, y1, y2) if transpose else (y1, y2, x1, x2)
    chroma = np.s_[y1 // 2 : y2 // 2, x1 // 2 : x2 // 2]
    return picture._replace(y=picture.y[y1:y2, x1:x2], u=picture.u[chroma], v=picture.v[chroma])


def for_each_tile(options: DetectOptions) -> DetectOptions:
    """Looser options for running the tiles. `joined` then applies `options` to the picture."""
    most = options.max_det and max(options.max_det, _FEWEST_SLOTS)
    each = options.class_conf and tuple(x * _LOWEST_VOTE for x in options.class_conf)
    conf = options.conf * _LOWEST_VOTE
    return replace(options, conf=conf, class_conf=each, max_det=most, agnostic=False)


def check_box_count(boxes: int, tiles: int) -> None:
    """Refuse a picture whose tiles have found too many boxes to join."""
    if boxes > (most := _MOST_EXTRA_BOXES + _FEWEST_SLOTS * tiles):
        raise FastdetError(
            f"tile: expected at most {most:,} boxes in the {tiles:,} tiles of a picture, and they "
            f"hold more. Raise --conf, or give --max-det {_FEWEST_SLOTS} (in Python, conf and "
            "max_det)"
        )


def joined(
    parts: Sequence[Detections],
    rects: Sequence[Rect],
    options: DetectOptions,
    pixel_aspect: float = 1.0,
) -> Detections:
    """The detections in the tiles `rects` of `tiles_of`, as those of their picture."""
    whole = parts[0]
    if len(parts) == 1:
        return _selected(whole, options, suppresses=options.agnostic)
    views, view_ids = np.array(rects), np.repeat(np.arange(len(rects)), list(map(len, parts)))
    boxes, scores, class_ids = vote(
        np.concatenate([part.boxes for part in parts]) + views[view_ids][:, [0, 1, 0, 1]],
        np.concatenate([part.scores for part in parts]),
        np.concatenate([part.class_ids for part in parts]),
        view_ids,
        views,
        pixel_aspect,
    )
    found = Detections(boxes, scores, class_ids, whole.names, whole.image_size)
    return _selected(found, options, suppresses=True)


def _selected(found: Detections, options: DetectOptions, suppresses: bool) -> Detections:
    each = options.class_conf
    found = found[
        found.scores > (np.array(each, np.float32)[found.class_ids] if each else options.conf)
    ]
    if suppresses:
        arrays = found.boxes, found.scores, found.class_ids * (not options.agnostic)
        boxes, scores, groups = map(torch.from_numpy, arrays)
        found = found[ops.batched_nms(boxes, scores, groups, options.iou).numpy()]
    return found[: options.max_det]


def shrinking_hint(pictures: int) -> str:
    """What to tell a user about so many pictures that the network saw too small."""
    return (
        f"{counted(pictures, 'picture')} shrunk more than {NOTABLE_SHRINKING} times, "
        "so try --tile 640 for small objects"
    )
