"""A dense convolution as it is defined: each window's cells times the filters.

This serves 1x1 layers, first layers, and whatever else Winograd's method does not suit.
"""

from fastdet_kernels.cpu.codegen.tracing import Int, least, loop, subroutine, where
from fastdet_kernels.cpu.codegen.vectors import Floats, Vector, whole_vectors
from fastdet_kernels.cpu.network.bands import Band, Table, find_cells, in_chunks, table_pitch
from fastdet_kernels.cpu.network.epilogue import Activation, Curve
from fastdet_kernels.cpu.network.tile import Cells, Output, Rows, multiply

_DEEPEST_PANEL = 1200  # In taps times channels. A deeper one is taken by taps, to stay in cache.
_BITS_OF_ONE = 0x3F800000


@subroutine
def direct_convolution(band: Band) -> None:
    table, pitch = Table.at(band.workspace), table_pitch(band.chunk)
    taps, filters = band.windows.size * band.windows.size, whole_vectors(band.filters)
    at_once = where(taps * band.channels > _DEEPEST_PANEL, 1, taps)

    def convolve(first: Int, count: Int, _: Int) -> None:
        find_cells(table, pitch, band.source, band.zeros, band.windows, first, count)
        for column in loop(0, filters, band.panel):
            width = least(filters - column, band.panel)
            target = band.target.start + (first * band.target.pitch + column)
            residual = band.residual.start + (first * band.residual.pitch + column)
            for tap in loop(0, taps, at_once):
                # The first part starts from the bias, and the others from the sum so far.
                is_first, is_last = tap.equals(0), (tap + at_once).equals(taps)
                initial = Floats.at(where(is_first, (band.bias + column).address, target.address))
                slope = Vector.from_bits(where(is_last, band.factor, _BITS_OF_ONE))
                output = Output(
                    Rows(target, band.target.pitch),
                    Rows(initial, where(is_first, 0, band.target.pitch)),
                    Activation(where(is_last, band.curve, Curve.LEAKY), slope),
                    Rows(residual, where(is_last, band.residual.pitch, 0)),
                )
                cells = Cells(table + tap * pitch, pitch, 0, count, at_once, band.channels)
                panel = band.weights + (column * taps + tap * width) * band.channels
                multiply(cells, panel, width, output)

    in_chunks(band, convolve)
