"""Choosing how each convolution is computed on a CPU, and packing its weights for that."""

import math
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.models.graph.layers import Convolution, Shape
from fastdet.models.graph.network import Graph
from fastdet_kernels.cpu.codegen.jit import Array
from fastdet_kernels.cpu.codegen.vectors import whole_vectors
from fastdet_kernels.cpu.network.bands import Kind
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


def best_method(layer: Convolution, output: Shape) -> Method:
    """This depends on neither the batch nor the threads, so the results do not either."""
    filters, channels, size, _ = layer.kernel_shape
    stride, _, dilation, groups = layer.geometry
    if groups > 1:
        return Method(Kind.DEPTHWISE, PANEL)
    filters, cells = whole_vectors(filters), output.height * output.width
    costs = {Method(Kind.DIRECT, PANEL): size**2 * max(cells, _WEIGHT_COST) * channels * filters}
    for kind, scheme in SCHEMES.items():
        if (size, dilation, stride) == (
            3,
            1,
            (scheme.stride,) * 2,
        ) and channels >= _FEWEST_CHANNELS:
            blocks = math.ceil(output.height / scheme.block) * math.ceil(
                output.width / scheme.block
            )
            products, weights = blocks * scheme.products, len(scheme.weights) ** 2
            costs[Method(kind, panel_width(blocks))] = (
                max(products, weights * _WEIGHT_COST) * channels * filters
                + products * (whole_vectors(channels) + filters) * _TRANSFORM_COST
            )
    return min(costs, key=costs.__getitem__)


class PackedWeights:
    """A graph's weights as the kernels read them. Each form is made when it is first needed."""

    def __init__(self, graph: Graph) -> None:
        self._units: Any = graph.units
        self._packed: dict[tuple[int, Method], tuple[Array, Array]] = {}
        self._packing = threading.Lock()

    def of(self, methods: Mapping[int, Method]) -> dict[int, tuple[Array, Array]]:
        """The weights and the bias of each of these steps."""
        with self._packing:
            missing = [x for x in methods.items() if x not in self._packed]
            packed = in_parallel(self._pack, missing, torch.get_num_threads())
            self._packed.update(zip(missing, packed, strict=True))
        return {index: self._packed[index, method] for index, method in methods.items()}

    def _pack(self, use: tuple[int, Method]) -> tuple[Array, Array]:
        conv, (kind, panel) = self._units[str(use[0])], use[1]
        kernel = conv.kernel.float().permute(0, 2, 3, 1).flatten(1, 2).numpy(force=True)
        if kind is Kind.DEPTHWISE:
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
