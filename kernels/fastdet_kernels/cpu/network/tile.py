"""The one matrix multiplication under every dense convolution: cells times a panel of filters.

A tile of the result stays in registers while all of its products are added up. With 6 cells by 4
vectors of filters, each step loads 10 values and multiplies 24 times, which keeps the processor's
multipliers busy. Every sum is taken in the same order, whichever tile it falls in.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from fastdet_kernels.cpu.codegen.jit import Array
from fastdet_kernels.cpu.codegen.tracing import (
    Int,
    Variable,
    Whole,
    as_int,
    loop,
    subroutine,
    when,
    where,
)
from fastdet_kernels.cpu.codegen.vectors import REGISTERS, WIDTH, Floats, as_vector, whole_vectors
from fastdet_kernels.cpu.network.bands import Table
from fastdet_kernels.cpu.network.epilogue import Activation, Curve, activated

CACHE_LINE = 16
"""In floats."""
_LINE_BYTES = 4 * CACHE_LINE
_SUMS = REGISTERS * 3 // 4  # The other registers hold what is being multiplied.
_MOST_CELLS = 8  # Each needs a register for its pointer.
TILE_HEIGHT = 6
PANEL = _SUMS // TILE_HEIGHT * WIDTH
"""The most filters in a panel. A layer's last panel may have fewer than its others."""


class Cells(NamedTuple):
    """The left side of the product: `windows` of `taps` cells of `channels` floats."""

    table: Table
    table_pitch: Whole
    offset: Whole
    """The floats to add to each pointer of the table."""
    windows: Int
    taps: Whole
    channels: Int


class Rows(NamedTuple):
    """A run of floats for each window. With a pitch of 0, they all share one."""

    start: Floats
    pitch: Whole


class Output(NamedTuple):
    """target = activation(initial + product) + residual, unless the residual's pitch is 0."""

    target: Rows
    initial: Rows
    activation: Activation
    residual: Rows

    @staticmethod
    def plain(target: Rows, initial: Rows) -> "Output":
        nothing = Activation(as_int(Curve.LEAKY), as_vector(1))
        return Output(target, initial, nothing, Rows(initial.start, 0))


def whole_lines(length: int) -> int:
    """So many bytes, rounded up to whole cache lines."""
    return -(-length // _LINE_BYTES) * _LINE_BYTES


def aligned_bytes(count: int, allocate: Callable[..., Array] = np.zeros) -> Array:
    """Memory that starts on a cache line, so that no vector straddles two."""
    memory = allocate(count + _LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _LINE_BYTES :][:count]


def aligned_floats(count: int, allocate: Callable[..., Array] = np.zeros) -> Array:
    return aligned_bytes(4 * count, allocate).view(np.float32)


def panel_width(windows: int) -> int:
    """A few windows are best cut into equal tiles, which are taller and so have to be narrower."""
    narrower = _SUMS // _MOST_CELLS * WIDTH
    return narrower if windows % _MOST_CELLS == 0 and windows <= 24 and narrower > WIDTH else PANEL


def in_panels(kernel: Array, width: int, transform: Array | None = None) -> Array:
    """Weights [filters, taps, channels] as panels [taps, channels, filters], one after another.

    A `transform` [new taps, taps] mixes the taps on the way.
    """
    filters, taps, channels = kernel.shape
    each = channels * (taps if transform is None else len(transform))
    panels = aligned_floats(whole_vectors(filters) * each, np.empty)
    for first in range(0, filters, width):
        some = kernel[first : first + width]
        panel = np.zeros((taps, channels, whole_vectors(len(some))), np.float32)
        panel[..., : len(some)] = some.transpose(1, 2, 0)
        place = panels[first * each : (first + width) * each].reshape(-1, *panel.shape[1:])
        if transform is None:
            place[:] = panel
        else:  # One small product for each channel, for which NumPy starts no threads.
            np.matmul(transform, panel.swapaxes(0, 1), out=place.swapaxes(0, 1))
    return panels


@subroutine
def multiply(cells: Cells, panel: Floats, filters: Int, output: Output) -> None:
    """`filters` is the panel's width, in whole vectors' worth."""
    for vectors in range(1, PANEL // WIDTH + 1):
        with when(filters.equals(vectors * WIDTH)):
            tallest = min(_SUMS // vectors, _MOST_CELLS)
            ahead = Variable(panel + cells.taps * cells.channels * filters)  # The next panel.
            # An image's 3 channels are too few for a loop, so they get a tile of their own.
            done = where(cells.channels.equals(3), cells.windows // tallest * tallest, 0)
            for first in loop(0, done, tallest):
                rgb = cells._replace(channels=as_int(3))
                _tile(rgb, first, tallest, panel, vectors, output, None)
            for height in (tallest, 4, 2, 1):  # Lower tiles take the windows that are left.
                end = done + (cells.windows - done) // height * height
                for first in loop(done, end, height):
                    _tile(cells, first, height, panel, vectors, output, ahead)
                done = end


def _tile(
    cells: Cells,
    first: Int,
    height: int,
    panel: Floats,
    vectors: int,
    output: Output,
    ahead: Variable[Floats] | None,
) -> None:
    """`height` windows from `first` on, by `vectors` of filters."""
    places = [(row, column * WIDTH) for row in range(height) for column in range(vectors)]

    def pointers(rows: Rows) -> list[Floats]:
        start = rows.start + first * rows.pitch
        return [*accumulate([rows.pitch] * (height - 1), Floats.__add__, initial=start)]

    initial = pointers(output.initial)
    sums = {(row, column): Variable(initial[row][column]) for row, column in places}
    weights, fetch_ahead = Variable(panel), _fetcher(ahead, height, vectors, cells.windows)
    for tap in loop(0, cells.taps):
        table = cells.table + (tap * cells.table_pitch + first)
        inputs = [table[row] + cells.offset for row in range(height)]
        for channel in loop(0, cells.channels):
            for row, column in places:
                sums[row, column].value += inputs[row].one(channel) * weights.value[column]
            weights.value += vectors * WIDTH
            fetch_ahead()
    results = activated([total.value for total in sums.values()], output.activation)
    for total, result in zip(sums.values(), results, strict=True):
        total.value = result
    with when(as_int(output.residual.pitch) > 0):
        residual = pointers(output.residual)
        for row, column in places:
            sums[row, column].value += residual[row][column]
    target = pointers(output.target)
    for row, column in places:
        target[row][column] = sums[row, column].value


def _fetcher(
    ahead: Variable[Floats] | None, height: int, vectors: int, windows: Int
) -> Callable[[], None]:
    """Weights come from main memory, so each step of a tile fetches its share of the next panel.

    That panel then arrives at an even pace, while this one is in use.
    """
    if ahead is None or vectors == 1:  # A narrow tile has no loads to spare.
        return lambda: None
    share = (windows + (height * vectors * WIDTH - 1)) // windows

    def fetch() -> None:
        for line in range(0, vectors * WIDTH // 2, CACHE_LINE):
            (ahead.value + line).prefetch()
        ahead.value += share

    return fetch
