"""One group of scaled dot-product attention, as two matrix multiplications around a softmax.

A source cell holds a query, a key and a value. An area's keys and values are packed as a
convolution's weights would be, and its queries go through them a chunk at a time.
"""

from fastdet_kernels.cpu.codegen.tracing import (
    Int,
    Variable,
    as_int,
    greatest,
    least,
    loop,
    subroutine,
)
from fastdet_kernels.cpu.codegen.vectors import WIDTH, Floats, Vector, as_vector, whole_vectors
from fastdet_kernels.cpu.network.bands import (
    Band,
    Cells,
    Count,
    Rows,
    Table,
    cell_of,
    parts_of,
    table_floats,
)
from fastdet_kernels.cpu.network.channelwise import copy_cell
from fastdet_kernels.cpu.network.epilogue import exp
from fastdet_kernels.cpu.network.tile import PANEL, Output, multiply

_NO_SCORE = -1e30  # For the lanes past the last cell.


def workspace_sizes(cells: Count, chunk: Count, channels: Count, values: Count) -> list[Count]:
    """The floats in each part of a band's workspace, in the order that `attention` uses."""
    lanes, width = whole_vectors(cells), whole_vectors(values)
    tables = [table_floats(1, chunk)] * 2
    return [
        *tables,
        (channels - values) // 2 * lanes,
        cells * width,
        lanes,
        chunk * lanes,
        chunk * width,
    ]


@subroutine
def attention(band: Band) -> None:
    """`band.factor` scales the products of queries and keys. An image has `band.grain` areas."""
    start, stop = (row * band.source.width for row in (band.first_row, band.last_row))
    cells, depth = (
        band.source.height * band.source.width // band.grain,
        (band.channels - band.filters) // 2,
    )
    lanes, width = whole_vectors(cells), whole_vectors(band.filters)
    sizes = workspace_sizes(cells, band.chunk, band.channels, band.filters)
    *tables, keys, values, first_scores, scores, mixed = parts_of(band.workspace, sizes)
    queries, score_rows = map(Table.at, tables)

    def pack(origin: Int) -> None:
        for first in loop(0, lanes, PANEL):
            panel = least(lanes - first, PANEL)
            for lane in loop(0, panel):  # Lanes past the last cell repeat it.
                key = cell_of(band.source, origin + least(first + lane, cells - 1)) + depth
                for channel in loop(0, depth):
                    place = first * depth + channel * panel + lane
                    keys.set_one(place, key.one(channel) * Vector.from_bits(band.factor))
        for first in loop(0, width, PANEL):
            panel = least(width - first, PANEL)
            for cell in loop(0, cells):
                value = cell_of(band.source, origin + cell) + (2 * depth + first)
                row = values + (first * cells + cell * panel)
                row[panel - WIDTH] = as_vector(0)
                copy_cell(value, row, least(band.filters - first, panel), as_vector(1), band.zeros)

    def times(left: Cells, right: Floats, length: Int, start: Floats, out: Floats) -> None:
        for first in loop(0, length, PANEL):
            sums = Output.plain(Rows(out + first, length), Rows(start + first, 0))
            multiply(left, right + first * left.channels, least(length - first, PANEL), sums)

    for lane in loop(0, lanes, WIDTH):
        first_scores[lane] = as_vector(0)
    for lane in loop(cells, lanes):
        first_scores.set_one(lane, as_vector(_NO_SCORE))
    for origin in loop(start // cells * cells, stop, cells):
        pack(origin)
        end = least(stop, origin + cells)
        for first in loop(greatest(start, origin), end, band.chunk):
            count = least(end - first, band.chunk)
            for row in loop(0, count):
                queries[row] = cell_of(band.source, first + row).address
                score_rows[row] = (scores + row * lanes).address
            times(Cells(queries, 0, 0, count, 1, depth), keys, lanes, first_scores, scores)
            for row in loop(0, count):
                _softmax(scores + row * lanes, lanes)
            times(Cells(score_rows, 0, 0, count, 1, cells), values, width, band.zeros, mixed)
            for row in loop(0, count):
                target = cell_of(band.target, first + row)
                copy_cell(mixed + row * width, target, band.filters, as_vector(1), band.zeros)


def _softmax(scores: Floats, lanes: Int) -> None:
    peak, total = Variable(scores[0]), Variable(as_vector(0))
    for lane in loop(as_int(WIDTH), lanes, WIDTH):
        peak.value = peak.value.at_least(scores[lane])
    highest = peak.value.largest()
    for lane in loop(0, lanes, WIDTH):
        scores[lane] = grown = exp((scores[lane] - highest).at_least(-60))
        total.value += grown
    share = as_vector(1) / total.value.total()
    for lane in loop(0, lanes, WIDTH):
        scores[lane] *= share
