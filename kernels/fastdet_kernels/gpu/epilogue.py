"""All that follows a convolution, in one pass: bias, activation, shortcut, pool, norm and route.

PyTorch reads and writes the activations once for each of those, and its pooling also writes int64
indices. Here a program reads a block of the channels-last values once, and writes the result in
place, into a route's buffer, or both.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdet_kernels.gpu.launch import ceil_div, dispatch, launch_options, on_device

ACTIVATIONS = ("linear", "leaky", "relu", "logistic", "swish", "mish")
LARGEST_WINDOW = 13
_VECTORS = tl.constexpr(256)  # One for each thread, so that neighbours read neighbours.
_LENGTHS = ["count", "channels", "slot_step"]
_LINEAR, _LEAKY, _RELU, _LOGISTIC, _SWISH, _MISH = map(tl.constexpr, range(len(ACTIVATIONS)))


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
) -> None:
    VECTOR: tl.constexpr = x.shape[1]
    lane = tl.arange(0, VECTOR)[None, :]
    if out_ptr is not None:
        tl.store(out_ptr + vector.to(tl.int64) * VECTOR + lane, x, mask=live)
    if slot_ptr is not None:
        place = (vector // channels).to(tl.int64) * slot_step + vector % channels
        tl.store(slot_ptr + place * VECTOR + lane, x, mask=live)


@triton.jit(do_not_specialize=_LENGTHS)
def _epilogue_kernel(
    values_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    slot_ptr: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    slot_step: tl.tensor,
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
    _store(out_ptr, slot_ptr, x, vector, live, channels, slot_step)


@triton.jit(do_not_specialize=[*_LENGTHS, "height", "width", "out_height", "out_width"])
def _pool_kernel(
    values_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    slot_ptr: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    slot_step: tl.tensor,
    ACTIVATION: tl.constexpr,
    VECTOR: tl.constexpr,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    stride: tl.tuple,
    before: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    vector, live, lane, bias = _own_vectors(bias_ptr, count, channels, VECTOR)
    cell, channel = vector // channels, vector % channels
    image, top = (
        cell // out_width // out_height,
        cell // out_width % out_height * stride[0] - before,
    )
    left = cell % out_width * stride[1] - before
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
    _store(out_ptr, slot_ptr, best, vector, live, channels, slot_step)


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


def _launch(
    kernel: Any,
    values: Tensor,
    bias: Tensor | None,
    activation: str,
    targets: tuple[Tensor | None, Tensor | None],
    *more: Any,
) -> None:
    out, slot = targets
    channels, slot_step = values.shape[1], 0 if slot is None else slot.stride(3)
    vector = 8 if channels % 8 == 0 and slot_step % 8 == 0 else 1
    count = next(x for x in targets if x is not None).numel() // vector
    if count > 2**31 - _VECTORS.value:
        raise torch.OutOfMemoryError("too many activations for one launch")
    with on_device(values.device):
        dispatch(
            kernel, (ceil_div(count, _VECTORS.value),),
            values, bias, out, slot, count, channels // vector, slot_step // vector,
            ACTIVATIONS.index(activation), vector, *more, **launch_options(),
        )  # fmt: skip


def epilogue(
    values: Tensor,
    bias: Tensor | None,
    activation: str,
    residual: Tensor | None,
    out: Tensor | None,
    slot: Tensor | None,
    scale: float = 1.0,
) -> None:
    """Write activation(values * scale + bias) + residual to `out`, to `slot`, or to both.

    All are dense and channels last, but `slot` is a slice of channels. `out` may be `values`.
    """
    _launch(_epilogue_kernel, values, bias, activation, (out, slot), residual, float(scale))


def pooled_epilogue(
    values: Tensor,
    bias: Tensor | None,
    activation: str,
    size: int,
    stride: tuple[int, int],
    before: int,
    out: Tensor | None,
    slot: Tensor | None,
) -> None:
    """As `epilogue`, but write each window's maximum. The first starts `before` cells outside."""
    sizes = *values.shape[2:], *next(x for x in (out, slot) if x is not None).shape[2:]
    _launch(_pool_kernel, values, bias, activation, (out, slot), *sizes, stride, before, size)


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
