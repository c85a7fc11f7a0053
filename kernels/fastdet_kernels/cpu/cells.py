"""A plane of pixels as the means of small square cells, and how two such planes differ."""

from typing import NamedTuple

import numpy as np

from fastdet_kernels.cpu.codegen.jit import Array, compiled

PATCH = 4
"""The cells along each side of a patch."""


class Change(NamedTuple):
    """The differences between two planes of cells, in levels of 255."""

    deviation: float
    """Their standard deviation."""
    in_a_cell: int
    """The largest of them."""
    row: int
    """The row of the cell with that difference."""
    in_a_patch: float
    """The largest of their means over a patch, at any place."""


@compiled
def cell_means(plane: Array, height: int, width: int, side: int) -> Array:
    """The rounded mean of each cell of contiguous bytes, whose rows may be longer than `width`.

    `side` is 2, 4 or 8. Where it does not divide the plane, the last cells overlap the others.
    """
    rows, columns, halvings = -(-height // side), -(-width // side), int(np.log2(side))
    means = np.empty((rows, columns), np.uint8)
    sums = np.empty((2, columns * side), np.uint16)
    for row in range(rows):
        top, line = min(row * side, height - side), sums[0]
        line[:] = 0
        for y in range(top, top + side, 2):
            upper, lower = plane[y], plane[y + 1]
            for x in range(width):
                line[x] += np.uint16(upper[x]) + lower[x]
        for x in range(1, side + 1):
            line[columns * side - x] = line[width - x]
        # Two neighbours are one 32-bit word, so that adding them needs no shuffle.
        for halving in range(halvings):
            pairs, line = line.view(np.uint32), sums[1 - halving % 2]
            for x in range((columns * side) >> (halving + 1)):
                line[x] = np.uint16(pairs[x]) + np.uint16(pairs[x] >> 16)
        out, half = means[row], np.uint16(side * side // 2)
        for x in range(columns):
            out[x] = np.uint16(line[x] + half) >> np.uint16(2 * halvings)
    return means


@compiled
def compare_cells(old: Array, new: Array) -> Change:
    rows, columns = old.shape
    total = squares = largest = its_row = in_a_patch = 0
    # Each column's sum over the last PATCH rows. Zeros pad a plane that is smaller than a patch.
    sums, line = np.zeros(max(columns, PATCH), np.int32), np.empty(columns, np.int32)
    for row in range(rows):
        before, after = old[row], new[row]
        in_row, row_total, row_squares = np.int32(0), np.int32(0), np.int32(0)
        for x in range(columns):
            line[x] = change = np.int32(np.int32(after[x]) - np.int32(before[x]))
            in_row = max(in_row, np.int32(abs(change)))
            row_total = np.int32(row_total + change)
            row_squares = np.int32(row_squares + change * change)
        total, squares = total + int(row_total), squares + int(row_squares)
        if in_row > largest:
            largest, its_row = int(in_row), row
        for x in range(columns):
            sums[x] += line[x]
        if row >= PATCH:
            before, after = old[row - PATCH], new[row - PATCH]
            for x in range(columns):
                sums[x] -= np.int32(after[x]) - np.int32(before[x])
        most = np.int32(0)
        for x in range(len(sums) - PATCH + 1):
            patch = np.int32(0)
            for column in range(PATCH):
                patch = np.int32(patch + sums[x + column])
            most = max(most, np.int32(abs(patch)))
        in_a_patch = max(in_a_patch, int(most))
    variance = squares / old.size - (total / old.size) ** 2
    return Change(np.sqrt(max(variance, 0.0)), largest, its_row, in_a_patch / PATCH**2)
