"""Mish with one exponential, vectorised. PyTorch's takes three such functions for each value."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdet_kernels.cpu.codegen.jit import HALF, ONE, Array, compiled

_TWO, _LOG2_E = np.float32(2), np.float32(1 / math.log(2))
# The exponential stays a normal fp32 between these, and beyond them the result is 0 or x.
_LOWEST, _HIGHEST = np.float32(-87), np.float32(20)
_LN2_HIGH = np.float32(355 / 512)  # Few bits, so that its multiples are exact.
_LN2_LOW = np.float32(math.log(2) - 355 / 512)
_TAYLOR = tuple(np.float32(1 / math.factorial(power)) for power in range(6, -1, -1))


@compiled
def _mish(x: Any) -> Any:
    bounded = min(max(x, _LOWEST), _HIGHEST)
    twos = np.floor(bounded * _LOG2_E + HALF)
    rest = bounded - twos * _LN2_HIGH - twos * _LN2_LOW
    grown = ONE / np.float32(5040)
    for coefficient in _TAYLOR:
        grown = grown * rest + coefficient
    grown *= np.int32((np.int32(twos) + 127) << 23).view(np.float32)
    squared = grown * (grown + _TWO)
    return x * (squared / (squared + _TWO))


@compiled
def _on_floats(values: Array) -> None:
    for index in range(len(values)):
        values[index] = _mish(values[index])


@compiled
def _on_bfloats(values: Array) -> None:
    for index in range(len(values)):
        bits = np.float32(_mish(np.uint32(values[index] << 16).view(np.float32))).view(np.uint32)
        values[index] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # To the nearest even.


def mish_(x: Tensor) -> Tensor:
    """In place, on a dense, channels-last tensor of fp32 or bf16."""
    flat = x.permute(0, 2, 3, 1).view(-1)
    if x.dtype is torch.float32:
        _on_floats(flat.numpy())
    else:
        _on_bfloats(flat.view(torch.uint16).numpy())
    return x
