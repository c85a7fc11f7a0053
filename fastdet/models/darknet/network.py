"""From a Darknet architecture and its weights to a graph."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from fastdet.graph.fusing import fused
from fastdet.graph.graph import Graph, GraphBuilder
from fastdet.graph.nodes import Convolution, Join, Shape
from fastdet.graph.program import IMAGE
from fastdet.models.darknet.architecture import Architecture
from fastdet.models.darknet.heads import Head
from fastdet.models.darknet.sections import Route, StoredConvolution


def darknet_graph(
    architecture: Architecture, weights: Mapping[int, tuple[Tensor, Tensor]]
) -> Graph:
    """`weights` are the kernel and bias of each stored convolution, by the number of its layer."""
    builder = GraphBuilder(Shape(architecture.input.channels, *architecture.input.size))
    step_of, heads = {IMAGE: IMAGE}, []
    for index, layer in enumerate(architecture.layers):
        sources = [step_of[x] for x in layer.sources]
        match layer.operation:
            case StoredConvolution(_, window, groups, activation, owner=owner):
                conv = Convolution(*weights[owner], window, groups, activation)
                step_of[index] = builder.add(conv, *sources)
            case Route() as route:
                slices = [builder.add(route.slice_of(builder.shapes[x]), x) for x in sources]
                step_of[index] = builder.add(Join(), *slices)
            case Head():
                heads += sources
            case node:
                step_of[index] = builder.add(node, *sources)  # type: ignore[arg-type]
    graph, spec = fused(builder.graph(heads)), architecture.spec
    # With `new_coords`, a head gives probabilities, so its own activation has to squash them.
    squashing = "logistic" if spec.format.activated else "linear"
    if any(
        getattr(graph.steps.get(x, [None])[0], "activation", None) != squashing for x in graph.heads
    ):
        return graph
    return replace(graph, objectness=(spec.format.box_fields, spec.fields))
