"""A dense convolution as it is defined: each window's cells times the filters.

This serves 1x1 layers, first layers, and whatever else Winograd's method does not suit.
"""

from functools import partial

from fastdet_kernels.cpu.codegen.tracing import Int, least, loop, subroutine, when, where
from fastdet_kernels.cpu.codegen.vectors import WIDTH, Floats, whole_vectors
from fastdet_kernels.cpu.network.bands import (
    Band,
    Cells,
    Count,
    Rows,
    Table,
    find_cells,
    in_chunks,
    parts_of,
    table_floats,
    table_pitch,
)
from fastdet_kernels.cpu.network.epilogue import Curve
from fastdet_kernels.cpu.network.rounding import round_rows
from fastdet_kernels.cpu.network.tile import Output, multiply, multiply_rounded, rounded_rows

DEEPEST_PANEL = 1200
"""In rows. A deeper panel would not stay in the cache, so in fp32 it is taken by taps."""


def workspace_sizes(taps: Count, chunk: Count, channels: Count, rounds: Count) -> list[Count]:
    """The floats in a band's table, and in the lengths and the rows that int16 needs."""
    rows = rounds * chunk * taps * channels // 2
    return [table_floats(taps, chunk), whole_vectors(chunk) + WIDTH, rows]


@subroutine
def direct_convolution(band: Band) -> None:
    taps, filters = band.windows.size * band.windows.size, whole_vectors(band.filters)
    parts = parts_of(band.workspace, workspace_sizes(taps, band.chunk, band.channels, 1))
    table, lengths, rounded = Table.at(parts[0]), *parts[1:]
    pitch, depth = table_pitch(band.chunk), taps * band.channels

    def output_of(first: Int, column: Int) -> Output:
        target, residual = (
            Rows(x.start + (first * x.pitch + column), x.pitch)
            for x in (band.target, band.residual)
        )
        return Output(target, Rows(band.bias + column, 0), band.activation, residual)

    def in_fp32(first: Int, count: Int) -> None:
        find_cells(table, pitch, band.source, band.zeros, band.windows, first, count)
        at_once = where(depth > DEEPEST_PANEL, 1, taps)
        for column in loop(0, filters, band.panel):
            width = least(filters - column, band.panel)
            target, bias, activation, residual = output_of(first, column)
            for tap in loop(0, taps, at_once):
                # The first part starts from the bias, and the others from the sum so far.
                is_first, is_last = tap.equals(0), (tap + at_once).equals(taps)
                initial = Floats.at(where(is_first, bias.start.address, target.start.address))
                output = Output(
                    target,
                    Rows(initial, where(is_first, 0, target.pitch)),
                    activation._replace(curve=where(is_last, band.curve, Curve.NONE)),
                    residual._replace(pitch=where(is_last, residual.pitch, 0)),
                )
                cells = Cells(table + tap * pitch, pitch, 0, count, at_once, band.channels)
                panel = band.weights + (column * taps + tap * width) * band.channels
                multiply(cells, panel, width, output)

    def in_int16(first: Int, count: Int) -> None:
        with when(band.same_input.equals(0) | (band.marks.pitch > 0)):
            find_cells(table, pitch, band.source, band.zeros, band.windows, first, count)
            cells = Cells(table, pitch, 0, count, taps, band.channels)
            round_rows(cells, band.gains, Rows(rounded, depth // 2), lengths)
            for window in loop(0, count):
                table[window] = (rounded + window * (depth // 2)).address
        for column in loop(0, filters, band.panel):
            rows, panel = Cells(table, 0, 0, count, 1, depth // 2), column * rounded_rows(depth)
            width, output = least(filters - column, band.panel), output_of(first, column)
            multiply_rounded(rows, Rows(lengths, 1), band.weights + panel, width, output)

    def convolve(first: Int, count: Int, _: Int) -> None:
        band.by_number_type(partial(in_int16, first, count), partial(in_fp32, first, count))

    in_chunks(band, convolve)
