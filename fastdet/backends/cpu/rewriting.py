"""Rewriting a graph so that the CPU's kernels multiply less. Other backends do not use this."""

from dataclasses import dataclass, replace
from itertools import count

import torch
from torch import Tensor

from fastdet.graph.aliasing import join_parts
from fastdet.graph.fusing import pruned
from fastdet.graph.graph import Graph, Step
from fastdet.graph.nodes import Convolution, Join, Upsample, Window

_DOUBLING = Upsample(2)


@dataclass(frozen=True, eq=False)
class OnCoarseSums(Convolution):
    """A convolution whose second input has half its height and width, and stands for its bias."""

    def run(self, *inputs: Tensor) -> Tensor:
        return self.finish(self.products(inputs[0]) + _DOUBLING.run(inputs[1]))


def before_upsampling(graph: Graph) -> Graph:
    """Where a 1x1 convolution reads a join with an upsampled part, it takes that part beforehand.

    That part then costs a quarter of the multiplications, and is never enlarged.
    """
    steps, fresh = dict[int, Step](), count(max(graph.steps, default=0) + 1)

    def add(step: Step) -> int:
        steps[index := next(fresh)] = step
        return index

    for index, (node, sources) in graph.steps.items():
        found = _upsampled_part(graph, index)
        if found and isinstance(node, Convolution):
            small, start, others = found
            stop = start + graph.channels[small]
            coarse = replace(node, kernel=node.kernel[:, start:stop], activation="linear")
            kernel = torch.cat([node.kernel[:, :start], node.kernel[:, stop:]], 1)
            rest = others[0] if len(others) == 1 else add(Step(Join(), others))
            node = OnCoarseSums(kernel, node.bias, node.window, 1, node.activation)
            sources = rest, add(Step(coarse, (small,)))
        steps[index] = Step(node, sources)
    return pruned(replace(graph, steps=steps))


def _upsampled_part(graph: Graph, index: int) -> tuple[int, int, tuple[int, ...]] | None:
    """If a step is a 1x1 convolution of a join with an upsampled part: that part before upsampling,
    its first channel in the join, and the join's other parts.
    """
    node, (source, *shortcut) = graph.steps[index]
    is_pointwise = isinstance(node, Convolution) and (node.window, node.groups) == (Window(), 1)
    join = graph.steps.get(source)
    if shortcut or not is_pointwise or not join or join.node != Join() or len(join.sources) < 2:
        return None
    for place, (part, start) in enumerate(join_parts(graph, source)):
        if (step := graph.steps.get(part)) and step.node == _DOUBLING:
            return step.sources[0], start, join.sources[:place] + join.sources[place + 1 :]
    return None
