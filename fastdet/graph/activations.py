"""Activations by their names in Darknet, with its constants. Each may overwrite its argument."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


def _leaky(slope: float) -> Callable[[Tensor], Tensor]:
    return lambda x: functional.leaky_relu_(x, slope)


def _bounded(activation: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """In fp16 it turns infinity into NaN, where it would hide an earlier layer's overflow."""
    return lambda x: (x - x).add_(activation(x)) if x.dtype is torch.float16 else activation(x)


def _leaky_clamp(x: Tensor, low: float, high: float, slope: float, outer_slope: float) -> Tensor:
    inside = x.clamp(low, high)
    return inside * slope + (x - inside) * outer_slope


def _stair(x: Tensor) -> Tensor:
    return (x / 2).floor() + (x.floor() % 2) * (x - x.floor())


def _share_of_channels(x: Tensor) -> Tensor:
    return x / (x.sum(1, keepdim=True) + 0.0001)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "leaky": _leaky(0.1),
    "mish": lambda x: functional.mish(x, inplace=True),
    "swish": lambda x: functional.silu(x, inplace=True),
    "logistic": _bounded(torch.sigmoid_),
    "relu": torch.relu_,
    "relu6": _bounded(lambda x: x.clamp_(0, 6)),
    "revleaky": _leaky(0.1),
    "relie": _leaky(0.01),
    "elu": functional.elu_,
    "selu": lambda x: functional.elu_(x, 1.6732).mul_(1.0507),
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "tanh": _bounded(torch.tanh_),
    "hardtan": _bounded(lambda x: x.clamp_(-1, 1)),
    "hard_mish": lambda x: x * (x / 2 + 1).clamp_(0, 1),
    "loggy": _bounded(lambda x: x.sigmoid_().mul_(2).sub_(1)),
    "ramp": lambda x: x.relu().add_(x, alpha=0.1),
    "lhtan": lambda x: _leaky_clamp(x, 0, 1, 1, 0.001),
    "plse": lambda x: _leaky_clamp(x, -4, 4, 0.125, 0.01) + 0.5,
    "stair": _stair,
    "normalize_channels": lambda x: _share_of_channels(x.relu_()),
    "normalize_channels_softmax": lambda x: _share_of_channels(x.exp_()),
    "normalize_channels_softmax_maxval": lambda x: _share_of_channels(
        (x - x.amax(1, keepdim=True)).exp_()
    ),
}
