"""Choosing between the Triton kernels and the portable ones."""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from fastdet.ops import library
from fastdet.options import Backend, check_choice
from fastdet_kernels.anchor_free_spec import AnchorFreeSpec
from fastdet_kernels.box_coding import BoxCoding
from fastdet_kernels.errors import FastdetError
from fastdet_kernels.padded import PaddedDetections
from fastdet_kernels.sampling import ByteImage, InputStyle
from fastdet_kernels.settings import NmsSettings
from fastdet_kernels.ssd_spec import SsdSpec
from fastdet_kernels.yolo_spec import YoloSpec


class Kernels(Protocol):
    """What `fastdet_kernels.gpu` and `fastdet_kernels.cpu` both provide."""

    def anchor_free_detect(
        self,
        boxes: Sequence[Tensor],
        logits: Sequence[Tensor],
        objectness: Sequence[Tensor],
        spec: AnchorFreeSpec,
        input_size: tuple[int, int],
        settings: NmsSettings,
        content: Tensor | None,
        class_mask: Tensor | None,
    ) -> PaddedDetections:
        """`objectness` is empty for a network that has none."""

    def nms(
        self, boxes: Tensor, scores: Tensor, class_ids: Tensor | None, iou: float
    ) -> Tensor: ...

    def padded_nms(
        self,
        boxes: Tensor,
        scores: Tensor,
        settings: NmsSettings,
        class_ids: Tensor | None,
        objectness: Tensor | None,
        class_mask: Tensor | None,
        content: Tensor | None,
        coding: BoxCoding | None,
    ) -> PaddedDetections: ...

    def preprocess(
        self,
        images: Sequence[ByteImage],
        size: tuple[int, int],
        channels: int,
        letterbox: bool,
        bgr: bool,
        style: InputStyle,
        device: torch.device,
    ) -> Tensor: ...

    def ssd_decode(
        self, locations: Sequence[Tensor], logits: Sequence[Tensor], spec: SsdSpec
    ) -> tuple[Tensor, Tensor]: ...

    def ssd_detect(
        self,
        locations: Sequence[Tensor],
        logits: Sequence[Tensor],
        spec: SsdSpec,
        settings: NmsSettings,
        class_mask: Tensor | None,
    ) -> PaddedDetections: ...

    def yolo_decode(
        self, heads: Sequence[Tensor], spec: YoloSpec, input_size: tuple[int, int]
    ) -> Tensor: ...

    def yolo_detect(
        self,
        heads: Sequence[Tensor],
        spec: YoloSpec,
        input_size: tuple[int, int],
        settings: NmsSettings,
        content: Tensor | None,
        class_mask: Tensor | None,
    ) -> PaddedDetections: ...


@cache
def kernels_for(backend: Backend, device: torch.device) -> Kernels:
    """The kernels of a backend. Each package is imported only if it is chosen."""
    check_choice("backend", backend, Backend)
    if backend == "triton" or (backend == "auto" and device.type == "cuda"):
        try:
            return _triton_kernels(device)
        except Exception as error:  # A missing compiler, header, driver or cache each has its own.
            problem = f"Triton cannot run on {device}: {error}"
            if backend == "triton":
                raise FastdetError(problem) from error
            warnings.warn(f"{problem}. The kernels will run on the CPU.", stacklevel=4)
    from fastdet_kernels import cpu

    return cpu


def uses_triton(backend: Backend, device: torch.device) -> bool:
    return getattr(kernels_for(backend, device), "__name__", "") == "fastdet_kernels.gpu"


def _triton_kernels(device: torch.device) -> Kernels:
    from fastdet_kernels import gpu
    from fastdet_kernels.gpu.launch import probe

    probe(device)
    return gpu


library.register(kernels_for)
