"""A whole cfg as layers that are known to fit together."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from fastdet.graph.nodes import Shape, ShapeError
from fastdet.graph.program import IMAGE
from fastdet.models.darknet.cfg import Section, read_sections
from fastdet.models.darknet.heads import HEAD_SECTIONS, Head, read_head
from fastdet.models.darknet.sections import Context, Layer, StoredConvolution, read_layer
from fastdet.models.model import InputFormat
from fastdet_kernels.errors import FastdetError
from fastdet_kernels.yolo_spec import YoloSpec

MAX_LAYERS = 10_000
MAX_LAYER_VALUES = 2**31
MAX_BYTES = 16 << 30
"""The most that the weights and one image's peak activations may take together, in fp32."""
# No published network has a larger stride, so a size that fits is within this many pixels.
_LARGEST_STRIDE = 128


@dataclass(frozen=True)
class Architecture:
    path: Path
    input: InputFormat
    layers: tuple[Layer, ...]
    spec: YoloSpec
    diou_exponent: float | None

    def shapes(self, size: tuple[int, int]) -> dict[int, Shape]:
        """Each layer's output shape. Raises unless the layers fit at this (height, width)."""
        try:
            shapes = self._output_shapes(size)
        except FastdetError as error:
            if not (nearest := self._nearest_sizes(size)):
                raise
            raise FastdetError(
                f"{self.path}: the layers that come from a {size[0]}x{size[1]} image do not fit "
                "together. Use the nearest size that fits, in multiples of 32: "
                + " or ".join(f"{height}x{width}" for height, width in nearest)
            ) from error
        needed = 4 * (
            self._peak_values(shapes) + sum(x.stored_floats for x in self._convolutions())
        )
        if needed > MAX_BYTES:
            raise FastdetError(
                f"{self.path}: expected a network of at most {MAX_BYTES >> 30} GiB, got one that "
                f"needs {needed / 2**30:,.0f} GiB for a {size[0]}x{size[1]} image"
            )
        return shapes

    def _output_shapes(self, size: tuple[int, int]) -> dict[int, Shape]:
        shapes = {IMAGE: Shape(self.input.channels, *size)}
        for index, layer in enumerate(self.layers):
            shapes[index] = _output_shape(layer, shapes)
        return shapes

    def _fits(self, size: tuple[int, int]) -> bool:
        try:
            return bool(self._output_shapes(size))
        except FastdetError:
            return False

    def _nearest_sizes(self, size: tuple[int, int]) -> list[tuple[int, int]]:
        """The next smaller and the next larger size that fit, where there are any."""

        def nearest(side: int, step: int) -> int:
            sides = range(side, max(0, side + step * _LARGEST_STRIDE), step)
            return next((x for x in sides if x % 32 == 0 and self._fits((x, x))), 0)

        sizes = ((nearest(size[0], step), nearest(size[1], step)) for step in (-1, 1))
        return [x for x in sizes if min(x) and self._fits(x)]

    def _convolutions(self) -> list[StoredConvolution]:
        return [
            layer.operation
            for layer in self.layers
            if isinstance(layer.operation, StoredConvolution)
        ]

    def _peak_values(self, shapes: dict[int, Shape]) -> int:
        """The most values that are alive at once, if each output is freed after its last reader."""
        last_reader = {x: i for i, layer in enumerate(self.layers) for x in (*layer.sources, i)}
        changes: Counter[int] = Counter()
        for output, reader in last_reader.items():
            kept = output != IMAGE and isinstance(self.layers[output].operation, Head)
            changes[output] += math.prod(shapes[output])
            changes[reader + 1] -= 0 if kept else math.prod(shapes[output])
        return max(accumulate(changes[index] for index in sorted(changes)))


def read_architecture(path: Path) -> Architecture:
    return build_architecture(path, read_sections(path))


def build_architecture(path: Path, sections: list[Section]) -> Architecture:
    if not sections:
        raise FastdetError(f"{path}: expected [net], which starts a Darknet cfg, got no sections")
    if len(sections) > 1 + MAX_LAYERS:
        raise FastdetError(
            f"{path}: expected at most {MAX_LAYERS:,} layers, got {len(sections) - 1:,}"
        )
    input_format = _read_input(sections[0])
    shapes = {IMAGE: Shape(input_format.channels, *input_format.size)}
    layers: list[Layer] = []
    for index, section in enumerate(sections[1:]):
        if section.name in HEAD_SECTIONS:
            layer = Layer(section, read_head(section), (index - 1,))
        else:
            layer = read_layer(section, Context(layers, shapes[index - 1].channels))
        if any(
            isinstance(layers[source].operation, Head)
            for source in layer.sources
            if source != IMAGE
        ):
            raise section.error("reading a head's output is not supported")
        shapes[index] = _output_shape(layer, shapes)
        layers.append(layer)
    return Architecture(path, input_format, tuple(layers), *_join_heads(path, layers))


def _read_input(net: Section) -> InputFormat:
    if net.name not in ("net", "network"):
        raise net.error("expected [net], which starts a Darknet cfg")
    size = net.integer("height", None), net.integer("width", None)
    return InputFormat(size, net.integer("channels", None), net.flag("letter_box"))


def _output_shape(layer: Layer, shapes: dict[int, Shape]) -> Shape:
    inputs = [shapes[source] for source in layer.sources]
    try:
        shape = layer.operation.shape(*inputs)
        if min(shape) < 1:
            raise ShapeError("the input is too small for this layer")
        if max(map(math.prod, (shape, *inputs))) > MAX_LAYER_VALUES:
            raise ShapeError(f"expected at most {MAX_LAYER_VALUES:,} values in a layer")
    except ShapeError as problem:
        _, height, width = shapes[IMAGE]
        found = f"It gets {' and '.join(map(str, inputs))} (CxHxW) from a {height}x{width} image"
        odd = len(inputs) > 1 and (height % 32 or width % 32)
        hint = ". Most networks need a height and width that are multiples of 32" if odd else ""
        raise layer.section.error(f"{problem}. {found}{hint}") from None
    return shape


def _join_heads(path: Path, layers: list[Layer]) -> tuple[YoloSpec, float | None]:
    """One spec for all of the heads, and the exponent of their DIoU NMS, if they use it."""
    heads = [
        (layer.section, layer.operation) for layer in layers if isinstance(layer.operation, Head)
    ]
    if not heads:
        raise FastdetError(f"{path}: expected a [yolo], [region] or [Gaussian_yolo] head, got none")
    first = heads[0][1].spec
    for section, head in heads:
        if head.spec.num_classes != first.num_classes:
            raise section.error(f"expected {first.num_classes}, as in the first head", "classes")
        if head.spec.kind != first.kind:
            raise section.error(
                f"expected a {first.kind} head like the first, got {head.spec.kind}"
            )
    spec = replace(first, heads=tuple(head.spec.heads[0] for _, head in heads))
    return spec, heads[-1][1].diou_exponent  # As in Darknet, the last head sets the NMS.
