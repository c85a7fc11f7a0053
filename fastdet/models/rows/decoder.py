"""Selecting detections from a network's table of predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastdet import ops
from fastdet.models.decoder import HeadDecoder
from fastdet.models.rows.layouts import RowLayout
from fastdet.options import Backend
from fastdet_kernels.box_coding import BoxCoding
from fastdet_kernels.settings import MAX_SCORES

_MOST_OF_RF_DETR = 300


@dataclass(frozen=True)
class RowDecoder(HeadDecoder):
    """The network has one head, which is the table."""

    spec: RowLayout
    num_classes: int

    @property
    def nms_rules(self) -> Mapping[str, Any]:  # type: ignore[override]
        return {**self.spec.nms_rules, "centred": self.spec.boxes != "corners"}

    @property
    def most_detections(self) -> int:  # type: ignore[override]
        return _MOST_OF_RF_DETR if self.spec.logits else MAX_SCORES

    @property
    def network_numbers_classes(self) -> bool:  # type: ignore[override]
        return self.spec.finished

    def detect(
        self,
        heads: Sequence[Tensor],
        size: tuple[int, int],
        settings: ops.NmsSettings,
        content: Tensor | None,
        class_mask: Tensor | None,
        backend: Backend,
    ) -> ops.PaddedDetections:
        layout = self.spec
        rows = layout.rows(heads[0])
        scores = rows[..., 4] if layout.finished else rows[..., layout.first_class_column :]
        return ops.padded_nms(
            rows[..., :4],
            scores.float().sigmoid() if layout.logits else scores,
            settings,
            class_ids=rows[..., 5].long() if layout.finished else None,
            objectness=rows[..., 4] if layout.has_objectness else None,
            class_mask=class_mask,
            input_size=(1, 1) if layout.in_fractions else size,
            content=content,
            strides=layout.strides,
            backend=backend,
        )

    def decode(self, heads: Sequence[Tensor], size: tuple[int, int], backend: Backend) -> Tensor:
        layout = self.spec
        rows = layout.rows(heads[0]).float()
        centres, sizes, scores = rows[..., :2], rows[..., 2:4], rows[..., 4:]
        if layout.boxes == "corners":
            centres, sizes = (centres + sizes) / 2, sizes - centres
        if layout.in_fractions:
            centres, sizes = (x * rows.new_tensor(size[::-1]) for x in (centres, sizes))
        if layout.logits:
            scores = scores.sigmoid()
        if layout.finished:
            is_class = rows[..., 5:] == torch.arange(self.num_classes, device=rows.device)
            scores = rows[..., 4:5] * is_class
        if layout.strides:
            cells, strides = _cells(BoxCoding(*size, layout.strides)).to(rows.device).split(2, 1)
            centres, sizes = (centres + cells) * strides, sizes.exp() * strides
        objectness = [] if layout.has_objectness else [torch.ones_like(rows[..., :1])]
        return torch.cat([centres, sizes, *objectness, scores], 2)


def _cells(coding: BoxCoding) -> Tensor:
    """Each row's column, row and stride in its grid."""
    levels, count = coding.levels()
    cells = torch.empty(count, 3, device="cpu")
    for first_row, columns, stride in levels:  # Each level overwrites the rest of the one before.
        cell = torch.arange(count - first_row, device="cpu")
        cells[first_row:, 0], cells[first_row:, 1] = cell % columns, cell // columns
        cells[first_row:, 2] = stride
    return cells
