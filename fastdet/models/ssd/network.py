"""From a VGG-SSD architecture and its weights to a graph."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fastdet.graph import nodes
from fastdet.graph.graph import Graph, GraphBuilder
from fastdet.graph.program import IMAGE
from fastdet.models.ssd.architecture import Architecture, ConvShape
from fastdet_kernels.errors import FastdetError


def ssd_graph(
    architecture: Architecture, weights: Mapping[str, Tensor], side: int, mean: tuple[float, ...]
) -> Graph:
    """Takes RGB [B, 3, side, side]. Returns each level's locations, then each level's logits.

    `mean` is subtracted on a scale of 0 to 255.
    """
    builder = GraphBuilder(nodes.Shape(3, side, side))

    def add_conv(x: ConvShape, source: int, activation: str) -> int:
        kernel, bias = weights[f"{x.name}_weight"], weights[f"{x.name}_bias"]
        window = nodes.Window(x.size, (x.stride,) * 2, (x.padding,) * 4, x.dilation)
        return builder.add(nodes.Convolution(kernel, bias, window, 1, activation), source)

    trunk = builder.add(nodes.Rescale(255, -torch.tensor(mean, dtype=torch.float32)), IMAGE)
    locations, logits = list[int](), list[int]()
    for level, heads in zip(architecture.levels(), architecture.heads(), strict=True):
        for x in level:
            if isinstance(x, ConvShape):
                trunk = add_conv(x, trunk, "relu")
            else:
                after = x.padding + (x.stride - 1) * x.ceil_mode
                window = nodes.Window(x.size, (x.stride,) * 2, (x.padding, x.padding, after, after))
                trunk = builder.add(nodes.Pool(window), trunk)
        features = trunk
        if not locations:  # The trunk goes on unnormalised.
            features = builder.add(nodes.Normalise(weights["l2_norm_weight"]), trunk)
        locations.append(add_conv(heads[0], features, "linear"))
        logits.append(add_conv(heads[1], features, "linear"))
    return builder.graph(locations + logits)


def check_side(side: int, size: tuple[int, int]) -> None:
    if size != (side, side):
        raise FastdetError(f"this SSD's priors need a {side}x{side} input, got {size[0]}x{size[1]}")
