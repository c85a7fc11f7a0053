"""The layers that do not mix channels: depthwise convolutions, pools, copies and sums."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise, product

from fastdet_kernels.cpu.codegen.tracing import (
    Int,
    Variable,
    Whole,
    as_int,
    greatest,
    least,
    loop,
    subroutine,
    when,
    where,
)
from fastdet_kernels.cpu.codegen.vectors import (
    REGISTERS,
    WIDTH,
    Floats,
    Vector,
    as_vector,
    whole_vectors,
)
from fastdet_kernels.cpu.network.bands import (
    Band,
    Rows,
    Table,
    cell_of,
    either,
    find_cells,
    in_chunks,
    table_pitch,
)
from fastdet_kernels.cpu.network.epilogue import activated, apply_curve

DEPTHWISE_SHAPES = ((3, 1), (3, 2), (5, 1), (5, 2))
"""The sizes and strides for which `depthwise_convolution` is compiled."""
_WINDOWS_AT_ONCE = 8


@subroutine
def depthwise_convolution(band: Band) -> None:
    """The weights are [taps, channels]. The workspace has a vector for each window of 2 rows."""
    for size, stride in DEPTHWISE_SHAPES:
        with when(band.windows.size.equals(size) & band.windows.stride_x.equals(stride)):
            # Two rows share most of their loads, if their sums fit in registers beside the weights.
            together = 2 if (size, stride) == (3, 1) and REGISTERS > 16 else 1
            rows = band.windows.rows
            for top in loop(band.first_row // rows * rows, band.last_row, rows):
                stop = least(top + rows, band.last_row)
                for row in loop(greatest(band.first_row, top), stop, together):
                    _depthwise_rows(band, row, least(stop - row, together), size, stride, together)


def _depthwise_rows(band: Band, row: Int, count: Int, size: int, stride: int, most: int) -> None:
    """Convolve `count` rows of one image. It computes `most` rows, and discards any extra one."""
    columns, pitch = band.windows.columns, whole_vectors(band.channels)
    # A curve or a residual is applied to whole rows, which wait for that in the workspace.
    waits = band.activation.is_curved | (band.residual.pitch > 0)
    first, is_wanted = row * columns, Variable(as_int(0))
    for window in loop(first, first + where(band.marks.pitch > 0, count * columns, 1)):
        is_wanted.value |= band.is_wanted(window)
    for channel in loop(0, band.channels * is_wanted.value, WIDTH):
        target = Rows(cell_of(band.target, first) + channel, band.target.pitch)
        sums = [
            either(
                waits | (count <= down),
                Rows(band.workspace + down * columns * WIDTH, WIDTH),
                Rows(target.start + down * columns * target.pitch, target.pitch),
            )
            for down in range(most)
        ]
        weights = [band.weights[tap * pitch + channel] for tap in range(size * size)]
        _slide_along(band, row, channel, weights, size, stride, sums)
        with when(waits):
            apply_curve(band.workspace, count * columns * WIDTH, band.curve)
            for x in loop(0, count * columns):
                residual = cell_of(band.residual, first + x)[channel]
                target.start[x * target.pitch] = band.workspace[x * WIDTH] + residual


def _slide_along(
    band: Band,
    row: Int,
    channel: Int,
    weights: Sequence[Vector],
    size: int,
    stride: int,
    outputs: Sequence[Rows],
) -> None:
    """A row of a depthwise convolution for each of `outputs`, for one vector of channels.

    A column of cells is loaded once, and counts towards each window that covers it. The sums of
    those windows wait in registers, the newest first.
    """
    source, windows, lines = band.source, band.windows, []
    image, top = row // windows.rows, row % windows.rows * stride - windows.top
    for y in (top + down for down in range(size + (len(outputs) - 1) * stride)):
        line = cell_of(source, (image * source.height + y) * source.width) + channel
        inside = (y >= 0) & (y < source.height)
        lines.append(either(inside, Rows(line, source.pitch), Rows(band.zeros, 0)))
    bias, activation, lag = band.bias[channel], band.activation, (size - 1) // stride
    sums = [[Variable(bias) for _ in range(lag + 1)] for _ in outputs]
    for step in loop(0, windows.columns + lag):
        for phase in range(stride):
            x = step * stride + phase - windows.left
            with when((x >= 0) & (x < source.width)):
                cells = [start[x * pitch] for start, pitch in lines]
                for (below, own), down in product(enumerate(sums), range(size)):
                    for across, total in zip(range(phase, size, stride), own, strict=False):
                        total.value += cells[below * stride + down] * weights[down * size + across]
        with when(step >= lag):
            for out, own in zip(outputs, sums, strict=True):
                out.start[(step - lag) * out.pitch] = activation.straight(own[lag].value)
        for own in sums:
            for older, newer in pairwise(reversed(own)):
                older.value = newer.value
            own[0].value = bias


@subroutine
def any_depthwise_convolution(band: Band) -> None:
    """A depthwise convolution with any window. It loads each cell once for each tap."""
    table, pitch = Table.at(band.workspace), table_pitch(band.chunk)

    def convolve(first: Int, count: Int, _: Int) -> None:
        find_cells(table, pitch, band.source, band.zeros, band.windows, first, count)
        for group in loop(0, count, _WINDOWS_AT_ONCE):
            # A short group repeats its last window.
            entries = [least(group + more, count - 1) for more in range(_WINDOWS_AT_ONCE)]
            for channel in loop(0, band.channels, WIDTH):
                sums = [Variable(band.bias[channel]) for _ in entries]
                for tap in loop(0, band.windows.size * band.windows.size):
                    weight = band.weights[tap * whole_vectors(band.channels) + channel]
                    for entry, total in zip(entries, sums, strict=True):
                        total.value += table[tap * pitch + entry][channel] * weight
                results = activated([total.value for total in sums], band.activation)
                for entry, result in zip(entries, results, strict=True):
                    residual = cell_of(band.residual, first + entry)[channel]
                    cell_of(band.target, first + entry)[channel] = result + residual

    in_chunks(band, convolve)


@subroutine
def max_pool(band: Band) -> None:
    """Take the maximum down each column into the workspace, and then across those."""
    windows, pitch = band.windows, whole_vectors(band.channels)

    def include(cell: Floats, other: Floats) -> None:
        for channel in loop(0, band.channels, WIDTH):
            cell[channel] = cell[channel].maximum(other[channel])

    def clear(cell: Floats) -> Floats:
        for channel in loop(0, band.channels, WIDTH):
            cell[channel] = as_vector(-math.inf)
        return cell

    for row in loop(band.first_row, band.last_row):
        for x in loop(0, band.source.width):
            column = clear(band.workspace + x * pitch)
            for down in loop(0, windows.size):
                include(column, _pooled_cell(band, row, x, down))
        for window in loop(0, windows.columns):
            target = clear(cell_of(band.target, row * windows.columns + window))
            for across in loop(0, windows.size):
                include(target, band.workspace + _pooled_column(band, window, across) * pitch)


@subroutine
def small_max_pool(band: Band) -> None:
    """The usual pool, of 2x2 cells, needs no loop over its window."""
    for row in loop(band.first_row, band.last_row):
        for window in loop(0, band.windows.columns):
            columns = [_pooled_column(band, window, across) for across in (0, 1)]
            cells = [_pooled_cell(band, row, x, down) for x in columns for down in (0, 1)]
            target = cell_of(band.target, row * band.windows.columns + window)
            for channel in loop(0, band.channels, WIDTH):
                target[channel] = reduce(Vector.maximum, [cell[channel] for cell in cells])


def _pooled_column(band: Band, window: Int, across: Whole) -> Int:
    """A tap outside the source moves to the nearest cell, which leaves the maximum as it is."""
    x = window * band.windows.stride_x - band.windows.left + across
    return least(greatest(x, 0), band.source.width - 1)


def _pooled_cell(band: Band, row: Int, x: Int, down: Whole) -> Floats:
    source, windows = band.source, band.windows
    y = row % windows.rows * windows.stride_y - windows.top + down
    y = least(greatest(y, 0), source.height - 1)
    return cell_of(source, (row // windows.rows * source.height + y) * source.width + x)


def copy_cell(old: Floats, new: Floats, channels: Int, scale: Vector, bias: Floats) -> None:
    """new = old * scale + bias. Unlike the other kernels, it touches no float past the last."""
    in_vectors = channels // WIDTH * WIDTH
    for channel in loop(0, in_vectors, WIDTH):
        new[channel] = old[channel] * scale + bias[channel]
    for channel in loop(in_vectors, channels):
        new.set_one(channel, old.one(channel) * scale + bias.one(channel))


@subroutine
def copy(band: Band) -> None:
    """target = source * factor + bias, enlarged if the target is larger."""
    source, target, scale = band.source, band.target, Vector.from_bits(band.factor)
    times = target.width // source.width
    for row in loop(band.first_row, band.last_row):
        for x in loop(0, source.width):
            old = cell_of(source, row // times * source.width + x)
            for repeat in loop(0, times):
                new = cell_of(target, row * target.width + x * times + repeat)
                copy_cell(old, new, band.channels, scale, band.bias)


@subroutine
def normalise(band: Band) -> None:
    """Divide each cell by its length plus the factor, and multiply by the weights.

    The channels must be whole vectors.
    """
    for number in loop(band.first_row * band.target.width, band.last_row * band.target.width):
        old, new = cell_of(band.source, number), cell_of(band.target, number)
        squares = Variable(as_vector(0))
        for channel in loop(0, band.channels, WIDTH):
            squares.value += old[channel] * old[channel]
        length = squares.value.total().sqrt() + Vector.from_bits(band.factor)
        for channel in loop(0, band.channels, WIDTH):
            new[channel] = old[channel] / length * band.weights[channel]


@subroutine
def add(band: Band) -> None:
    """target = activation(source + residual)."""
    for number in loop(band.first_row * band.target.width, band.last_row * band.target.width):
        old, new, other = (cell_of(x, number) for x in (band.source, band.target, band.residual))
        for channel in loop(0, band.filters, WIDTH):
            new[channel] = band.activation.straight(old[channel] + other[channel])
        with when(band.activation.is_curved):
            apply_curve(new, whole_vectors(band.filters), band.curve)
