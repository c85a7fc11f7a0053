"""Sort candidates into buckets by class and position, so that each meets few others in NMS.

A class with many candidates gets a square grid of buckets over their centres. The grid only
affects speed: `suppress` skips a bucket by the true bounds of the boxes kept in it.
"""

import math

import numpy as np

from fastdet_kernels.cpu.codegen.jit import Array, compiled

_BUCKET_SIZE = 128


@compiled
def number_classes(class_ids: Array) -> tuple[Array, int]:
    """Renumber arbitrary int64 ids from 0 through a hash table. Also returns how many there are."""
    bits = 1
    while 1 << bits < 2 * len(class_ids):
        bits += 1
    first_seen = np.full(1 << bits, -1, np.int32)
    numbers = np.empty(len(class_ids), np.int32)
    distinct = 0
    for i, class_id in enumerate(class_ids):
        slot = (class_id * -0x61C8864680B583EB >> 64 - bits) & (1 << bits) - 1
        while first_seen[slot] >= 0 and class_ids[first_seen[slot]] != class_id:
            slot = (slot + 1) & (1 << bits) - 1
        if first_seen[slot] < 0:
            first_seen[slot], numbers[i] = i, distinct
            distinct += 1
        else:
            numbers[i] = numbers[first_seen[slot]]
    return numbers, distinct


@compiled
def _cell(centre: float, low: float, high: float, side: int) -> int:
    return min(int((centre - low) / (high - low) * side), side - 1) if high > low else 0


@compiled
def fill_buckets(
    boxes: Array, groups: Array, num_groups: int, most_kept: int
) -> tuple[Array, Array, Array]:
    """Each box's bucket; each group's first bucket and grid side; each bucket's first slot."""
    sizes = np.zeros(num_groups, np.int32)
    for group in groups:
        sizes[group] += 1
    grids = np.empty((num_groups, 2), np.int32)
    num_buckets = 0
    for group in range(num_groups):
        side = max(1, int(math.sqrt(min(sizes[group], most_kept) / _BUCKET_SIZE)))
        grids[group, 0], grids[group, 1] = num_buckets, side
        num_buckets += side * side

    buckets = groups.copy()
    if num_buckets > num_groups:
        low, high = np.full((num_groups, 2), np.inf), np.full((num_groups, 2), -np.inf)
        for i, group in enumerate(groups):
            for axis in range(2):
                centre = np.float64(boxes[i, axis]) + boxes[i, axis + 2]
                low[group, axis] = min(low[group, axis], centre)
                high[group, axis] = max(high[group, axis], centre)
        for i, group in enumerate(groups):
            side = grids[group, 1]
            x = _cell(np.float64(boxes[i, 0]) + boxes[i, 2], low[group, 0], high[group, 0], side)
            y = _cell(np.float64(boxes[i, 1]) + boxes[i, 3], low[group, 1], high[group, 1], side)
            buckets[i] = grids[group, 0] + y * side + x

    starts = np.zeros(num_buckets + 1, np.int32)
    for bucket in buckets:
        starts[bucket + 1] += 1
    for bucket in range(num_buckets):
        starts[bucket + 1] += starts[bucket]
    return buckets, grids, starts
