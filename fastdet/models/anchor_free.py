"""Decoding the heads of anchor-free networks, such as YOLOv8 to YOLO26 and YOLOX."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastdet import ops
from fastdet.models.decoder import HeadDecoder, rows_of
from fastdet.options import Backend


@dataclass(frozen=True)
class AnchorFreeDecoder(HeadDecoder):
    """The network's heads are all the levels' boxes, then all their logits, then any objectness."""

    spec: ops.AnchorFreeSpec
    nms_rules: Mapping[str, Any]
    has_objectness: bool

    def detect(
        self,
        heads: Sequence[Tensor],
        size: tuple[int, int],
        settings: ops.NmsSettings,
        content: Tensor | None,
        class_mask: Tensor | None,
        backend: Backend,
    ) -> ops.PaddedDetections:
        boxes, logits, objectness = self._by_kind(heads)
        return ops.anchor_free_detect(
            boxes,
            logits,
            self.spec,
            size,
            settings,
            objectness=objectness,
            content=content,
            class_mask=class_mask,
            backend=backend,
        )

    def decode(self, heads: Sequence[Tensor], size: tuple[int, int], backend: Backend) -> Tensor:
        boxes, logits, objectness = self._by_kind([head.float() for head in heads])
        levels = zip(boxes, self.spec.strides, strict=True)
        pixels = rows_of([self._centres_and_sizes(head) * stride for head, stride in levels], 4)
        scores = rows_of(logits, self.spec.num_classes).sigmoid()
        if objectness is None:
            return torch.cat([pixels, torch.ones_like(scores[..., :1]), scores], 2)
        return torch.cat([pixels, rows_of(objectness, 1).sigmoid(), scores], 2)

    def _by_kind(
        self, heads: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor] | None]:
        levels = len(self.spec.strides)
        objectness = heads[2 * levels :] if self.has_objectness else None
        return heads[:levels], heads[levels : 2 * levels], objectness

    def _centres_and_sizes(self, head: Tensor) -> Tensor:
        """One level's boxes as [B, 4, H, W]: cx, cy, w, h in cells."""
        bins, height, width = self.spec.bins, *head.shape[2:]
        steps = torch.arange(max(bins, height, width), dtype=torch.float32, device=head.device)
        cells = torch.stack(torch.meshgrid(steps[:width], steps[:height], indexing="xy"))
        if bins > 1:
            head = (head.unflatten(1, (4, bins)).softmax(2) * steps[:bins, None, None]).sum(2)
        first, second = head[:, :2], head[:, 2:]
        if self.spec.coding == "yolox":
            return torch.cat([cells + first, second.exp()], 1)
        return torch.cat([cells + 0.5 + (second - first) / 2, first + second], 1)
