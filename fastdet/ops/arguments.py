"""Checks on tensor arguments. Kernels trust shapes, so a wrong one must stop here."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastdet.ops.tracing import is_traced
from fastdet_kernels.errors import FastdetError
from fastdet_kernels.settings import MAX_SCORES

_Spec = TypeVar("_Spec")
_Result = TypeVar("_Result")

_MOST_REMEMBERED = 256
_PASSED: dict[tuple[object, ...], Any] = {}
_DTYPES = {
    "float": {torch.float32, torch.float16, torch.bfloat16, torch.float64},
    "integer": {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8},
    "bool": {torch.bool},
    "uint8": {torch.uint8},
}


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: tuple[int | str, ...],
    kind: Literal["float", "integer", "bool", "uint8"] = "float",
    device: torch.device | None = None,
) -> None:
    """A string in `shape` stands for any length."""
    if not isinstance(tensor, Tensor):
        raise FastdetError(f"{name}: expected a tensor, got {type(tensor).__name__}")
    actual = tensor.shape
    if actual != shape:
        # The lengths of an exporter's stand-in tensors may be symbols, which have no hash.
        is_plain = not is_dynamo_compiling() and type(tensor) is Tensor
        if not (_remembered_fits if is_plain else _fits)(actual, shape):
            expected = ", ".join(map(str, shape))
            raise FastdetError(f"{name}: expected shape [{expected}], got {list(actual)}")
    if tensor.dtype not in _DTYPES[kind]:
        raise FastdetError(f"{name}: expected {kind} values, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise FastdetError(f"{name}: expected a tensor on {device}, got one on {tensor.device}")


def _fits(actual: torch.Size, shape: tuple[int | str, ...]) -> bool:
    return len(actual) == len(shape) and all(
        isinstance(want, str) or want == got for want, got in zip(shape, actual, strict=True)
    )


_remembered_fits = lru_cache(maxsize=256)(_fits)


def check_once(
    check: Callable[[Sequence[Tensor], _Spec], _Result], heads: Sequence[Tensor], spec: _Spec
) -> _Result:
    """`check(heads, spec)`, remembered by the heads' shapes, dtypes and devices.

    The checks of a network's heads would otherwise take a tenth of a call or more.
    """
    if is_traced() or isinstance(heads, Tensor) or set(map(type, heads)) != {Tensor}:
        return check(heads, spec)
    key = check, spec, *[(head.shape, head.dtype, head.device) for head in heads]
    if (passed := _PASSED.get(key)) is None:
        if len(_PASSED) >= _MOST_REMEMBERED:
            _PASSED.clear()
        passed = _PASSED[key] = check(heads, spec)
    return passed


def dense(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int | str, ...],
    kind: Literal["float", "integer", "bool"],
    device: torch.device,
) -> Tensor | None:
    """Check an optional argument, and give it the contiguous layout that kernels assume."""
    if tensor is None:
        return None
    check_tensor(name, tensor, shape, kind, device)
    dtype = {"float": torch.float32, "integer": torch.int64, "bool": torch.bool}[kind]
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


def check_score_count(count: int) -> None:
    if count > MAX_SCORES:
        raise FastdetError(f"expected at most {MAX_SCORES:,} scores per image, got {count:,}")
