"""The tables that newer detectors give, and the input that each family was trained on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor

from fastdet.models.model import EvaluationSettings
from fastdet.options import Layout, Scaling
from fastdet_kernels.sampling import DARKNET_STYLE, InputStyle

_BEST_CLASS = {"multi_label": False}
# No overlap is above 2, so nothing is suppressed, whatever the caller's `iou`.
_NO_NMS = {"iou": 2.0}


@dataclass(frozen=True)
class RowLayout:
    """How to read a table. A row starts with its box, by default in the input's pixels."""

    style: InputStyle
    evaluation: EvaluationSettings
    nms_rules: Mapping[str, Any] = field(default_factory=_BEST_CLASS.copy)
    boxes: Literal["centres", "corners", "cells"] = "centres"
    """cx, cy, w, h; or x1, y1, x2, y2; or YOLOX's offsets from a cell and logarithms of a size."""
    has_objectness: bool = True
    """Objectness follows the box, before the class scores."""
    finished: bool = False
    """The box is followed by one score and the number of its class."""
    logits: bool = False
    """The class columns are scores before their sigmoid."""
    rows_per_cell: int = 1
    """For each cell of the network's grids. It is 0 where the network selects its rows."""
    letterbox: bool = True
    scaling: Scaling = "0-1"
    needs_a_sign: bool = False
    """Other families' tables look the same, so the file or the user must name this layout."""
    transposed: bool = False
    """The table is [B, columns, rows]."""
    in_fractions: bool = False
    """Boxes are fractions of the input's width and height."""
    strides: tuple[int, ...] = ()
    """The strides of the grids, if boxes are relative to their cells."""
    extra_columns: int = 0
    """So many columns at the end hold masks or keypoints, and are not read."""

    @property
    def first_class_column(self) -> int:
        return 4 + self.has_objectness

    def rows(self, output: Tensor) -> Tensor:
        """The network's output as [B, rows, columns], without a copy."""
        rows = output.mT if self.transposed else output
        return rows[..., : -self.extra_columns] if self.extra_columns else rows


_YOLOV5 = RowLayout(InputStyle("centre", 114.0), EvaluationSettings(0.001, 0.6, 300))
_YOLOV8 = replace(_YOLOV5, evaluation=EvaluationSettings(0.001, 0.7, 300), has_objectness=False)
_YOLOX = RowLayout(InputStyle("corner", 114.0, bgr=True), EvaluationSettings(0.005))
_DEEPSTREAM = replace(_YOLOV8, boxes="corners", finished=True)
_END_TO_END = replace(_DEEPSTREAM, nms_rules=_NO_NMS, rows_per_cell=0)
_DETR = replace(_END_TO_END, letterbox=False, needs_a_sign=True)
_RTDETR = replace(_DETR, boxes="centres", in_fractions=True)

# A name has a line for each of its forms, with the usual one first.
LAYOUTS: list[tuple[Layout, RowLayout]] = [
    ("yolov8", replace(_YOLOV8, transposed=True)),
    ("yolov5", replace(_YOLOV5, rows_per_cell=3)),
    ("yolov5", _YOLOV5),  # YOLOv6.
    ("yolox", replace(_YOLOX, boxes="cells", scaling="0-255")),
    ("yolox", replace(_YOLOX, boxes="cells", scaling="imagenet")),  # Before 0.1.1, and ByteTrack.
    ("yolox", replace(_YOLOX, scaling="0-255")),  # As a module, it decodes its own boxes.
    ("deepstream", _DEEPSTREAM),
    ("deepstream", replace(_DEEPSTREAM, rows_per_cell=3)),
    ("deepstream", replace(_DEEPSTREAM, style=_YOLOX.style, scaling="0-255")),
    ("end2end", _END_TO_END),
    ("detr", _DETR),
    ("rtdetr", _RTDETR),
    ("rtdetr", replace(_RTDETR, finished=False, nms_rules=_NO_NMS | _BEST_CLASS)),
    ("rfdetr", replace(_RTDETR, finished=False, logits=True, scaling="imagenet")),
    ("fastdet", RowLayout(DARKNET_STYLE, EvaluationSettings(0.005), {}, needs_a_sign=True)),
]
