"""Small graphs with seeded weights."""

import torch

from fastdet.graph.fusing import fused
from fastdet.graph.graph import GraphBuilder
from fastdet.graph.nodes import Convolution, Pool, Shape, Window
from tests.ops.inputs import seeded


def noise(*shape, seed=0):
    return torch.randn(shape, generator=seeded(seed))


def conv(inputs, filters, size=1, stride=1, padding=None, dilation=1, groups=1, activation="leaky"):
    kernel = noise(filters, inputs // groups, size, size, seed=filters)
    padding = size // 2 * dilation if padding is None else padding
    sides = (padding,) * 4 if isinstance(padding, int) else padding
    window = Window(size, (stride, stride), sides, dilation)
    scaled = kernel / kernel[0].numel() ** 0.5
    return Convolution(scaled, noise(filters, seed=1), window, groups, activation)


def pool(size, stride, padding, average=False):
    """`padding` is the total of two opposite sides, as in Darknet."""
    before, after = padding // 2, padding - padding // 2
    return Pool(Window(size, stride, (before, before, after, after)), average)


def graph_of(image, *steps, heads=None, gates=None, fuse=True):
    """Each step is a node and its sources. `image` is a shape, or a number of channels."""
    builder = GraphBuilder(Shape(image, 64, 64) if isinstance(image, int) else image)
    for node, sources in steps:
        builder.add(node, *sources)
    graph = builder.graph(heads or [len(steps) - 1], gates)
    return fused(graph) if fuse else graph
