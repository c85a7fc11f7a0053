"""The kinds of layer. A node holds its geometry and weights, and computes itself in plain PyTorch.

That `run` is the reference for every backend, and serves where a backend has no kernel. It never
changes its inputs, which other nodes may still need.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from fastdet.graph.activations import ACTIVATIONS
from fastdet.graph.convolving import convolve


class Shape(NamedTuple):
    """The size of one image's values."""

    channels: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.channels}x{self.height}x{self.width}"


class ShapeError(Exception):
    """A node's inputs do not fit it. The caller adds which layer of the file that is."""


class Window(NamedTuple):
    """The square of cells that a convolution or a pool slides over its input."""

    size: int = 1
    stride: tuple[int, int] = 1, 1
    padding: tuple[int, int, int, int] = 0, 0, 0, 0
    """The cells added at the top, left, bottom and right."""
    dilation: int = 1

    def slide(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of windows in an input of this size."""
        (top, left, bottom, right), reach = self.padding, self.dilation * (self.size - 1) + 1
        rows = (top + height + bottom - reach) // self.stride[0] + 1
        return rows, (left + width + right - reach) // self.stride[1] + 1

    def padded(self, x: Tensor, value: float = 0) -> Tensor:
        top, left, bottom, right = self.padding
        return functional.pad(x, (left, right, top, bottom), value=value)


class Node(ABC):
    def shape(self, *inputs: Shape) -> Shape:
        """The output's shape. Raises a ShapeError if the inputs do not fit."""
        return inputs[0]

    @abstractmethod
    def run(self, *inputs: Tensor) -> Tensor: ...

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        """The node for inputs on `device`, in `dtype`."""
        return self


@dataclass(frozen=True, eq=False)
class Convolution(Node):
    """activation(convolution(x) + bias), plus a second input if there is one."""

    kernel: Tensor
    """[filters, channels of a group, size, size]"""
    bias: Tensor
    window: Window
    groups: int = 1
    activation: str = "linear"

    @property
    def is_depthwise(self) -> bool:
        return self.groups == len(self.bias) > 1 and self.kernel.shape[1] == 1

    def shape(self, *inputs: Shape) -> Shape:
        if inputs[0].channels != (channels := self.kernel.shape[1] * self.groups):
            raise ShapeError(f"expected {channels} channels")
        return Shape(len(self.bias), *self.window.slide(*inputs[0][1:]))

    def products(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """The bare convolution."""
        _, stride, padding, dilation = self.window
        if padding[:2] != padding[2:]:  # PyTorch pads opposite sides alike.
            x, padding = self.window.padded(x), (0, 0, 0, 0)
        return convolve(x, self.kernel, bias, stride, padding[:2], dilation, self.groups)

    def finish(self, sums: Tensor, *shortcut: Tensor) -> Tensor:
        """All that follows the bias. It may overwrite `sums`."""
        return sum(shortcut, ACTIVATIONS[self.activation](sums))

    def run(self, *inputs: Tensor) -> Tensor:
        return self.finish(self.products(inputs[0], self.bias), *inputs[1:])

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        kernel = self.kernel.to(device, dtype).contiguous(memory_format=torch.channels_last)
        return replace(self, kernel=kernel, bias=self.bias.to(device, dtype))


@dataclass(frozen=True, eq=False)
class Rescale(Node):
    """Multiplies by `scale`, and adds each channel's offset, in fp32."""

    scale: float
    offsets: Tensor

    def run(self, *inputs: Tensor) -> Tensor:
        result = torch.add(self.offsets.view(1, -1, 1, 1), inputs[0], alpha=self.scale)
        return result.to(inputs[0].dtype).contiguous(memory_format=torch.channels_last)

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        return replace(self, offsets=self.offsets.to(device))


@dataclass(frozen=True, eq=False)
class Normalise(Node):
    """Divides each cell's channels by their length, and multiplies each channel by its scale."""

    scales: Tensor
    epsilon: float = 1e-10

    def run(self, *inputs: Tensor) -> Tensor:
        # These activations reach the thousands, so their squares overflow fp16.
        length = torch.linalg.vector_norm(inputs[0], dim=1, keepdim=True, dtype=torch.float32)
        unit = torch.div(inputs[0], length + self.epsilon)
        return unit.mul_(self.scales.view(1, -1, 1, 1)).to(inputs[0].dtype)

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        return replace(self, scales=self.scales.to(device))


@dataclass(frozen=True)
class Pool(Node):
    """The maximum or the mean of the cells that a window covers, not counting padding."""

    window: Window
    average: bool = False

    def shape(self, *inputs: Shape) -> Shape:
        return Shape(inputs[0].channels, *self.window.slide(*inputs[0][1:]))

    def run(self, *inputs: Tensor) -> Tensor:
        x, window = inputs[0], self.window
        size, stride, (top, left, _, _), _ = window
        if self.average:
            total, covered = (
                functional.avg_pool2d(window.padded(values), size, stride)
                for values in (x, torch.ones_like(x[:1, :1]))
            )
            return total / covered
        # PyTorch pads both sides alike, and can round up. Where either suffices, it saves a copy.
        for round_up in False, True:
            after = top + round_up * (stride[0] - 1), left + round_up * (stride[1] - 1)
            theirs = Window(size, stride, (top, left, *after)).slide(*x.shape[2:])
            if max(top, left) <= size // 2 and theirs == window.slide(*x.shape[2:]):
                return torch.max_pool2d(x, size, stride, (top, left), 1, round_up)
        return torch.max_pool2d(window.padded(x, -math.inf), size, stride)


@dataclass(frozen=True)
class GlobalAverage(Node):
    def shape(self, *inputs: Shape) -> Shape:
        return Shape(inputs[0].channels, 1, 1)

    def run(self, *inputs: Tensor) -> Tensor:
        return inputs[0].mean((2, 3), keepdim=True)


@dataclass(frozen=True)
class Upsample(Node):
    """Repeats each cell `times` down and across, multiplied by `scale`."""

    times: int
    scale: float = 1

    def shape(self, *inputs: Shape) -> Shape:
        channels, height, width = inputs[0]
        return Shape(channels, height * self.times, width * self.times)

    def run(self, *inputs: Tensor) -> Tensor:
        x = inputs[0] if self.scale == 1 else inputs[0] * self.scale
        return functional.interpolate(x, scale_factor=self.times)


@dataclass(frozen=True)
class Slice(Node):
    """The channels from `start` up to `stop`."""

    start: int
    stop: int

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]._replace(channels=self.stop - self.start)

    def run(self, *inputs: Tensor) -> Tensor:
        return inputs[0][:, self.start : self.stop]


@dataclass(frozen=True)
class Join(Node):
    """The channels of all the inputs, one input after another."""

    def shape(self, *inputs: Shape) -> Shape:
        _check_same_size(inputs)
        return inputs[0]._replace(channels=sum(x.channels for x in inputs))

    def run(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, 1)


@dataclass(frozen=True)
class Add(Node):
    """Adds any other inputs to the first, over the leading channels that both have, and activates.

    With one input, it is a bare activation.
    """

    activation: str = "linear"

    def shape(self, *inputs: Shape) -> Shape:
        _check_same_size(inputs)
        return inputs[0]

    def run(self, *inputs: Tensor) -> Tensor:
        total = inputs[0] if inputs[1:] else inputs[0].clone()
        for other in inputs[1:]:
            if other.shape == total.shape:
                total = total + other
            else:
                common = min(other.shape[1], total.shape[1])
                total = total.clone()
                total[:, :common] += other[:, :common]
        return ACTIVATIONS[self.activation](total)


@dataclass(frozen=True)
class Multiply(Node):
    """Scales its second input by the first, which has length 1 along the `broadcast` axes."""

    broadcast: tuple[str, ...] = ()
    activation: str = "linear"

    def shape(self, *inputs: Shape) -> Shape:
        expected = inputs[1]._replace(**dict.fromkeys(self.broadcast, 1))
        if inputs[0] != expected:
            raise ShapeError(f"expected the previous layer to give {expected}")
        return inputs[1]

    def run(self, *inputs: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](inputs[1] * inputs[0])


@dataclass(frozen=True)
class Reorg(Node):
    """Moves cells into channels. YOLOv2's form is `scrambled`: it moves them across cells too."""

    stride: int
    scrambled: bool = False

    def shape(self, *inputs: Shape) -> Shape:
        (channels, height, width), step = inputs[0], self.stride
        if height % step or width % step:
            raise ShapeError(f"expected a height and width that divide by {step}")
        if self.scrambled and channels % step**2:
            raise ShapeError(f"expected channels that divide by {step**2}")
        return Shape(channels * step**2, height // step, width // step)

    def run(self, *inputs: Tensor) -> Tensor:
        (batch, channels, height, width), step = inputs[0].shape, self.stride
        if self.scrambled:
            blocks = channels // step**2, height, step, width, step
        else:
            blocks = channels, height // step, step, width // step, step
        moved = inputs[0].reshape(batch, *blocks).permute(0, 3, 5, 1, 2, 4)
        return moved.reshape(batch, channels * step**2, height // step, width // step)


@dataclass(frozen=True)
class Attention(Node):
    """Scaled dot-product attention among all the cells of an image.

    The input's channels are `groups` runs of a query, a key and a value. Each group attends apart.
    """

    groups: int
    key_channels: int
    areas: int = 1
    """The cells are cut, in reading order, into so many equal runs that attend apart."""

    def shape(self, *inputs: Shape) -> Shape:
        keys_and_queries = 2 * self.groups * self.key_channels
        return inputs[0]._replace(channels=inputs[0].channels - keys_and_queries)

    def run(self, *inputs: Tensor) -> Tensor:
        (batch, channels, height, width), keys = inputs[0].shape, self.key_channels
        cells = (
            inputs[0]
            .permute(0, 2, 3, 1)
            .reshape(batch * self.areas, -1, self.groups, channels // self.groups)
        )
        parts = cells.transpose(1, 2).split([keys, keys, cells.shape[3] - 2 * keys], 3)
        mixed = functional.scaled_dot_product_attention(*(x.contiguous() for x in parts))
        return mixed.transpose(1, 2).reshape(batch, height, width, -1).permute(0, 3, 1, 2)


def _check_same_size(inputs: tuple[Shape, ...]) -> None:
    if len({source[1:] for source in inputs}) > 1:
        raise ShapeError("expected inputs of one height and width")
