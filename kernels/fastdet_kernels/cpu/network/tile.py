"""The one matrix multiplication under every dense convolution: cells times a panel of filters.

A tile of the result stays in registers while all of its products are added up. With 6 cells by 4
vectors of filters, each step loads 10 values and multiplies 24 times, which keeps the processor's
multipliers busy. Every sum is taken in the same order, whichever tile it falls in.
"""

from collections.abc import Callable, Mapping
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np

from fastdet_kernels.cpu.codegen.jit import Array
from fastdet_kernels.cpu.codegen.tracing import (
    Int,
    Value,
    Variable,
    as_int,
    least,
    loop,
    subroutine,
    when,
)
from fastdet_kernels.cpu.codegen.vectors import (
    REGISTERS,
    WIDTH,
    Floats,
    Vector,
    as_vector,
    integer_zeros,
    whole_vectors,
)
from fastdet_kernels.cpu.network.bands import Cells, Count, Rows
from fastdet_kernels.cpu.network.epilogue import Activation, Curve, activated
from fastdet_kernels.cpu.network.rounding import round_filters

CACHE_LINE = 16
"""In floats."""
_LINE_BYTES = 4 * CACHE_LINE
_SUMS = REGISTERS * 3 // 4  # The other registers hold what is being multiplied.
_MOST_CELLS = 8  # Each needs a register for its pointer.
TILE_HEIGHT = 6
PANEL = _SUMS // TILE_HEIGHT * WIDTH
"""The most filters in a panel. A layer's last panel may have fewer than its others."""


class Output(NamedTuple):
    """target = activation(initial + product) + residual, unless the residual's pitch is 0."""

    target: Rows
    initial: Rows
    activation: Activation
    residual: Rows
    is_far: Count = 0
    """Whether to prefetch the target and the inputs, which are too large for the nearer caches."""

    @staticmethod
    def plain(target: Rows, initial: Rows) -> "Output":
        nothing = Activation(as_int(Curve.NONE), as_vector(1))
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


def panel_width(windows: int, filters: int) -> int:
    """Panels are as wide as they can be, unless narrower ones leave no poorly filled tile.

    Such a tile would be the last of a few windows, or one for a single vector of filters.
    """
    narrower = _SUMS // _MOST_CELLS * WIDTH
    fits_windows = windows % _MOST_CELLS == 0 and windows <= 24
    fits_filters = filters > PANEL and filters % PANEL == WIDTH != filters % narrower
    return narrower if (fits_windows or fits_filters) and narrower > WIDTH else PANEL


def in_panels(kernel: Array, width: int, transform: Array | None, rounds: bool) -> Array:
    """Weights [filters, taps, channels] as panels [products, depth, filters], one after another.

    A `transform` [products, taps] mixes the taps on the way. Without one, there is one product,
    and its depth is all the taps' channels. With `rounds`, see `round_filters`.
    """
    filters, taps, channels = kernel.shape
    products, depth = (1, taps * channels) if transform is None else (len(transform), channels)
    rows = rounded_rows(depth) if rounds else depth
    panels = aligned_floats(whole_vectors(filters) * products * rows, np.empty)
    for first in range(0, filters, width):
        some = kernel[first : first + width]
        weights = np.zeros((taps, channels, whole_vectors(len(some))), np.float32)
        weights[..., : len(some)] = some.transpose(1, 2, 0)
        place = panels[first * products * rows :][: weights.shape[2] * products * rows]
        place = place.reshape(products, rows, -1)
        panel = np.empty((products, depth, weights.shape[2]), np.float32) if rounds else place
        if transform is None:
            panel[:] = weights.reshape(panel.shape)
        else:  # One small product for each channel, for which NumPy starts no threads.
            np.matmul(transform, weights.swapaxes(0, 1), out=panel.swapaxes(0, 1))
        if rounds:
            round_filters(panel, place)
    return panels


def rounded_rows(depth: Count) -> Count:
    """The rows of a panel in int16: one for each two weights of a filter, and one for its scale."""
    return depth // 2 + 1


@subroutine
def multiply(cells: Cells, panel: Floats, filters: Int, output: Output) -> None:
    """`filters` is the panel's width, in whole vectors' worth."""
    _in_tiles(cells, None, panel, filters, output)


@subroutine
def multiply_rounded(
    cells: Cells, lengths: Rows, panel: Floats, filters: Int, output: Output
) -> None:
    """`multiply` in int16, on the output of `round_rows`. `cells.channels` counts pairs."""
    _in_tiles(cells._replace(taps=1), lengths, panel, filters, output)


def _in_tiles(
    cells: Cells, lengths: Rows | None, panel: Floats, filters: Int, output: Output
) -> None:
    for vectors in range(1, PANEL // WIDTH + 1):
        with when(filters.equals(vectors * WIDTH)):
            tallest, done = min(_SUMS // vectors, _MOST_CELLS), as_int(0)
            ahead = Variable(panel + cells.taps * cells.channels * filters)  # The next panel.
            for height in (tallest, 4, 2, 1):  # Lower tiles take the windows that are left.
                end = done + (cells.windows - done) // height * height
                for first in loop(done, end, height):
                    _tile(cells, lengths, first, height, panel, vectors, output, ahead)
                done = end


def _tile(
    cells: Cells,
    lengths: Rows | None,
    first: Int,
    height: int,
    panel: Floats,
    vectors: int,
    output: Output,
    ahead: Variable[Floats],
) -> None:
    """`height` windows from `first` on, by `vectors` of filters. It is in int16 with `lengths`."""
    places = [(row, column * WIDTH) for row in range(height) for column in range(vectors)]

    def pointers(rows: Rows) -> list[Floats]:
        start = rows.start + first * rows.pitch
        return [*accumulate([rows.pitch] * (height - 1), Floats.__add__, initial=start)]

    def add_products(sums: Mapping[Any, Variable[Any]], times: Callable[..., Value]) -> None:
        fetch_ahead = _fetcher(ahead, height, vectors, cells.windows)
        for tap in loop(0, cells.taps, unrolled=False):
            table = cells.table + (tap * cells.table_pitch + first)
            inputs = [table[row] + cells.offset for row in range(height)]
            for channel in loop(0, cells.channels, unrolled=False):
                for row, column in places:
                    sums[row, column].value += times(
                        inputs[row].one(channel), weights.value[column]
                    )
                weights.value += vectors * WIDTH
                fetch_ahead()

    weights = Variable(panel)
    with when(
        as_int(output.is_far) > 0
    ):  # The next tile's target, and the inputs of the one after.
        for start, line in product(pointers(output.target), range(0, vectors * WIDTH, CACHE_LINE)):
            (start + (height * output.target.pitch + line)).prefetch()
        for row in range(height if lengths is None else 0):
            cell = cells.table[least(first + 2 * height + row, cells.windows - 1)]
            for floats in loop(0, cells.channels, CACHE_LINE, unrolled=False):
                (cell + floats).prefetch()
    if lengths is None:
        initial = pointers(output.initial)
        sums = {(row, column): Variable(initial[row][column]) for row, column in places}
        add_products(sums, Vector.__mul__)
    else:
        integers, sums = {place: Variable(integer_zeros()) for place in places}, {}
        add_products(integers, Vector.pair_products)
        each_length, initial = [x.one(0) for x in pointers(lengths)], pointers(output.initial)
        for (row, column), integer in integers.items():
            scaled = Vector.from_integers(integer.value) * weights.value[column]
            sums[row, column] = Variable(scaled.times_plus(each_length[row], initial[row][column]))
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
    ahead: Variable[Floats], height: int, vectors: int, windows: Int
) -> Callable[[], None]:
    """Weights come from main memory, so each step of a tile fetches its share of the next panel.

    That panel then arrives at an even pace, while this one is in use.
    """
    if vectors == 1:  # A narrow tile has no loads to spare.
        return lambda: None
    share = (windows + (height * vectors * WIDTH - 1)) // windows

    def fetch() -> None:
        for line in range(0, vectors * WIDTH // 2, CACHE_LINE):
            (ahead.value + line).prefetch()
        ahead.value += share

    return fetch
