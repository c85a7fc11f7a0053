"""What the detector needs to know of a model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from fastdet.graph.graph import Graph
from fastdet.models.decoder import HeadDecoder
from fastdet.models.network import Network
from fastdet.options import DEFAULT_IOU, Precision
from fastdet_kernels.sampling import DARKNET_STYLE, InputStyle, Placement, area_of


@dataclass(frozen=True)
class InputFormat:
    """A network takes colour or grey pictures at this (height, width)."""

    size: tuple[int, int]
    channels: int
    letterbox: bool
    float_resize: bool = False
    """Resized pixels are not rounded to bytes."""
    style: InputStyle = DARKNET_STYLE
    stride: int | None = None
    """If given, `size` is only the largest input, and a picture is padded to a multiple of this."""

    def for_picture(self, size: tuple[int, int]) -> "InputFormat":
        """The format with the one size that a picture of this (height, width) gets."""
        if not self.stride:
            return self
        *_, width, height = area_of(size, self.size, True, self.style.placement).content
        rows, columns = (math.ceil(x / self.stride - 1e-9) * self.stride for x in (height, width))
        placement: Placement = "snug" if self.style.placement == "centre" else self.style.placement
        style = self.style._replace(placement=placement)
        return replace(self, size=(rows, columns), style=style, stride=None)


@dataclass(frozen=True)
class EvaluationSettings:
    """How the model's own program measures it."""

    conf: float
    iou: float = DEFAULT_IOU
    max_det: int | None = None
    max_per_class: int | None = None
    datasets: tuple[str, ...] = ()
    tile: int | None = None
    reduce_jpeg: bool = False
    agnostic: bool = False
    class_conf: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Model:
    network: Graph | Network
    input: InputFormat
    decoder: HeadDecoder
    names: tuple[str, ...]
    evaluation: EvaluationSettings
    largest_layer: int
    """The number of values in the network's largest layer, for one image."""
    files: tuple[Path, ...]
    """All the files that the network and its weights were read from."""
    device: str = "auto"
    """The device that the model's config asks for."""
    batch_size: int | None = None
    """The batch size that the model's config asks for."""
    precision: Precision = "auto"
    """The only precision in which the network runs, if its file fixes one."""
    check_size: Callable[[tuple[int, int]], object] | None = None
    """Raises a FastdetError unless the network takes an input of this (height, width)."""
    not_lowered: str | None = None
    """Where an ONNX file or a module runs as it is: in what, and why it is no `Graph`."""
    gpu_problem: Callable[[torch.device], str | None] | None = None
    """Says why the network cannot run on a GPU that works, if it cannot."""
    reading: Mapping[str, Any] = field(default_factory=dict)
    """How the files were read, where they allow several ways. Jobs store this as JSON."""

    @property
    def spec(self) -> Any:
        """The description of the heads that the family's ops take."""
        return self.decoder.spec
