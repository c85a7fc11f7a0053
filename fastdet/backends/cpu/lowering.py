"""From a graph at one input size to passes of the CPU's kernels."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdet.backends.cpu.passes import MARKS, Buffer, Pass, Passes, Place, TorchPass
from fastdet.backends.cpu.rewriting import OnCoarseSums
from fastdet.backends.cpu.weights import PackedWeights, method_for, packed_filters, per_channel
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
_NO_OBJECT = {"linear": -100.0, "logistic": 0.0}  # A head's objectness, by its activation.
_FEWEST_GATED_FILTERS = 3 * WIDTH + 1  # Objectness alone costs as much as two vectors of filters.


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
            passes.append(_copy(image, self._places[IMAGE]))
        branches = {head: self._branch(head) for head in self._graph.gates}
        gated = {index for branch in branches.values() for index in branch}
        for index in self._graph.steps:
            passes += [] if index in gated else self._passes_of(index)
        for head, branch in branches.items():
            passes += self._gated(branch, self._places[self._graph.gates[head]]) if branch else []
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
        sources, cells = [self._places[x] for x in inputs], _cells(target)
        match node:
            case Convolution() if index in self._uses:
                products = self._convolution(index)
                if node.activation in _EPILOGUES:
                    return self._where_objects_may_be(index, node, products)
                shortcut = [] if isinstance(node, OnCoarseSums) else sources[1:]
                return [products, TorchPass(partial(_finish, node), [target, *shortcut], target)]
            case _ if not has_kernel(self._graph, index):
                return [TorchPass(node.run, sources, target)]
            case nodes.Slice(start, stop):
                is_alias = index in self._aliases and self._aliases[index].host == inputs[0]
                return [] if is_alias else [_copy(sources[0].part(start, stop - start), target)]
            case nodes.Join():
                return [
                    _copy(self._places[x], target.part(start, self._shapes[x].channels))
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
                return [replace(_copy(sources[0], target), factor=scale)]
            case nodes.Rescale(scale, offsets):
                return [replace(_copy(sources[0], target), factor=scale, bias=per_channel(offsets))]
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

    def _where_objects_may_be(
        self, index: int, conv: Convolution, whole: Pass
    ) -> list[Pass | TorchPass]:
        """A head's objectness first, and all its channels only at the cells where that passes."""
        is_plain = conv.window == Window() and whole.is_dense and not whole.residual
        is_a_head, objectness = self._graph.readers[index] == [OUTPUT], self._graph.objectness
        is_wide = len(conv.bias) >= _FEWEST_GATED_FILTERS
        if not (
            objectness and is_a_head and is_plain and is_wide and conv.activation in _NO_OBJECT
        ):
            return [whole]
        first, step = objectness
        channels, (rows, columns, *_) = range(first, len(conv.bias), step), whole.windows
        logits = Place(Buffer(rows, columns, whole_vectors(len(channels))), 0, len(channels))
        weights = packed_filters(conv, channels)
        marking, nothing = (
            _mark_passing(logits),
            per_channel(torch.tensor(_NO_OBJECT[conv.activation])),
        )
        return [
            Pass(Kind.DIRECT, whole.source, logits, whole.windows, *weights),
            marking,
            *(
                replace(_copy(logits.part(n, 1), whole.target.part(x, 1)), factor=0, bias=nothing)
                for n, x in enumerate(channels)
            ),
            replace(whole, marks=marking.target),
        ]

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

    def _gated(self, branch: list[int], logits: Place) -> list[Pass | TorchPass]:
        """A branch's passes, after those that mark the windows which each has to compute."""
        windows, marking = _cells(logits), [_mark_passing(logits)]
        marked: list[Pass] = []
        for conv in map(self._convolution, branch):
            marks = marking[-1].target
            if conv.block > 1 or windows != _cells(conv.target):
                read, own = windows._replace(rows=conv.windows.rows), _marks(conv.windows)
                marking.append(Pass(Kind.MARK_INPUTS, marks, own, read, grain=conv.block))
            marked.insert(0, replace(conv, marks=marking[-1].target))
            windows = conv.windows
        return [*marking, *marked]


def _mark_passing(logits: Place) -> Pass:
    lanes, cells = np.arange(whole_vectors(logits.channels)), _cells(logits)
    beyond = np.where(lanes < logits.channels, 0, -np.inf).astype(np.float32)
    return Pass(Kind.MARK_PASSING, logits, _marks(cells), cells, bias=beyond)


def _finish(conv: Convolution, sums: Tensor, *shortcut: Tensor) -> Tensor:
    return conv.finish(sums.clone(), *shortcut)


def _windows(window: Window, rows: int, columns: int) -> Windows:
    return Windows(rows, columns, window.size, *window.stride, *window.padding[:2], window.dilation)


def _cells(place: Place) -> Windows:
    return Windows(place.buffer.height, place.buffer.width)


def _marks(windows: Windows) -> Place:
    return Place(Buffer(windows.rows, windows.columns, 1, MARKS), 0, 1)


def _copy(source: Place, target: Place) -> Pass:
    return Pass(Kind.COPY, source, target, _cells(target))
