"""The layers that do not mix channels: depthwise convolutions, pools, copies and activations."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise

from fastdet_kernels.cpu.codegen.tracing import (
    Int,
    Variable,
    Whole,
    greatest,
    least,
    loop,
    subroutine,
    when,
    where,
)
from fastdet_kernels.cpu.codegen.vectors import WIDTH, Floats, Vector, as_vector, whole_vectors
from fastdet_kernels.cpu.network.bands import Grid, Job, Kind
from fastdet_kernels.cpu.network.tile import Rows, leaky

NORM_EPSILON = 1e-10
DEPTHWISE_SHAPES = ((3, 1), (3, 2), (5, 1), (5, 2))
"""The sizes and strides for which the depthwise kernel is compiled."""
_LN2_HIGH = 355 / 512  # Few bits, so that its multiples are exact.


def _cell(grid: Grid, number: Int) -> Floats:
    cell: Floats = grid.start + number * grid.pitch
    return cell


@subroutine
def depthwise_convolution(job: Job) -> None:
    """The weights are [taps, channels]. It adds no residual."""
    for size, stride in DEPTHWISE_SHAPES:
        with when(job.windows.size.equals(size) & job.windows.stride_x.equals(stride)):
            for channel in loop(0, job.channels, WIDTH):
                pitch = whole_vectors(job.channels)
                weights = [job.weights[tap * pitch + channel] for tap in range(size * size)]
                for row in loop(job.first_row, job.last_row):
                    _slide_along(job, row, channel, weights, size, stride)


def _slide_along(
    job: Job, row: Int, channel: Int, weights: Sequence[Vector], size: int, stride: int
) -> None:
    """One row of a depthwise convolution, for one vector of channels.

    A column of cells is loaded once, and counts towards each window that covers it. The sums of
    those windows wait in registers, the newest first.
    """
    source, windows, lines = job.source, job.windows, []
    image, top = row // windows.rows, row % windows.rows * stride - windows.padding
    for y in (top + down for down in range(size)):
        inside = (y >= 0) & (y < source.height)
        line = _cell(source, (image * source.height + y) * source.width)
        start = Floats.at(where(inside, line.address, job.zeros.address))
        lines.append(Rows(start + channel, where(inside, source.pitch, 0)))
    bias, slope, lag = job.bias[channel], Vector.from_bits(job.factor), (size - 1) // stride
    sums = [Variable(bias) for _ in range(lag + 1)]
    for step in loop(0, windows.columns + lag):
        for phase in range(stride):
            x = step * stride + phase - windows.padding
            with when((x >= 0) & (x < source.width)):
                for down, (start, pitch) in enumerate(lines):
                    for across, total in zip(range(phase, size, stride), sums, strict=False):
                        total.value += start[x * pitch] * weights[down * size + across]
        with when(step >= lag):
            cell = _cell(job.target, row * windows.columns + step - lag)
            cell[channel] = leaky(sums[lag].value, slope)
        for older, newer in pairwise(reversed(sums)):
            older.value = newer.value
        sums[0].value = bias


@subroutine
def max_pool(job: Job) -> None:
    """Take the maximum down each column into the workspace, and then across those."""
    windows, pitch = job.windows, whole_vectors(job.channels)

    def include(cell: Floats, other: Floats) -> None:
        for channel in loop(0, job.channels, WIDTH):
            cell[channel] = cell[channel].maximum(other[channel])

    def clear(cell: Floats) -> Floats:
        for channel in loop(0, job.channels, WIDTH):
            cell[channel] = as_vector(-math.inf)
        return cell

    for row in loop(job.first_row, job.last_row):
        for x in loop(0, job.source.width):
            column = clear(job.workspace + x * pitch)
            for down in loop(0, windows.size):
                include(column, _pooled_cell(job, row, x, down))
        for window in loop(0, windows.columns):
            target = clear(_cell(job.target, row * windows.columns + window))
            for across in loop(0, windows.size):
                include(target, job.workspace + _pooled_column(job, window, across) * pitch)


@subroutine
def small_max_pool(job: Job) -> None:
    """The usual pool, of 2x2 cells, needs no loop over its window."""
    for row in loop(job.first_row, job.last_row):
        for window in loop(0, job.windows.columns):
            columns = [_pooled_column(job, window, across) for across in (0, 1)]
            cells = [_pooled_cell(job, row, x, down) for x in columns for down in (0, 1)]
            target = _cell(job.target, row * job.windows.columns + window)
            for channel in loop(0, job.channels, WIDTH):
                target[channel] = reduce(Vector.maximum, [cell[channel] for cell in cells])


def _pooled_column(job: Job, window: Int, across: Whole) -> Int:
    """A tap outside the source moves to the nearest cell, which leaves the maximum as it is."""
    x = window * job.windows.stride_x - job.windows.padding + across
    return least(greatest(x, 0), job.source.width - 1)


def _pooled_cell(job: Job, row: Int, x: Int, down: Whole) -> Floats:
    source, windows = job.source, job.windows
    y = row % windows.rows * windows.stride_y - windows.padding + down
    y = least(greatest(y, 0), source.height - 1)
    return _cell(source, (row // windows.rows * source.height + y) * source.width + x)


@subroutine
def copy(job: Job) -> None:
    """target = source * factor + bias, enlarged if the target is larger.

    Unlike the other kernels, it touches no float past a cell's last channel.
    """
    source, target, scale = job.source, job.target, Vector.from_bits(job.factor)
    times, in_vectors = target.width // source.width, job.channels // WIDTH * WIDTH
    for row in loop(job.first_row, job.last_row):
        for x in loop(0, source.width):
            old = _cell(source, row // times * source.width + x)
            for repeat in loop(0, times):
                new = _cell(target, row * target.width + x * times + repeat)
                for channel in loop(0, in_vectors, WIDTH):
                    new[channel] = old[channel] * scale + job.bias[channel]
                for channel in loop(in_vectors, job.channels):
                    new.set_one(channel, old.one(channel) * scale + job.bias.one(channel))


@subroutine
def normalise(job: Job) -> None:
    """Divide each cell by its length, and multiply by the weights. It needs whole vectors."""
    for number in loop(job.first_row * job.target.width, job.last_row * job.target.width):
        old, new, squares = (
            _cell(job.source, number),
            _cell(job.target, number),
            Variable(as_vector(0)),
        )
        for channel in loop(0, job.channels, WIDTH):
            squares.value += old[channel] * old[channel]
        length = squares.value.total().sqrt() + NORM_EPSILON
        for channel in loop(0, job.channels, WIDTH):
            new[channel] = old[channel] / length * job.weights[channel]


def _exp(x: Vector) -> Vector:
    """e^x = 2^twos * e^rest, where the rest is small enough for a short Taylor series."""
    twos = (x * (1 / math.log(2))).rounded()
    rest = x - twos * _LN2_HIGH - twos * (math.log(2) - _LN2_HIGH)
    terms = [as_vector(1 / math.factorial(power)) for power in range(6, -1, -1)]
    return reduce(lambda total, term: total * rest + term, terms) * twos.power_of_two()


def logistic(x: Vector) -> Vector:
    grown = _exp(x.at_least(-60).at_most(20))  # Beyond these, the result is as good as 0 or 1.
    return grown / (grown + 1)


def _mish(x: Vector) -> Vector:
    """x * tanh(log(1 + e^x)), with one exponential."""
    grown = _exp(x.at_least(-60).at_most(20))
    squared = grown * (grown + 2)
    return x * (squared / (squared + 2))


# Adding x * 0 turns infinity into NaN, where a bounded result would hide an earlier overflow.
ACTIVATIONS: dict[Kind, Callable[[Vector, Vector], Vector]] = {
    Kind.LEAKY: leaky,
    Kind.RELU6: lambda x, _: x.at_least(0).at_most(6) + x * 0,
    Kind.LOGISTIC: lambda x, _: logistic(x) + x * 0,
    Kind.SWISH: lambda x, _: x * logistic(x),
    Kind.MISH: lambda x, _: _mish(x),
}


@subroutine
def activate(job: Job) -> None:
    """target = activation(source) + residual. The source may be the target."""
    slope = Vector.from_bits(job.factor)
    for kind, activation in ACTIVATIONS.items():
        with when(job.kind.equals(kind)):
            for number in loop(job.first_row * job.target.width, job.last_row * job.target.width):
                old, new, residual = (
                    _cell(x, number) for x in (job.source, job.target, job.residual)
                )
                for channel in loop(0, job.filters, WIDTH):
                    new[channel] = activation(old[channel], slope) + residual[channel]
