"""Handing heads to a compiled loop by address, which is quicker than making an array of each."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from fastdet_kernels.cpu.codegen.jit import Array, as_stored

# The columns of a head's layout. The four steps are its strides, in elements.
ADDRESS, HEIGHT, WIDTH, IMAGE_STEP, CHANNEL_STEP, Y_STEP, X_STEP = range(7)


def by_address(heads: Sequence[Tensor]) -> tuple[Sequence[Tensor], Array, Array | None]:
    """For heads [B, channels, H, W] of one dtype and device: a CPU copy if one is needed, a row
    of layout for each head, and the table that `read` needs.

    The addresses are valid only while the caller holds the returned heads.
    """
    if not heads[0].is_cpu or heads[0].dtype is torch.float64:
        heads = [head.to("cpu", torch.float32) for head in heads]
    numbers: list[int] = []
    for head in heads:
        _, _, height, width = head.shape
        numbers += head.data_ptr(), height, width, *head.stride()
    table = None if heads[0].dtype is torch.float32 else as_stored(heads[0])[1]
    return heads, np.array(numbers, np.int64).reshape(len(heads), -1), table


def _image_memory(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    address, offset, _ = arguments
    first = builder.inttoptr(address, context.get_value_type(signature.return_type))
    return builder.gep(first, [offset])


def _typed(_: Any, address: Any, offset: Any, table: Any) -> Any:
    element = types.float32 if isinstance(table, types.NoneType) else types.uint16
    return types.CPointer(element)(types.int64, types.int64, table), _image_memory


memory_at = cast(Any, intrinsic(_typed))
"""(address, offset, table): the memory that `read` takes, from `offset` elements further on."""
