"""Marking the windows that a detection needs, so that a head's other windows can be skipped.

A mark is one byte. The marks start at the cells where a score passes, and spread back through
the layers that lead to the head. A marked window finds all of its inputs computed, so it gets
the very bits that it would if nothing were skipped.
"""

from fastdet_kernels.cpu.codegen.tracing import (
    Int,
    Variable,
    as_int,
    greatest,
    least,
    loop,
    subroutine,
    where,
)
from fastdet_kernels.cpu.codegen.vectors import WIDTH
from fastdet_kernels.cpu.network.bands import Band, Count, cell_of


@subroutine
def mark_passing(band: Band) -> None:
    """Mark the cells with a logit that is not at most `weights[0]`. So NaN there marks all.

    The bias is -inf for the lanes past the last logit.
    """
    floor, columns = band.weights.one(0), band.source.width
    for cell in loop(band.first_row * columns, band.last_row * columns):
        logits, passes = cell_of(band.source, cell), Variable(as_int(0))
        for channel in loop(0, band.channels, WIDTH):
            passes.value |= (logits[channel] + band.bias[channel]).lanes_not_at_most(floor)
        band.target.start.set_byte(cell, where(passes.value > 0, 1, 0))


@subroutine
def mark_inputs(band: Band) -> None:
    """Mark the blocks of a layer that a marked window of the next layer reads.

    The source holds that next layer's marks, and `band.windows` has its size, stride and padding.
    """
    marks, windows, own = band.source, band.windows, band.target

    def readers(block: Int, stride: Count, padding: Count, count: Count) -> tuple[Int, Int]:
        first_cell, reach = block * band.grain + padding, (windows.size - 1) * windows.dilation
        first = (greatest(first_cell - reach, 0) + stride - 1) // stride
        return first, least((first_cell + band.grain - 1) // stride + 1, count)

    for row in loop(band.first_row, band.last_row):
        rows = readers(row % own.height, windows.stride_y, windows.top, marks.height)
        for column in loop(0, own.width):
            is_read = Variable(as_int(0))
            columns = readers(column, windows.stride_x, windows.left, marks.width)
            for y in loop(*rows):
                line = (row // own.height * marks.height + y) * marks.width
                for x in loop(*columns):
                    is_read.value |= marks.start.byte(line + x)
            own.start.set_byte(row * own.width + column, is_read.value)
