"""What the network's kernels are told: a band is some rows of one layer's output.

Activations are stored channels last, so a cell (a pixel of a layer) is a run of floats. Kernels
read and write whole vectors, and so each cell has room up to the next multiple of `WIDTH`.
A planner fills the tuples below with numbers, and a kernel sees them filled with traced values.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum, auto
from itertools import accumulate
from typing import Any, NamedTuple

from llvmlite import ir

from fastdet_kernels.cpu.codegen.tracing import (
    INT64,
    Int,
    Value,
    Variable,
    Whole,
    as_int,
    emit,
    greatest,
    least,
    loop,
    subroutine,
    when,
    where,
)
from fastdet_kernels.cpu.codegen.vectors import Floats, Vector
from fastdet_kernels.cpu.network.epilogue import Activation

Address = Any
"""For a planner, the result of `address`. For a kernel, `Floats`."""
Count = Any
"""For a planner, an `int`. For a kernel, an `Int`."""

MOST_SPACES = 1 << 14  # Its product with an address of 48 bits fits in 63.
ABSOLUTE, SCRATCH, FIRST_SHARED = range(3)
"""The spaces: all of memory, that of the thread that runs the band, and then those of the call."""
ENTRIES_AT_ONCE = 8


def address(space: int, offset: int) -> int:
    """A place that is so many bytes from the start of a space, wherever that is during a call."""
    return offset * MOST_SPACES + space


class Kind(IntEnum):
    DIRECT = auto()
    WINOGRAD = auto()
    SMALL_WINOGRAD = auto()
    STRIDED_WINOGRAD = auto()
    DEPTHWISE = auto()
    ANY_DEPTHWISE = auto()
    MAX_POOL = auto()
    SMALL_MAX_POOL = auto()
    COPY = auto()
    NORMALISE = auto()
    ADD = auto()
    ATTENTION = auto()
    MARK_PASSING = auto()
    MARK_INPUTS = auto()


class Grid(NamedTuple):
    """The cells of a batch: row after row, and image after image."""

    start: Address
    pitch: Count
    """The elements from one cell to the next. In a join's buffer, other layers lie in between."""
    height: Count
    width: Count


class Windows(NamedTuple):
    """Square windows that slide over each image of a grid, in `rows` rows of `columns`."""

    rows: Count
    columns: Count
    size: Count = 1
    stride_y: Count = 1
    stride_x: Count = 1
    top: Count = 0
    left: Count = 0
    """The padding above the first window, and before it."""
    dilation: Count = 1


class Band(NamedTuple):
    """target = activation(layer(source) + bias) + residual, for some rows of windows."""

    source: Grid
    target: Grid
    residual: Grid
    """Its pitch is 0 if there is none."""
    marks: Grid
    """A byte for each window: 0 lets a convolution skip it. Its pitch is 0 if there are none."""
    windows: Windows
    weights: Address
    bias: Address
    zeros: Address
    """A cell of zeros, which stands for all those outside the source."""
    workspace: Address
    gains: Address
    """For a convolution in int16, a factor for each channel. See `rounding`."""
    kind: Count
    channels: Count
    filters: Count
    panel: Count
    """The number of filters in each panel of the weights."""
    grain: Count
    """For marks, the cells along each side of what one stands for. For attention, the areas.
    For a direct convolution, 2 if the residual has half the size, and stands for the bias."""
    curve: Count
    factor: Count
    """The bits of a float: the slope of a leaky activation, or the scale of a copy."""
    chunk: Count
    """The number of windows that the kernel takes at once."""
    first_row: Count
    last_row: Count
    """The rows of windows to compute, counted through the batch. The last is not included."""
    same_input: Count
    """Whether the task before this one has read the same windows, for other filters."""
    is_far: Count
    """Whether the source or target is too large for the nearer caches, and needs prefetching."""
    rounds: Count
    """Whether a convolution multiplies in int16. Kernels that are traced without int16 see None."""

    @property
    def activation(self) -> Activation:
        return Activation(self.curve, Vector.from_bits(self.factor))

    def if_rounded(self, in_int16: Whole, in_fp32: Whole) -> Whole:
        return in_fp32 if self.rounds is None else where(self.rounds > 0, in_int16, in_fp32)

    def by_number_type(self, in_int16: Callable[[], None], in_fp32: Callable[[], None]) -> None:
        if self.rounds is None:
            return in_fp32()
        with when(self.rounds > 0):
            in_int16()
        with when(self.rounds.equals(0)):
            in_fp32()

    def is_wanted(self, window: Int) -> Int:
        """1 unless the window may be skipped, and then 0."""
        return where(self.marks.pitch > 0, self.marks.start.byte(window * self.marks.pitch), 1)


def cell_of(grid: Grid, number: Int) -> Floats:
    cell: Floats = grid.start + number * grid.pitch
    return cell


def parts_of(workspace: Floats, sizes: Sequence[Count]) -> list[Floats]:
    """Where each part of a workspace starts, given their sizes in floats."""
    return [*accumulate(sizes[:-1], Floats.__add__, initial=workspace)]


class Table(Value):
    """Pointers to cells. Kernels follow these, and so know nothing of strides or borders."""

    @staticmethod
    def at(memory: Floats) -> "Table":
        return Table(memory.pointer_to(INT64))

    def __add__(self, entries: Whole) -> "Table":
        return Table(emit().gep(self.llvm, [as_int(entries).llvm]))

    def __getitem__(self, entry: Whole) -> Floats:
        return Floats.at(Int(emit().load((self + entry).llvm)))

    def __setitem__(self, entry: Whole, addresses: Int) -> None:
        pointer = emit().bitcast((self + entry).llvm, addresses.llvm.type.as_pointer())
        emit().store(addresses.llvm, pointer, align=8)


class Cells(NamedTuple):
    """The left side of the product: `windows` of `taps` cells of `channels` floats."""

    table: Table
    table_pitch: Whole
    offset: Whole
    """The floats to add to each pointer of the table."""
    windows: Int
    taps: Whole
    channels: Int


class Rows(NamedTuple):
    """A run of floats for each window. With a pitch of 0, they all share one."""

    start: Floats
    pitch: Whole


def either(condition: Int, if_true: Rows, if_false: Rows) -> Rows:
    start = where(condition, if_true.start.address, if_false.start.address)
    return Rows(Floats.at(start), where(condition, if_true.pitch, if_false.pitch))


def table_pitch(chunk: Count) -> Count:
    """The entries from one tap of a table to the next, with room for `find_cells` to overshoot."""
    return (chunk // ENTRIES_AT_ONCE + 2) * ENTRIES_AT_ONCE


def table_floats(taps: Count, chunk: Count) -> Count:
    return 2 * taps * table_pitch(chunk)


def in_chunks(
    band: Band,
    take_run: Callable[[Int, Int, Int], None],
    finish_chunk: Callable[[Int], None] = lambda _: None,
) -> None:
    """Loop over a band's wanted windows, up to `band.chunk` of them at a time.

    Args:
        take_run: Gets each run of neighbours: the number of its first window, its length, and
            how many windows of the chunk came before it. Without marks, a chunk is one run.
        finish_chunk: Then gets the number of windows in the chunk.
    """
    end, step = band.last_row * band.windows.columns, where(band.marks.pitch > 0, 1, band.chunk)
    in_run, in_chunk = Variable(as_int(0)), Variable(as_int(0))
    for window in loop(band.first_row * band.windows.columns, end, step):
        more = least(end - window, step) * band.is_wanted(window)
        in_run.value += more
        in_chunk.value += more
        is_full = in_chunk.value.equals(band.chunk) | (window + step >= end)
        with when((in_run.value > 0) & (more.equals(0) | is_full)):
            take_run(window + more - in_run.value, in_run.value, in_chunk.value - in_run.value)
            in_run.value = as_int(0)
        with when((in_chunk.value > 0) & is_full):
            finish_chunk(in_chunk.value)
            in_chunk.value = as_int(0)


def find_cells(
    table: Table,
    pitch: Whole,
    grid: Grid,
    blank: Floats,
    windows: Windows,
    first: Int,
    count: Whole,
    wide: Int | None = None,
) -> None:
    """Point table[tap * pitch + i] at the cell under each tap of window `first + i`.

    With `wide`, each row of a window has only its first so many taps.
    """
    _find_cells(
        table,
        as_int(pitch),
        grid,
        blank,
        windows,
        first,
        as_int(count),
        as_int(windows.size if wide is None else wide),
    )


def in_rows(windows: Windows, first: Int, count: Int) -> Iterator[tuple[Int, Int, Int, Int]]:
    """Loop over the rows that a run of windows meets.

    Each gives its number, the place in the run of its column 0, and the run's span of columns.
    """
    for row in loop(first // windows.columns, (first + count - 1) // windows.columns + 1):
        entry = row * windows.columns - first
        yield row, entry, greatest(entry * -1, 0), least(count - entry, windows.columns)


@subroutine
def _find_cells(
    table: Table,
    pitch: Int,
    grid: Grid,
    blank: Floats,
    windows: Windows,
    first: Int,
    count: Int,
    wide: Int,
) -> None:
    steps = Int(ir.VectorType(INT64, ENTRIES_AT_ONCE)(list(range(ENTRIES_AT_ONCE))))
    steps, cell_bytes = steps * windows.stride_x, grid.pitch * 4
    # A 1x1 layer's windows are its cells, so they need no work for each row.
    is_each_cell = (windows.size * windows.stride_x * windows.stride_y).equals(1)
    is_each_cell &= windows.rows.equals(grid.height) & windows.columns.equals(grid.width)
    for entry in loop(0, where(is_each_cell, count, 0), ENTRIES_AT_ONCE, unrolled=False):
        table[entry] = cell_of(grid, first + entry).address + steps * cell_bytes
    with when(where(is_each_cell, 1, 0).equals(0)):
        for row, entry, start, stop in in_rows(windows, first, count):
            image, top = row // windows.rows, row % windows.rows * windows.stride_y - windows.top
            for down in loop(0, windows.size):
                y = top + down * windows.dilation
                line = grid.start.address + (image * grid.height + y) * grid.width * cell_bytes
                width = where((y >= 0) & (y < grid.height), grid.width, 0)
                for across in loop(0, wide):
                    for column in loop(start, stop, ENTRIES_AT_ONCE, unrolled=False):
                        x = column * windows.stride_x + across * windows.dilation - windows.left
                        cells = line + x * cell_bytes + steps * cell_bytes
                        inside = (steps + x >= 0) & (steps + x < width)
                        tap = down * wide + across
                        table[tap * pitch + entry + column] = where(inside, cells, blank.address)
