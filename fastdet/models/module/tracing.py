"""A module as an ONNX graph in memory, so that the importer of ONNX files can lower it."""

import io
import threading
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastdet.models.importer import Lowered, NotLowered, lower_onnx
from fastdet.models.module.network import copy_of, outputs_of

_OPSET = 17
_ONE_AT_A_TIME = threading.Lock()  # The exporter keeps its state for the whole process.


def lower_module(module: nn.Module, shape: tuple[int, int, int], output: int) -> Lowered:
    """`output` says which of the module's main tensors is its table."""
    import onnx

    if not any(isinstance(x, nn.Conv2d) for x in module.modules()):
        raise NotLowered("it has no Conv2d")
    file = io.BytesIO()
    try:
        with _ONE_AT_A_TIME, torch.inference_mode(False), warnings.catch_warnings(action="ignore"):
            # A trace would keep such a value as a constant.
            warnings.filterwarnings("error", "Converting a tensor to a (NumPy array|Python list)")
            table_of = _TableOf(copy_of(module).cpu(), output).eval()
            example = torch.zeros(1, *shape, device="cpu")
            with _RefusingBranches(example):
                table_of(example)
            torch.onnx.export(
                table_of, (example,), file,  # type: ignore[arg-type]
                input_names=["image"], opset_version=_OPSET, dynamo=False,
            )  # fmt: skip
    except NotLowered:
        raise
    except Exception as error:  # It is the user's code.
        raise NotLowered(f"it cannot be traced ({error!r:.100})") from error
    return lower_onnx(onnx.ModelProto.FromString(file.getvalue()), "image", (1, *shape))


class _TableOf(nn.Module):
    def __init__(self, module: nn.Module, output: int) -> None:
        super().__init__()
        self.module, self.output = module, output

    def forward(self, batch: Tensor) -> Tensor:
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
