"""Nodes in the order in which they run, and a builder for the readers of model files."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fastdet.graph.nodes import Node, Shape
from fastdet.graph.program import IMAGE, Call, Program

OUTPUT = -2
"""Stands for the network's caller among the readers of a step."""


class Step(NamedTuple):
    """A node in its place in a graph."""

    node: Node
    sources: tuple[int, ...]
    """The numbers of the steps whose outputs it reads, or IMAGE."""


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A network. Calling it on [B, C, H, W] gives the raw heads, by plain PyTorch."""

    input: Shape
    """The usual input. Any height and width that the nodes fit will do."""
    steps: Mapping[int, Step]
    heads: tuple[int, ...]
    """The steps whose outputs the network returns."""
    gates: Mapping[int, int] = field(default_factory=dict)
    """For a head that is read only at cells where a score passes: the head with those logits."""
    objectness: tuple[int, int] | None = None
    """For heads whose rows are read only where their own objectness passes: its first channel,
    and the channels from one row to the next. Before a head's activation, it is a logit."""

    def shapes(self, size: tuple[int, int] | None = None) -> dict[int, Shape]:
        """The output of each step and of IMAGE, for an input of this (height, width)."""
        shapes = {IMAGE: Shape(self.input.channels, *size) if size else self.input}
        for index, (node, sources) in self.steps.items():
            shapes[index] = node.shape(*(shapes[x] for x in sources))
        return shapes

    @cached_property
    def channels(self) -> dict[int, int]:
        return {index: shape.channels for index, shape in self.shapes().items()}

    @cached_property
    def readers(self) -> dict[int, list[int]]:
        """The steps that read each output, once for each reading. A head has OUTPUT too."""
        readers = defaultdict(list, {head: [OUTPUT] for head in self.heads})
        for index, step in self.steps.items():
            for source in step.sources:
                readers[source].append(index)
        return {index: readers[index] for index in (IMAGE, *self.steps)}

    @property
    def largest_output(self) -> int:
        """The most values in one step's output, for one usual input."""
        return max(map(math.prod, self.shapes().values()))

    def to(self, device: torch.device | str, dtype: torch.dtype = torch.float32) -> "Graph":
        """A copy whose weights suit inputs on `device`, in `dtype`."""
        device = torch.device(device)
        steps = {i: Step(x.node.to(device, dtype), x.sources) for i, x in self.steps.items()}
        return replace(self, steps=steps)

    def __call__(self, batch: Tensor) -> list[Tensor]:
        return self._program(batch)

    @cached_property
    def _program(self) -> Program:
        return Program([Call(i, x.node.run, x.sources) for i, x in self.steps.items()], self.heads)


class GraphBuilder:
    """Takes nodes one by one, and checks that each fits its sources."""

    def __init__(self, image: Shape) -> None:
        self.steps: dict[int, Step] = {}
        self.shapes = {IMAGE: image}

    def add(self, node: Node, *sources: int) -> int:
        """The number of the new step."""
        if not isinstance(node, Node):
            raise TypeError(f"expected a node, got {type(node).__name__}")
        index = len(self.steps)
        self.shapes[index] = node.shape(*(self.shapes[x] for x in sources))
        self.steps[index] = Step(node, sources)
        return index

    def graph(self, heads: list[int], gates: Mapping[int, int] | None = None) -> Graph:
        return Graph(self.shapes[IMAGE], dict(self.steps), tuple(heads), gates or {})
