"""Which outputs lie inside other outputs, so that slices and joins copy nothing."""

from itertools import accumulate
from typing import NamedTuple

from fastdet.graph.graph import Graph
from fastdet.graph.nodes import Join, Slice
from fastdet.graph.program import IMAGE


class Alias(NamedTuple):
    """An output is the channels of the step `host`, from `start` on."""

    host: int
    start: int


def join_parts(graph: Graph, join: int) -> list[tuple[int, int]]:
    """Each source of a join, and the channel at which it begins there."""
    sources = graph.steps[join].sources
    starts = accumulate((graph.channels[x] for x in sources), initial=0)
    return list(zip(sources, starts, strict=False))


def plan_aliases(graph: Graph, unit: int = 1) -> dict[int, Alias]:
    """A slice lies in its source, and a join's source is written straight into the join.

    Args:
        unit: The device's kernels read and write so many channels at once.
    """
    aliases: dict[int, Alias] = {}
    for index, (node, sources) in graph.steps.items():
        if isinstance(node, Slice) and node.start % unit == 0 and sources != (IMAGE,):
            aliases[index] = Alias(sources[0], node.start)
        elif isinstance(node, Join):
            for source, start in join_parts(graph, index):
                if start % unit == graph.channels[source] % unit == 0 and source != IMAGE:
                    aliases.setdefault(source, Alias(index, start))
    return aliases


def outermost(aliases: dict[int, Alias], index: int) -> Alias:
    """The step that owns the memory of an output, and the output's first channel there."""
    start = 0
    while index in aliases:
        index, start = aliases[index].host, start + aliases[index].start
    return Alias(index, start)
