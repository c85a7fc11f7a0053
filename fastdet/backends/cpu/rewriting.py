"""Rewriting a graph so that a CPU multiplies less. A GPU would lose more by the added launches."""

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
    """For such a convolution: what is upsampled, its first channel, and the join's other parts."""
    match graph.steps[index]:
        case Step(Convolution(window=window, groups=1), (join,)) if window == Window():
            if join in graph.steps and graph.steps[join].node == Join():
                parts = graph.steps[join].sources
                for place, (part, start) in enumerate(join_parts(graph, join)):
                    if (
                        len(parts) > 1
                        and part in graph.steps
                        and graph.steps[part].node == _DOUBLING
                    ):
                        return (
                            graph.steps[part].sources[0],
                            start,
                            parts[:place] + parts[place + 1 :],
                        )
    return None
