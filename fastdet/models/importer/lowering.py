"""One walk through an ONNX graph, at one input size, from its image to its table."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from fastdet.graph.fusing import fused
from fastdet.graph.graph import Graph, GraphBuilder
from fastdet.graph.nodes import Shape
from fastdet.graph.program import IMAGE
from fastdet.models.importer.probing import Feature, NotLowered, Probed, Prober, Value, in_fp32
from fastdet.models.importer.tails import Tail, recognise_tail
from fastdet.models.importer.trunk import Trunk
from fastdet.models.model import Model
from fastdet.models.rows import Evidence, Stated, recognise
from fastdet_kernels.errors import FastdetError

_OPSETS = range(9, 26)  # A later one could change what an operator means.
_TRIAL_SIDE = 384


class Lowered(NamedTuple):
    graph: Graph
    tail: Tail
    table: torch.Tensor
    """What the network's own tail makes of made-up heads, for one image."""

    def model(
        self, evidence: Evidence, stated: Stated, rect: bool | None, takes_any_size: bool
    ) -> Model:
        """`rect` is as the user gave it to `fastdet.load`."""
        own, decoder = self.tail.layout, self.tail.decoder
        if own not in (evidence.layouts or [own]):
            raise NotLowered(f"its decode is {own}, and it is to be read as {evidence.layouts[0]}")
        full, heights = self.graph.input.height, {x.height for x in self.graph.shapes().values()}
        stride = full // min(height for height in heights if full % height == 0)
        run, classes = partial(self._rows_for, stride), decoder.spec.num_classes
        evidence = replace(evidence, outputs=[self.table], run=run, layouts=(own,))
        found = recognise(evidence, stated)
        if len(found.names) < classes or (len(found.names) > classes and own != "end2end"):
            raise NotLowered(f"it has {classes} classes, and {len(found.names)} names")
        if found.layout.nms_rules.get("rank_by_objectness"):
            decoder = replace(decoder, nms_rules=found.layout.nms_rules)  # type: ignore[type-var]
        if rect is None:  # As Ultralytics pads. YOLOX's own program pads to the full size.
            rect = takes_any_size and own != "yolox"
        model = found.model(self.graph, planar=False)
        return replace(
            model,
            input=replace(model.input, stride=stride if rect else None),
            decoder=decoder,
            largest_layer=self.graph.largest_output,
            check_size=partial(_check_size, stride),
        )

    def _rows_for(self, stride: int, picture: torch.Tensor) -> list[torch.Tensor]:
        """The decoded rows for a corner of a picture, which is enough for a trial."""
        corner = picture[..., : (side := -(-_TRIAL_SIDE // stride) * stride), :side]
        size = corner.shape[2], corner.shape[3]
        with torch.no_grad():
            return [self.tail.decoder.decode(self.graph(corner), size, "torch")]


def lower_onnx(model: Any, input_name: str, shape: tuple[int, int, int, int]) -> Lowered:
    """The `onnx.ModelProto` for batches of this shape. It raises `NotLowered` or nothing."""
    try:
        with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
            return _lower(model, input_name, shape)
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        # ONNX Runtime then names what is wrong with the file, or runs it.
        raise NotLowered(f"its graph is not as ONNX defines it ({error!r:.100})") from error


def _lower(model: Any, input_name: str, shape: tuple[int, int, int, int]) -> Lowered:
    from onnx import TensorProto, numpy_helper

    opset = next((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), 0)
    if opset not in _OPSETS:
        raise NotLowered(f"its opset is {opset}")
    outputs = model.graph.output
    tables = [
        x.name for x in outputs if len(x.type.tensor_type.shape.dim) == 3 or len(outputs) == 1
    ]
    if len(tables) != 1:
        raise NotLowered(f"it has {len(tables)} tables of predictions")
    weights = {x.name: x for x in model.graph.initializer}
    is_fp16 = any(x.data_type == TensorProto.FLOAT16 for x in weights.values())
    prober = Prober(builder := GraphBuilder(Shape(*shape[1:])), shape[0], opset, is_fp16)
    trunk, values = Trunk(prober), dict[str, Value]({"": None, input_name: Feature(IMAGE)})
    for operator in _needed_for(tables[0], _in_order(model.graph.node)):
        for name in (x for x in operator.input if x not in values):
            values[name] = in_fp32(numpy_helper.to_array(weights[name]))
        results = trunk.outputs_of(operator, [values[x] for x in operator.input])
        values.update(zip(filter(None, operator.output), results, strict=True))
    table = values[tables[0]]
    if not isinstance(table, Probed) or table.values.ndim != 3 or len(table.values) != shape[0]:
        raise NotLowered("its output is no table of predictions")
    tail = recognise_tail(prober, table, shape[2:])
    graph = fused(builder.graph(tail.heads, tail.gates))
    if tail.layout == "yolov5":
        graph = replace(graph, objectness=(4, tail.decoder.spec.fields))
    return Lowered(graph, tail, torch.from_numpy(table.values[:1]))


def _in_order(operators: Any) -> list[Any]:
    """Each operator after its sources. Converters to fp16 put the input's cast last in the file."""
    waiting, ordered = {name: x for x in operators for name in x.output if name}, []

    def take(name: str) -> None:
        if (operator := waiting.get(name)) is not None:
            for output in operator.output:
                waiting.pop(output, None)
            for source in operator.input:
                take(source)
            ordered.append(operator)

    for name in [*waiting]:
        take(name)
    return ordered


def _needed_for(output: str, operators: Any) -> list[Any]:
    names, needed = {output}, []
    for operator in reversed(operators):
        if not names.isdisjoint(operator.output):
            names.update(filter(None, operator.input))
            needed.append(operator)
    return needed[::-1]


def _check_size(stride: int, size: tuple[int, int]) -> None:
    if size[0] % stride or size[1] % stride or not min(size):
        raise FastdetError(
            f"batch: expected a height and width that divide by {stride}, got {size[0]}x{size[1]}"
        )
