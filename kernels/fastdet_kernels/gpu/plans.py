"""Launch plans: all that an op works out from shapes and settings, kept for its next call.

`kernel[grid](...)` inspects every argument to find the compiled kernel, which takes longer than
most of these kernels run. A plan goes that way once, and from then on calls the compiled kernels
directly, with one allocation for all of its scratch memory.

A plan's key must therefore hold all that Triton compiles in: see `layout_of`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from triton.compiler import CompiledKernel
from triton.runtime import driver

from fastdet_kernels.gpu.launch import dispatch, launch_options, on_device, round_up

_Key = ParamSpec("_Key")
_Plan = TypeVar("_Plan")

# What changes from call to call. A kernel takes those that it needs first, under these names.
_PER_CALL = ("scratch", "inputs", "out", "thresholds", "num_rows", "nothing")
_ALIGNMENT = 256
_CACHES: list[Any] = []

Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, bool]


def layout_of(tensor: Tensor) -> Layout:
    """A tensor's shape, strides and dtype, and whether Triton would take it as aligned."""
    return tensor.shape, tensor.stride(), tensor.dtype, not tensor.data_ptr() & 15


def optional_layout(tensor: Tensor | None) -> Layout | None:
    return None if tensor is None else layout_of(tensor)


def planner(make_plan: Callable[_Key, _Plan]) -> Callable[_Key, _Plan]:
    """Keep the latest plans of a function that makes them."""
    _CACHES.append(cached := lru_cache(maxsize=256)(make_plan))
    return cached  # type: ignore[return-value]


def forget_plans() -> None:
    for cached in _CACHES:
        cached.cache_clear()


class ScratchArray(NamedTuple):
    dtype: torch.dtype
    length: int


class Launch:
    """A kernel with its grid, and the arguments that follow its per-call ones.

    Per-call arguments named as `unused` are passed as None, so that their types compile nothing.
    """

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        *fixed: Any,
        unused: Sequence[str] = (),
        **options: Any,
    ) -> None:
        self.kernel, self.grid, self.fixed = kernel, (*grid, 1, 1)[:3], fixed
        self.options = launch_options(**options)
        names = ["nothing" if x in unused else x for x in kernel.arg_names if x in _PER_CALL]
        first, *others = map(_PER_CALL.index, names)
        # With one index, itemgetter would not give a tuple.
        self.pick = itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))


class LaunchPlan:
    """Launches that run in order on one device.

    Args:
        buffers: The scratch memory, by the fields of the named tuple `scratch_type`.
    """

    def __init__(
        self,
        device: torch.device,
        launches: Sequence[Launch],
        scratch_type: Callable[..., Any] = tuple,
        buffers: Mapping[str, ScratchArray] | None = None,
    ) -> None:
        self.device, self.launches = device, launches
        self._scratch_type, self._buffers = scratch_type, buffers or {}
        sizes = [round_up(x.length * x.dtype.itemsize, _ALIGNMENT) for x in self._buffers.values()]
        *self._offsets, self.scratch_bytes = [*accumulate(sizes)] or [0]
        self._compiled: list[tuple[Any, ...]] = []

    def run(self, inputs: Any, out: Any, thresholds: Any = None, num_rows: int = 0) -> None:
        with on_device(self.device):
            if not self._compiled:
                return self._compile_and_run(inputs, out, thresholds, num_rows)
            scratch = None
            if self.scratch_bytes:
                memory = torch.empty(self.scratch_bytes, dtype=torch.uint8, device=self.device)
                start = memory.data_ptr()
                scratch = (memory, *[start + offset for offset in self._offsets])
            per_call = scratch, inputs, out, thresholds, num_rows, None
            stream = self._current_stream(self._device_number)
            for run, (x, y, z), code, metadata, pick, fixed in self._compiled:
                # The Nones stand for the hooks of Triton's own profiler.
                run(x, y, z, stream, code, metadata, None, None, None, *pick(per_call), *fixed)

    def _compile_and_run(self, *per_call: Any) -> None:
        # Triton reads each pointer's type from a tensor. Memory checkers see each one's bounds too.
        scratch = self._scratch_type(
            **{
                name: torch.empty(x.length, dtype=x.dtype, device=self.device)
                for name, x in self._buffers.items()
            }
        )
        kernels = [
            dispatch(x.kernel, x.grid, *x.pick((scratch, *per_call, None)), *x.fixed, **x.options)
            for x in self.launches
        ]
        if all(isinstance(kernel, CompiledKernel) for kernel in kernels):  # Not if interpreted.
            self._device_number = driver.active.get_current_device()
            self._current_stream = driver.active.get_current_stream
            self._compiled = [
                (k.run.__call__, x.grid, k.function, k.packed_metadata, x.pick, x.fixed)
                for k, x in zip(kernels, self.launches, strict=True)
            ]
