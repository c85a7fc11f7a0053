"""Running the ONNX operators that are no node of ours, on constants and on made-up values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fastdet.graph.graph import GraphBuilder
from fastdet.graph.nodes import Add, Join

# On a network's values, these do the same everywhere, so a probe shows all that they do. A Clip
# could wait for a value that no probe has.
_ON_VALUES = frozenset(
    """
    Add Cast CastLike Concat Conv Div Exp Expand Flatten Gather GatherElements GatherND Identity
    MatMul Mod Mul Pow ReduceMax ReduceSum Reshape ScatterND Sigmoid Slice Softmax SpaceToDepth
    Split Squeeze Sub Tile TopK Transpose Unsqueeze
    """.split()  # noqa: SIM905
)
_ON_CONSTANTS = _ON_VALUES | frozenset(
    """
    And Ceil Constant ConstantOfShape Equal Floor Greater Less Max Min Neg Not Or Range
    Reciprocal ReduceProd Shape Size Sqrt Where
    """.split()  # noqa: SIM905
)
_MOST_VALUES = 2**28
_FLOAT, _FLOAT16 = 1, 10  # ONNX's numbers for these types.


class NotLowered(Exception):
    """The network has something that we do not know exactly. The message says what."""


class Feature(NamedTuple):
    """The output of a step of our graph."""

    step: int


class Probed(NamedTuple):
    """What operators that are no node of ours make of some features' made-up values."""

    values: np.ndarray
    steps: frozenset[int]


Value = Feature | Probed | np.ndarray | None
"""A bare array is a constant, and None an optional input that is left out."""


class Prober:
    """Gives features their made-up values, and runs operators on them.

    Attributes:
        tolerance: How far a probe may lie from our own result, for values near 1.
    """

    def __init__(self, builder: GraphBuilder, batch: int, opset: int, is_fp16: bool) -> None:
        self.builder, self.batch, self.opset = builder, batch, opset
        self.tolerance = 5e-3 if is_fp16 else 2e-4  # An fp16 file has rounded constants.
        self._made_up: dict[int, np.ndarray] = {}
        self._random = np.random.default_rng(0)

    def leaves(self, step: int) -> set[int]:
        """The steps with random values that this one's come from. A tail may begin as nodes."""
        node, sources = self.builder.steps.get(step, (None, ()))
        if node in (Join(), Add("logistic")):
            return set().union(*map(self.leaves, sources))
        return {step}

    def made_up(self, step: int) -> np.ndarray:
        if step not in self._made_up:
            if self.leaves(step) == {step}:
                channels, *size = self.builder.shapes[step]
                # A cell's channels share a part, as the scores on one object do.
                shared, own = (
                    self._random.standard_normal((self.batch, count, *size), np.float32)
                    for count in (1, channels)
                )
                self._made_up[step] = shared + 1.5 * own
            else:
                node, sources = self.builder.steps[step]
                inputs = (torch.from_numpy(self.made_up(x)) for x in sources)
                self._made_up[step] = node.run(*inputs).numpy()
        return self._made_up[step]

    def shape(self, value: Value) -> tuple[int, ...]:
        if isinstance(value, Feature):
            return self.batch, *self.builder.shapes[value.step]
        return tuple(np.shape(self.array(value)))

    def agree(self, found: Any, expected: Any, scale: float = 1) -> bool:
        """Whether a probe's values are ours. `scale` is the size of the values that they mix."""
        found, expected, bound = np.asarray(found), np.asarray(expected), self.tolerance
        return found.shape == expected.shape and np.allclose(found, expected, bound, bound * scale)

    def run(self, operator: Any, inputs: Sequence[Value]) -> list[Value]:
        from onnx.helper import make_empty_tensor_value_info, make_graph
        from onnx.reference import ReferenceEvaluator

        steps = frozenset[int]().union(
            *(
                {x.step} if isinstance(x, Feature) else x.steps
                for x in inputs
                if isinstance(x, tuple)
            )
        )
        kind, arrays = operator.op_type, [self.array(x) for x in inputs]
        if kind not in (_ON_VALUES if steps else _ON_CONSTANTS) and not _tests_signs(kind, arrays):
            raise NotLowered(f"fastdet has no node for its {describe(operator)}")
        self._check(operator, arrays)
        try:
            with np.errstate(all="ignore"):
                # Given a bare operator, the evaluator would take it to be of the newest opset.
                outputs = [make_empty_tensor_value_info(x) for x in operator.output if x]
                alone = make_graph([operator], "probe", [], outputs)
                evaluator = ReferenceEvaluator(alone, opsets={"": self.opset})
                results = evaluator.run(None, dict(zip(operator.input, arrays, strict=True)))
        except Exception as error:
            raise NotLowered(f"its {describe(operator)} fails on a probe") from error
        results = [in_fp32(np.asarray(x)) for x in results]
        return [Probed(x, steps) if steps else x for x in results]

    def array(self, value: Value) -> Any:
        if isinstance(value, Feature):
            return self.made_up(value.step)
        return value.values if isinstance(value, Probed) else value

    def _check(self, operator: Any, arrays: list[Any]) -> None:
        kind, size = operator.op_type, 0.0
        axis = attributes_of(operator).get("axis", 1) if kind == "Softmax" else None
        # Before opset 13, a softmax takes all the later axes as one.
        if axis is not None and self.opset < 13 and axis not in (-1, arrays[0].ndim - 1):
            raise NotLowered(f"its {describe(operator)} spans several axes")
        if kind in ("ConstantOfShape", "Expand", "Tile"):
            size = math.prod(arrays[-1].tolist()) * (arrays[0].size if kind == "Tile" else 1)
        elif kind == "Range":
            size = (arrays[1].item() - arrays[0].item()) / (arrays[2].item() or 1)
        if size > _MOST_VALUES:
            raise NotLowered(f"its {describe(operator)} makes over {_MOST_VALUES:,} values")


def _tests_signs(kind: str, arrays: list[Any]) -> bool:
    """Whether it is a step of Python's `//` on indices, which exporters spell out by sign."""
    if kind == "Less":
        return arrays[0].dtype.kind == "i" and not arrays[1].any()
    return kind in ("And", "Equal", "Not", "Xor") and arrays[0].dtype == bool


def is_float_cast(operator: Any) -> bool:
    return operator.op_type == "Cast" and attributes_of(operator)["to"] in (_FLOAT, _FLOAT16)


def in_fp32(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype == np.float16 else array


def attributes_of(operator: Any) -> dict[str, Any]:
    from onnx.helper import get_attribute_value

    return {x.name: get_attribute_value(x) for x in operator.attribute}


def describe(operator: Any) -> str:
    return f"{operator.op_type[:40]} ({(operator.name or operator.output[0])[:80]!r})"
