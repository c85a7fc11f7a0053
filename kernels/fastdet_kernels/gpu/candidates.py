"""The selection that every fused op shares: rows in, unordered candidate keys out.

Each op has a selector, a Triton function that reads one block of one image's rows from its own
kind of input and hands those that may pass to `select_rows`. Its arguments are `inputs`, `source`
(the op's own constants), `sink`, `image`, `block`, `num_rows` and `num_classes`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastdet_kernels.gpu.keys import make_key
from fastdet_kernels.gpu.probabilities import (
    LOWEST,
    is_finite,
    load_classes,
    probability,
    softmax_terms,
)
from fastdet_kernels.gpu.scratch import FOUND, NON_FINITE, TALLIES, scratch_of_image


class Selection(NamedTuple):
    """The run-time part of the settings. A change to these compiles nothing."""

    conf: float
    lowest: float
    highest_x: float
    highest_y: float


class Sink(NamedTuple):
    """Which of one image's candidates a selector keeps, and where it puts them."""

    scratch: Any
    capacity: Any
    selection: Any
    conf: Any
    floor: Any
    """No wanted candidate scores this or less, so a selector may skip rows that cannot beat it."""
    window: Any
    """None, or the keys after the first of these two, up to and including the second."""


@triton.jit
def conf_of(selection: tl.tuple, thresholds: tl.tensor) -> tl.tensor:
    """The score threshold: a kernel argument or, in a CUDA graph, a value in device memory."""
    conf = selection.conf
    if thresholds is not None:
        conf = tl.load(thresholds)
    return conf


@triton.jit(do_not_specialize=["count"])
def clear_kernel(scratch: tl.tuple, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(scratch.tallies + index, 0, mask=index < count * TALLIES)


@triton.jit(do_not_specialize=["num_rows", "blocks", "num_classes", "capacity"])
def select_kernel(
    scratch: tl.tuple,
    inputs: tl.tuple,
    thresholds: tl.tensor,
    num_rows: tl.tensor,
    room: tl.tuple,
    source: tl.tuple,
    selection: tl.tuple,
    blocks: tl.tensor,
    num_classes: tl.tensor,
    capacity: tl.tensor,
    SELECTOR: tl.constexpr,
) -> None:
    """One program owns one block of one image."""
    image, conf = (tl.program_id(0) // blocks).to(tl.int64), conf_of(selection, thresholds)
    sink = Sink(scratch_of_image(scratch, room, image), capacity, selection, conf, conf, None)
    SELECTOR(inputs, source, sink, image, tl.program_id(0) % blocks, num_rows, num_classes)


@triton.jit
def flag_non_finite(sink: tl.tuple, broken: tl.tensor) -> None:
    # Every writer stores the same value, so their order does not matter.
    tl.store(sink.scratch.tallies + NON_FINITE + tl.zeros(broken.shape, tl.int32), 1, mask=broken)


@triton.jit
def number_passing(passes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each passing row's place among those that pass, or else -1, and how many pass."""
    place = tl.where(passes, tl.cumsum(passes.to(tl.int32), 0) - 1, -1)
    return place, tl.max(place, 0) + 1


@triton.jit
def rows_numbered(
    rows: tl.tensor, place: tl.tensor, passed: tl.tensor, first: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The GROUP rows whose places from `number_passing` start at `first`, and which exist."""
    wanted = first + tl.arange(0, GROUP)
    row = tl.sum(tl.where(place[None, :] == wanted[:, None], rows[None, :], 0), 1)
    # Stops Triton 3.6 from redoing the sum above in each layout that uses it, which spills.
    return tl.gather(row, tl.arange(0, GROUP), 0), wanted < passed


@triton.jit
def as_fractions(
    corners: tl.tuple, input_size: tl.tuple, content_ptr: tl.tensor, image: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Corners in pixels of an input of this (width, height), as fractions of the image."""
    left, top, width, height = 0.0, 0.0, input_size[0], input_size[1]
    if content_ptr is not None:
        area = content_ptr + image * 4
        left, top = tl.load(area) * width, tl.load(area + 1) * height
        width, height = tl.load(area + 2) * width, tl.load(area + 3) * height
    x1, y1, x2, y2 = corners
    return (x1 - left) / width, (y1 - top) / height, (x2 - left) / width, (y2 - top) / height


@triton.jit
def _append(sink: tl.tuple, keys: tl.tensor, passing: tl.tensor) -> None:
    """Store the passing keys of a [rows, classes] block, with one atomic for all of them."""
    if sink.window is not None:
        passing = passing & (keys > sink.window[0]) & (keys <= sink.window[1])
    ones = passing.to(tl.int32)
    per_row = tl.sum(ones, 1)
    total = tl.sum(per_row, 0)
    if total > 0:
        first = tl.atomic_add(sink.scratch.tallies + FOUND, total, sem="relaxed")
        slot = first + (tl.cumsum(per_row, 0) - per_row)[:, None]
        if keys.shape[1] > 1:  # Triton 3.6 crashes on some scans of a single column.
            slot = slot + tl.cumsum(ones, 1) - 1
        tl.store(sink.scratch.keys + slot, keys, mask=passing & (slot < sink.capacity))


@triton.jit
def _allowed(
    class_mask_ptr: tl.tensor, class_id: tl.tensor, num_classes: tl.tensor, passing: tl.tensor
) -> tl.tensor:
    if class_mask_ptr is not None:
        wanted = tl.load(class_mask_ptr + class_id, mask=class_id < num_classes, other=0)
        passing = passing & (wanted != 0)
    return passing


@triton.jit
def select_rows(
    sink: tl.tuple,
    class_mask_ptr: tl.tensor,
    num_classes: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    corners: tl.tuple,
    objectness: tl.tensor,
    certainty: tl.tensor,
    class_ptrs: tl.tensor,
    class_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    BEST_CLASS: tl.constexpr,
    BY_OBJECTNESS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """Turn the live rows of a block into candidates, scored objectness * class * certainty."""
    x1, y1, x2, y2 = corners
    finite = is_finite(x1) & is_finite(y1) & is_finite(x2) & is_finite(y2)
    best_raw = tl.full(row.shape, LOWEST, tl.float32)
    best_class = tl.zeros(row.shape, tl.int32)
    for first in range(0, num_classes, CLASSES):
        _, raw, present = load_classes(class_ptrs, class_stride, live, first, num_classes, CLASSES)
        finite = finite & (tl.min(is_finite(raw).to(tl.int32), 1) > 0)
        if BEST_CLASS:
            usable = tl.where(present & is_finite(raw), raw, LOWEST)
            top_raw, top_lane = tl.max(usable, 1, return_indices=True)
            best_class = tl.where(top_raw > best_raw, first + top_lane, best_class)
            best_raw = tl.maximum(top_raw, best_raw)
    flag_non_finite(sink, live & ~finite)
    live = live & finite

    selection, box_ptrs = sink.selection, sink.scratch.row_boxes + row.to(tl.int64) * 4
    for side in tl.static_range(4):
        highest = selection.highest_y if side % 2 else selection.highest_x
        clipped = tl.minimum(tl.maximum(corners[side], selection.lowest), highest)
        tl.store(box_ptrs + side, clipped, mask=live)

    peak, total = softmax_terms(class_ptrs, class_stride, live, num_classes, ACTIVATION, CLASSES)
    if BEST_CLASS:
        best = objectness
        if not BY_OBJECTNESS:
            best *= probability(best_raw, peak, total, ACTIVATION) * certainty
        chosen = _allowed(class_mask_ptr, best_class, num_classes, live & (best > sink.conf))
        best_keys = make_key(best, row * num_classes + best_class)
        _append(sink, best_keys[:, None], chosen[:, None])
    else:
        for first in range(0, num_classes, CLASSES):
            class_id, raw, present = load_classes(
                class_ptrs, class_stride, live, first, num_classes, CLASSES
            )
            score = probability(raw, peak[:, None], total[:, None], ACTIVATION)
            score = objectness[:, None] * (score * certainty[:, None])
            passing = present & (score > sink.conf)
            passing = _allowed(class_mask_ptr, class_id, num_classes, passing)
            keys = make_key(score, row[:, None] * num_classes + class_id)
            _append(sink, keys, passing)
