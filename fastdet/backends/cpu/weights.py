"""Choosing how each convolution is computed on a CPU, and packing its weights for that."""

import math
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastdet.graph.nodes import Convolution, Shape, Window
from fastdet_kernels.cpu.codegen.jit import Array
from fastdet_kernels.cpu.codegen.vectors import whole_vectors
from fastdet_kernels.cpu.network.bands import Kind
from fastdet_kernels.cpu.network.channelwise import DEPTHWISE_SHAPES
from fastdet_kernels.cpu.network.tile import PANEL, aligned_floats, in_panels, panel_width
from fastdet_kernels.cpu.network.winograd import SCHEMES
from fastdet_kernels.cpu.threads import in_parallel

# What it costs to transform one value, or to fetch one weight from memory, in multiplications.
_TRANSFORM_COST, _WEIGHT_COST = 10, 14
_FEWEST_CHANNELS = 8  # For Winograd's method. With fewer, each product is too short a loop.


class Method(NamedTuple):
    """How a convolution is computed, and so how its weights are packed."""

    kind: Kind
    panel: int


def method_for(conv: Convolution, output: Shape) -> Method:
    """The method depends on neither the batch nor the threads, so the results do not either."""
    if not conv.is_depthwise:
        return best_method(conv.kernel.shape[1], conv.window, output)
    size, (down, across), _, dilation = conv.window
    is_usual = (size, down) in DEPTHWISE_SHAPES and down == across and dilation == 1
    return Method(Kind.DEPTHWISE if is_usual else Kind.ANY_DEPTHWISE, PANEL)


def best_method(channels: int, window: Window, output: Shape) -> Method:
    """The cheapest way to compute a convolution without groups."""
    size, stride, _, dilation = window
    filters, cells = whole_vectors(output.channels), output.height * output.width
    costs = {Method(Kind.DIRECT, PANEL): size**2 * max(cells, _WEIGHT_COST) * channels * filters}
    suits_winograd = (size, dilation) == (3, 1) and channels >= _FEWEST_CHANNELS
    for kind, scheme in SCHEMES.items():
        if suits_winograd and stride == (scheme.stride,) * 2:
            blocks = math.prod(math.ceil(side / scheme.block) for side in output[1:])
            products, weights = blocks * scheme.products, len(scheme.weights) ** 2
            costs[Method(kind, panel_width(blocks))] = (
                max(products, weights * _WEIGHT_COST) * channels * filters
                + products * (whole_vectors(channels) + filters) * _TRANSFORM_COST
            )
    return min(costs, key=costs.__getitem__)


class PackedWeights:
    """Weights as the kernels read them. Each form is made when it is first needed."""

    def __init__(self) -> None:
        self._packed: dict[tuple[Convolution, Method], tuple[Array, Array]] = {}
        self._packing = threading.Lock()

    def of(
        self, uses: Sequence[tuple[Convolution, Method]]
    ) -> Mapping[tuple[Convolution, Method], tuple[Array, Array]]:
        """The weights and the bias for each of these uses, among others."""
        with self._packing:
            missing = [x for x in uses if x not in self._packed]
            packed = in_parallel(_pack, missing, torch.get_num_threads())
            self._packed.update(zip(missing, packed, strict=True))
        return self._packed


def _pack(use: tuple[Convolution, Method]) -> tuple[Array, Array]:
    conv, (kind, panel) = use
    kernel = conv.kernel.float().permute(0, 2, 3, 1).flatten(1, 2).numpy(force=True)
    if conv.is_depthwise:
        return _padded(kernel[..., 0].T), per_channel(conv.bias)
    transform = SCHEMES[kind].weight_transform if kind in SCHEMES else None
    return in_panels(kernel, panel, transform), per_channel(conv.bias)


def _padded(rows: Array) -> Array:
    """Rows of channels, each filled up with zeros to whole vectors."""
    padded = aligned_floats(len(rows) * whole_vectors(rows.shape[1]))
    padded.reshape(len(rows), -1)[:, : rows.shape[1]] = rows
    return padded


def per_channel(values: Tensor) -> Array:
    return _padded(values.float().reshape(1, -1).numpy(force=True))
