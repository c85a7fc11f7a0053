"""How a family of models turns its raw heads into boxes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastdet.options import Backend
from fastdet_kernels.errors import FastdetError
from fastdet_kernels.padded import PaddedDetections
from fastdet_kernels.settings import MAX_SCORES, NmsSettings


class HeadDecoder(ABC):
    """The only part of inference that knows the family.

    Attributes:
        spec: The description of the heads that the family's ops take.
        nms_rules: The fields of `NmsSettings` that belong to the model. They come before a call's.
        network_numbers_classes: Class ids are values in the heads, so they may exceed the names.
        most_detections: The model keeps no more for one image, whatever a call asks for.
    """

    spec: Any
    nms_rules: Mapping[str, Any]
    network_numbers_classes = False
    most_detections: int = MAX_SCORES

    def to(self, device: torch.device) -> Self:
        """The decoder, with any tensors that it holds on `device`."""
        return self

    @abstractmethod
    def detect(
        self,
        heads: Sequence[Tensor],
        size: tuple[int, int],
        settings: NmsSettings,
        content: Tensor | None,
        class_mask: Tensor | None,
        backend: Backend,
    ) -> PaddedDetections:
        """Decode and NMS, for an input of this (height, width). Boxes are fractions of the image.

        This may be recorded in a CUDA graph, so it must not wait for the device.

        Args:
            content: For letterboxed images, each one's left, top, width and height [B, 4], as
                fractions of the input.
        """

    @abstractmethod
    def decode(self, heads: Sequence[Tensor], size: tuple[int, int], backend: Backend) -> Tensor:
        """Every prediction as [B, N, 5 + C]: cx, cy, w, h in pixels, objectness, class scores."""

    def plain_decode(self, heads: Sequence[Tensor], size: tuple[int, int]) -> nn.Module:
        """`decode` in plain PyTorch on the CPU, for heads of these shapes. Export uses it."""
        raise FastdetError("only Darknet and SSD models can be exported")


def rows_of(heads: Sequence[Tensor], fields: int) -> Tensor:
    """Heads [B, anchors * fields, H, W] as one [B, N, fields], by head, row, column and anchor."""
    flat = [x.permute(0, 2, 3, 1).reshape(-1, x[0].numel() // fields, fields) for x in heads]
    return torch.cat(flat, 1)
