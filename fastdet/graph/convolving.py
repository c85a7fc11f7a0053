"""PyTorch's convolution, with cuDNN's settings chosen for one call and not for the process."""

from contextvars import ContextVar

import torch
from torch import Tensor
from torch.backends import cudnn

AUTOTUNING = ContextVar("AUTOTUNING", default=False)
"""Whether cuDNN times its algorithms for each new shape, in this thread."""


def convolve(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    stride: tuple[int, int],
    padding: tuple[int, int],
    dilation: int,
    groups: int,
) -> Tensor:
    """`conv2d`, but its fp32 is fp32 on every device, and it follows `AUTOTUNING`."""
    if x.is_cpu and x.dtype is torch.float16:  # PyTorch's own fp16 is far slower on a CPU.
        x, kernel, bias = x.float(), kernel.float(), None if bias is None else bias.float()
        return torch.conv2d(x, kernel, bias, stride, padding, dilation, groups).half()
    if not x.is_cuda:
        return torch.conv2d(x, kernel, bias, stride, padding, dilation, groups)
    repeatable = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    return torch._convolution(
        x, kernel, bias, stride, padding, (dilation,) * 2, False, (0, 0), groups,
        benchmark=cudnn.benchmark or (AUTOTUNING.get() and not repeatable),
        deterministic=repeatable,
        cudnn_enabled=cudnn.enabled,
        allow_tf32=x.dtype is not torch.float32,
    )  # fmt: skip
