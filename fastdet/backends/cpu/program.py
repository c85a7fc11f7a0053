"""Running a graph on the CPU's kernels, with a plan for each shape of batch."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from fastdet.backends.cpu.chains import Chain, in_chains
from fastdet.backends.cpu.lowering import has_kernel, lower
from fastdet.backends.cpu.passes import Passes, Place, TorchPass
from fastdet.backends.cpu.rewriting import before_upsampling
from fastdet.backends.cpu.stages import ARENA, FIRST_OUTSIDE, StageMaker, share_arena
from fastdet.backends.cpu.weights import PackedWeights
from fastdet.graph.graph import Graph
from fastdet.threads import openmp
from fastdet_kernels.cpu.codegen.jit import Array
from fastdet_kernels.cpu.network.schedule import Schedule
from fastdet_kernels.cpu.network.tile import aligned_bytes

_MOST_PLANS = 64  # Photos that are padded only to the stride come in some forty sizes.
# In the largest buffer, for each thread. More images at once would only leave the cache.
_BYTES_AT_ONCE, _MOST_IMAGES = 4 << 20, 64
_FLOOR_MARGIN = 0.01  # Wider than the decoders' own, so that they read nothing that was skipped.


class CpuProgram:
    """Takes a batch, and returns the heads. Several threads may call it at once.

    Attributes:
        compiled: Whether no layer is left to PyTorch.
    """

    def __init__(self, graph: Graph, int16: bool = False) -> None:
        """With `int16`, the convolutions that gain by it multiply in int16."""
        graph = before_upsampling(graph)
        self.compiled = all(has_kernel(graph, index) for index in graph.steps)
        self._lower = lru_cache(_MOST_PLANS)(partial(lower, graph, PackedWeights(int16)))
        self._plan = lru_cache(2 * _MOST_PLANS)(partial(_RunPlan, int16=int16))
        self._idle_arenas: list[Array] = []

    def __call__(self, batch: Tensor, conf: float = 0) -> list[Tensor]:
        """A gated head holds anything at the cells where no score of its gate is above `conf`."""
        try:
            with openmp.sharing_threads(not self.compiled):
                return self._run(batch, _floor(conf))
        except MemoryError as error:
            raise torch.OutOfMemoryError(str(error)) from None

    def _run(self, batch: Tensor, floor: Array) -> list[Tensor]:
        images, channels, height, width = batch.shape
        lowered, threads = self._lower((height, width)), torch.get_num_threads()
        if channels != lowered.image.channels or batch.dtype is not torch.float32:
            raise RuntimeError(
                f"expected {lowered.image.channels} channels in fp32, "
                f"got {channels} in {batch.dtype}"
            )
        pixels = np.ascontiguousarray(batch.numpy(force=True).transpose(0, 2, 3, 1))
        outside = {lowered.image.buffer: pixels}
        for buffer in lowered.outside[1:]:
            memory = aligned_bytes(images * buffer.image_bytes, np.empty)
            outside[buffer] = memory.reshape(images, buffer.image_bytes)
        at_once = max(1, min(_BYTES_AT_ONCE * threads // lowered.largest_bytes, _MOST_IMAGES))
        for first in range(0, images, at_once):
            parts = [x[first : first + at_once] for x in outside.values()]
            plan = self._plan(lowered, len(parts[0]), threads)
            arena = self._take_arena(plan.arena_bytes)
            plan.run([arena, floor, *parts])
            self._idle_arenas.append(arena)  # Not after an interrupt: helpers may still be in it.
        return [_view(outside[head.buffer], head) for head in lowered.heads]

    def _take_arena(self, size: int) -> Array:
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            return aligned_bytes(size)
        return arena if arena.size >= size else aligned_bytes(size)


@lru_cache(maxsize=16)
def _floor(conf: float) -> Array:
    """A logit below any that scores above `conf`. NaN lets every cell pass."""
    score = (1 - _FLOOR_MARGIN) * conf
    return np.array([math.log(score / (1 - score)) if score > 1e-30 else math.nan], np.float32)


class _RunPlan:
    """How to run so many images of one size on so many threads.

    The arena holds the buffers that the passes share, and then each thread's scratch memory.
    """

    def __init__(self, lowered: Passes, images: int, threads: int, int16: bool) -> None:
        self._lowered, self._images, self._threads = lowered, images, threads
        chains = in_chains(lowered, images, threads)
        offsets, self._shared_bytes = share_arena(chains, lowered.outside, images)
        self._locations = {buffer: (ARENA, offset) for buffer, offset in offsets.items()}
        self._locations |= {x: (n, 0) for n, x in enumerate(lowered.outside, FIRST_OUTSIDE)}
        maker, self._runs = StageMaker(self._locations), list[Schedule | TorchPass]()
        for _, group in groupby(chains, type):
            alike = list(group)
            stages = [maker.stage(x) for x in alike if isinstance(x, Chain)]
            self._runs += [Schedule(stages, int16)] if stages else []
            self._runs += [x for x in alike if isinstance(x, TorchPass)]
        self._scratch_bytes = maker.scratch_bytes
        self.arena_bytes = self._shared_bytes + threads * self._scratch_bytes

    def run(self, spaces: Sequence[Array]) -> None:
        starts = [space.ctypes.data for space in spaces]
        scratches = [
            starts[0] + self._shared_bytes + thread * self._scratch_bytes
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
        memory = spaces[space - ARENA].reshape(-1).view(np.uint8)
        return _view(memory[offset : offset + self._images * place.buffer.image_bytes], place)


def _view(memory: Array, place: Place) -> Tensor:
    buffer, start, channels = place
    cells = memory.view(buffer.dtype).reshape(-1, buffer.height, buffer.width, buffer.pitch)
    return torch.from_numpy(cells[..., start : start + channels].transpose(0, 3, 1, 2))
