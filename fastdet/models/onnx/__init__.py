"""ONNX files, which run on fastdet's own graph or else in ONNX Runtime."""

from fastdet.models.onnx.loading import is_onnx, load_onnx

__all__ = ["is_onnx", "load_onnx"]
