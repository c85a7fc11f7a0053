"""NMS on the decoded output of newer YOLO models, with the signatures that their scripts call."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdet.ops.arguments import check_tensor
from fastdet.ops.lost_images import check_no_image_is_lost
from fastdet.ops.suppression import padded_nms
from fastdet.ops.tracing import refuse_export
from fastdet.ops.unpadded import all_of
from fastdet.options import Backend
from fastdet_kernels.errors import FastdetError
from fastdet_kernels.padded import PaddedDetections

Classes = Sequence[int] | set[int] | int | Tensor | None
_Found = tuple[list[Tensor], Iterable[Tensor]]
"""Each image's detections, and their rows, which are made only if they are asked for."""


def non_max_suppression(
    prediction: Tensor | Sequence[Any],
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    classes: Classes = None,
    agnostic: bool = False,
    multi_label: bool = False,
    max_det: int = 300,
    nc: int = 0,
    max_time_img: float = 0.05,
    max_nms: int = 30000,
    max_wh: int = 7680,
    rotated: bool = False,
    end2end: bool = False,
    return_idxs: bool = False,
    *,
    labels: Sequence[Any] | None = (),
    in_place: bool = True,
    backend: Backend = "auto",
) -> list[Tensor] | tuple[list[Tensor], list[Tensor]]:
    """Ultralytics' function, for YOLOv8 and later. No time limit or cap applies but `max_det`.

    Args:
        prediction: [B, 4 + nc + extra, N]: cx, cy, w, h, class scores, then any mask coefficients.
            Or an end-to-end model's [B, N, 6], which is only filtered.

    Returns:
        For each image, [n, 6 + extra]: x1, y1, x2, y2, score, class, extra.
    """
    table = _checked(prediction, conf_thres, iou_thres, labels)
    if end2end or table.shape[2] == 6:
        found, rows = _filtered(table, conf_thres, classes, max_det)
    elif rotated:
        raise FastdetError("rotated: rotated boxes are not supported")
    else:
        table, end = table.mT, 4 + nc if nc else table.shape[1]
        rules = _rules(conf_thres, iou_thres, agnostic, multi_label)
        found, rows = _suppress(table, 4, end, classes, max_det, rules, backend)
    return (found, list(rows)) if return_idxs else found


def non_max_suppression_v5(
    prediction: Tensor | Sequence[Any],
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    classes: Classes = None,
    agnostic: bool = False,
    multi_label: bool = False,
    labels: Sequence[Any] | None = (),
    max_det: int = 300,
    nm: int = 0,
    *,
    backend: Backend = "auto",
) -> list[Tensor]:
    """Likewise for YOLOv5 and YOLOv7: [B, N, 5 + classes + nm], with objectness after the box."""
    table = _checked(prediction, conf_thres, iou_thres, labels)
    rules = _rules(conf_thres, iou_thres, agnostic, multi_label)
    return _suppress(table, 5, table.shape[2] - nm, classes, max_det, rules, backend)[0]


def _checked(prediction: Tensor | Sequence[Any], conf: float, iou: float, labels: Any) -> Tensor:
    refuse_export("non_max_suppression")
    if labels is not None and any(map(len, labels)):
        raise FastdetError("labels: adding known labels to the predictions is not supported")
    table: Tensor = prediction[0] if isinstance(prediction, list | tuple) else prediction  # type: ignore[assignment]
    check_tensor("prediction", table, ("B", "rows", "columns"))
    for name, value in ("conf_thres", conf), ("iou_thres", iou):
        if not 0 <= value <= 1:
            raise FastdetError(f"{name}: expected a number from 0 to 1, got {value!r}")
    return table.detach() if table.requires_grad else table


def _rules(conf: float, iou: float, agnostic: bool, multi_label: bool) -> dict[str, Any]:
    return {
        "conf": float(conf),
        "iou": float(iou),
        "agnostic": agnostic,
        "multi_label": multi_label,
    }


def _class_ids(classes: Classes) -> np.ndarray:
    listed = classes.tolist() if isinstance(classes, Tensor) else classes
    return np.ravel(list(listed) if isinstance(listed, set) else listed)  # type: ignore[arg-type]


def _filtered(table: Tensor, conf: float, classes: Classes, max_det: int) -> _Found:
    """The first rows that pass, of [B, N, x1 y1 x2 y2 score class ...].

    With so few rows, NumPy on the host is faster than PyTorch's calls on either device.
    """
    if table.shape[2] < 6:
        raise FastdetError(f"prediction: expected 6 values for each box, got {table.shape[2]}")
    if table.dtype is not torch.float32:
        conf = torch.tensor(conf, dtype=table.dtype).item()  # As a comparison would round it.
        table = table.float()
    values = table.numpy(force=True)
    passing = values[..., 4] > np.float32(conf)
    if classes is not None:
        passing &= np.logical_or.reduce(_class_ids(classes)[:, None, None] == values[..., 5])
    if not np.isfinite(values).all():
        check_no_image_is_lost(table[..., :6])
        passing &= np.isfinite(values[..., :6]).all(2)
    rows = [passing[image].nonzero()[0][:max_det] for image in range(len(values))]
    found = [torch.from_numpy(values[image].take(kept, 0)) for image, kept in enumerate(rows)]
    if not table.is_cpu:
        found = [x.to(table.device) for x in found]
    return found, (torch.from_numpy(kept).to(table.device) for kept in rows)


def _suppress(
    table: Tensor,
    first: int,
    end: int,
    classes: Classes,
    max_det: int,
    rules: dict[str, Any],
    backend: Backend,
) -> _Found:
    """The class scores are columns `first` to `end` of [B, N, columns]."""
    if not first < end <= table.shape[2]:
        raise FastdetError(
            f"prediction: expected {first} values, then {max(1, end - first)} class scores, got "
            f"{table.shape[2]} values for each box"
        )
    boxes, scores, mask = table.narrow(2, 0, 4), table.narrow(2, first, end - first), None
    objectness = table[..., 4] if first == 5 else None
    if classes is not None:
        wanted = np.equal.outer(np.arange(end - first), _class_ids(classes)).any(1)
        mask = torch.from_numpy(wanted).to(table.device)
    more: dict[str, Any] = {"objectness": objectness, "class_mask": mask, "backend": backend}
    most = None if max_det is None else operator.index(max_det)
    found, counts = all_of(
        lambda x: padded_nms(boxes, scores, x, **more), most, centred=True, **rules
    )
    if any(found.non_finite.tolist()):
        if scores.isneginf().any():  # Scripts switch a class off with it.
            table = table.clone()
            table[..., first:end].clamp_(min=0)
            return _suppress(table, first, end, classes, max_det, rules, backend)
        check_no_image_is_lost(table[..., :end])
    rows = (found.rows[image, :count] for image, count in enumerate(counts))
    if table.is_cpu and end == table.shape[2]:
        return _joined_in_numpy(found, counts), rows
    columns = [found.boxes, found.scores, found.class_ids.float()]
    if end < table.shape[2]:
        # A table without rows has none for the unused slots to point at.
        extra = table[..., end:] if table.shape[1] else table.new_zeros(1, 1, table.shape[2] - end)
        columns.append(extra.take_along_dim(found.rows.clamp(min=0)[..., None], 1).float())
    joined = torch.dstack(columns)
    return [joined[image, :count] for image, count in enumerate(counts)], rows


def _joined_in_numpy(found: PaddedDetections, counts: list[int]) -> list[Tensor]:
    """Each image's [n, 6]. PyTorch's calls would take as long as the NMS itself."""
    joined = np.empty((len(counts), most := max(counts, default=0), 6), np.float32)
    joined[..., :4], joined[..., 4], joined[..., 5] = (x.numpy()[:, :most] for x in found[:3])
    return [torch.from_numpy(joined[image, :count]) for image, count in enumerate(counts)]
