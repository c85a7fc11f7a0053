"""All that follows a convolution, in one pass: bias, activation, shortcut, pool, norm and join.

PyTorch reads and writes the activations once for each of those, and its pooling also writes int64
indices. Here a program reads a block of the channels-last values once, and writes the result in
place, into a join's buffer, or both.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdet_kernels.gpu.launch import ceil_div, dispatch, launch_options, on_device

ACTIVATIONS = ("linear", "leaky", "relu", "logistic", "swish", "mish")
LARGEST_WINDOW = 13
_VECTORS = tl.constexpr(256)  # One for each thread, so that neighbours read neighbours.
_LENGTHS = ["count", "channels", "slot_step", "out_first", "out_step"]
_LINEAR, _LEAKY, _RELU, _LOGISTIC, _SWISH, _MISH = map(tl.constexpr, range(len(ACTIVATIONS)))


class Targets(NamedTuple):
    """Where a pass writes. Both are channels last, and at least one is given."""

    out: Tensor | None
    """Dense. With a slot, it may hold only some of the channels."""
    slot: Tensor | None = None
    """A slice of a join's channels."""
    out_first: int = 0
    """The first channel that `out` holds."""


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Each keeps a NaN, which is how an overflow reaches the heads."""
    if ACTIVATION == _LEAKY:
        x = tl.where(x < 0, x * 0.1, x)
    elif ACTIVATION == _RELU:
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == _LOGISTIC:
        x = tl.sigmoid(x) + (x - x)  # Infinity would pass for 0 or 1.
    elif ACTIVATION == _SWISH:
        x = x * tl.sigmoid(x)
    elif ACTIVATION == _MISH:
        # tanh(softplus(x)) with one exponential. It is 1 in fp32 long before the limit.
        grown = tl.exp(tl.minimum(x, 20.0))
        squared = grown * (grown + 2)
        x = x * (squared / (squared + 2))
    return x


@triton.jit
def _finish(raw: tl.tensor, bias: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    return _activate(raw.to(tl.float32) + bias, ACTIVATION)


@triton.jit
def _own_vectors(
    bias_ptr: tl.tensor, count: tl.tensor, channels: tl.tensor, VECTOR: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's vectors of the output, which of them exist, their lanes, and their bias.

    Lengths are in vectors of channels, so that loads are wide and there is one division for each.
    """
    vector = tl.program_id(0) * _VECTORS + tl.arange(0, _VECTORS)[:, None]
    lane, bias = tl.arange(0, VECTOR)[None, :], tl.zeros((1, 1), tl.float32)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + vector % channels * VECTOR + lane).to(tl.float32)
    return vector, vector < count, lane, bias


@triton.jit
def _store(
    out_ptr: tl.tensor,
    slot_ptr: tl.tensor,
    x: tl.tensor,
    vector: tl.tensor,
    live: tl.tensor,
    channels: tl.tensor,
    slot_step: tl.tensor,
    out_first: tl.tensor,
    out_step: tl.tensor,
) -> None:
    VECTOR: tl.constexpr = x.shape[1]
    lane = tl.arange(0, VECTOR)[None, :]
    if slot_ptr is None:
        tl.store(out_ptr + vector.to(tl.int64) * VECTOR + lane, x, mask=live)
    else:
        cell, channel = (vector // channels).to(tl.int64), vector % channels
        tl.store(slot_ptr + (cell * slot_step + channel) * VECTOR + lane, x, mask=live)
        if out_ptr is not None:
            own = channel - out_first
            held = live & (own >= 0) & (own < out_step)
            tl.store(out_ptr + (cell * out_step + own) * VECTOR + lane, x, mask=held)


@triton.jit(do_not_specialize=_LENGTHS)
def _epilogue_kernel(
    values_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    slot_ptr: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    slot_step: tl.tensor,
    out_first: tl.tensor,
    out_step: tl.tensor,
    ACTIVATION: tl.constexpr,
    VECTOR: tl.constexpr,
    residual_ptr: tl.tensor,
    scale: tl.tensor,
) -> None:
    vector, live, lane, bias = _own_vectors(bias_ptr, count, channels, VECTOR)
    offset = vector.to(tl.int64) * VECTOR + lane
    raw = tl.load(values_ptr + offset, mask=live, other=0.0)
    x = _finish(raw.to(tl.float32) * scale, bias, ACTIVATION)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + offset, mask=live, other=0.0).to(tl.float32)
    _store(out_ptr, slot_ptr, x, vector, live, channels, slot_step, out_first, out_step)


@triton.jit(do_not_specialize=[*_LENGTHS, "height", "width", "out_height", "out_width"])
def _pool_kernel(
    values_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    slot_ptr: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    slot_step: tl.tensor,
    out_first: tl.tensor,
    out_step: tl.tensor,
    ACTIVATION: tl.constexpr,
    VECTOR: tl.constexpr,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    stride: tl.tuple,
    before: tl.tuple,
    SIZE: tl.constexpr,
) -> None:
    vector, live, lane, bias = _own_vectors(bias_ptr, count, channels, VECTOR)
    cell, channel = vector // channels, vector % channels
    image, top = (
        cell // out_width // out_height,
        cell // out_width % out_height * stride[0] - before[0],
    )
    left = cell % out_width * stride[1] - before[1]
    best = tl.full((_VECTORS, VECTOR), float("-inf"), tl.float32)
    for down in range(SIZE):
        y = top + down
        line = (image.to(tl.int64) * height + y) * width
        for across in tl.static_range(SIZE):
            x = left + across
            inside = live & (y >= 0) & (y < height) & (x >= 0) & (x < width)
            offset = ((line + x) * channels + channel) * VECTOR + lane
            value = _finish(tl.load(values_ptr + offset, mask=inside, other=0.0), bias, ACTIVATION)
            # The second test keeps a NaN.
            best = tl.where(inside & ((value > best) | (value != value)), value, best)
    _store(out_ptr, slot_ptr, best, vector, live, channels, slot_step, out_first, out_step)


@triton.jit(do_not_specialize=["cells"])
def _normalise_kernel(
    values_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cells: tl.tensor,
    channels: tl.tensor,
    epsilon: tl.tensor,
    ACTIVATION: tl.constexpr,
    CELLS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    cell = tl.program_id(0) * CELLS + tl.arange(0, CELLS)[:, None]
    channel = tl.arange(0, CHANNELS)[None, :]
    offset, used = cell.to(tl.int64) * channels + channel, channel < channels
    live = (cell < cells) & used
    bias = tl.load(bias_ptr + channel, mask=used, other=0.0).to(tl.float32)
    x = _finish(tl.load(values_ptr + offset, mask=live, other=0.0), bias, ACTIVATION)
    tl.store(values_ptr + offset, x, mask=live)
    squares = tl.sum(tl.where(used, x * x, 0.0), 1)[:, None]
    length = tl.sqrt(squares)
    scale = tl.load(scale_ptr + channel, mask=used, other=0.0)
    tl.store(out_ptr + offset, x * (1.0 / (length + epsilon)) * scale, mask=live)


def _whole(targets: Targets) -> Tensor:
    """The target that has all of the channels."""
    return next(x for x in (targets.slot, targets.out) if x is not None)


def _launch(
    kernel: Any,
    values: Tensor,
    bias: Tensor | None,
    activation: str,
    targets: Targets,
    *more: Any,
) -> None:
    out, slot, out_first = targets
    channels, slot_step = values.shape[1], 0 if slot is None else slot.stride(3)
    lengths = channels, slot_step, out_first, 0 if out is None else out.shape[1]
    vector = 1 if any(x % 8 for x in lengths) else 8
    count = _whole(targets).numel() // vector
    if count > 2**31 - _VECTORS.value:
        raise torch.OutOfMemoryError("too many activations for one launch")
    with on_device(values.device):
        dispatch(
            kernel, (ceil_div(count, _VECTORS.value),),
            values, bias, out, slot, count, *(x // vector for x in lengths),
            ACTIVATIONS.index(activation), vector, *more, **launch_options(),
        )  # fmt: skip


def epilogue(
    values: Tensor,
    bias: Tensor | None,
    activation: str,
    residual: Tensor | None,
    targets: Targets,
    scale: float = 1.0,
) -> None:
    """Write activation(values * scale + bias) + residual to the targets.

    `values` and `residual` are dense and channels last. `targets.out` may be `values`.
    """
    _launch(_epilogue_kernel, values, bias, activation, targets, residual, float(scale))


def pooled_epilogue(
    values: Tensor,
    bias: Tensor | None,
    activation: str,
    size: int,
    stride: tuple[int, int],
    before: tuple[int, int],
    targets: Targets,
) -> None:
    """As `epilogue`, but write each window's maximum. The first starts `before` cells outside."""
    sizes = *values.shape[2:], *_whole(targets).shape[2:]
    _launch(_pool_kernel, values, bias, activation, targets, *sizes, stride, before, size)


def normalising_epilogue(
    values: Tensor, bias: Tensor, activation: str, scale: Tensor, epsilon: float, out: Tensor
) -> None:
    """Activate `values` in place, and write them to `out` with each cell's length made `scale`."""
    channels = values.shape[1]
    lanes, cells = triton.next_power_of_2(channels), values.numel() // channels
    block = max(1, 4096 // lanes)
    with on_device(values.device):
        dispatch(
            _normalise_kernel, (ceil_div(cells, block),),
            values, bias, scale, out, cells, channels, epsilon,
            ACTIVATIONS.index(activation), block, lanes, **launch_options(),
        )  # fmt: skip
