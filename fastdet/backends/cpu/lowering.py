"""From a graph at one input size to passes of the CPU's kernels."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from fastdet.backends.cpu.gating import gated_by_objectness, gated_by_scores
from fastdet.backends.cpu.passes import Buffer, Pass, Passes, Place, TorchPass, cells_of, copying
from fastdet.backends.cpu.rewriting import OnCoarseSums
from fastdet.backends.cpu.weights import PackedWeights, method_for, per_channel
from fastdet.graph import nodes
from fastdet.graph.aliasing import join_parts, outermost, plan_aliases
from fastdet.graph.graph import OUTPUT, Graph
from fastdet.graph.nodes import Convolution, Window
from fastdet.graph.program import IMAGE
from fastdet_kernels.cpu.codegen.vectors import WIDTH, whole_vectors
from fastdet_kernels.cpu.network.bands import Kind, Windows
from fastdet_kernels.cpu.network.epilogue import Curve
from fastdet_kernels.cpu.network.winograd import SCHEMES

_SLOPES = {"leaky": 0.1, "revleaky": 0.1, "relie": 0.01, "relu": 0}
_CURVES = {
    "linear": Curve.NONE,
    "relu6": Curve.RELU6,
    "logistic": Curve.LOGISTIC,
    "swish": Curve.SWISH,
    "mish": Curve.MISH,
}
# By activation: the fields of a pass that applies it.
_EPILOGUES: dict[str, dict[str, Any]] = {
    **{name: {"curve": Curve.LEAKY, "factor": slope} for name, slope in _SLOPES.items()},
    **{name: {"curve": curve} for name, curve in _CURVES.items()},
}


def has_kernel(graph: Graph, index: int) -> bool:
    """Whether the kernels do all the work of this step, and leave none to PyTorch."""
    node, sources = graph.steps[index]
    match node:
        case Convolution():
            return _can_multiply(node) and node.activation in _EPILOGUES
        case nodes.Add(activation):
            alike = {graph.channels[x] for x in sources} == {graph.channels[index]}
            return alike and activation in _EPILOGUES
        case nodes.Pool(window, average):
            # With more padding, a window could miss the image altogether.
            return not average and max(window.padding) < window.size
        case nodes.Normalise():
            return graph.channels[index] % WIDTH == 0
    return isinstance(
        node, nodes.Slice | nodes.Join | nodes.Upsample | nodes.Rescale | nodes.Attention
    )


def _can_multiply(conv: Convolution) -> bool:
    return conv.groups == 1 or conv.is_depthwise


def lower(graph: Graph, weights: PackedWeights, size: tuple[int, int]) -> Passes:
    return _Lowering(graph, weights, size).passes()


class _Lowering:
    def __init__(self, graph: Graph, weights: PackedWeights, size: tuple[int, int]) -> None:
        self._graph, self._shapes = graph, graph.shapes(size)
        self._uses = {
            index: (node, method_for(node, self._shapes[index], weights.may_round))
            for index, (node, _) in graph.steps.items()
            if isinstance(node, Convolution) and _can_multiply(node)
        }
        self._packed = weights.of([*self._uses.values()])
        self._aliases = plan_aliases(graph, WIDTH)
        buffers = {x: self._buffer(x) for x in self._shapes if x not in self._aliases}
        self._places = {
            index: Place(buffers[host], start, shape.channels)
            for index, shape in self._shapes.items()
            for host, start in [outermost(self._aliases, index)]
        }

    def passes(self) -> Passes:
        channels, height, width = self._shapes[IMAGE]
        image, passes = self._places[IMAGE], list[Pass | TorchPass]()
        if image.buffer.pitch != channels:  # The caller's batch has no room between its cells.
            image = Place(Buffer(height, width, channels), 0, channels)
            passes.append(copying(image, self._places[IMAGE]))
        branches = {head: self._branch(head) for head in self._graph.gates}
        gated = {index for branch in branches.values() for index in branch}
        for index in self._graph.steps:
            passes += [] if index in gated else self._passes_of(index)
        for head, branch in branches.items():
            logits = self._places[self._graph.gates[head]]
            passes += gated_by_scores([*map(self._convolution, branch)], logits) if branch else []
        return Passes(passes, image, [self._places[head] for head in self._graph.heads])

    def _buffer(self, index: int) -> Buffer:
        channels, height, width = self._shapes[index]
        is_input = index == IMAGE or isinstance(self._graph.steps[index].node, nodes.Rescale)
        is_tight = is_input and all(
            self._reads_exactly(x, index) for x in self._graph.readers[index]
        )
        return Buffer(height, width, channels if is_tight else whole_vectors(channels))

    def _reads_exactly(self, reader: int, source: int) -> bool:
        """Whether a step reads no float past its source's last channel."""
        if reader == OUTPUT or source in self._graph.steps[reader].sources[1:]:
            return False
        is_direct = reader in self._uses and self._uses[reader][1].kind is Kind.DIRECT
        return is_direct or isinstance(self._graph.steps[reader].node, nodes.Rescale)

    def _passes_of(self, index: int) -> list[Pass | TorchPass]:
        (node, inputs), target = self._graph.steps[index], self._places[index]
        sources, cells = [self._places[x] for x in inputs], cells_of(target)
        match node:
            case Convolution() if index in self._uses:
                products = self._convolution(index)
                if node.activation in _EPILOGUES:
                    if self._graph.objectness and self._graph.readers[index] == [OUTPUT]:
                        return [*gated_by_objectness(node, products, *self._graph.objectness)]
                    return [products]
                shortcut = [] if isinstance(node, OnCoarseSums) else sources[1:]
                return [products, TorchPass(partial(_finish, node), [target, *shortcut], target)]
            case _ if not has_kernel(self._graph, index):
                return [TorchPass(node.run, sources, target)]
            case nodes.Slice(start, stop):
                is_alias = index in self._aliases and self._aliases[index].host == inputs[0]
                return [] if is_alias else [copying(sources[0].part(start, stop - start), target)]
            case nodes.Join():
                return [
                    copying(self._places[x], target.part(start, self._shapes[x].channels))
                    for x, start in join_parts(self._graph, index)
                    if self._aliases.get(x) != (index, start)
                ]
            case nodes.Pool(window):
                kind = Kind.SMALL_MAX_POOL if window.size == 2 else Kind.MAX_POOL
                return [Pass(kind, sources[0], target, _windows(window, *cells[:2]))]
            case nodes.Add(activation):
                others: list[Place | None] = [*sources[1:]] or [None]
                sums = [Pass(Kind.ADD, target, target, cells, residual=x) for x in others]
                sums[0] = replace(sums[0], source=sources[0])
                return [*sums[:-1], replace(sums[-1], **_EPILOGUES[activation])]
            case nodes.Upsample(_, scale):
                return [replace(copying(sources[0], target), factor=scale)]
            case nodes.Rescale(scale, offsets):
                return [
                    replace(copying(sources[0], target), factor=scale, bias=per_channel(offsets))
                ]
            case nodes.Normalise(scales, epsilon):
                scaled = per_channel(scales)
                return [Pass(Kind.NORMALISE, sources[0], target, cells, scaled, factor=epsilon)]
            case nodes.Attention(groups, key_channels, areas):
                read, written = sources[0].channels // groups, target.channels // groups
                attend = partial(
                    Pass, Kind.ATTENTION, windows=cells, grain=areas, factor=key_channels**-0.5
                )
                return [
                    attend(sources[0].part(x * read, read), target.part(x * written, written))
                    for x in range(groups)
                ]
        raise TypeError(f"the CPU's planner has no pass for {type(node).__name__}")

    def _convolution(self, index: int) -> Pass:
        conv, (kind, panel, _) = use = self._uses[index]
        source, *shortcut = (self._places[x] for x in self._graph.steps[index].sources)
        window, (_, rows, columns) = conv.window, self._shapes[index]
        if scheme := SCHEMES.get(kind):  # A window then holds the inputs of a whole block.
            rows, columns = math.ceil(rows / scheme.block), math.ceil(columns / scheme.block)
            window = Window(len(scheme.before), (scheme.block * scheme.stride,) * 2, window.padding)
        windows, target = _windows(window, rows, columns), self._places[index]
        products = Pass(kind, source, target, windows, *self._packed[use], panel=panel)
        if isinstance(conv, OnCoarseSums):
            products = replace(products, residual=shortcut[0], grain=2)
        if conv.activation not in _EPILOGUES:
            return products
        return replace(products, residual=next(iter(shortcut), None), **_EPILOGUES[conv.activation])

    def _branch(self, head: int) -> list[int]:
        """The convolutions that serve nothing but this head, from the last to the first."""
        branch, index = [], head
        while index in self._uses and len(self._graph.readers[index]) == 1:
            source, *shortcut = self._graph.steps[index].sources
            if shortcut or not has_kernel(self._graph, index):
                break
            branch.append(index)
            index = source
        return branch


def _finish(conv: Convolution, sums: Tensor, *shortcut: Tensor) -> Tensor:
    return conv.finish(sums.clone(), *shortcut)


def _windows(window: Window, rows: int, columns: int) -> Windows:
    return Windows(rows, columns, window.size, *window.stride, *window.padding[:2], window.dilation)
