"""Recording a CUDA graph. This is all of the engine that cannot run on a CPU."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from fastdet.graph.convolving import AUTOTUNING
from fastdet_kernels.errors import FastdetError

_ONE_AT_A_TIME = threading.Lock()
# Before this, a capture that cannot end leaves PyTorch's allocator capturing, and a crash follows.
_SURVIVES_A_FAILED_CAPTURE = torch.__version__ >= "2.13"


class Recording(NamedTuple):
    replay: Callable[[], None]
    outputs: list[Tensor]
    """The tensors that `replay` fills."""
    expected: list[Tensor]
    """The outputs of the same work, run once without a graph."""


@contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing an old graph would spoil the recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Recorder:
    """Records graphs that share their memory, so each one's outputs last until the next replay.

    PyTorch keeps cuDNN's plans for each thread, whether or not they were tuned. So all recording
    happens on one thread of its own, which never runs anything untuned.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        # PyTorch deals streams from a pool for each priority, so no upload can be given this one.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._thread = ThreadPoolExecutor(1, "fastdet-recorder")

    def __call__(self, work: Callable[[], list[Tensor]]) -> Recording:
        stream = torch.cuda.current_stream(self._device)
        return self._thread.submit(self._tune_and_record, work, stream).result()

    def _tune_and_record(
        self, work: Callable[[], list[Tensor]], callers_stream: torch.cuda.Stream
    ) -> Recording:
        AUTOTUNING.set(True)
        with _ONE_AT_A_TIME, torch.no_grad(), torch.cuda.device(self._device):
            with torch.cuda.stream(callers_stream):
                expected = work()  # This also compiles and plans, which a recording may not.
            graph = torch.cuda.CUDAGraph()
            with _without_collection(), self._capturing(graph):
                outputs = work()
        self._graphs.add(graph)
        return Recording(graph.replay, outputs, expected)

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        other = next(iter(self._graphs), None)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # The graph's memory is apart, and cannot take cached blocks.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(other.pool() if other else None, capture_error_mode="thread_local")
            try:
                yield
            finally:
                _end_capture(graph)


def _end_capture(graph: torch.cuda.CUDAGraph) -> None:
    try:
        graph.capture_end()
    except RuntimeError as error:
        if _SURVIVES_A_FAILED_CAPTURE:
            raise
        raise FastdetError(
            f"recording a CUDA graph failed, and PyTorch {torch.__version__} cannot safely go on "
            "after that. Start again with cuda_graphs=False, or --no-cuda-graphs"
        ) from error
