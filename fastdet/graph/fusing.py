"""A graph with the same outputs in fewer steps. Every backend gains from these rules."""

from collections.abc import Callable
from dataclasses import replace

from fastdet.graph.graph import Graph, Step
from fastdet.graph.nodes import Add, Convolution, Join, Rescale, Slice, Window
from fastdet.graph.program import IMAGE

Rule = Callable[[Graph, Step], Step | int]
"""Gives a step to stand in the place of one, or the number of an earlier step with its output."""


def fused(graph: Graph) -> Graph:
    """`graph` without copies, and with what follows a convolution made a part of it."""
    for rule in _without_copy, _with_scaling, _with_activation, _with_shortcut:
        graph = rewritten(graph, rule)
    return graph


def rewritten(graph: Graph, rule: Rule) -> Graph:
    """`graph` after `rule` has seen each step, and without the steps that no head needs."""
    graph = pruned(graph)
    steps, origin = dict[int, Step](), {IMAGE: IMAGE}
    # The rule sees the steps as rewritten so far. No rule changes an output's channels.
    so_far = replace(graph, steps=steps)
    vars(so_far).update(channels=graph.channels, readers=graph.readers)
    for index, (node, sources) in graph.steps.items():
        match rule(so_far, Step(node, tuple(origin[x] for x in sources))):
            case int(earlier):
                origin[index] = earlier
            case step:
                origin[index], steps[index] = index, step
    gates = {origin[head]: origin[logits] for head, logits in graph.gates.items()}
    return pruned(Graph(graph.input, steps, tuple(origin[x] for x in graph.heads), gates))


def pruned(graph: Graph) -> Graph:
    """`graph` without the steps that no head needs."""
    needed = set(graph.heads)
    for index in reversed([*graph.steps]):
        needed.update(graph.steps[index].sources if index in needed else ())
    return replace(graph, steps={i: step for i, step in graph.steps.items() if i in needed})


def _without_copy(graph: Graph, step: Step) -> Step | int:
    node, sources = step
    if node == Join():
        sources = _with_slices_mended(graph, sources)
    only_copies = node in (Join(), Add(), Slice(0, graph.channels[sources[0]]))
    return sources[0] if only_copies and len(sources) == 1 else Step(node, sources)


def _with_slices_mended(graph: Graph, sources: tuple[int, ...]) -> tuple[int, ...]:
    """A join's sources, with an output in place of a run of slices that make up all of it."""
    mended, first, reached = list[int](), 0, None
    for source in sources:
        mended.append(source)
        match graph.steps.get(source):
            case Step(Slice(start, stop), (whole,)) if not start or reached == (whole, start):
                first, reached = first if start else len(mended) - 1, (whole, stop)
                if stop == graph.channels[whole]:
                    mended[first:] = [whole]
            case _:
                reached = None
    return tuple(mended)


def _open_convolution(graph: Graph, index: int) -> tuple[Convolution, int] | None:
    """The convolution at this step and its source, if it has one reader and no shortcut yet."""
    match graph.steps.get(index):
        case Step(Convolution() as conv, (source,)) if len(graph.readers[index]) == 1:
            return conv, source
    return None


def _with_scaling(graph: Graph, step: Step) -> Step:
    """Folds a factor and an offset for each channel, such as a batch norm, into the weights."""
    node, found = step.node, _open_convolution(graph, step.sources[0])
    if not found or found[0].activation != "linear" or len(step.sources) > 1:
        return step
    conv, source = found
    if isinstance(node, Rescale):
        kernel, bias = conv.kernel * node.scale, conv.bias * node.scale + node.offsets
        return Step(replace(conv, kernel=kernel, bias=bias), (source,))
    if isinstance(node, Convolution) and node.is_depthwise and node.window == Window():
        kernel, bias = conv.kernel * node.kernel, conv.bias * node.kernel.flatten() + node.bias
        return Step(replace(conv, kernel=kernel, bias=bias, activation=node.activation), (source,))
    return step


def _with_activation(graph: Graph, step: Step) -> Step:
    node, (first, *others) = step
    if not isinstance(node, Add) or others:
        return step
    if (found := _open_convolution(graph, first)) and found[0].activation == "linear":
        return Step(replace(found[0], activation=node.activation), found[1:])
    before = graph.steps.get(first)
    is_a_sum = before and before.node == Add() and len(graph.readers[first]) == 1
    return Step(node, before.sources) if before and is_a_sum else step


def _with_shortcut(graph: Graph, step: Step) -> Step:
    """A sum of two becomes a part of the newer one's convolution, or else of the older one's."""
    if step.node == Add() and len(step.sources) == 2:
        older, newer = sorted(step.sources)
        for own, other in (newer, older), (older, newer):
            found = _open_convolution(graph, own)
            if found and graph.channels[own] == graph.channels[other]:
                return Step(found[0], (found[1], other))
    return step
