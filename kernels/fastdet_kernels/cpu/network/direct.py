"""A dense convolution as it is defined: each window's cells times the filters.

This serves 1x1 layers, first layers, and whatever else Winograd's method does not suit.
"""

from fastdet_kernels.cpu.codegen.tracing import least, loop, subroutine, where
from fastdet_kernels.cpu.codegen.vectors import Floats, Vector, whole_vectors
from fastdet_kernels.cpu.network.bands import Job, Table, chunks, find_cells, table_pitch
from fastdet_kernels.cpu.network.tile import Cells, Output, Rows, multiply

_DEEPEST_PANEL = 1200  # In taps times channels. A deeper one is taken by taps, to stay in cache.
_BITS_OF_ONE = 0x3F800000


@subroutine
def direct_convolution(job: Job) -> None:
    table, pitch = Table.at(job.workspace), table_pitch(job.chunk)
    taps, filters = job.windows.size * job.windows.size, whole_vectors(job.filters)
    at_once = where(taps * job.channels > _DEEPEST_PANEL, 1, taps)
    for first, count in chunks(job):
        find_cells(table, pitch, job.source, job.zeros, job.windows, first, count)
        for column in loop(0, filters, job.panel):
            width = least(filters - column, job.panel)
            target = job.target.start + (first * job.target.pitch + column)
            residual = job.residual.start + (first * job.residual.pitch + column)
            for tap in loop(0, taps, at_once):
                # The first part starts from the bias, and the others from the sum so far.
                is_first, is_last = tap.equals(0), (tap + at_once).equals(taps)
                initial = Floats.at(where(is_first, (job.bias + column).address, target.address))
                output = Output(
                    Rows(target, job.target.pitch),
                    Rows(initial, where(is_first, 0, job.target.pitch)),
                    Vector.from_bits(where(is_last, job.factor, _BITS_OF_ONE)),
                    Rows(residual, where(is_last, job.residual.pitch, 0)),
                )
                cells = Cells(table + tap * pitch, pitch, 0, count, at_once, job.channels)
                panel = job.weights + (column * taps + tap * width) * job.channels
                multiply(cells, panel, width, output)
