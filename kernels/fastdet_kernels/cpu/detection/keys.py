"""Candidates as int64 keys that sort best first, laid out as in `gpu.keys`."""

from typing import Any

import numpy as np

from fastdet_kernels.cpu.codegen.jit import ZERO, compiled

INDEX_BITS = 0x7FFFFFFF


@compiled
def _flip_negative(bits: Any) -> Any:
    return bits ^ 0x7FFFFFFF if bits < 0 else bits


@compiled
def make_key(score: Any, index: int) -> Any:
    bits = np.int64(np.float32(score + ZERO).view(np.int32))  # The sum turns -0.0 into 0.0.
    return (~_flip_negative(bits) << 32) | index


@compiled
def key_score(key: Any) -> Any:
    return np.int32(_flip_negative(~(key >> 32))).view(np.float32)
