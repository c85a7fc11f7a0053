"""The memory in which a batch's candidates are selected, ordered and suppressed.

Only the tallies are ever cleared, so a buffer costs memory traffic only as far as it is used.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fastdet_kernels.gpu.plans import ScratchArray

# Candidates that one program handles together, one for each of its threads.
TILE = tl.constexpr(256)
# Candidates for which an int32 of the mask has a bit each.
WORD = tl.constexpr(32)
TILE_WORDS = tl.constexpr(TILE.value // WORD.value)
# An image's tallies: candidates found, even past the capacity; 1 after a row that is not finite;
# and boxes kept so far.
FOUND, NON_FINITE, KEPT, TALLIES = map(tl.constexpr, range(4))


class Scratch(NamedTuple):
    """Pointers to the buffers, for a whole batch or for one image.

    The table has a slot for each candidate, best first, and after those one for each kept box.
    """

    tallies: Any
    keys: Any
    """The candidates, in the order in which they were found."""
    runs: Any
    """The same keys, halfway through their sorting."""
    row_boxes: Any
    """Each row's corners, stored once however many of its classes pass."""
    row_classes: Any
    """Each row's class, if the caller gave them: as int64. As int32 it is unused."""
    table_keys: Any
    table_boxes: Any
    """The slots' corners: all x1, then all y1, x2 and y2."""
    table_classes: Any
    dropped: Any
    """1 for each candidate that lost to a box of an earlier panel, or to `top_k_per_class`."""
    mask: Any
    """Which candidates of a panel would suppress which. See `suppress.py`."""
    survivors: Any
    """A bit for each candidate of the panel that has been kept."""
    class_counts: Any
    """The candidates of each class in earlier rounds. See `rounds.py`."""


class Room(NamedTuple):
    """Lengths for one image. All divide by TILE, so that no load of a tile needs a mask."""

    rows: Any
    keys: Any
    slots: Any
    mask: Any
    classes: Any


def scratch_buffers(batch: int, room: Room, given_classes: bool) -> dict[str, ScratchArray]:
    def each(dtype: torch.dtype, length: int) -> ScratchArray:
        return ScratchArray(dtype, batch * length)

    class_type = torch.int64 if given_classes else torch.int32
    return Scratch(
        tallies=each(torch.int32, TALLIES.value),
        keys=each(torch.int64, room.keys),
        runs=each(torch.int64, room.keys),
        row_boxes=each(torch.float32, 4 * room.rows),
        row_classes=each(class_type, room.rows if given_classes else 1),
        table_keys=each(torch.int64, room.slots),
        table_boxes=each(torch.float32, 4 * room.slots),
        table_classes=each(class_type, room.slots),
        dropped=each(torch.int8, room.keys),
        mask=each(torch.int32, room.mask),
        survivors=each(torch.int32, TILE.value),
        class_counts=each(torch.int32, room.classes),
    )._asdict()


@triton.jit
def scratch_of_image(scratch: tl.tuple, room: tl.tuple, image: tl.tensor) -> tl.tuple:
    return Scratch(
        scratch.tallies + image * TALLIES,
        scratch.keys + image * room.keys,
        scratch.runs + image * room.keys,
        scratch.row_boxes + image * room.rows * 4,
        scratch.row_classes + image * room.rows,
        scratch.table_keys + image * room.slots,
        scratch.table_boxes + image * room.slots * 4,
        scratch.table_classes + image * room.slots,
        scratch.dropped + image * room.keys,
        scratch.mask + image * room.mask,
        scratch.survivors + image * TILE,
        scratch.class_counts + image * room.classes,
    )


@triton.jit
def candidate_count(own: tl.tuple, capacity: tl.tensor) -> tl.tensor:
    """0 after an overflow: which keys got a slot then depends on timing, so none is used."""
    found = tl.load(own.tallies + FOUND)
    return tl.where(found > capacity, 0, found)


class Boxes(NamedTuple):
    x1: Any
    y1: Any
    x2: Any
    y2: Any
    class_id: Any


@triton.jit
def load_boxes(own: tl.tuple, room: tl.tuple, slot: tl.tensor) -> tl.tuple:
    """Slots of the table. Those past the last used one hold anything, for the caller to ignore."""
    x1_ptrs, side = own.table_boxes + slot, tl.cast(room.slots, tl.int64)
    return Boxes(
        tl.load(x1_ptrs),
        tl.load(x1_ptrs + side),
        tl.load(x1_ptrs + 2 * side),
        tl.load(x1_ptrs + 3 * side),
        tl.load(own.table_classes + slot),
    )


@triton.jit
def store_slots(
    own: tl.tuple, room: tl.tuple, slot: tl.tensor, key: tl.tensor, boxes: tl.tuple, live: tl.tensor
) -> None:
    for side in tl.static_range(4):
        tl.store(own.table_boxes + slot + side * tl.cast(room.slots, tl.int64), boxes[side], live)
    tl.store(own.table_classes + slot, boxes.class_id, mask=live)
    tl.store(own.table_keys + slot, key, mask=live)
