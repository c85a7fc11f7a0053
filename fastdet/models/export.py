"""A model as ONNX, with its decode. The kernels cannot go along, so that is in plain ops."""

import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from fastdet.files import StrPath, replacing
from fastdet.graph.graph import Graph
from fastdet.models.model import Model
from fastdet.models.onnx.metadata import export_entries
from fastdet_kernels.errors import FastdetError

OPSET = 18


class GraphModule(nn.Module):
    """A graph in the form that PyTorch's exporters take."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph

    def forward(self, batch: Tensor) -> list[Tensor]:
        return self.graph(batch)


def export_onnx(model: Model, path: StrPath) -> None:
    """Write a graph from "images" to "predictions" that does what `Detector.decode` does."""
    if not find_spec("onnxscript"):
        raise FastdetError("exporting needs ONNX Script. Run: pip install onnxscript")
    if Path(path).resolve() in [file.resolve() for file in model.files]:
        raise FastdetError(f"{path}: this is an input, so the export will not replace it")
    if not isinstance(model.network, Graph) or "layout" in model.reading:
        raise FastdetError("only Darknet and SSD models can be exported")
    network, size = GraphModule(model.network), model.input.size
    example = torch.zeros(2, model.input.channels, *size)
    decode = model.decoder.plain_decode(network(example[:1]), size)
    with replacing(Path(path)) as partial, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch's own deprecations, which a user cannot act on.
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        program = torch.onnx.export(
            nn.Sequential(network, decode).eval(), (example,),
            input_names=["images"], output_names=["predictions"], opset_version=OPSET,
            dynamic_shapes=({0: "batch"},), verbose=False,
        )  # fmt: skip
        assert program is not None
        program.model.metadata_props.update(export_entries(model))
        partial.write_bytes(program.model_proto.SerializeToString())
