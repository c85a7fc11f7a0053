"""Running a network's bands on any number of threads, with no Python in between.

Bands are grouped into tasks, and tasks into stages. A task's bands run in order on one thread. A
stage's tasks are independent, and may start once the stage before it is complete.

Each thread begins a stage with its own share of the tasks, whose inputs it has probably just
written, and then helps with the other shares. A stage waits for tasks, never for threads: one that
starts late, or has lost its core between tasks, delays nobody.
"""

import platform
import time
from collections.abc import Callable, Sequence
from itertools import accumulate, count
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from fastdet_kernels.cpu.codegen.jit import Array, compiled
from fastdet_kernels.cpu.codegen.tracing import INT32, INT64, Int, call, emit, traced, when
from fastdet_kernels.cpu.codegen.vectors import Floats
from fastdet_kernels.cpu.network import channelwise, gates, winograd
from fastdet_kernels.cpu.network.attention import attention
from fastdet_kernels.cpu.network.bands import MOST_SPACES, Band, Grid, Kind, Windows
from fastdet_kernels.cpu.network.direct import direct_convolution

Task = Sequence[Band]
Stage = Sequence[Task]

_KERNELS: dict[Kind, Callable[[Band], None]] = {
    Kind.DIRECT: direct_convolution,
    Kind.WINOGRAD: winograd.winograd_convolution,
    Kind.SMALL_WINOGRAD: winograd.small_winograd_convolution,
    Kind.STRIDED_WINOGRAD: winograd.strided_winograd_convolution,
    Kind.DEPTHWISE: channelwise.depthwise_convolution,
    Kind.ANY_DEPTHWISE: channelwise.any_depthwise_convolution,
    Kind.MAX_POOL: channelwise.max_pool,
    Kind.SMALL_MAX_POOL: channelwise.small_max_pool,
    Kind.COPY: channelwise.copy,
    Kind.NORMALISE: channelwise.normalise,
    Kind.ADD: channelwise.add,
    Kind.ATTENTION: attention,
    Kind.MARK_PASSING: gates.mark_passing,
    Kind.MARK_INPUTS: gates.mark_inputs,
}
_MOST_SPINS = 10_000  # A few hundred microseconds. Then a waiting thread gives up its core.
_NAP_SECONDS = 20e-6


class Schedule:
    """Stages in the form that compiled code reads. Several calls may run one at once."""

    def __init__(self, stages: Sequence[Stage], has_int16: bool) -> None:
        tasks = [task for stage in stages for task in stage]
        bands = [(*x[0], *x[1], *x[2], *x[3], *x[4], *x[5:]) for task in tasks for x in task]
        self._bands = np.array(bands, np.int64)
        self._first_bands = np.array([*accumulate(map(len, tasks), initial=0)], np.int64)
        self._first_tasks = np.array([*accumulate(map(len, stages), initial=0)], np.int64)
        # Numba compiles once for each type, so those who never ask for int16 compile none of it.
        self._has_int16 = has_int16 or None
        self.most_threads = max(map(len, stages))

    def worker(
        self, spaces: Sequence[int], scratches: Sequence[int], owner: object
    ) -> Callable[[int], None]:
        """One run. Each thread calls the result with its own number, an index into `scratches`.

        The run is complete once any of those calls returns. `spaces` are the addresses of the
        shared spaces. `owner` holds all the memory, which a thread may still be using after the
        caller has been interrupted.
        """
        stages, threads = len(self._first_tasks) - 1, len(scratches)
        taken, done = np.zeros((threads, stages + 8), np.int64), np.zeros(stages, np.int64)
        tables = self._bands, self._first_bands, self._first_tasks, taken, done

        def work(thread: int, _: object = owner) -> None:
            starts = np.array([0, scratches[thread], *spaces], np.int64)
            while not _work(*tables, starts, thread, self._has_int16):
                time.sleep(_NAP_SECONDS)

        return work


@traced(types.void)
def _run_band(record: Any, starts: Any, follows_on: Int, has_int16: Int | None) -> None:
    """`record` is a flattened `Band`, and `starts` has the address of each space."""
    fields = (Int(emit().load(emit().gep(record, [INT64(index)]))) for index in count())

    def numbers(length: int) -> list[Int]:
        return [next(fields) for _ in range(length)]

    def pointer() -> Floats:
        place = next(fields)
        space = place & (MOST_SPACES - 1)
        start = Int(emit().load(emit().gep(starts, [space.llvm])))
        return Floats.at(start + (place - space) // MOST_SPACES)

    grids = [Grid(pointer(), *numbers(3)) for _ in range(4)]
    parts = [*grids, Windows(*numbers(len(Windows._fields))), *(pointer() for _ in range(5))]
    band = Band._make([*parts, *numbers(len(Band._fields) - len(parts))])
    band = band._replace(same_input=band.same_input & follows_on)
    band = band._replace(rounds=None) if has_int16 is None else band
    for kind, kernel in _KERNELS.items():
        with when(band.kind.equals(kind)):
            kernel(band)


@traced(types.int64)
def _add(counters: Any, index: Int, amount: Int) -> Int:
    """Add atomically, and return the old value. What this thread wrote before is then visible."""
    return Int(emit().atomic_rmw("add", emit().gep(counters, [index.llvm]), amount.llvm, "acq_rel"))


@traced(types.int64)
def _read(counters: Any, index: Int) -> Int:
    return Int(emit().load_atomic(emit().gep(counters, [index.llvm]), "acquire", 8))


@traced(types.void)
def _pause(_: Int) -> None:
    """Tell the processor that this thread is only waiting."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        call("llvm.x86.sse2.pause", ir.VoidType())
    elif platform.machine().lower() in ("aarch64", "arm64"):
        call("llvm.aarch64.isb", ir.VoidType(), INT32(15))


@compiled
def _work(
    bands: Array,
    first_bands: Array,
    first_tasks: Array,
    taken: Array,
    done: Array,
    starts: Array,
    thread: int,
    has_int16: bool | None,
) -> bool:
    """Take tasks until all are done, or until another thread has kept this one waiting long.

    `taken` counts the tasks of each share of each stage that have begun, and `done` the tasks of
    each stage that have ended.
    """
    threads, previous = len(taken), -2
    for stage in range(len(done)):
        first, tasks = first_tasks[stage], first_tasks[stage + 1] - first_tasks[stage]
        if _read(done, stage) == tasks:
            continue
        finished = 0
        for turn in range(threads):
            share = (thread + turn) % threads
            start, stop = first + tasks * share // threads, first + tasks * (share + 1) // threads
            while start + _read(taken[share], stage) < stop:
                task = start + _add(taken[share], stage, 1)
                if task < stop:
                    for band in range(first_bands[task], first_bands[task + 1]):
                        _run_band(bands[band], starts, np.int64(task == previous + 1), has_int16)
                    previous, finished = task, finished + 1
        _add(done, stage, finished)
        spins = 0
        while _read(done, stage) < tasks:
            _pause(spins)
            spins += 1
            if spins > _MOST_SPINS:
                return False
    return True
