"""A graph in fp32 on a CPU: compiled kernels, on one planned arena. docs/cpu.md explains it."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from fastdet.models.graph.cpu_chains import Chain, in_chains
from fastdet.models.graph.cpu_passes import Passes, Place, TorchPass, has_kernel, lower
from fastdet.models.graph.cpu_stages import StageMaker, share_arena
from fastdet.models.graph.cpu_weights import PackedWeights
from fastdet.models.graph.layers import Convolution
from fastdet.models.graph.network import Graph
from fastdet.threads import openmp
from fastdet_kernels.cpu.codegen.jit import Array
from fastdet_kernels.cpu.codegen.vectors import INSTRUCTION_SET
from fastdet_kernels.cpu.network.bands import FIRST_SHARED, MOST_SPACES
from fastdet_kernels.cpu.network.schedule import Schedule
from fastdet_kernels.cpu.network.tile import aligned_floats

_MOST_PLANS = 16
# In the largest buffer, for each thread. More images at once would only leave the cache.
_FLOATS_AT_ONCE, _MOST_IMAGES = 1 << 20, 64


def suits(graph: Graph) -> bool:
    """Whether the kernels can run all of a graph's convolutions on this processor."""
    steps = [x for x in graph.plan.steps.values() if isinstance(x.layer, Convolution)]
    fits = len(graph.plan.heads) + 2 <= MOST_SPACES - FIRST_SHARED
    return bool(INSTRUCTION_SET and steps and fits) and all(has_kernel(x, graph) for x in steps)


class CpuProgram:
    """Takes a batch, and returns the heads. Several threads may call it at once.

    Attributes:
        compiled: Whether no layer is left to PyTorch.
    """

    def __init__(self, graph: Graph) -> None:
        self.compiled = all(has_kernel(step, graph) for step in graph.plan.steps.values())
        self._lower = lru_cache(_MOST_PLANS)(partial(lower, graph, PackedWeights(graph)))
        self._plan = lru_cache(_MOST_PLANS)(_RunPlan)
        self._idle_arenas: list[Array] = []

    def __call__(self, batch: Tensor) -> list[Tensor]:
        try:
            with openmp.sharing_threads(not self.compiled):
                return self._run(batch)
        except MemoryError as error:
            raise torch.OutOfMemoryError(str(error)) from None

    def _run(self, batch: Tensor) -> list[Tensor]:
        lowered, threads = self._lower((batch.shape[2], batch.shape[3])), torch.get_num_threads()
        if batch.shape[1] != lowered.image.channels or batch.dtype is not torch.float32:
            raise RuntimeError(
                f"expected {lowered.image.channels} channels in fp32, "
                f"got {batch.shape[1]} in {batch.dtype}"
            )
        pixels = np.ascontiguousarray(batch.numpy(force=True).transpose(0, 2, 3, 1))
        outside = {lowered.image.buffer: pixels}
        for buffer in lowered.outside[1:]:
            memory = aligned_floats(len(batch) * buffer.floats, np.empty)
            outside[buffer] = memory.reshape(len(batch), buffer.floats)
        at_once = max(1, min(_FLOATS_AT_ONCE * threads // lowered.largest, _MOST_IMAGES))
        for first in range(0, len(batch), at_once):
            parts = [x[first : first + at_once] for x in outside.values()]
            plan = self._plan(lowered, len(parts[0]), threads)
            arena = self._take_arena(plan.arena_floats)
            plan.run([arena, *parts])
            self._idle_arenas.append(arena)  # Not after an interrupt: helpers may still be in it.
        return [_view(outside[head.buffer], head) for head in lowered.heads]

    def _take_arena(self, floats: int) -> Array:
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            return aligned_floats(floats)
        return arena if arena.size >= floats else aligned_floats(floats)


class _RunPlan:
    """How to run so many images of one size on so many threads.

    Its spaces are the arena, the batch, and each buffer that holds a head. The arena ends with
    each thread's scratch memory.
    """

    def __init__(self, lowered: Passes, images: int, threads: int) -> None:
        self._lowered, self._images, self._threads = lowered, images, threads
        chains = in_chains(lowered, images, threads)
        offsets, self._shared_floats = share_arena(chains, lowered.outside, images)
        self._locations = {buffer: (FIRST_SHARED, offset) for buffer, offset in offsets.items()}
        self._locations |= {x: (n, 0) for n, x in enumerate(lowered.outside, FIRST_SHARED + 1)}
        maker, self._runs = StageMaker(self._locations), list[Schedule | TorchPass]()
        for _, group in groupby(chains, type):
            alike = list(group)
            stages = [maker.stage(x) for x in alike if isinstance(x, Chain)]
            self._runs += [Schedule(stages)] if stages else []
            self._runs += [x for x in alike if isinstance(x, TorchPass)]
        self._scratch_floats = maker.scratch_floats
        self.arena_floats = self._shared_floats + threads * self._scratch_floats

    def run(self, spaces: Sequence[Array]) -> None:
        starts = [space.ctypes.data for space in spaces]
        scratches = [
            starts[0] + 4 * (self._shared_floats + thread * self._scratch_floats)
            for thread in range(self._threads)
        ]
        for run in self._runs:
            if isinstance(run, TorchPass):
                target, *inputs = (self._tensor(spaces, x) for x in (run.target, *run.inputs))
                target.copy_(run.run(*inputs))
            else:
                used = scratches[: run.most_threads]
                openmp.with_helpers(run.worker(starts, used, (spaces, self._lowered)), len(used))

    def _tensor(self, spaces: Sequence[Array], place: Place) -> Tensor:
        space, offset = self._locations[place.buffer]
        memory = spaces[space - FIRST_SHARED].reshape(-1)
        return _view(memory[offset : offset + self._images * place.buffer.floats], place)


def _view(memory: Array, place: Place) -> Tensor:
    buffer, start, channels = place
    cells = memory.reshape(-1, buffer.height, buffer.width, buffer.pitch)
    return torch.from_numpy(cells[..., start : start + channels].transpose(0, 3, 1, 2))
