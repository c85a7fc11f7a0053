"""The terms of a plan: buffers, places in them, and the passes of kernels between places."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fastdet_kernels.cpu.codegen.jit import Array
from fastdet_kernels.cpu.codegen.vectors import whole_vectors
from fastdet_kernels.cpu.network.bands import Kind, Windows
from fastdet_kernels.cpu.network.epilogue import Curve
from fastdet_kernels.cpu.network.tile import PANEL
from fastdet_kernels.cpu.network.winograd import SCHEMES

FLOATS, MARKS = np.dtype(np.float32), np.dtype(np.uint8)


@dataclass(eq=False)
class Buffer:
    """Memory for each image's cells, which are `pitch` elements apart."""

    height: int
    width: int
    pitch: int
    dtype: "np.dtype[Any]" = FLOATS

    @cached_property
    def row_bytes(self) -> int:
        return self.width * self.pitch * self.dtype.itemsize

    @cached_property
    def image_bytes(self) -> int:
        return self.height * self.row_bytes


class Place(NamedTuple):
    """Some of the channels of a buffer."""

    buffer: Buffer
    start: int
    channels: int

    @property
    def bytes(self) -> int:
        """The memory that these channels take, for one image."""
        size, pitch = self.buffer.image_bytes, self.buffer.pitch
        return size * min(pitch, int(whole_vectors(self.channels))) // pitch

    def part(self, start: int, channels: int) -> "Place":
        return Place(self.buffer, self.start + start, channels)


@dataclass(frozen=True, eq=False)
class Pass:
    """One kernel over a whole layer. The fields are as in a `Band`, which is some of its rows."""

    kind: Kind
    source: Place
    target: Place
    windows: Windows
    weights: Array | None = None
    bias: Array | None = None
    gains: Array | None = None
    """None unless the pass multiplies in int16."""
    factor: float = 1
    curve: Curve = Curve.NONE
    panel: int = PANEL
    residual: Place | None = None
    marks: Place | None = None
    grain: int = 1

    @property
    def inputs(self) -> list[Place]:
        return [x for x in (self.source, self.residual, self.marks) if x]

    @property
    def is_dense(self) -> bool:
        """Whether it is a convolution in which each filter reads all the channels."""
        return self.kind is Kind.DIRECT or self.kind in SCHEMES

    @property
    def weight_bytes(self) -> int:
        return 0 if self.weights is None else self.weights.nbytes

    @property
    def block(self) -> int:
        """The rows of output that one row of windows gives."""
        return SCHEMES[self.kind].block if self.kind in SCHEMES else 1


def cells_of(place: Place) -> Windows:
    """A window on each cell of a place."""
    return Windows(place.buffer.height, place.buffer.width)


def copying(source: Place, target: Place) -> Pass:
    return Pass(Kind.COPY, source, target, cells_of(target))


class TorchPass(NamedTuple):
    """Work that has no kernel, and that PyTorch does between the compiled stages."""

    run: Callable[..., Tensor]
    inputs: list[Place]
    target: Place


@dataclass(frozen=True, eq=False)
class Passes:
    """A whole graph at one input size."""

    passes: list[Pass | TorchPass]
    image: Place
    heads: list[Place]

    @cached_property
    def outside(self) -> list[Buffer]:
        """The buffers that are the caller's, and so not in the arena. The first is the image."""
        return [*dict.fromkeys(place.buffer for place in (self.image, *self.heads))]

    @cached_property
    def largest_bytes(self) -> int:
        """The size of the largest buffer, for one image."""
        return max((x.target.buffer.image_bytes for x in self.passes), default=1)
