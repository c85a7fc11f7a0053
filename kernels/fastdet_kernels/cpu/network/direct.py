"""A dense convolution as it is defined: each window's cells times the filters.

This serves 1x1 layers, first layers, and whatever else Winograd's method does not suit.
"""

from functools import partial

from fastdet_kernels.cpu.codegen.tracing import Int, greatest, least, loop, subroutine, when, where
from fastdet_kernels.cpu.codegen.vectors import WIDTH, Floats, whole_vectors
from fastdet_kernels.cpu.network.bands import (
    Band,
    Cells,
    Count,
    Rows,
    Table,
    cell_of,
    either,
    find_cells,
    in_chunks,
    in_rows,
    parts_of,
    table_floats,
    table_pitch,
)
from fastdet_kernels.cpu.network.epilogue import Curve
from fastdet_kernels.cpu.network.rounding import round_rows
from fastdet_kernels.cpu.network.tile import Output, multiply, multiply_rounded, rounded_rows

DEEPEST_PANEL = 1200
"""In rows. A deeper panel would not stay in the cache, so in fp32 it is taken by taps."""


def workspace_sizes(taps: Count, chunk: Count, channels: Count) -> list[Count]:
    """The floats in a band's table, in the lengths for int16, and in its copies of windows."""
    return [table_floats(taps, chunk), whole_vectors(chunk) + WIDTH, chunk * taps * channels]


@subroutine
def direct_convolution(band: Band) -> None:
    taps, filters = band.windows.size * band.windows.size, whole_vectors(band.filters)
    parts = parts_of(band.workspace, workspace_sizes(taps, band.chunk, band.channels))
    table, lengths, copies = Table.at(parts[0]), *parts[1:]
    pitch, depth, is_coarse = table_pitch(band.chunk), taps * band.channels, band.grain > 1

    def output_of(first: Int, column: Int) -> Output:
        target = Rows(cell_of(band.target, first) + column, band.target.pitch)
        residual = cell_of(band.residual, first) + column
        return Output(
            target,
            either(is_coarse, target, Rows(band.bias + column, 0)),
            band.activation,
            Rows(residual, where(is_coarse, 0, band.residual.pitch)),
            band.is_far,
        )

    def in_fp32(first: Int, count: Int) -> None:
        cells = _find_windows(band, table, copies, first, count)
        at_once = where(depth > DEEPEST_PANEL, 1, cells.taps)
        for column in loop(0, filters, band.panel):
            width = least(filters - column, band.panel)
            target, initial, activation, residual, is_far = output_of(first, column)
            for tap in loop(0, cells.taps, at_once):
                is_last = (tap + at_once).equals(cells.taps)
                output = Output(
                    target,
                    either(tap > 0, target, initial),  # Later parts start from the sum so far.
                    activation._replace(curve=where(is_last, band.curve, Curve.NONE)),
                    residual._replace(pitch=where(is_last, residual.pitch, 0)),
                    is_far,
                )
                panel = band.weights + (column * depth + tap * width * cells.channels)
                multiply(
                    cells._replace(table=table + tap * pitch, taps=at_once), panel, width, output
                )

    def in_int16(first: Int, count: Int) -> None:
        with when(band.same_input.equals(0) | (band.marks.pitch > 0)):
            find_cells(table, pitch, band.source, band.zeros, band.windows, first, count)
            cells = Cells(table, pitch, 0, count, taps, band.channels)
            round_rows(cells, band.gains, Rows(copies, depth // 2), lengths)
            for window in loop(0, count):
                table[window] = (copies + window * (depth // 2)).address
        for column in loop(0, filters, band.panel):
            rows, panel = Cells(table, 0, 0, count, 1, depth // 2), column * rounded_rows(depth)
            width, output = least(filters - column, band.panel), output_of(first, column)
            multiply_rounded(rows, Rows(lengths, 1), band.weights + panel, width, output)

    def convolve(first: Int, count: Int, _: Int) -> None:
        with when(is_coarse):
            _start_from_coarse_sums(band, first, count)
        band.by_number_type(partial(in_int16, first, count), partial(in_fp32, first, count))

    in_chunks(band, convolve)


def _start_from_coarse_sums(band: Band, first: Int, count: Int) -> None:
    for row, entry, start, stop in in_rows(band.windows, first, count):
        for x in loop(start, stop):
            sums = cell_of(band.residual, (row >> 1) * band.residual.width + (x >> 1))
            target = cell_of(band.target, first + entry + x)
            for channel in loop(0, band.filters, WIDTH, unrolled=False):
                target[channel] = sums[channel]


def _find_windows(band: Band, table: Table, copies: Floats, first: Int, count: Int) -> Cells:
    """An image has too few channels for a loop, so each row of a window is taken as one cell."""
    source, windows, pitch = band.source, band.windows, table_pitch(band.chunk)
    is_image = source.pitch.equals(band.channels) & (band.channels < WIDTH)
    joined = where(is_image & windows.dilation.equals(1), windows.size, 1)
    wide, channels = windows.size // joined, band.channels * joined
    find_cells(table, pitch, source, band.zeros, windows, first, count, wide)

    def pad(row: Int, column: Int, entry: Int) -> None:
        """A window that overhangs the left or the right edge is copied, with its zeros."""
        image, top = row // windows.rows, row % windows.rows * windows.stride_y - windows.top
        left = (column * windows.stride_x - windows.left) * band.channels
        for down in loop(0, windows.size):
            y, copy = top + down, copies + (entry * windows.size + down) * channels
            line = cell_of(source, (image * source.height + y) * source.width) + left
            end = where((y >= 0) & (y < source.height), source.width * band.channels, 0)
            for x in loop(0, channels, unrolled=False):
                inside = (left + x >= 0) & (left + x < end)
                copy.set_one(x, either(inside, Rows(line + x, 0), Rows(band.zeros, 0)).start.one(0))
            table[down * pitch + entry] = copy.address

    with when(joined > 1):
        inner_start = (windows.left + windows.stride_x - 1) // windows.stride_x
        room = source.width + windows.left - windows.size + windows.stride_x
        inner_stop = greatest(room // windows.stride_x, inner_start)
        for row, entry, start, stop in in_rows(windows, first, count):
            for span in (start, least(stop, inner_start)), (greatest(start, inner_stop), stop):
                for column in loop(*span):
                    pad(row, column, entry + column)
    return Cells(table, pitch, 0, count, windows.size * wide, channels)
