"""Rounding both sides of the matrix multiplication to int16, for twice the products at once.

Each row of inputs is scaled at run time so that its Euclidean length is just under 2^15, and each
filter is scaled once so that its length is at most just under 2^16. By Cauchy and Schwarz, no sum
of their products can then pass 2^31. So nothing overflows, is clipped, or needs calibration.

A row's scale depends on that row alone, so results depend on neither the batch nor the threads.
A row that is not finite gets a scale that is not finite, which carries the fault to the heads.
"""

import math

import numpy as np

from fastdet_kernels.cpu.codegen.jit import Array
from fastdet_kernels.cpu.codegen.tracing import Int, Variable, least, loop, subroutine
from fastdet_kernels.cpu.codegen.vectors import WIDTH, Floats, Vector, as_vector, totals
from fastdet_kernels.cpu.network.bands import Cells, Rows

_LONGEST_ROW = 32_760  # The rest of an int16's range is room for the rounding of floats.
_ROUNDER = 1.5 * 2**23  # Adding this to a float leaves the nearest integer in its lowest bits.
_TINY_SQUARE = 1e-30  # Gives a row of zeros a length to divide by.
_ROWS_AT_ONCE = min(8, WIDTH)
_BATCH = 48  # The rows that are measured, and then rounded while they are still in the cache.
_BALANCE = 2 / 3  # A channel's gain is the length of its weights, to this power.
_SMALLEST_GAIN = 2.0**-20


@subroutine
def round_rows(cells: Cells, gains: Floats, rounded: Rows, lengths: Floats) -> None:
    """Write each window's cells, times their channels' gains, as one row of int16.

    The channels must be whole vectors. `lengths` gets the length that each row had, and needs
    room for a vector more.
    """
    factors = Floats.on_stack(_BATCH + WIDTH)
    # Each step has a loop of its own, in which the processor can overlap many rows.
    for start in loop(0, cells.windows, _BATCH):
        stop = least(start + _BATCH, cells.windows)
        for first in loop(start, stop, _ROWS_AT_ONCE):
            factors[first - start] = _squared_lengths(cells, first, gains)
        for first in loop(start, stop, WIDTH):
            lengths[first] = length = factors[first - start].sqrt()
            factors[first - start] = as_vector(_LONGEST_ROW) / length
        for tap in loop(0, cells.taps):
            for first in loop(start, stop, _ROWS_AT_ONCE // 2):
                windows = _group(cells, first, _ROWS_AT_ONCE // 2)
                inputs = [cells.table[tap * cells.table_pitch + x] for x in windows]
                each = [factors.one(x - start) for x in windows]
                own = rounded.start + tap * (cells.channels // 2)
                rows = [own + x * rounded.pitch for x in windows]
                for pair in loop(0, cells.channels // 2, WIDTH // 2, unrolled=False):
                    gain = gains[2 * pair]
                    for cell, row, factor in zip(inputs, rows, each, strict=True):
                        value = cell[2 * pair] * gain
                        row.set_low_halves(pair, value.times_plus(factor, as_vector(_ROUNDER)))


def _group(cells: Cells, first: Int, count: int) -> list[Int]:
    """The numbers of so many windows. A short group repeats its last one."""
    return [least(first + more, cells.windows - 1) for more in range(count)]


def _squared_lengths(cells: Cells, first: Int, gains: Floats) -> Vector:
    windows = _group(cells, first, _ROWS_AT_ONCE)
    squares = [Variable(as_vector(_TINY_SQUARE)) for _ in windows]
    for tap in loop(0, cells.taps, unrolled=False):
        inputs = [cells.table[tap * cells.table_pitch + x] for x in windows]
        for channel in loop(0, cells.channels, WIDTH, unrolled=False):
            gain = gains[channel]
            for cell, total in zip(inputs, squares, strict=True):
                value = cell[channel] * gain
                total.value = value.times_plus(value, total.value)
    return totals([x.value for x in squares])


def channel_gains(kernel: Array) -> Array:
    """What to multiply each input channel by, and to divide its weights by, before rounding.

    A channel with small weights tends to have large inputs, which would take up most of a row's
    length and leave the other channels few digits. `kernel` is [filters, taps, channels].
    """
    with np.errstate(all="ignore"):
        sizes = np.sqrt(np.einsum("ftc,ftc->c", kernel, kernel))
        gains: Array = np.fmax((sizes / sizes.max()) ** _BALANCE, _SMALLEST_GAIN)
    return gains


def round_filters(panel: Array, rounded: Array) -> None:
    """Weights [products, depth, filters] as [products, depth / 2 + 1, filters] in `rounded`.

    Each float's place there holds two int16. The last row is of floats: what a sum of products
    has to be multiplied by, beside the length of its inputs.
    """
    slack = math.sqrt(panel.shape[1]) / 2 + 8  # What rounding can add to a length.
    longest = 2**31 / (_LONGEST_ROW + slack) - slack
    with np.errstate(all="ignore"):  # Weights that are not finite give a step that is not.
        largest = np.maximum(panel.max(1), -panel.min(1))[:, None]
        panel = panel / np.where(largest > 0, largest, 1)  # Now no square overflows or vanishes.
        lengths = np.sqrt(np.einsum("pdf,pdf->pf", panel, panel))[:, None]
        factors = np.minimum(longest / lengths, 2**15 - 1)
        whole = np.rint(np.multiply(panel, factors, out=panel), out=panel).astype(np.int16)
        rounded[:, -1:] = largest / factors / _LONGEST_ROW
    pairs = rounded[:, :-1].view(np.int16)
    pairs[..., 0::2], pairs[..., 1::2] = whole[:, 0::2], whole[:, 1::2]
