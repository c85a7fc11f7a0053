"""From chains to the bands that kernels read, with a place in memory for each buffer."""

import math
import struct
from collections.abc import Mapping, Sequence
from functools import cache

from fastdet.backends.cpu.chains import Chain, Span, best_chunk
from fastdet.backends.cpu.passes import Buffer, Pass, Place, TorchPass
from fastdet_kernels.cpu.codegen.jit import Array
from fastdet_kernels.cpu.codegen.vectors import WIDTH, whole_vectors
from fastdet_kernels.cpu.network import attention, direct, winograd
from fastdet_kernels.cpu.network.bands import (
    ABSOLUTE,
    FIRST_SHARED,
    SCRATCH,
    Band,
    Grid,
    Kind,
    address,
)
from fastdet_kernels.cpu.network.schedule import Stage, Task
from fastdet_kernels.cpu.network.tile import TILE_HEIGHT, aligned_floats, whole_lines

Locations = Mapping[Buffer, tuple[int, int]]
"""Each buffer's space, and the bytes from the start of that space."""

ARENA, FLOOR, FIRST_OUTSIDE = range(FIRST_SHARED, FIRST_SHARED + 3)
"""A call's spaces: the arena, the lowest logit that passes, the batch and then the heads."""
_FAR_BYTES = 3 << 19  # A layer of this size no longer fits a core's own caches.
_ZEROS: dict[int, Array] = {}


def share_arena(
    chains: Sequence[Chain | TorchPass], outside: Sequence[Buffer], images: int
) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size. A buffer takes the first gap that is free."""
    uses = []
    for chain in chains:
        passes = chain.passes if isinstance(chain, Chain) else [chain]
        elsewhere = {*outside, *(x.target.buffer for x in passes[:-1])}
        buffers = [place.buffer for x in passes for place in (*x.inputs, x.target)]
        uses.append([x for x in dict.fromkeys(buffers) if x not in elsewhere])
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    spans: dict[Buffer, Span] = {}
    live: list[Buffer] = []
    for index, buffers in enumerate(uses):
        for buffer in (x for x in buffers if x not in spans):
            offset, length = 0, whole_lines(images * buffer.image_bytes)
            for start, end in sorted(spans[x] for x in live):
                offset = offset if offset + length <= start else max(offset, end)
            spans[buffer] = offset, offset + length
            live.append(buffer)
        live = [x for x in live if last_use[x] > index]
    size = max((end for _, end in spans.values()), default=0)
    return {buffer: start for buffer, (start, _) in spans.items()}, size


class StageMaker:
    """Makes each chain's stage, with a task for each band and group of filters.

    Attributes:
        scratch_bytes: The memory that a thread needs for the stages so far.
    """

    def __init__(self, locations: Locations) -> None:
        self._locations, self.scratch_bytes = locations, 0

    def stage(self, chain: Chain) -> Stage:
        tasks = [self._task(chain, rows) for rows in chain.bands()]
        if len(groups := chain.filter_groups(len(tasks))) == 1:
            return tasks
        return [[_for_filters(band, chain.passes[0], x)] for [band] in tasks for x in groups]

    def _task(self, chain: Chain, last_rows: Span) -> Task:
        work = list(zip(chain.passes, chain.rows_for(last_rows), strict=True))
        in_scratch, used = {}, 0
        for x, rows in work[:-1]:
            (first, end), buffer = _rows_written(x, rows), x.target.buffer
            # Only the band exists, so the buffer as a whole would start before the scratch does.
            in_scratch[buffer] = SCRATCH, used - first * buffer.row_bytes
            used += whole_lines((end - first) * buffer.row_bytes)
        return [self._band(x, rows, in_scratch, used) for x, rows in work]

    def _band(self, x: Pass, rows: Span, in_scratch: Locations, used: int) -> Band:
        channels, filters = x.source.channels, x.target.channels
        zeros = _zeros(max(channels * x.windows.size, filters))

        def grid(place: Place | None) -> Grid:
            if place is None:
                return Grid(zeros, 0, x.target.buffer.height, x.target.buffer.width)
            buffer = place.buffer
            space, offset = in_scratch.get(buffer) or self._locations[buffer]
            start = address(space, offset + place.start * buffer.dtype.itemsize)
            return Grid(start, buffer.pitch, buffer.height, buffer.width)

        is_far = any(
            y.bytes >= _FAR_BYTES and y.buffer not in in_scratch for y in (x.source, x.target)
        )
        chunk = _chunk_size(x, (rows[1] - rows[0]) * x.windows.columns)
        workspace = 4 * _workspace_floats(x, chunk)
        self.scratch_bytes = max(self.scratch_bytes, whole_lines(used + workspace))
        weights, bias, gains = (
            zeros if y is None else _address_of(y) for y in (x.weights, x.bias, x.gains)
        )
        return Band(
            grid(x.source), grid(x.target), grid(x.residual), grid(x.marks), x.windows,
            weights=address(FLOOR, 0) if x.kind is Kind.MARK_PASSING else weights, bias=bias,
            zeros=zeros, workspace=address(SCRATCH, used), gains=gains, kind=x.kind,
            channels=channels, filters=filters, panel=x.panel, grain=x.grain, curve=x.curve,
            factor=_bits(x.factor), chunk=chunk, first_row=rows[0], last_row=rows[1],
            same_input=False, is_far=is_far, rounds=x.gains is not None,
        )  # fmt: skip


def _for_filters(band: Band, x: Pass, filters: Span) -> Band:
    """A band of a dense convolution, for only some of its filters."""
    first, each = filters[0], x.weight_bytes // whole_vectors(x.target.channels)
    shift = address(0, first * x.target.buffer.dtype.itemsize)

    def moved(grid: Grid) -> Grid:
        return grid._replace(start=grid.start + shift) if grid.pitch else grid

    is_one_chunk = band.chunk >= (band.last_row - band.first_row) * x.windows.columns
    return band._replace(
        target=moved(band.target),
        residual=moved(band.residual),
        weights=band.weights + address(0, first * each),
        bias=band.bias + shift,
        filters=filters[1] - first,
        same_input=first > 0 and is_one_chunk,
    )


def _rows_written(x: Pass, rows: Span) -> Span:
    height, windows = x.target.buffer.height, x.windows.rows
    first, end = (row // windows * height + row % windows * x.block for row in rows)
    return first, end


def _chunk_size(x: Pass, windows: int) -> int:
    """Near the best size, but so that the chunks are alike, and in whole tiles."""
    chunks = max(1, round(windows / best_chunk(x)))
    return min(windows, math.ceil(windows / chunks / TILE_HEIGHT) * TILE_HEIGHT)


def _workspace_floats(x: Pass, chunk: int) -> int:
    source, widths = x.source.buffer, (x.source.channels, x.target.channels)
    if x.kind in winograd.SCHEMES:
        return int(sum(winograd.workspace_sizes(winograd.SCHEMES[x.kind], chunk, *widths)))
    if x.kind is Kind.ATTENTION:
        return int(sum(attention.workspace_sizes(source.height * source.width, chunk, *widths)))
    if x.kind is Kind.MAX_POOL:
        return int(source.width * whole_vectors(x.source.channels))
    if x.kind is Kind.DEPTHWISE:
        return int(2 * x.windows.columns * WIDTH)
    return int(sum(direct.workspace_sizes(x.windows.size**2, chunk, widths[0])))


def _bits(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")


def _address_of(values: Array) -> int:
    return address(ABSOLUTE, values.ctypes.data)


@cache
def _zeros(channels: int) -> int:
    """The address of a cell of zeros, which lasts as long as the process."""
    return _address_of(_ZEROS.setdefault(channels, aligned_floats(whole_vectors(channels))))
