"""Raw class values to probabilities, for a block of rows, in fp32."""

import triton
import triton.language as tl

from fastdet_kernels import activations

_SIGMOID = tl.constexpr(activations.SIGMOID)
_SOFTMAX = tl.constexpr(activations.SOFTMAX)
_WITH_BACKGROUND = tl.constexpr(activations.SOFTMAX_WITH_BACKGROUND)
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def is_finite(value: tl.tensor) -> tl.tensor:
    return tl.abs(value) < float("inf")


@triton.jit
def load_classes(
    row_ptrs: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    num_classes: tl.tensor,
    CLASSES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Class ids [1, CLASSES], raw values [rows, CLASSES], and which of those exist."""
    class_id = first + tl.arange(0, CLASSES)[None, :]
    present = live[:, None] & (class_id < num_classes)
    raw = tl.load(row_ptrs[:, None] + class_id.to(tl.int64) * stride, mask=present, other=0.0)
    return class_id, raw.to(tl.float32), present


@triton.jit
def highest_class(
    row_ptrs: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    num_classes: tl.tensor,
    CLASSES: tl.constexpr,
) -> tl.tensor:
    """Each live row's highest raw value, or +inf if one of its values is not finite."""
    highest = tl.full((live.shape[0], CLASSES), LOWEST, tl.float32)
    for first in range(0, num_classes, CLASSES):
        _, raw, present = load_classes(row_ptrs, stride, live, first, num_classes, CLASSES)
        raw = tl.where(is_finite(raw), raw, float("inf"))
        highest = tl.where(present, tl.maximum(highest, raw), highest)
    return tl.max(highest, 1)


@triton.jit
def softmax_step(
    raw: tl.tensor, present: tl.tensor, peak: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's largest value and its sum of exponentials, after one more block of classes."""
    new_peak = tl.maximum(peak, tl.max(tl.where(present & is_finite(raw), raw, LOWEST), 1))
    terms = tl.where(present, tl.exp(raw - new_peak[:, None]), 0.0)
    return new_peak, total * tl.exp(peak - new_peak) + tl.sum(terms, 1)


@triton.jit
def softmax_terms(
    row_ptrs: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    num_classes: tl.tensor,
    ACTIVATION: tl.constexpr,
    CLASSES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's largest value and its sum of exponentials. Other activations read nothing."""
    peak = tl.full(live.shape, LOWEST, tl.float32)
    total = tl.zeros(live.shape, tl.float32)
    if ACTIVATION == _WITH_BACKGROUND:
        peak = tl.load(row_ptrs - stride, mask=live, other=0.0).to(tl.float32)
        total += 1.0
    if ACTIVATION >= _SOFTMAX:
        for first in range(0, num_classes, CLASSES):
            _, raw, present = load_classes(row_ptrs, stride, live, first, num_classes, CLASSES)
            peak, total = softmax_step(raw, present, peak, total)
    return peak, total


@triton.jit
def probability(
    raw: tl.tensor, peak: tl.tensor, total: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    if ACTIVATION == _SIGMOID:
        raw = tl.sigmoid(raw)
    elif ACTIVATION >= _SOFTMAX:
        raw = tl.exp(raw - peak) / total
    return raw
