"""Lowering an ONNX detector to our graph and a fused decoder. Modules come this way too.

`trunk` turns the operators that it knows into nodes. Exporters write the rest in many ways, so
`probing` runs those operators on made-up values, and `blocks` and `tails` compare what comes out
with what our own nodes and decoders give. Whatever does not match raises `NotLowered`.
"""

from fastdet.models.importer.lowering import Lowered, lower_onnx
from fastdet.models.importer.probing import NotLowered

__all__ = ["Lowered", "NotLowered", "lower_onnx"]
