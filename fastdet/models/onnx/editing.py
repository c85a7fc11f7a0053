"""Small changes to an ONNX graph in memory, and questions about it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np


class Editor:
    """Changes the graph of an `onnx.ModelProto` in place. Values go by their names."""

    def __init__(self, model: Any) -> None:
        self.graph, self._added = model.graph, 0
        self._makers = {name: node for node in self.graph.node for name in node.output if name}
        self._weights = {x.name: x for x in self.graph.initializer}

    @property
    def inputs(self) -> list[Any]:
        return [x for x in self.graph.input if x.name not in self._weights]

    def constant_in(self, name: str) -> np.ndarray | None:
        """The value of this name, if the file holds it."""
        from onnx.numpy_helper import to_array

        tensor = self._weights.get(name)
        for node in self.leading_to(name, through=lambda kind: kind == "Identity"):
            if node.op_type == "Identity" and node.input:
                tensor = self._weights.get(node.input[0])
            elif node.op_type == "Constant":
                tensor = next((x.t for x in node.attribute if x.name == "value"), None)
        try:
            return None if tensor is None else to_array(tensor)
        except (TypeError, ValueError, KeyError):  # Whatever runs the file names its damage.
            return None

    def leading_to(self, *names: str, through: Callable[[str], bool] = bool) -> Iterator[Any]:
        """The operators that these values come from, back to the kinds that `through` refuses."""
        waiting, seen = list(names), set(names)
        while waiting:
            if node := self._makers.get(waiting.pop()):
                yield node
                if through(node.op_type):
                    waiting += (new := set(node.input) - seen)
                    seen |= new

    def constant(self, values: Any, dtype: Any = np.int64) -> str:
        from onnx.numpy_helper import from_array

        return self.add("Constant", value=from_array(np.array(values, dtype)))

    def add(self, kind: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """The output of a new operator, which runs as soon as its inputs are there."""
        from onnx.helper import make_node

        self._added += 1
        nodes, name = self.graph.node, f"fastdet/{kind}_{self._added}"
        after = (index for index, x in enumerate(nodes, 1) if not set(inputs).isdisjoint(x.output))
        place = max(after, default=0)
        nodes.insert(place, make_node(kind, inputs, [output or name], name, **attributes))
        self._makers[output or name] = nodes[place]
        return output or name

    def keep_output(self, output: Any) -> None:
        """Make this `ValueInfoProto` the only output, and drop the operators of the others."""
        kept = type(output)()
        kept.CopyFrom(output)
        del self.graph.output[:]
        self.graph.output.append(kept)
        nodes = self.graph.node
        # A branch or a loop reads values without listing them.
        if not any(x.HasField("g") for node in nodes for x in node.attribute):
            needed = {name for node in self.leading_to(kept.name) for name in node.output}
            for index in reversed(range(len(nodes))):
                if needed.isdisjoint(nodes[index].output):
                    del nodes[index]


def lengths_of(value: Any) -> list[int | None]:
    """The declared shape of an input or output, with None for an axis of any length."""
    return [x.dim_value if x.dim_value > 0 else None for x in value.type.tensor_type.shape.dim]
