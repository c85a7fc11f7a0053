"""Object detection with Darknet and SSD models, on PyTorch, with fused decode and NMS."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastdet.imports import advice
from fastdet_kernels.errors import FastdetError

if TYPE_CHECKING:
    from fastdet import ops
    from fastdet.compat.torchvision import accelerate
    from fastdet.detections import Detections
    from fastdet.detector import Detector
    from fastdet.evaluation import Evaluation, evaluate
    from fastdet.loading import load
    from fastdet.store.reading import SavedFrame, read
    from fastdet.streams.video_frames import VideoFrame

__all__ = [
    "Detections",
    "Detector",
    "Evaluation",
    "FastdetError",
    "SavedFrame",
    "VideoFrame",
    "accelerate",
    "evaluate",
    "load",
    "ops",
    "read",
]

_HOMES = {
    "Detections": "detections",
    "Detector": "detector",
    "Evaluation": "evaluation",
    "SavedFrame": "store.reading",
    "VideoFrame": "streams.video_frames",
    "accelerate": "compat.torchvision",
    "evaluate": "evaluation",
    "load": "loading",
    "read": "store.reading",
}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `fastdet --help` should not wait for.
    if name == "ops":
        return import_module("fastdet.ops")
    if name in _HOMES:
        try:
            return getattr(import_module(f"fastdet.{_HOMES[name]}"), name)
        except ImportError as error:
            if what_to_do := advice(error):
                raise FastdetError(what_to_do) from error
            raise
    raise AttributeError(f"module 'fastdet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
