"""From ONNX operators to our nodes. An operator that is none of ours goes to the prober."""

from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from fastdet.graph import nodes
from fastdet.graph.nodes import Add, Convolution, Node, Window
from fastdet.models.importer import blocks
from fastdet.models.importer.probing import (
    Feature,
    NotLowered,
    Probed,
    Prober,
    Value,
    attributes_of,
    describe,
    is_float_cast,
)

_ACTIVATIONS = {"Sigmoid": "logistic", "Relu": "relu", "Mish": "mish"}
_BY_SLOPE = {np.float32(0.1): "leaky", np.float32(0.01): "relie"}
# Where a nearest-neighbour resize reads for each place, before rounding; and how it rounds.
_SOURCE_PLACES: dict[bytes, Callable[[Any, int], Any]] = {
    b"asymmetric": lambda x, times: x / times,
    b"half_pixel": lambda x, times: (x + 0.5) / times - 0.5,
    b"pytorch_half_pixel": lambda x, times: (x + 0.5) / times - 0.5,
}
_ROUNDINGS: dict[bytes, Callable[[Any], Any]] = {
    b"floor": np.floor,
    b"round_prefer_floor": lambda x: np.ceil(x - 0.5),
    b"round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


class _OtherForm(Exception):
    """The operator has inputs or attributes that its node does not."""


class Trunk:
    """Takes a network's operators in order, and adds their nodes to the prober's builder."""

    def __init__(self, prober: Prober) -> None:
        self._prober, self._builder = prober, prober.builder
        self._recognised: dict[int, tuple[Probed, int | None]] = {}

    def outputs_of(self, operator: Any, inputs: list[Value]) -> list[Value]:
        kind, attributes = operator.op_type, attributes_of(operator)
        if operator.domain not in ("", "ai.onnx"):
            raise NotLowered(f"its {describe(operator)} is a custom operator")
        if kind == "Shape":
            lengths = self._prober.shape(inputs[0])[attributes.get("start") : attributes.get("end")]
            return [np.array(lengths, np.int64)]
        are_floats = all(isinstance(x, Feature) or _is_fp32(x) for x in inputs)
        if kind == "Identity" or (are_floats and (kind == "CastLike" or is_float_cast(operator))):
            return inputs[:1]
        if kind == "CastLike":  # Only the type of its second input counts.
            inputs = [inputs[0], np.empty(0, self._prober.array(inputs[1]).dtype)]
        if kind == "Split":
            attributes["num_outputs"] = len(operator.output)
        if kind in _READERS and any(isinstance(x, tuple) for x in inputs):
            with suppress(_OtherForm):
                steps = _READERS[kind](self, kind, [*inputs, *[None] * 4], attributes)
                if len(steps) == len([x for x in operator.output if x]):
                    return list(map(Feature, steps))
        # Only the tail's weighted mean of a box's bins is a convolution worth probing.
        if kind == "Conv" and self._prober.shape(inputs[1])[::2] != (1, 1):
            raise NotLowered(
                f"fastdet does not know the form or the input of its {describe(operator)}"
            )
        return self._prober.run(operator, inputs)

    def _step(self, value: Value) -> int:
        """The step that gives a value. Probed values may turn out to be those of a node."""
        if isinstance(value, Feature):
            return value.step
        if isinstance(value, Probed):
            if id(value) not in self._recognised:
                self._recognised[id(value)] = value, blocks.as_step(self._prober, value)
            if (step := self._recognised[id(value)][1]) is not None:
                return step
        raise _OtherForm

    def _add(self, node: Node, *inputs: Value) -> list[int]:
        try:
            step = self._builder.add(node, *map(self._step, inputs))
        except nodes.ShapeError:
            raise _OtherForm from None
        _require(min(self._builder.shapes[step]) > 0)
        return [step]

    def _convolution(self, _: str, inputs: list[Value], attributes: dict[str, Any]) -> list[int]:
        x, kernel = inputs[0], _weights(inputs[1])
        bias = kernel.new_zeros(len(kernel)) if inputs[2] is None else _weights(inputs[2])
        window, groups = self._window(x, kernel.shape[2:], attributes), attributes.get("group", 1)
        _require(bias.shape == kernel.shape[:1] and groups > 0 and len(kernel) % groups == 0)
        conv = Convolution(kernel, bias, window, groups)
        step = blocks.after_space_to_depth(self._prober, x, conv) if isinstance(x, Probed) else None
        return self._add(conv, x) if step is None else [step]

    def _pool(self, kind: str, inputs: list[Value], attributes: dict[str, Any]) -> list[int]:
        x, window = inputs[0], self._window(inputs[0], attributes["kernel_shape"], attributes)
        _require(window.dilation == 1 and max(window.padding) < window.size)
        _require(not attributes.get("ceil_mode") or window.stride == (1, 1))
        if kind == "MaxPool" or (any(window.padding) and not attributes.get("count_include_pad")):
            return self._add(nodes.Pool(window, average=kind != "MaxPool"), x)
        # A mean that counts every cell is a depthwise convolution, which has kernels.
        channels, size = self._prober.shape(x)[1], window.size
        kernel = torch.full((channels, 1, size, size), size**-2, device="cpu")
        return self._add(Convolution(kernel, kernel.new_zeros(channels), window, channels), x)

    def _window(self, x: Value, sides: Any, attributes: dict[str, Any]) -> Window:
        size, (down, across) = self._prober.shape(x)[2:], attributes.get("strides", (1, 1))[-2:]
        dilations, padding = attributes.get("dilations", (1, 1)), attributes.get("pads", (0,) * 4)
        _require(len(sides) == len(size) == 2 and sides[0] == sides[1] and len({*dilations}) == 1)
        _require(min(down, across, *dilations, *sides) > 0 and min(padding) >= 0)
        if (mode := attributes.get("auto_pad", b"NOTSET")).startswith(b"SAME"):
            # The padding must hold at other input sizes too, so the strides must divide this one.
            _require(size[0] % down == size[1] % across == 0)
            totals = [max(0, dilations[0] * (sides[0] - 1) + 1 - step) for step in (down, across)]
            less, more = [total // 2 for total in totals], [-(-total // 2) for total in totals]
            padding = less + more if mode == b"SAME_UPPER" else more + less
        top, left, bottom, right = padding
        return Window(sides[0], (down, across), (top, left, bottom, right), dilations[0])

    def _activation(self, kind: str, inputs: list[Value], attributes: dict[str, Any]) -> list[int]:
        name = _ACTIVATIONS.get(kind) or _BY_SLOPE.get(np.float32(attributes.get("alpha", 0.01)))
        _require(name and isinstance(inputs[0], Feature))
        return self._add(Add(str(name)), inputs[0])

    def _arithmetic(self, kind: str, inputs: list[Value], _: dict[str, Any]) -> list[int]:
        x, other = inputs[:2]
        if isinstance(x, np.ndarray) and kind in ("Add", "Mul"):
            x, other = other, x
        _require(isinstance(x, Feature) or isinstance(other, Feature))
        shape = self._prober.shape(x)
        if isinstance(other, np.ndarray):
            lengths = (1,) * (4 - other.ndim) + other.shape
            _require(lengths in ((1, 1, 1, 1), (1, shape[1], 1, 1)))
            values = _weights(other).flatten().expand(shape[1])
            if kind in ("Add", "Sub"):
                return self._scaled(
                    x, torch.ones_like(values), values if kind == "Add" else -values
                )
            return self._scaled(
                x, values if kind == "Mul" else 1 / values, torch.zeros_like(values)
            )
        _require(shape == self._prober.shape(other))
        if kind == "Add":
            return self._add(Add(), x, other)
        _require(kind == "Mul" and isinstance(x, Feature) and isinstance(other, Feature))
        value, gate = sorted(map(self._step, (x, other)))
        _require(self._builder.steps.get(gate) == (Add("logistic"), (value,)))
        return self._add(Add("swish"), Feature(value))

    def _batch_norm(self, _: str, inputs: list[Value], attributes: dict[str, Any]) -> list[int]:
        scale, offset, mean, variance = map(_weights, inputs[1:5])
        _require(not attributes.get("training_mode") and scale.ndim == 1)
        factor = scale / (variance + attributes.get("epsilon", 1e-5)).sqrt()
        return self._scaled(inputs[0], factor, offset - mean * factor)

    def _scaled(self, x: Value, factors: torch.Tensor, offsets: torch.Tensor) -> list[int]:
        if (factors == factors[0]).all():
            return self._add(nodes.Rescale(float(factors[0]), offsets.contiguous()), x)
        kernel = factors.reshape(-1, 1, 1, 1)
        return self._add(Convolution(kernel, offsets.contiguous(), Window(), len(kernel)), x)

    def _concat(self, _: str, inputs: list[Value], attributes: dict[str, Any]) -> list[int]:
        _require(attributes["axis"] in (1, -3) and any(isinstance(x, Feature) for x in inputs))
        return self._add(nodes.Join(), *(x for x in inputs if x is not None))

    def _split(self, _: str, inputs: list[Value], attributes: dict[str, Any]) -> list[int]:
        _require(isinstance(inputs[0], Feature) and attributes.get("axis") in (1, -3))
        channels, count = self._prober.shape(inputs[0])[1], attributes["num_outputs"]
        even = [min(each := -(-channels // count), channels - x * each) for x in range(count)]
        widths = attributes.get("split") or (even if inputs[1] is None else _numbers(inputs[1]))
        _require(sum(widths) == channels)
        edges = pairwise(accumulate(widths, initial=0))
        return [self._add(nodes.Slice(*ends), inputs[0])[0] for ends in edges]

    def _slice(self, _: str, inputs: list[Value], attributes: dict[str, Any]) -> list[int]:
        _require(isinstance(inputs[0], Feature) and not attributes and inputs[3] is not None)
        _require(
            _numbers(inputs[3]) in ([1], [-3]) and (inputs[4] is None or _numbers(inputs[4]) == [1])
        )
        kept = range(self._prober.shape(inputs[0])[1])[
            _numbers(inputs[1])[0] : _numbers(inputs[2])[0]
        ]
        return self._add(nodes.Slice(kept.start, kept.stop), inputs[0])

    def _pad(self, _: str, inputs: list[Value], attributes: dict[str, Any]) -> list[int]:
        """Older exporters put one that adds nothing before an average pool."""
        _require(not any(attributes.get("pads") or _numbers(inputs[1])))
        return [self._step(inputs[0])]

    def _resize(self, _: str, inputs: list[Value], attributes: dict[str, Any]) -> list[int]:
        shape, is_old = self._prober.shape(inputs[0]), self._prober.opset < 11
        factors = inputs[1 if is_old else 2]
        _require(len(shape) == 4 and "axes" not in attributes)
        if inputs[3] is not None:
            factors = np.divide(_numbers(inputs[3]), shape)
        *outer, times, across = _numbers(factors)
        _require(outer == [1, 1] and times == across == int(times) > 0)
        _require(attributes.get("mode", b"nearest") == b"nearest")
        _require(attributes.get("keep_aspect_ratio_policy", b"stretch") == b"stretch")
        if not is_old:
            place = _SOURCE_PLACES.get(
                attributes.get("coordinate_transformation_mode", b"half_pixel")
            )
            rounded = _ROUNDINGS.get(attributes.get("nearest_mode", b"round_prefer_floor"))
            second_cell = np.arange(times, 2 * times)
            _require(place and rounded and (rounded(place(second_cell, times)) == 1).all())
        return (
            self._add(nodes.Upsample(int(times)), inputs[0])
            if times > 1
            else [self._step(inputs[0])]
        )


_READERS: dict[str, Callable[[Trunk, str, list[Value], dict[str, Any]], list[int]]] = {
    "Conv": Trunk._convolution,
    **dict.fromkeys(("MaxPool", "AveragePool"), Trunk._pool),
    **dict.fromkeys((*_ACTIVATIONS, "LeakyRelu"), Trunk._activation),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), Trunk._arithmetic),
    "BatchNormalization": Trunk._batch_norm,
    "Concat": Trunk._concat,
    "Split": Trunk._split,
    "Slice": Trunk._slice,
    "Pad": Trunk._pad,
    **dict.fromkeys(("Resize", "Upsample"), Trunk._resize),
}


def _require(condition: object) -> None:
    if not condition:
        raise _OtherForm


def _is_fp32(value: Value) -> bool:
    return (
        getattr(value.values if isinstance(value, Probed) else value, "dtype", None) == np.float32
    )


def _weights(value: Value) -> torch.Tensor:
    _require(isinstance(value, np.ndarray) and _is_fp32(value))
    return torch.from_numpy(np.array(value))


def _numbers(value: Value) -> list[Any]:
    _require(isinstance(value, np.ndarray))
    return list(np.ravel(value).tolist())  # type: ignore[arg-type]
