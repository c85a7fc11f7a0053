"""Compiling loops, and handing tensors to them."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from operator import mul
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.extending import overload
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# A bare 0 or 1 would make Numba widen the arithmetic to fp64.
ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)


@cache
def _digest_of_sources() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


class _CheckedFiles(IndexDataCacheFile):  # type: ignore[misc]
    """A function's cache files. Code that is damaged, or is another entry's, counts as missing."""

    def save(self, key: Any, data: Any) -> None:
        entry = self._dump((key, data))
        try:
            super().save(key, (hashlib.sha256(entry).digest(), entry))
        except Exception:  # The disk is full, or a damaged index cannot be removed.
            self._remove_index()

    def load(self, key: Any) -> Any:
        try:
            digest, entry = super().load(key) or (None, b"")
            # A block of zeros within machine code would unpickle, and crash when it is run.
            if hashlib.sha256(entry).digest() == digest:
                saved_key, data = pickle.loads(entry)
                return data if saved_key == key else None
        except Exception:  # Unpickling a torn file can raise anything.
            self._remove_index()
        return None

    def _remove_index(self) -> None:
        with suppress(OSError):
            Path(self._index_path).unlink()


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache on disk. What cannot be read or written there is compiled again."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        """Numba watches only a function's own file, but the kernels are built from several."""
        return *super()._index_key(signature, codegen), _digest_of_sources()

    def save_overload(self, signature: Any, code: Any) -> None:
        with suppress(OSError):  # The folder cannot be made.
            super().save_overload(signature, code)


def compiled(function: _Function) -> _Function:
    """Compile at the first call, with IEEE division, and without holding the GIL."""
    dispatcher = numba.njit(function, nogil=True, error_model="numpy")
    with suppress(RuntimeError):  # Neither the package nor the home folder is writable.
        dispatcher._cache = _OptionalCache(function)  # As `cache=True` sets Numba's own.
    return cast(_Function, dispatcher)


def inlined(function: _Function) -> _Function:
    """For helpers that take arrays in a hot loop, where a call costs reference counts."""
    return cast(_Function, numba.njit(function, inline="always"))


def as_float32(tensor: Tensor) -> Array:
    # Even a conversion with nothing to do costs as much as NMS on a few boxes.
    return (tensor if tensor.dtype is torch.float32 else tensor.float()).numpy(force=True)


def as_stored(tensor: Tensor) -> tuple[Array, Array | None, tuple[int, ...]]:
    """The tensor's memory as a flat array, the table that `read` needs, and the strides.

    One compiled loop then serves every layout, and is vectorised where a stride turns out to be 1.
    Numba has no 16-bit floats, and converting a whole head costs more than selecting from it.
    """
    if not tensor.is_cpu or tensor.dtype is torch.float64:
        tensor = tensor.to("cpu", torch.float32)
    strides, table = tensor.stride(), None
    if tensor.dtype is not torch.float32:
        tensor, table = tensor.view(torch.uint16), _all_values(tensor.dtype)
    return flat_memory(tensor), table, strides


def flat_memory(tensor: Tensor) -> Array:
    """From a CPU tensor's first element to its last, with whatever lies between."""
    if tensor.is_contiguous(memory_format=torch.channels_last):  # A network's heads: the quick way.
        return tensor.numpy(force=True).ravel("K")
    strides = tensor.stride()
    span = 1 + sum(map(mul, tensor.shape, strides)) - sum(strides)
    return tensor.as_strided((span,), (1,)).numpy(force=True)


@cache
def _all_values(dtype: torch.dtype) -> Array:
    return torch.from_numpy(np.arange(2**16, dtype=np.uint16)).view(dtype).float().numpy()


@compiled
def row_start(strides: tuple[int, ...], image: int, channel: int, y: int, x: int) -> int:
    return image * strides[0] + channel * strides[1] + y * strides[2] + x * strides[3]


def read(memory: Array, table: Array | None, offset: int) -> Any:
    """An element of an `as_stored` array as fp32."""
    return memory[offset] if table is None else table[memory[offset]]


def _compile_read(memory: Any, table: Any, offset: Any) -> Callable[..., Any]:
    # An unsigned index spares the test for a negative one.
    def as_is(memory: Any, table: Any, offset: Any) -> Any:
        return memory[np.uint64(offset)]

    def look_up(memory: Any, table: Any, offset: Any) -> Any:
        return table[memory[np.uint64(offset)]]

    return as_is if isinstance(table, numba.types.NoneType) else look_up


overload(read)(_compile_read)
