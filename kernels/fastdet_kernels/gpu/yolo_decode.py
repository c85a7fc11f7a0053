"""Raw heads [B, A * fields, H, W] to dense rows [B, N, 5 + C] in fp32, in one launch.

Each value goes straight into its place in the output, where PyTorch would permute, activate and
concatenate in separate passes. Channels-last heads already hold their values in the output's
order, so `_flat_kernel` streams through them. `_tiled_kernel` serves every other layout and kind.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdet_kernels.activations import SOFTMAX
from fastdet_kernels.gpu.launch import block_size
from fastdet_kernels.gpu.levels import (
    blocks_per_image,
    evenly_spaced,
    find_block,
    load_field,
    pick,
    row_pointers,
    rows_before_each,
    whole_blocks_per_anchor,
)
from fastdet_kernels.gpu.plans import Launch, LaunchPlan, Layout, planner
from fastdet_kernels.gpu.probabilities import load_classes, probability, softmax_terms
from fastdet_kernels.gpu.yolo_math import (
    decode_axis,
    decode_boxes,
    describe_heads,
    place_rows,
    squash,
)
from fastdet_kernels.yolo_spec import YoloSpec

_ROWS = tl.constexpr(128)
_VALUES = tl.constexpr(2048)
_SECTOR = tl.constexpr(16)  # Values of fp16 in the unit in which memory is fetched.
_SIZES = ["blocks", "num_rows", "fields"]


@triton.jit(do_not_specialize=_SIZES)
def _flat_kernel(
    inputs: tl.tuple,
    out: tl.tensor,
    num_rows: tl.tensor,
    heads: tl.tuple,
    input_size: tl.tuple,
    blocks: tl.tensor,
    fields: tl.tensor,
    PADDED: tl.constexpr,
) -> None:
    """A program activates _ROWS rows as one run of values, then goes back for their first five.

    PADDED heads have unused channels after each cell's own.
    """
    image = (tl.program_id(0) // blocks).to(tl.int64)
    head, rows_before, first_row = find_block(heads.row_counts, tl.program_id(0) % blocks, _ROWS)
    anchors, cell_stride = pick(heads.anchor_counts, head), pick(heads.strides.cell, head)
    last_row = tl.minimum(first_row + _ROWS, pick(heads.row_counts, head)) - 1
    out += (image * num_rows + rows_before) * fields

    # Indices count from the first row's cell, in the input.
    first_cell, channels = first_row // anchors, anchors * fields
    start = first_row % anchors * fields
    end = (last_row // anchors - first_cell) * cell_stride + (last_row % anchors + 1) * fields
    offset = image * pick(heads.strides.image, head) + first_cell.to(tl.int64) * cell_stride
    in_ptr, out_ptr = pick(inputs, head) + offset, out + first_cell.to(tl.int64) * channels
    for first in range(start - ((offset + start) % _SECTOR).to(tl.int32), end, _VALUES):
        index = first + tl.arange(0, _VALUES)
        live, place = (index >= start) & (index < end), index
        if PADDED:
            cell = index // cell_stride
            live = live & (index - cell * cell_stride < channels)
            place = index - cell * (cell_stride - channels)
        value = probability(load_field(in_ptr, index, live), 0.0, 1.0, heads.ACTIVATION)
        tl.store(out_ptr + place, value, mask=live)

    row, field = first_row + tl.arange(0, _ROWS)[:, None], tl.arange(0, 8)[None, :]
    wanted, is_y = (row <= last_row) & (field < 5), field % 2 == 1
    row_ptrs = row_pointers(inputs, heads.strides, head, image, row, anchors, fields)[0]
    raw = load_field(row_ptrs, field, wanted)
    across, down, anchor_width, anchor_height = place_rows(heads, head, row)
    centre, size = decode_axis(
        raw, raw, tl.where(is_y, down, across),
        tl.where(is_y, pick(heads.heights, head), pick(heads.widths, head)),
        tl.where(is_y, anchor_height, anchor_width), pick(heads.scales, head), 0.0, heads.ACTIVATED,
    )  # fmt: skip
    box = tl.where(field < 2, centre, size) * tl.where(is_y, input_size[0], input_size[1])
    tl.debug_barrier()  # Other warps stored the values that this replaces.
    result = tl.where(field < 4, box, squash(raw, heads.ACTIVATED))
    tl.store(out + row.to(tl.int64) * fields + field, result, mask=wanted)


@triton.jit(do_not_specialize=_SIZES)
def _tiled_kernel(
    inputs: tl.tuple,
    out: tl.tensor,
    num_rows: tl.tensor,
    heads: tl.tuple,
    input_size: tl.tuple,
    blocks: tl.tensor,
    fields: tl.tensor,
    padded_counts: tl.tuple,
    first_rows: tl.tuple,
    CLASSES: tl.constexpr,
) -> None:
    """A program owns one anchor of _ROWS cells, and transposes them CLASSES channels at a time."""
    image = (tl.program_id(0) // blocks).to(tl.int64)
    head, _, first = find_block(padded_counts, tl.program_id(0) % blocks, _ROWS)
    anchors, num_classes = pick(heads.anchor_counts, head), fields - heads.BOX_FIELDS - 1
    # Anchors vary fastest, so programs that share cache lines run together.
    anchor, cell = first // _ROWS % anchors, first // _ROWS // anchors * _ROWS + tl.arange(0, _ROWS)
    row = cell * anchors + anchor
    live = row < pick(heads.row_counts, head)
    anchor_ptr, stride = row_pointers(inputs, heads.strides, head, image, anchor, anchors, fields)
    row_ptrs = anchor_ptr + cell.to(tl.int64) * pick(heads.strides.cell, head)
    out_ptrs = (out + (image * num_rows + pick(first_rows, head) + row) * (5 + num_classes))[
        :, None
    ]

    box, certainty, _finite = decode_boxes(heads, head, row, row_ptrs, stride, live)
    field = tl.arange(0, 8)[None, :]
    start = squash(load_field(row_ptrs, heads.BOX_FIELDS * stride, live), heads.ACTIVATED)[:, None]
    for side in tl.static_range(4):
        start = tl.where(field == side, (box[side] * input_size[1 - side % 2])[:, None], start)
    tl.store(out_ptrs + field, start, mask=live[:, None] & (field < 5))

    class_ptrs = row_ptrs + (heads.BOX_FIELDS + 1) * stride
    peak, total = softmax_terms(class_ptrs, stride, live, num_classes, heads.ACTIVATION, CLASSES)
    for first_class in range(0, num_classes, CLASSES):
        class_id, raw, present = load_classes(
            class_ptrs, stride, live, first_class, num_classes, CLASSES
        )
        value = probability(raw, peak[:, None], total[:, None], heads.ACTIVATION)
        tl.store(out_ptrs + 5 + class_id, value * certainty[:, None], mask=present)


@planner
def _plan(
    layouts: tuple[Layout, ...], spec: YoloSpec, input_size: tuple[int, int], device: torch.device
) -> tuple[LaunchPlan, tuple[int, int, int]]:
    """The plan, and the shape of its output."""
    heads, batch = describe_heads(layouts, spec, input_size), layouts[0][0][0]
    fixed = heads, tuple(map(float, input_size))
    gaps = {step - shape[1] for step, (shape, *_) in zip(heads.strides.cell, layouts, strict=True)}
    elementwise = spec.format.activation < SOFTMAX and not spec.format.gaussian
    in_order = set(heads.strides.channel) == {1} and gaps <= set(range(_SECTOR.value))
    if elementwise and in_order and not any(heads.shifts):
        blocks = blocks_per_image(heads.row_counts, _ROWS.value)
        launch = Launch(_flat_kernel, (batch * blocks,), *fixed, blocks, spec.fields, gaps != {0})
    else:
        padded_counts = whole_blocks_per_anchor(heads.row_counts, heads.anchor_counts, _ROWS.value)
        blocks = blocks_per_image(padded_counts, _ROWS.value)
        launch = Launch(
            _tiled_kernel, (batch * blocks,), *fixed, blocks, spec.fields, padded_counts,
            rows_before_each(heads.row_counts), block_size(spec.num_classes, 32),
            # Read along the channels, each thread holds the box values of many rows.
            registers=255 if 1 in heads.strides.channel else 128,
        )  # fmt: skip
    return LaunchPlan(device, [launch]), (batch, sum(heads.row_counts), 5 + spec.num_classes)


def yolo_decode(heads: Sequence[Tensor], spec: YoloSpec, input_size: tuple[int, int]) -> Tensor:
    heads, layouts = evenly_spaced(heads)
    plan, shape = _plan(layouts, spec, input_size, heads[0].device)
    out = torch.empty(*shape, dtype=torch.float32, device=plan.device)
    plan.run(heads, out, None, shape[1])
    return out
