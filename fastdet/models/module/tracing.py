"""A module as an ONNX graph in memory, so that the importer of ONNX files can lower it."""

import io
import threading
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastdet.models.decoder import HeadDecoder
from fastdet.models.importer import Lowered, NotLowered, lower_onnx
from fastdet.models.module.network import copy_of, outputs_of

_OPSET, _ROWS_TO_CHECK = 17, 16
_KEPT_AS_A_CONSTANT = "Converting a tensor to a NumPy array", "Converting a tensor to a Python list"
_ONE_AT_A_TIME = threading.Lock()  # The exporter keeps its state for the whole process.


class Trace(NamedTuple):
    lowered: Lowered
    picture: Tensor
    table: Tensor
    """What the module itself makes of the `picture`, which the trace has not seen."""

    def check(self, table_decoder: HeadDecoder) -> None:
        """Raises `NotLowered` unless the graph gives the best predictions of the module's table.

        A trace silently misses `.data`, writes through a view, and code that asks if it is traced.
        """
        graph, tail, _ = self.lowered
        size = graph.input.height, graph.input.width
        with torch.autocast("cpu", enabled=False):
            [found] = tail.decoder.decode(graph(self.picture), size, "torch")
        [expected] = table_decoder.decode([self.table.float()], size, "torch")
        scores = (expected[:, 4:5] * expected[:, 5:])[:, : found.shape[1] - 5]
        best, classes = scores.max(1)
        for row in best.argsort(descending=True)[:_ROWS_TO_CHECK]:
            same_box = found[:, :4].isclose(expected[row, :4], 1e-3, 0.1).all(1)
            own_scores = found[same_box, 4] * found[same_box, 5 + classes[row]]
            if not own_scores.isclose(best[row], 1e-2, 1e-6).any():
                raise NotLowered("its trace gives other results than the module does")


def trace_module(module: nn.Module, picture: Tensor, output: int) -> Trace:
    """`picture` is one input on the CPU. `output` numbers the table among the main tensors."""
    import onnx

    if not any(isinstance(x, nn.Conv2d) for x in module.modules()):
        raise NotLowered("it has no Conv2d")
    file = io.BytesIO()
    try:
        with (
            _ONE_AT_A_TIME,
            torch.inference_mode(False),
            warnings.catch_warnings(record=True, action="always") as warned,
        ):
            table_of = _TableOf(copy_of(module).cpu(), output).eval()
            with _RefusingBranches(example := picture.clone()):
                table = table_of(example).clone()
            torch.onnx.export(
                table_of, (torch.zeros_like(picture),), file,  # type: ignore[arg-type]
                input_names=["image"], opset_version=_OPSET, dynamo=False,
            )  # fmt: skip
    except NotLowered:
        raise
    except Exception as error:  # It is the user's code.
        reason = str(error).partition("\n")[0]
        raise NotLowered(f"it cannot be traced ({type(error).__name__}: {reason:.120})") from error
    if any(str(x.message).startswith(_KEPT_AS_A_CONSTANT) for x in warned):
        raise NotLowered("its Python code reads a tensor as an array or a list")
    model = onnx.ModelProto.FromString(file.getvalue())
    _, channels, height, width = picture.shape
    return Trace(lower_onnx(model, "image", (1, channels, height, width)), picture, table)


class _TableOf(nn.Module):
    def __init__(self, module: nn.Module, output: int) -> None:
        super().__init__()
        self.module, self.output = module, output

    def forward(self, batch: Tensor) -> Tensor:
        # The exporter turns this on, and would print its whole graph if it met an unknown operator.
        torch._C._jit_set_onnx_log_enabled(False)
        return outputs_of(self.module, batch)[self.output]


class _RefusingBranches(TorchDispatchMode):
    """Raises where Python reads a value that comes from the image, as a branch would."""

    def __init__(self, image: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._from_the_image = {id(image): image}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if any(id(x) in self._from_the_image for x in tree_leaves((args, kwargs))):
            if torch.Tag.data_dependent_output in op.tags:
                raise NotLowered("its Python code reads values of the picture")
            self._from_the_image |= {id(x): x for x in tree_leaves(result) if isinstance(x, Tensor)}
        return result
