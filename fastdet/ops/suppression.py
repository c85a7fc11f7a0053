"""Non-maximum suppression of decoded boxes."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from fastdet.ops import backends
from fastdet.ops.arguments import check_score_count, check_tensor, dense
from fastdet.ops.library import define_operator
from fastdet.ops.tracing import is_traced, kernels_for, refuse_onnx_export
from fastdet.options import Backend, checked_size
from fastdet_kernels.box_coding import BoxCoding
from fastdet_kernels.errors import FastdetError
from fastdet_kernels.padded import PaddedDetections, nothing_found
from fastdet_kernels.settings import NmsSettings, float32_at_most


def nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, *, backend: Backend = "auto"
) -> Tensor:
    """torchvision's `nms`: the int64 indices of the surviving boxes, by descending score.

    A box [N, 4] is x1, y1, x2, y2. It is dropped when its IoU with a better survivor is above
    the threshold. The lower index wins a tie. Rows holding NaN or infinity are dropped.
    """
    if is_traced():
        return _recorded_nms(boxes, scores, None, iou_threshold, backend)
    return _nms(boxes, scores, None, iou_threshold, backend)


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float, *, backend: Backend = "auto"
) -> Tensor:
    """torchvision's `batched_nms`: `nms` on one image, among boxes whose `idxs` are equal.

    For a batch of images, see `padded_nms`.
    """
    if is_traced():
        return _recorded_nms(boxes, scores, idxs, iou_threshold, backend)
    return _batched_nms(boxes, scores, idxs, iou_threshold, backend)


def _recorded_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou: float, backend: Backend
) -> Tensor:
    refuse_onnx_export()
    if isinstance(iou, Tensor) and torch.jit.is_tracing():
        raise FastdetError("iou_threshold: a trace needs a number, not a tensor")
    idxs = None if idxs is None else idxs.detach()
    kept: Tensor = _OPERATOR(boxes.detach(), scores.detach(), idxs, float(iou), backend)
    return kept


def _batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou: float, backend: Backend
) -> Tensor:
    if isinstance(boxes, Tensor) and not boxes.numel() and not torch.as_tensor(scores).numel():
        # Scripts pass torch.empty(0) for an empty scene, and torchvision takes any shape and type.
        return torch.empty(0, dtype=torch.int64, device=boxes.device)
    if isinstance(idxs, Tensor) and (idxs.is_floating_point() or idxs.dtype is torch.bool):
        # Callers often slice the classes out of a float table.
        idxs = (idxs.double() + 0.0).view(torch.int64)
    return _nms(boxes, scores, idxs, iou, backend)


def _indices_like(boxes: Tensor, *_: object) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


# It checks its arguments at each call, so a graph that holds it takes any number of boxes.
# Unlike a float, a Scalar may be symbolic, as a threshold that comes from a tensor is.
_OPERATOR = define_operator(
    "nms",
    "(Tensor boxes, Tensor scores, Tensor? idxs, Scalar iou, str backend) -> Tensor",
    _disable_dynamo(_batched_nms),  # Unlike `torch.compiler.disable`, this imports nothing.
    _indices_like,
)


def _nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou: float, backend: Backend
) -> Tensor:
    check_tensor("scores", scores, ("N",))
    count, device = scores.shape[0], scores.device
    check_tensor("boxes", boxes, (count, 4), "float", device)
    check_score_count(count)
    class_ids = dense("idxs", idxs, (count,), "integer", device)
    kernels, limit = backends.kernels_for(backend, device), _overlap_limit(float(iou))
    if not count:
        return torch.empty(0, dtype=torch.int64, device=device)
    if scores.dtype is not torch.float64:
        return kernels.nms(boxes, scores, class_ids, limit)
    # Rounding to fp32 makes ties, which the index then breaks: so put the rows in order first.
    order = scores.argsort(descending=True, stable=True)
    class_ids = None if class_ids is None else class_ids[order]
    return order[kernels.nms(boxes[order], scores[order] * 0, class_ids, limit)]


@lru_cache(maxsize=64)
def _overlap_limit(iou: float) -> float:
    if not iou >= 0:
        raise FastdetError(f"iou_threshold: expected a number from 0 up, got {iou}")
    # torchvision's CPU kernel compares an fp32 IoU with the fp64 threshold.
    return float32_at_most(min(iou, 2.0))


def padded_nms(
    boxes: Tensor,
    scores: Tensor,
    settings: NmsSettings,
    *,
    class_ids: Tensor | None = None,
    objectness: Tensor | None = None,
    class_mask: Tensor | None = None,
    input_size: tuple[int, int] | None = None,
    content: Tensor | None = None,
    strides: Sequence[int] = (),
    backend: Backend = "auto",
) -> PaddedDetections:
    """NMS on a batch of images, with output shapes that do not depend on the data.

    Args:
        boxes: [B, N, 4] as x1, y1, x2, y2.
        scores: [B, N, C] with a score for each class, or [B, N].
        settings: Thresholds and rules.
        class_ids: Integer [B, N], the classes of [B, N] scores. Without it they are all class 0.
        objectness: [B, N]. It must pass `conf` too, and multiplies the scores.
        class_mask: Bool [C]. Only classes marked True are detected.
        input_size: The (height, width) of the network's input. With it, boxes become fractions
            of the image before NMS, as in `yolo_detect`.
        content: [B, 4], for letterboxed images, as in `yolo_detect`.
        strides: For YOLOX's raw boxes, the strides of its grids. They need `settings.centred`.
    """
    check_tensor("boxes", boxes, ("B", "N", 4))
    (batch, num_rows, _), device = boxes.shape, boxes.device
    if class_ids is not None or getattr(scores, "ndim", 2) == 2:
        check_tensor("scores", scores, (batch, num_rows), "float", device)
        scores = scores[..., None]
    check_tensor("scores", scores, (batch, num_rows, "C"), "float", device)
    check_score_count(num_rows * scores.shape[2])
    if settings.rank_by_objectness and objectness is None:
        raise FastdetError("rank_by_objectness: expected an `objectness` tensor, got None")
    mask_length = scores.shape[2] if class_ids is None else "C"
    class_ids = dense("class_ids", class_ids, (batch, num_rows), "integer", device)
    objectness = dense("objectness", objectness, (batch, num_rows), "float", device)
    class_mask = dense("class_mask", class_mask, (mask_length,), "bool", device)
    coding = None
    if input_size is not None or content is not None or strides:
        coding = _checked_coding(input_size, strides, num_rows, settings)
        content = dense("content", content, (batch, 4), "float", device)
    kernels = kernels_for(backend, device)
    if not scores.numel():
        return nothing_found(batch, settings.max_det, device)
    return kernels.padded_nms(
        boxes, scores, settings, class_ids, objectness, class_mask, content, coding
    )


def _checked_coding(
    size: tuple[int, int] | None, strides: Sequence[int], num_rows: int, settings: NmsSettings
) -> BoxCoding:
    coding = BoxCoding(*checked_size("input_size", size), tuple(map(int, strides)))
    if settings.plus_one:
        raise FastdetError("plus_one needs boxes in pixels, so it does not go with input_size")
    if strides and not (settings.centred and min(coding.strides) > 0):
        raise FastdetError(f"strides: expected positive ones, and centred boxes, got {strides}")
    if strides and (cells := coding.levels()[1]) != num_rows:
        raise FastdetError(f"boxes: expected {cells} rows, one for each cell, got {num_rows}")
    return coding
