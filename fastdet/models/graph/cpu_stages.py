"""From chains to the jobs that kernels read, with a place in memory for each buffer."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from fastdet.models.graph.cpu_chains import Chain, Span, best_chunk
from fastdet.models.graph.cpu_passes import Buffer, Pass, Place, TorchPass
from fastdet_kernels.cpu.codegen.jit import Array
from fastdet_kernels.cpu.codegen.vectors import whole_vectors
from fastdet_kernels.cpu.network.bands import (
    ABSOLUTE,
    SCRATCH,
    Grid,
    Job,
    Kind,
    address,
    table_floats,
)
from fastdet_kernels.cpu.network.schedule import Stage, Task
from fastdet_kernels.cpu.network.tile import TILE_HEIGHT, aligned_floats, whole_lines
from fastdet_kernels.cpu.network.winograd import SCHEMES, workspace_sizes

Locations = Mapping[Buffer, tuple[int, int]]
"""Each buffer's space, and the floats from the start of that space."""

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
            offset, floats = 0, whole_lines(images * buffer.floats)
            for start, end in sorted(spans[x] for x in live):
                offset = offset if offset + floats <= start else max(offset, end)
            spans[buffer] = offset, offset + floats
            live.append(buffer)
        live = [x for x in live if last_use[x] > index]
    size = max((end for _, end in spans.values()), default=0)
    return {buffer: start for buffer, (start, _) in spans.items()}, size


class StageMaker:
    """Makes each chain's stage, with a task for each band and group of filters.

    Attributes:
        scratch_floats: The memory that a thread needs for the stages so far.
    """

    def __init__(self, locations: Locations) -> None:
        self._locations, self.scratch_floats = locations, 0

    def stage(self, chain: Chain) -> Stage:
        tasks = [self._task(chain, band) for band in chain.bands()]
        if len(groups := chain.filter_groups(len(tasks))) == 1:
            return tasks
        return [
            [_for_filters(job, chain.passes[0], group) for job in task]
            for task in tasks
            for group in groups
        ]

    def _task(self, chain: Chain, band: Span) -> Task:
        work = list(zip(chain.passes, chain.rows_for(band), strict=True))
        in_scratch, used = {}, 0
        for x, rows in work[:-1]:
            (first, end), buffer = _rows_written(x, rows), x.target.buffer
            # Only the band exists, so the buffer as a whole would start before the scratch does.
            in_scratch[buffer] = SCRATCH, used - first * buffer.width * buffer.pitch
            used += whole_lines((end - first) * buffer.width * buffer.pitch)
        return [job for x, rows in work for job in self._jobs(x, rows, in_scratch, used)]

    def _jobs(self, x: Pass, rows: Span, in_scratch: Locations, used: int) -> Iterator[Job]:
        def grid(place: Place) -> Grid:
            buffer = place.buffer
            space, offset = in_scratch.get(buffer) or self._locations[buffer]
            start = address(space, offset + place.start)
            return Grid(start, buffer.pitch, buffer.height, buffer.width)

        chunk = _chunk_size(x, (rows[1] - rows[0]) * x.windows.columns)
        self.scratch_floats = max(self.scratch_floats, whole_lines(used + _workspace(x, chunk)))
        channels, filters, target = x.source.channels, x.target.channels, grid(x.target)
        zeros = _zeros(max(channels, filters))
        nothing = Grid(zeros, 0, target.height, target.width)
        residual = grid(x.residual) if x.residual else nothing
        job = Job(
            grid(x.source), target, nothing if x.curve else residual, x.windows,
            weights=zeros if x.weights is None else _address_of(x.weights),
            bias=zeros if x.bias is None else _address_of(x.bias),
            zeros=zeros, workspace=address(SCRATCH, used), kind=x.kind,
            channels=channels, filters=filters, panel=x.panel, factor=_bits(x.factor),
            chunk=chunk, first_row=rows[0], last_row=rows[1], same_input=False,
        )  # fmt: skip
        yield job
        if x.curve:
            first, last = _rows_written(x, rows)
            yield job._replace(
                kind=x.curve, source=target, residual=residual, factor=_bits(1),
                first_row=first, last_row=last,
            )  # fmt: skip


def _for_filters(job: Job, x: Pass, filters: Span) -> Job:
    """A job of a dense convolution, for only some of its filters."""
    first, each = filters[0], x.weight_floats // whole_vectors(x.target.channels)

    def moved(grid: Grid) -> Grid:
        return grid._replace(start=grid.start + address(0, first)) if grid.pitch else grid

    is_one_chunk = job.chunk >= (job.last_row - job.first_row) * x.windows.columns
    return job._replace(
        source=job.source if job.kind is x.kind else moved(job.source),
        target=moved(job.target),
        residual=moved(job.residual),
        weights=job.weights + address(0, first * each),
        bias=job.bias + address(0, first),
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


def _workspace(x: Pass, chunk: int) -> int:
    if x.kind in SCHEMES:
        sizes = workspace_sizes(SCHEMES[x.kind], chunk, x.source.channels, x.target.channels)
        return int(sum(sizes))
    if x.kind is Kind.MAX_POOL:
        return int(x.source.buffer.width * whole_vectors(x.source.channels))
    return int(table_floats(x.windows.size**2, chunk))


def _bits(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")


def _address_of(values: Array) -> int:
    return address(ABSOLUTE, values.ctypes.data // values.itemsize)


@cache
def _zeros(channels: int) -> int:
    """The address of a cell of zeros, which lasts as long as the process."""
    return _address_of(_ZEROS.setdefault(channels, aligned_floats(whole_vectors(channels))))
