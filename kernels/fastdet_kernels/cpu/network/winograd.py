"""3x3 convolutions with fewer multiplications, by Winograd's method.

Along one axis, 4 outputs of a filter with 3 taps take 12 multiplications. But a convolution is a
product of polynomials, and 6 values fix that product. So 6 multiplications are enough:

    outputs = after @ ((weights @ taps) * (before @ inputs))

Along both axes, a block of 4x4 outputs takes 36 in place of 144. The three small matrices are
applied once for each channel or filter, while the 36 products are needed for each pair of them.
So nearly all the work is 36 matrix multiplications, of blocks by channels by filters.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from fastdet_kernels.cpu.codegen.jit import Array
from fastdet_kernels.cpu.codegen.tracing import Int, as_int, least, loop, subroutine, when
from fastdet_kernels.cpu.codegen.vectors import WIDTH, Floats, Vector, whole_vectors
from fastdet_kernels.cpu.network.bands import (
    Band,
    Cells,
    Count,
    Kind,
    Rows,
    Table,
    Windows,
    find_cells,
    in_chunks,
    parts_of,
    table_floats,
    table_pitch,
)
from fastdet_kernels.cpu.network.epilogue import activated
from fastdet_kernels.cpu.network.rounding import round_rows
from fastdet_kernels.cpu.network.tile import (
    CACHE_LINE,
    PANEL,
    Output,
    multiply,
    multiply_rounded,
    rounded_rows,
)


class Scheme(NamedTuple):
    """The three matrices. Products past the last row of `weights` use that row again."""

    before: Array
    weights: Array
    after: Array
    stride: int = 1

    @property
    def block(self) -> int:
        """The outputs along each side of a block."""
        return len(self.after)

    @property
    def products(self) -> int:
        return len(self.before) ** 2

    @property
    def before_in_steps(self) -> list[Array]:
        """The same as `before`, with fewer additions: opposite points share their terms."""
        return [
            np.linalg.solve(self._sums_and_differences, self.before),
            self._sums_and_differences,
        ]

    @property
    def after_in_steps(self) -> list[Array]:
        return [self._sums_and_differences, self.after @ np.linalg.inv(self._sums_and_differences)]

    @property
    def _sums_and_differences(self) -> Array:
        matrix, points = np.eye(len(self.before)), self.after[1]
        for index in np.flatnonzero((points[:-1] == -points[1:]) & (points[1:] != 0)):
            matrix[index : index + 2, index : index + 2] = [[1, 1], [1, -1]]
        return matrix

    @property
    def weight_transform(self) -> Array:
        """From a kernel's 9 taps to the weights of the products."""
        return np.kron(self.weights, self.weights).astype(np.float32)


def _through_points(points: Sequence[float], taps: int) -> Scheme:
    """The scheme that evaluates the polynomials at these points, and at infinity."""
    others = [[x for x in points if x != point] for point in points]
    before = [[*polyfromroots(roots), 0] for roots in others] + [polyfromroots(points)]
    scales = [np.prod(np.subtract(x, roots)) for x, roots in zip(points, others, strict=True)]
    outputs = len(points) + 2 - taps

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    return Scheme(
        np.array(before), powers(taps) / np.array([*scales, 1])[:, None], powers(outputs).T
    )


def _with_stride_two() -> Scheme:
    """The outer taps make a filter of 2 over the even inputs. The middle one meets the odd ones.

    That is 5 + 4 multiplications along one axis, and 81 in place of 144 along both.
    """
    even = _through_points((0, 1, -1, 0.5), taps=2)
    before, weights = np.zeros((9, 9)), np.zeros((6, 3))
    before[:5, 0::2], before[5:, 1::2] = even.before, np.eye(4)
    weights[:5, 0::2], weights[5, 1] = even.weights, 1
    return Scheme(before, weights, np.hstack([even.after, np.eye(4)]), stride=2)


SCHEMES = {
    # These points lose fewer digits than the usual 0, 1, -1, 2 and -2.
    Kind.WINOGRAD: _through_points((0, 0.625, -0.625, 1.5, -1.5), taps=3),
    # Blocks of 2x2 save less, but have fewer weights to fetch. That suits the smallest grids.
    Kind.SMALL_WINOGRAD: _through_points((0, 1, -1), taps=3),
    Kind.STRIDED_WINOGRAD: _with_stride_two(),
}


def workspace_sizes(scheme: Scheme, chunk: Count, channels: Count, filters: Count) -> list[Count]:
    """The floats in each part of a band's workspace, in the order that `_convolve` uses."""
    tables = [
        table_floats(taps, chunk) for taps in (scheme.products, scheme.block**2, scheme.block**2, 1)
    ]
    inputs = scheme.products * _padded(chunk * whole_vectors(channels))
    for_int16 = [
        table_floats(1, scheme.products),
        scheme.products * _padded(whole_vectors(channels)),
        chunk * _lengths_pitch(scheme) + WIDTH,
    ]
    products = chunk * _padded(scheme.products * PANEL)
    # Only the last part's size may depend on the filters, whose groups share their inputs.
    return [*tables, *for_int16, inputs, products, whole_vectors(filters)]


def _lengths_pitch(scheme: Scheme) -> int:
    return int(whole_vectors(scheme.products))


def _padded(floats: Count) -> Count:
    """An odd number of cache lines. Rows that far apart do not compete for the same few lines."""
    return (floats // CACHE_LINE + 1 | 1) * CACHE_LINE


@subroutine
def winograd_convolution(band: Band) -> None:
    _convolve(band, SCHEMES[Kind.WINOGRAD])


@subroutine
def small_winograd_convolution(band: Band) -> None:
    _convolve(band, SCHEMES[Kind.SMALL_WINOGRAD])


@subroutine
def strided_winograd_convolution(band: Band) -> None:
    _convolve(band, SCHEMES[Kind.STRIDED_WINOGRAD])


def _convolve(band: Band, scheme: Scheme) -> None:
    """A band's windows are the inputs of its blocks. A chunk of them stays in cache throughout."""
    sizes = workspace_sizes(scheme, band.chunk, band.channels, band.filters)
    parts = parts_of(band.workspace, sizes)
    sources, targets, residuals, input_rows, unrounded_rows = map(Table.at, parts[:5])
    unrounded, lengths, inputs, products, spare_cell = parts[5:]
    channels, filters = whole_vectors(band.channels), whole_vectors(band.filters)
    pitch = table_pitch(band.chunk)
    row_floats = band.if_rounded(channels // 2, channels)
    input_pitch, product_pitch = _padded(band.chunk * row_floats), _padded(scheme.products * PANEL)
    blocks = Windows(band.windows.rows, band.windows.columns, *[scheme.block] * 3)
    side, distinct = len(scheme.before), len(scheme.weights)

    def transform_input(block: Int) -> None:
        """In int16, a block's products wait in a place of their own to be rounded."""
        own = inputs + block * row_floats
        input_rows[block] = own.address
        start = Floats.at(as_int(band.if_rounded(unrounded.address, own.address)))
        step = band.if_rounded(_padded(channels), input_pitch)
        for channel in loop(0, channels, WIDTH):
            read = partial(read_input, block, channel)
            for index, value in _on_both_axes(scheme.before_in_steps, side, read):
                start[index * step + channel] = value
        cells = Cells(unrounded_rows, 0, 0, as_int(scheme.products), 1, channels)
        own_lengths = lengths + block * _lengths_pitch(scheme)
        rounding = partial(round_rows, cells, band.gains, Rows(own, input_pitch), own_lengths)
        band.by_number_type(rounding, lambda: None)

    def read_input(block: Int, channel: Int, tap: int) -> Vector:
        return sources[tap * pitch + block][channel]

    def multiply_all(count: Int, column: Int, width: Int) -> None:
        depth = as_int(band.if_rounded(row_floats, band.channels))
        panel_rows = band.if_rounded(rounded_rows(channels), depth)
        for index in loop(0, scheme.products):
            down, across = least(index // side, distinct - 1), least(index % side, distinct - 1)
            panel = (column * distinct**2 + (down * distinct + across) * width) * panel_rows
            cells = Cells(input_rows, 0, index * input_pitch, count, 1, depth)
            sums = Output.plain(Rows(products + index * PANEL, product_pitch), Rows(band.zeros, 0))
            rest = band.weights + panel, width, sums
            band.by_number_type(
                partial(
                    multiply_rounded, cells, Rows(lengths + index, _lengths_pitch(scheme)), *rest
                ),
                partial(multiply, cells, *rest),
            )

    def transform_output(block: Int, column: Int, offset: Int) -> None:
        def read(index: int) -> Vector:
            total: Vector = products[block * product_pitch + offset + index * PANEL]
            return total

        indices, values = zip(*_on_both_axes(scheme.after_in_steps, side, read), strict=True)
        bias = band.bias[column + offset]
        results = activated([value + bias for value in values], band.activation)
        for index, result in zip(indices, results, strict=True):
            residual = residuals[index * pitch + block][column + offset]
            targets[index * pitch + block][column + offset] = result + residual

    def find_blocks(first: Int, count: Int, entry: Int) -> None:
        with when(band.same_input.equals(0)):
            find_cells(sources + entry, pitch, band.source, band.zeros, band.windows, first, count)
        # Where a block overhangs the edge, its outputs go to a cell that nothing reads.
        find_cells(targets + entry, pitch, band.target, spare_cell, blocks, first, count)
        find_cells(residuals + entry, pitch, band.residual, band.zeros, blocks, first, count)

    def convolve_blocks(count: Int) -> None:
        with when(band.same_input.equals(0)):
            for block in loop(0, count):
                transform_input(block)
        for column in loop(0, filters, band.panel):
            width = least(filters - column, band.panel)
            multiply_all(count, column, width)
            for block in loop(0, count):
                for offset in loop(0, width, WIDTH):
                    transform_output(block, column, offset)

    for index in loop(0, band.if_rounded(scheme.products, 0)):
        unrounded_rows[index] = (unrounded + index * _padded(channels)).address
    in_chunks(band, find_blocks, convolve_blocks)


def _on_both_axes(
    matrices: Sequence[Array], side: int, read: Callable[[int], Vector]
) -> Iterator[tuple[int, Vector]]:
    """Apply the matrices to each row of a square, then to each column of the result.

    `read` gives the square's elements by number. Those of the result come with their numbers.
    """
    rows = [_times(matrices, [read(y * side + x) for x in range(side)]) for y in range(side)]
    for x, column in enumerate(zip(*rows, strict=True)):
        for y, value in enumerate(_times(matrices, column)):
            yield y * len(rows[0]) + x, value


def _times(matrices: Sequence[Array], values: Sequence[Vector]) -> Sequence[Vector]:
    for matrix in matrices:
        values = [_dot(row, values) for row in matrix]
    return values


def _dot(factors: Array, values: Sequence[Vector]) -> Vector:
    """The factors are known while tracing, so their zeros and ones cost nothing."""
    terms = [(float(factor), x) for factor, x in zip(factors, values, strict=True) if factor]
    (factor, value), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = value * factor
    for factor, value in others:
        total = value.times_plus(factor, total)
    return total
