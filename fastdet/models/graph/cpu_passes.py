"""A graph at one input size, as passes of the CPU's kernels between places in buffers.

Most routes need no pass: their inputs are written straight into the route's buffer.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from fastdet.models.graph import layers
from fastdet.models.graph.cpu_weights import PackedWeights, best_method, per_channel
from fastdet.models.graph.layers import Shape
from fastdet.models.graph.network import Graph
from fastdet.models.graph.plan import IMAGE, Step
from fastdet_kernels.cpu.codegen.jit import Array
from fastdet_kernels.cpu.codegen.vectors import WIDTH, whole_vectors
from fastdet_kernels.cpu.network.bands import Kind, Windows
from fastdet_kernels.cpu.network.channelwise import DEPTHWISE_SHAPES
from fastdet_kernels.cpu.network.tile import PANEL
from fastdet_kernels.cpu.network.winograd import SCHEMES

_SLOPES = {"linear": 1, "leaky": 0.1, "revleaky": 0.1, "relie": 0.01, "relu": 0}
_CURVES = {"relu6": Kind.RELU6, "logistic": Kind.LOGISTIC, "swish": Kind.SWISH, "mish": Kind.MISH}


@dataclass(eq=False)
class Buffer:
    """Memory for each image's cells, which are `pitch` floats apart."""

    height: int
    width: int
    pitch: int

    @property
    def floats(self) -> int:
        return self.height * self.width * self.pitch


class Place(NamedTuple):
    """Some of the channels of a buffer."""

    buffer: Buffer
    start: int
    channels: int

    def part(self, start: int, channels: int) -> "Place":
        return Place(self.buffer, self.start + start, channels)


@dataclass(frozen=True, eq=False)
class Pass:
    """target = curve(kernel(source)) + residual. The fields are as in a kernel's `Job`."""

    kind: Kind
    source: Place
    target: Place
    windows: Windows
    weights: Array | None = None
    bias: Array | None = None
    factor: float = 1
    panel: int = PANEL
    curve: Kind | None = None
    """An activation that the kernel leaves to a second job, on what is still in the cache."""
    residual: Place | None = None

    @property
    def inputs(self) -> list[Place]:
        return [self.source, self.residual] if self.residual else [self.source]

    @property
    def is_dense(self) -> bool:
        """Whether it is a convolution in which each filter reads all the channels."""
        return self.kind is Kind.DIRECT or self.kind in SCHEMES

    @property
    def weight_floats(self) -> int:
        return 0 if self.weights is None else self.weights.size

    @property
    def block(self) -> int:
        """The rows of output that one row of windows gives."""
        return SCHEMES[self.kind].block if self.kind in SCHEMES else 1


class TorchPass(NamedTuple):
    """A layer that has no kernel here."""

    run: Callable[..., Tensor]
    inputs: list[Place]
    target: Place


@dataclass(frozen=True, eq=False)
class Passes:
    passes: list[Pass | TorchPass]
    image: Place
    heads: list[Place]

    @cached_property
    def outside(self) -> list[Buffer]:
        """The buffers that are the caller's, and so not in the arena. The first is the image."""
        return [*dict.fromkeys(place.buffer for place in (self.image, *self.heads))]

    @cached_property
    def largest(self) -> int:
        """The floats in the largest buffer, for one image."""
        return max(x.target.buffer.floats for x in self.passes)


def has_kernel(step: Step, graph: Graph) -> bool:
    layer, channels = step.layer, graph.plan.channels
    match layer:
        case layers.Convolution():
            shapes = [(size, (stride, stride)) for size, stride in DEPTHWISE_SHAPES]
            is_depthwise = (
                layer.groups == channels[step.index] == channels[step.sources[0]]
                and (layer.window.size, layer.window.stride) in shapes
                and layer.dilation == 1
            )
            return (layer.groups == 1 or is_depthwise) and layer.activation in _SLOPES | _CURVES
        case layers.Shortcut():
            alike = [channels[x] for x in step.sources] == [channels[step.index]] * 2
            return alike and layer.activation in _SLOPES | _CURVES
        case layers.Pool():
            # With more padding, a window could miss the image altogether.
            return not layer.average and layer.window.padding <= 2 * (layer.window.size - 1)
        case layers.Normalise():
            return channels[step.index] % WIDTH == 0
    return isinstance(layer, layers.Route | layers.Upsample | layers.Rescale)


def lower(graph: Graph, weights: PackedWeights, size: tuple[int, int]) -> Passes:
    return _Lowering(graph, weights, size).passes()


class _Lowering:
    def __init__(self, graph: Graph, weights: PackedWeights, size: tuple[int, int]) -> None:
        self._graph, self._plan = graph, graph.plan
        self._shapes = {IMAGE: Shape(self._plan.channels[IMAGE], *size)}
        for index, step in self._plan.steps.items():
            self._shapes[index] = step.layer.shape([self._shapes[x] for x in step.sources])
        self._methods = {
            index: best_method(step.layer, self._shapes[index])
            for index, step in self._plan.steps.items()
            if isinstance(step.layer, layers.Convolution)
        }
        self._weights = weights.of(self._methods)
        self._places: dict[int, Place] = {}
        self._place_outputs()

    def passes(self) -> Passes:
        channels, height, width = self._shapes[IMAGE]
        image, passes = (
            Place(Buffer(height, width, channels), 0, channels),
            list[Pass | TorchPass](),
        )
        if channels % WIDTH and not self._needs_no_padding(IMAGE):
            passes.append(_copy(image, self._places[IMAGE]))
        else:
            self._places[IMAGE] = image
        for step in self._plan.steps.values():
            passes += self._passes_of(step)
        return Passes(passes, image, [self._places[head] for head in self._plan.heads])

    def _needs_no_padding(self, index: int) -> bool:
        """Whether no kernel reads this output in whole vectors, so that it needs no padding."""
        return index not in self._plan.heads and all(
            index not in step.sources[1:]
            and (
                isinstance(step.layer, layers.Rescale)
                or Kind.DIRECT in self._methods.get(step.index, ())[:1]
            )
            for step in self._plan.steps.values()
            if index in step.sources
        )

    def _place_outputs(self) -> None:
        """Last steps first, so that a route within a route already has its place."""
        for index, shape in reversed(self._shapes.items()):
            step, pitch = self._plan.steps.get(index), whole_vectors(shape.channels)
            if step and isinstance(step.layer, layers.Rescale) and self._needs_no_padding(index):
                pitch = shape.channels
            own = Place(Buffer(shape.height, shape.width, pitch), 0, shape.channels)
            place = self._places.setdefault(index, own)
            if step and step.layer == layers.Route(1, 0):
                for source, start in self._parts(step, 1):
                    channels = self._shapes[source].channels
                    if start % WIDTH == channels % WIDTH == 0 and source != IMAGE:
                        self._places.setdefault(source, place.part(start, channels))

    def _parts(self, route: Step, groups: int) -> list[tuple[int, int]]:
        """Each source of a route, and the channel at which its part begins."""
        widths = [self._shapes[source].channels // groups for source in route.sources]
        return list(zip(route.sources, accumulate(widths, initial=0), strict=False))

    def _unit(self, step: Step) -> Any:
        return self._graph.units[str(step.index)]

    def _passes_of(self, step: Step) -> list[Any]:
        sources, target = [self._places[x] for x in step.sources], self._places[step.index]
        cells = _cells(target)
        match step.layer:
            case _ if not has_kernel(step, self._graph):
                return [TorchPass(self._graph.plain_call(step), sources, target)]
            case layers.Convolution():
                return [self._convolution(step, target, *sources)]
            case layers.Route(groups, group_id):
                return self._route(step, groups, group_id)
            case layers.Pool(window):
                windows = Windows(*cells[:2], window.size, *window.stride, window.padding // 2)
                kind = Kind.SMALL_MAX_POOL if window.size == 2 else Kind.MAX_POOL
                return [Pass(kind, sources[0], target, windows)]
            case layers.Shortcut(activation):
                total = Pass(Kind.LEAKY, sources[0], target, cells, residual=sources[1])
                kind, slope = _CURVES.get(activation, Kind.LEAKY), _SLOPES.get(activation, 1)
                activated = Pass(kind, target, target, cells, factor=slope)
                return [total] if activation == "linear" else [total, activated]
            case layers.Upsample(_, scale):
                return [replace(_copy(sources[0], target), factor=scale)]
            case layers.Rescale(scale):
                offset = per_channel(self._unit(step).offset)
                return [replace(_copy(sources[0], target), factor=scale, bias=offset)]
        return [
            Pass(Kind.NORMALISE, sources[0], target, cells, per_channel(self._unit(step).scale))
        ]

    def _convolution(
        self, step: Step, target: Place, source: Place, residual: Place | None = None
    ) -> Pass:
        conv, (kind, panel) = self._unit(step), self._methods[step.index]
        (stride_y, stride_x), padding, dilation, _ = conv.geometry
        rows, columns, size = target.buffer.height, target.buffer.width, conv.kernel.shape[2]
        if kind in SCHEMES:  # A window then holds the inputs of a whole block.
            block = SCHEMES[kind].block
            rows, columns = math.ceil(rows / block), math.ceil(columns / block)
            size, stride_y, stride_x = len(SCHEMES[kind].before), block * stride_y, block * stride_x
        windows = Windows(rows, columns, size, stride_y, stride_x, padding, dilation)
        curve = _CURVES.get(conv.activation)
        if kind is Kind.DEPTHWISE and residual:
            curve = curve or Kind.LEAKY  # With a slope of 1, it only adds the residual.
        weights, bias = self._weights[step.index]
        slope = _SLOPES.get(conv.activation, 1)
        return Pass(kind, source, target, windows, weights, bias, slope, panel, curve, residual)

    def _route(self, step: Step, groups: int, group_id: int) -> list[Pass]:
        target, copies = self._places[step.index], []
        for source, start in self._parts(step, groups):
            channels = self._shapes[source].channels // groups
            old, new = (
                self._places[source].part(channels * group_id, channels),
                target.part(start, channels),
            )
            is_alone = channels == target.channels == target.buffer.pitch
            if is_alone and old.start % WIDTH == 0 and source != IMAGE:
                self._places[step.index] = old  # A slice is read where it lies.
            elif old != new:
                copies.append(_copy(old, new))
        return copies


def _cells(place: Place) -> Windows:
    return Windows(place.buffer.height, place.buffer.width)


def _copy(source: Place, target: Place) -> Pass:
    return Pass(Kind.COPY, source, target, _cells(target))
