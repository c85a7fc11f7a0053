"""What the detector asks of a model's network, whatever runs it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Forward(NamedTuple):
    """A network made ready for one device and precision."""

    run: Callable[[Tensor], list[Tensor]]
    """Takes [B, C, H, W] in the model's `InputFormat` and that precision. Returns the heads."""
    recordable: bool
    """Whether `run` can be part of a CUDA graph."""
    padded_channels: int | None = None
    """`run` also takes its input padded with zeros to this many channels, which saves it a copy."""
    uses_all_cores: bool = False
    """On a CPU, `run` shares a batch among the cores itself, so it is given the batch whole."""
    compiled: bool = False
    """On a CPU, `run` has no Python between its layers, so any number of calls can run at once."""
    run_for_conf: Callable[[Tensor, float], list[Tensor]] | None = None
    """As `run`, but it may leave out values that only detections scoring at most `conf` need."""


class Network(Protocol):
    """A network that is no `Graph`, and so brings its own way to run."""

    def prepare(self, device: torch.device, dtype: torch.dtype, triton: bool) -> Forward:
        """With `triton`, the network may use Triton kernels."""
        ...
