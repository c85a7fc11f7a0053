"""Choosing how each convolution is computed on a CPU, and packing its weights for that."""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fastdet.graph.nodes import Convolution, Shape, Window
from fastdet_kernels.cpu.codegen.jit import Array
from fastdet_kernels.cpu.codegen.vectors import WIDTH, whole_vectors
from fastdet_kernels.cpu.network.bands import Kind
from fastdet_kernels.cpu.network.channelwise import DEPTHWISE_SHAPES
from fastdet_kernels.cpu.network.direct import DEEPEST_PANEL
from fastdet_kernels.cpu.network.rounding import channel_gains
from fastdet_kernels.cpu.network.tile import PANEL, aligned_floats, in_panels, panel_width
from fastdet_kernels.cpu.network.winograd import SCHEMES
from fastdet_kernels.cpu.threads import in_parallel

# What it costs to transform one value, or to fetch one weight from memory, in multiplications.
_TRANSFORM_COST, _WEIGHT_COST = 10, 14
# What int16 adds, in multiplications: for each input value, each cell and each sum.
_ROUNDING_COST, _ROW_COST, _SCALING_COST = 8, 150, 3
_FEWEST_CHANNELS = 8  # For Winograd's method. With fewer, each product is too short a loop.


class Method(NamedTuple):
    """How a convolution is computed, and so how its weights are packed."""

    kind: Kind
    panel: int
    rounds: bool = False
    """Whether it multiplies in int16."""


class Packed(NamedTuple):
    """A convolution's numbers, as the fields of a `Band` with these names point to them."""

    weights: Array
    bias: Array
    gains: Array | None = None


def method_for(conv: Convolution, output: Shape, may_round: bool) -> Method:
    """The method depends on neither the batch nor the threads, so the results do not either."""
    if not conv.is_depthwise:
        return best_method(conv.kernel.shape[1], conv.window, output, may_round)
    size, (down, across), _, dilation = conv.window
    is_usual = (size, down) in DEPTHWISE_SHAPES and down == across and dilation == 1
    return Method(Kind.DEPTHWISE if is_usual else Kind.ANY_DEPTHWISE, PANEL)


def best_method(channels: int, window: Window, output: Shape, may_round: bool = False) -> Method:
    """The cheapest way to compute a convolution without groups."""
    size, stride, _, dilation = window
    filters, cells = whole_vectors(output.channels), output.height * output.width
    suits_winograd = (size, dilation) == (3, 1) and channels >= _FEWEST_CHANNELS
    costs = {}
    for rounds in {False, may_round and channels % WIDTH == 0}:
        depth = size**2 * channels
        panel = PANEL // 2 if rounds and depth > 2 * DEEPEST_PANEL else panel_width(cells, filters)
        costs[Method(Kind.DIRECT, panel, rounds)] = size**2 * _cost(
            cells, 1, channels, filters, rounds
        )
        for kind, scheme in SCHEMES.items():
            if suits_winograd and stride == (scheme.stride,) * 2:
                blocks = math.prod(math.ceil(side / scheme.block) for side in output[1:])
                products, panels = blocks * scheme.products, len(scheme.weights) ** 2
                costs[Method(kind, panel_width(blocks, filters), rounds)] = (
                    _cost(products, panels, channels, filters, rounds)
                    + products * (whole_vectors(channels) + filters) * _TRANSFORM_COST
                )
    return min(costs, key=costs.__getitem__)


def _cost(cells: int, matrices: int, channels: int, filters: int, rounds: bool) -> float:
    """The cost of multiplying each of `cells` by one of `matrices` matrices of weights."""
    in_fp32 = max(cells, matrices * _WEIGHT_COST) * channels * filters
    for_int16 = cells * (channels * _ROUNDING_COST + _ROW_COST + filters * _SCALING_COST)
    return in_fp32 / 2 + for_int16 if rounds else in_fp32


class PackedWeights:
    """Weights as the kernels read them. Each form is made when it is first needed."""

    def __init__(self, may_round: bool = False) -> None:
        self.may_round = may_round
        self._packed: dict[tuple[Convolution, Method], Packed] = {}
        self._packing = threading.Lock()

    def of(
        self, uses: Sequence[tuple[Convolution, Method]]
    ) -> Mapping[tuple[Convolution, Method], Packed]:
        """The numbers for each of these uses, among others."""
        with self._packing:
            missing = [x for x in uses if x not in self._packed]
            packed = in_parallel(_pack, missing, torch.get_num_threads())
            self._packed.update(zip(missing, packed, strict=True))
        return self._packed


def packed_filters(conv: Convolution, filters: range) -> Packed:
    """The numbers for only these filters of a convolution, to be computed directly and in fp32."""
    few = replace(conv, kernel=conv.kernel[[*filters]], bias=conv.bias[[*filters]])
    return _pack((few, Method(Kind.DIRECT, PANEL)))


def _pack(use: tuple[Convolution, Method]) -> Packed:
    conv, (kind, panel, rounds) = use
    kernel = conv.kernel.float().permute(0, 2, 3, 1).flatten(1, 2).numpy(force=True)
    if conv.is_depthwise:
        return Packed(_padded(kernel[..., 0].T), per_channel(conv.bias))
    transform = SCHEMES[kind].weight_transform if kind in SCHEMES else None
    gains = _padded(channel_gains(kernel)[None]) if rounds else None
    panels = in_panels(kernel if gains is None else kernel / gains, panel, transform, rounds)
    return Packed(panels, per_channel(conv.bias), gains)


def _padded(rows: Array) -> Array:
    """Rows of channels, each filled up with zeros to whole vectors."""
    padded = aligned_floats(len(rows) * whole_vectors(rows.shape[1]))
    padded.reshape(len(rows), -1)[:, : rows.shape[1]] = rows
    return padded


def per_channel(values: Tensor) -> Array:
    return _padded(values.float().reshape(1, -1).numpy(force=True))
