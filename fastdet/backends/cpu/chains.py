"""Grouping passes into chains, and cutting each chain into bands of rows that fit a core's cache.

Where one pass feeds only the next, a thread can take a band through both, and what lies between
them never leaves its cache. But neighbouring bands overlap in the earlier pass, and repeat some
work. A rough cost decides, in steps: the time that it takes to multiply one vector.
"""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from fastdet.backends.cpu.passes import Pass, Passes, TorchPass
from fastdet_kernels.cpu.codegen.vectors import WIDTH, whole_vectors
from fastdet_kernels.cpu.network.bands import Kind
from fastdet_kernels.cpu.network.epilogue import Curve
from fastdet_kernels.cpu.network.winograd import SCHEMES

Span = tuple[int, int]
"""The first row or filter, and the one after the last. Rows are counted through the batch."""

_CACHED_BYTES = 256 << 10  # What a task may expect to find again in the second-level cache.
_LONGEST_CHAIN = 6
_TASKS_FOR_A_THREAD = 4  # With fewer, threads would wait long for the last task of a stage.
_STEPS_WORTH_SHARING, _STEPS_WORTH_SPLITTING = 20_000, 400_000
_STEPS_FOR_A_STAGE = 20_000  # For threads to meet, and to fetch what the others have written.
_STEPS_FOR_A_WEIGHT = 3  # To fetch a vector of weights again, for another band.
_STEPS_FOR_A_CURVE, _STEPS_IN_INT16 = 10, 0.6
# These read more than a band's neighbouring rows, or leave some of their rows out.
_UNCHAINED = Kind.ATTENTION, Kind.MARK_PASSING, Kind.MARK_INPUTS


def best_chunk(x: Pass) -> int:
    """The windows to take at once: enough to repay fetching the weights, and no more."""
    if x.kind in SCHEMES:
        return 24
    if x.gains is not None:  # The rounded rows have to stay in the cache too.
        return min(max(_CACHED_BYTES // 4 // (x.windows.size**2 * x.source.channels), 48), 192)
    return 24 if x.kind is Kind.ATTENTION else 192


@dataclass(frozen=True)
class Chain:
    """Passes that run together, on so many images and threads. Bands are of the last one's rows."""

    passes: list[Pass]
    images: int
    threads: int

    def bands(self) -> list[Span]:
        rows, count = self._rows, self._bands_in_an_image()
        if len(self.passes) == 1:
            return _even_cuts(self.images * rows, self._shared_evenly(count * self.images))
        return [
            (image * rows + first, image * rows + end)
            for image in range(self.images)
            for first, end in self._cuts_of_an_image()
        ]

    def filter_groups(self, bands: int) -> list[Span]:
        """A small grid has too few bands for the threads, but then it has many filters."""
        x, panels = self.passes[-1], self._panels_to_share()
        count = min(panels, math.ceil(2 * _TASKS_FOR_A_THREAD * self.threads / bands))
        cuts = _even_cuts(math.ceil(x.target.channels / x.panel), count)
        return [(first * x.panel, min(end * x.panel, x.target.channels)) for first, end in cuts]

    def rows_for(self, band: Span) -> list[Span]:
        """The rows of windows that each pass has to compute, for a band of the last one."""
        spans = [band]
        for reader, writer in pairwise(reversed(self.passes)):
            first, last = (
                row // writer.target.buffer.height * writer.windows.rows
                + row % writer.target.buffer.height // writer.block
                for row in _first_and_last_rows_read(reader, spans[0])
            )
            spans.insert(0, (first, last + 1))
        return spans

    def cost(self) -> float:
        """The steps that the busiest thread takes."""
        last, images, threads = self.passes[-1], self.images, self.threads
        steps = _steps_through_memory(images * last.target.bytes / threads)
        steps += _STEPS_FOR_A_STAGE * (threads > 1)
        if len(self.passes) == 1:
            return steps + images * self._rows * _steps_per_row(last) / threads
        cuts = self._cuts_of_an_image()
        band, each = cuts[(len(cuts) - 1) // 2], 0.0
        for x, (first, end) in zip(self.passes, self.rows_for(band), strict=True):
            kept = 0 if x is last else (end - first) * x.target.buffer.image_bytes / x.windows.rows
            each += (end - first) * _steps_per_row(x) + _steps_through_memory(kept)
        if (weights := sum(x.weight_bytes for x in self.passes)) > 2 * _CACHED_BYTES:
            each += _STEPS_FOR_A_WEIGHT * weights / (4 * WIDTH)
        average = each * self._rows / len(cuts) / (band[1] - band[0])
        return steps + average * math.ceil(images * len(cuts) / threads)

    @property
    def _rows(self) -> int:
        return int(self.passes[-1].windows.rows)

    def _panels_to_share(self) -> int:
        x = self.passes[-1]
        shares = self.threads > 1 and len(self.passes) == 1 and x.is_dense
        heavy = x.weight_bytes > _CACHED_BYTES
        return math.ceil(x.target.channels / x.panel) if shares and heavy else 1

    def _bands_in_an_image(self) -> float:
        """Enough for the cache and for the threads, but each large enough to repay its weights."""
        passes, threads = self.passes, self.threads
        count = max(x.target.bytes for x in passes[:-1] or passes) / _CACHED_BYTES
        steps = self.images * sum(_steps_per_row(x) * x.windows.rows for x in passes)
        if threads > 1:
            wanted = min(_TASKS_FOR_A_THREAD * threads, steps / _STEPS_WORTH_SPLITTING)
            fewest = min(threads, steps / _STEPS_WORTH_SHARING)
            count = max(count, wanted / self.images, fewest / self.images)
        if passes[0].marks or passes[0].kind is Kind.ATTENTION:
            return threads / self.images  # Each band gathers few windows, or packs all the keys.
        for x in passes:
            if x.kind in SCHEMES or x.weight_bytes > _CACHED_BYTES:
                for_weights = x.windows.rows * x.windows.columns / best_chunk(x)
                for_threads = threads / self._panels_to_share() / self.images
                count = min(count, max(for_weights, for_threads))
        return count

    def _shared_evenly(self, bands: float) -> int:
        """A whole number of bands, and if there are enough, as many for each thread."""
        unit = self.threads if bands >= self.threads else 1
        return max(1, round(bands / unit)) * unit

    def _cuts_of_an_image(self) -> list[Span]:
        # Two rows after a 2x2 pool are one whole Winograd block before it.
        unit = 2 if any(x.block > 1 for x in self.passes[:-1]) else 1
        count = self._shared_evenly(self._bands_in_an_image() * self.images)
        cuts = _even_cuts(math.ceil(self._rows / unit), math.ceil(count / self.images))
        return [(first * unit, min(end * unit, self._rows)) for first, end in cuts]


def in_chains(lowered: Passes, images: int, threads: int) -> list[Chain | TorchPass]:
    """The cheapest way to group the passes."""
    places = [*lowered.heads, *(y for x in lowered.passes for y in (*x.inputs, x.target))]
    uses = Counter(place.buffer for place in places)
    # For each number of leading passes: the least that they can cost, and in which chains.
    best: list[tuple[float, list[Chain | TorchPass]]] = [(0, [])]
    run: list[Pass] = []
    for x in lowered.passes:
        if isinstance(x, TorchPass):
            best.append((best[-1][0], [*best[-1][1], x]))
            run = []
            continue
        follows = run and run[-1].target == x.source and uses[x.source.buffer] == 2
        is_apart = any(y.kind in _UNCHAINED or y.marks for y in (x, *run[-1:]))
        run = [*run, x][-_LONGEST_CHAIN:] if follows and not is_apart else [x]
        chains = {n: Chain(run[-n:], images, threads) for n in range(1, len(run) + 1)}
        cost, length = min((best[-n][0] + chain.cost(), n) for n, chain in chains.items())
        best.append((cost, [*best[-length][1], chains[length]]))
    return best[-1][1]


def _first_and_last_rows_read(x: Pass, band: Span) -> tuple[int, int]:
    windows, height = x.windows, x.source.buffer.height
    if x.kind is Kind.COPY:
        times = windows.rows // height
        return band[0] // times, (band[1] - 1) // times

    def row(window_row: int, tap: int) -> int:
        image, y = divmod(window_row, windows.rows)
        y = y * windows.stride_y - windows.top + tap * windows.dilation
        return int(image * height + min(max(y, 0), height - 1))

    return row(band[0], 0), row(band[1] - 1, windows.size - 1)


def _steps_through_memory(size: float) -> float:
    """The steps to write so many bytes and read them again. More of them go to a slower cache."""
    each = 2 if size <= 2 * _CACHED_BYTES else 8 if size <= 32 * _CACHED_BYTES else 24
    return each * size / (4 * WIDTH)


def _steps_per_row(x: Pass) -> float:
    each = x.windows.size**2 * (x.source.channels if x.is_dense else 1)
    each *= 1 if x.gains is None else _STEPS_IN_INT16
    if x.kind is Kind.ATTENTION:
        each = 2 * x.windows.rows * x.windows.columns
    each += x.block**2 * (2 + _STEPS_FOR_A_CURVE * (x.curve > Curve.LEAKY))
    return float(each * x.windows.columns * whole_vectors(x.target.channels) / WIDTH)


def _even_cuts(length: int, count: int) -> list[Span]:
    count = min(count, length)
    return list(pairwise(length * part // count for part in range(count + 1)))
