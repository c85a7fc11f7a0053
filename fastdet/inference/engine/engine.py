"""A model on one device: its networks by precision, its CUDA graphs, and what fits in memory."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastdet.backends import int16_problem, prepare, runner_for
from fastdet.inference.engine.cuda import Recorder
from fastdet.inference.engine.devices import DTYPES, one_line
from fastdet.inference.engine.graphs import Graphs, When, Work
from fastdet.inference.preprocess import Stager
from fastdet.models.model import InputFormat, Model
from fastdet.models.network import Forward
from fastdet.ops.backends import uses_triton
from fastdet.options import Backend, Precision
from fastdet.threads import lanes, openmp
from fastdet_kernels.errors import FastdetError

_Result = TypeVar("_Result")

_GPU_BATCH = 32
_CPU_BATCH_VALUES = 2**28  # In the largest layer, for all of a batch.
_BATCHES_BEFORE_GROWING = 500  # A shortage of memory may have been another program's.
_LANES_IN_PYTHON = 8  # More would queue for its lock at every layer. These share all the cores.
_ANY_NUMBER = 2**31
# After so many overflows within so many batches, a try in 16 bits is no longer worth its time.
_MOST_OVERFLOWS, _RECENT_BATCHES = 3, 16


class Engine:
    """Safe to call from several threads. On a GPU they take turns.

    Attributes:
        precision: The network's. It becomes fp32 if a lower one keeps overflowing.
        turn: Is held by the thread that uses a GPU.
        most_that_fit: The largest batch that the memory is thought to hold.
        graph_replays: The number of batches that a CUDA graph has run.
    """

    def __init__(
        self,
        model: Model,
        device: torch.device,
        precision: Precision,
        backend: Backend,
        graphs: bool,
    ) -> None:
        if precision == "int16" and (problem := int16_problem(model.network, device)):
            raise FastdetError(f"precision: {problem}")
        self.model, self.device, self.backend = model, device, backend
        self.on_cpu, self._triton = device.type == "cpu", uses_triton(backend, device)
        # fp32 is the fallback, from its own weights: rounded ones may be what overflowed.
        self._dtypes = list(dict.fromkeys([DTYPES[precision], torch.float32]))
        self.precision, self._overflowed = precision, deque[bool](maxlen=_RECENT_BATCHES)
        self._forwards: dict[torch.dtype, Forward] = {}
        self._preparing = threading.Lock()
        self.turn: AbstractContextManager[Any] = nullcontext() if self.on_cpu else threading.RLock()
        records = graphs and self._triton and device.type == "cuda"
        self._graphs = Graphs(Recorder(device)) if records else None
        self._per_lane = lanes.images_per_lane(
            model.largest_layer * _stored(self._dtypes[0]).itemsize
        )
        self.most_that_fit, self._fitted, self.graph_replays = _ANY_NUMBER, 0, 0
        if self.on_cpu:
            openmp.survive_forks()

    @property
    def runner(self) -> str:
        """What runs the network, if that is a graph."""
        return runner_for(self.device, self._dtypes[0], self._triton)

    @property
    def has_graphs(self) -> bool:
        return self._graphs is not None and self._graphs.can_record

    def default_batch_size(self) -> int:
        if not self.on_cpu:
            return _GPU_BATCH
        most = max(1, _CPU_BATCH_VALUES // self.model.largest_layer)
        return min(lanes.lane_count() * self._per_lane, most)

    def part_size(self, batch_size: int) -> tuple[int, int]:
        """The size of the parts in which a batch runs best, and how many of them run at once."""
        if not self.on_cpu or self.forward(self._dtypes[0]).uses_all_cores:
            return batch_size, 1
        count = min(lanes.lane_count(), _ANY_NUMBER if self.is_compiled else _LANES_IN_PYTHON)
        size = min(self._per_lane, -(-batch_size // count))
        return size, min(count, -(-batch_size // size))

    @property
    def is_compiled(self) -> bool:
        """Whether the network runs on the CPU's own kernels, with no Python between its layers."""
        return self.on_cpu and self.forward(self._dtypes[0]).compiled

    def new_stager(self, form: InputFormat) -> Stager:
        if not self._triton:
            return Stager(form, self.device, self.backend)
        from fastdet.inference.pinned import PinnedStager

        return PinnedStager(form, self.device, self.backend)

    def forward(self, dtype: torch.dtype) -> Forward:
        with self._preparing:
            if dtype not in self._forwards:
                self._forwards[dtype] = prepare(
                    self.model.network, self.device, dtype, self._triton
                )
        return self._forwards[dtype]

    def in_safe_precision(self, work: Callable[[Forward, torch.dtype], _Result | None]) -> _Result:
        """The result of `work`, which answers None where the heads are not finite."""
        for dtype in (dtypes := self._dtypes):
            try:
                with self.turn, torch.no_grad(), _without_autocast(self.device.type):
                    result = work(self._forwards.get(dtype) or self.forward(dtype), _stored(dtype))
            except Exception as error:
                if not type(error).__module__.startswith("triton."):
                    raise
                raise FastdetError(
                    f"Triton could not compile a kernel for {self.device}: {one_line(error)}. "
                    "To run without Triton, pass backend='torch' or --backend torch"
                ) from error
            if result is not None:
                if len(dtypes) > 1:
                    self._note_overflow(dtype is torch.float32)
                return result
        raise FastdetError(
            "the network's output holds NaN or infinity, even in fp32. Check that the weights "
            "belong to this model, and that the input is finite"
        )

    def _note_overflow(self, overflowed: bool) -> None:
        with self._preparing:
            self._overflowed.append(overflowed)
            if sum(self._overflowed) < _MOST_OVERFLOWS or self.precision == "fp32":
                return
            lower, self.precision, self._dtypes = self.precision, "fp32", [torch.float32]
        message = f"Running in fp32 from now on, because {lower} keeps giving NaN or infinity."
        warnings.warn(message, stacklevel=2)

    def run_graph(
        self, variant: Hashable, work: Work, inputs: Sequence[Tensor | None], when: When
    ) -> list[Tensor]:
        """As `Graphs.run`. Call it within `in_safe_precision`, which holds the device's turn."""
        assert self._graphs is not None
        with torch.inference_mode(False), torch.no_grad():  # Later calls write to these tensors.
            outputs, replayed = self._graphs.run(variant, work, inputs, when)
        self.graph_replays += replayed
        return outputs

    def constant(self, *values: float) -> Tensor:
        return _on_device(self.device, *values)

    def make_room(self, failed_size: int) -> None:
        """Act on a lack of memory for a batch of this size."""
        with self.turn:
            if failed_size > 1:
                self.most_that_fit = failed_size // 2
                if self._graphs is not None:
                    self._graphs.clear()
            elif self._graphs is not None:
                self._graphs = None  # A graph keeps memory of its own.
            else:
                raise FastdetError(f"{self.device}: out of memory, even for one image")
            if self.device.type == "cuda":
                torch.cuda.empty_cache()  # The driver and Triton allocate outside PyTorch's cache.

    def note_that_it_fitted(self) -> None:
        self._fitted += 1
        # A larger batch would find no graph, and a running job cannot record one.
        if self._fitted % _BATCHES_BEFORE_GROWING == 0 and not self._graphs:
            self.most_that_fit = min(2 * self.most_that_fit, _ANY_NUMBER)


def _without_autocast(device_type: str) -> AbstractContextManager[Any]:
    # Entering `autocast` costs a few per cent of a small network's time.
    is_on = torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if is_on else nullcontext()


def _stored(dtype: torch.dtype) -> torch.dtype:
    """The type of a network's input and activations. int16 is only for its multiplications."""
    return torch.float32 if dtype is torch.int16 else dtype


@lru_cache(maxsize=16)
def _on_device(device: torch.device, *values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)
