"""What the dense decodes share: a few cells' values in a row, and their exponentials.

A short row of scores fills vectors badly. So cells are copied into a buffer that stays in the
cache, whatever their layout and dtype, and are worked on there in whole vectors.
"""

from typing import Any

import numpy as np
from numba import carray, types

from fastdet_kernels.cpu.codegen.jit import Array, compiled, read
from fastdet_kernels.cpu.codegen.tracing import Int, loop, traced
from fastdet_kernels.cpu.codegen.vectors import WIDTH, Floats
from fastdet_kernels.cpu.detection import addresses
from fastdet_kernels.cpu.detection.addresses import memory_at
from fastdet_kernels.cpu.network.epilogue import exp

CELLS = 64
"""The most cells to copy at a time."""
_RANGE_OF_VECTOR_EXP = np.float32(80)


@traced(types.void)
def _vector_exp(memory: Any, count: Int) -> None:
    values = Floats(memory)
    for first in loop(0, count, WIDTH):
        values[first] = exp(values[first])


@compiled
def all_within(values: Array, limit: Any) -> bool:
    within = True
    for index in range(len(values)):
        within &= abs(values[index]) <= limit
    return within


@compiled
def exp_in_place(values: Array) -> None:
    """The memory after `values` must have room for a whole last vector."""
    if all_within(values, _RANGE_OF_VECTOR_EXP):
        _vector_exp(values, len(values))
    else:
        for index in range(len(values)):
            values[index] = np.exp(values[index])


@compiled
def copy_cells(
    out: Array, layout: Array, table: Array | None, image: int, y: int, x: int, cells: int
) -> None:
    """The channels of each cell in turn, as fp32, from `x` along one line of the grid."""
    x_step, step = layout[addresses.X_STEP], layout[addresses.CHANNEL_STEP]
    start = image * layout[addresses.IMAGE_STEP] + y * layout[addresses.Y_STEP] + x * x_step
    memory, channels = memory_at(layout[addresses.ADDRESS], start, table), len(out) // cells
    if step == 1:
        for cell in range(cells):
            for channel in range(channels):
                value = read(memory, table, cell * x_step + channel)
                out[np.uint64(cell * channels + channel)] = value
    else:
        for channel in range(channels):
            for cell in range(cells):
                value = read(memory, table, cell * x_step + channel * step)
                out[np.uint64(cell * channels + channel)] = value


@compiled
def read_cells(
    spare: Array, layout: Array, table: Array | None, image: int, y: int, x: int, cells: int
) -> Array:
    """What `copy_cells` would put in `spare`: the head's own memory, if that has the same form."""
    x_step = layout[addresses.X_STEP]
    if table is None and layout[addresses.CHANNEL_STEP] == 1 and x_step * cells == len(spare):
        start = image * layout[addresses.IMAGE_STEP] + y * layout[addresses.Y_STEP] + x * x_step
        return carray(memory_at(layout[addresses.ADDRESS], start, None), len(spare))  # type: ignore[no-any-return]
    copy_cells(spare, layout, table, image, y, x, cells)
    return spare
