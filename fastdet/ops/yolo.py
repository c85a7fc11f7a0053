"""Decoding the raw heads of YOLO networks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdet.ops.arguments import check_once, check_score_count, check_tensor, dense
from fastdet.ops.tracing import kernels_for
from fastdet.options import Backend, checked_size
from fastdet_kernels.errors import FastdetError
from fastdet_kernels.padded import PaddedDetections, nothing_found
from fastdet_kernels.settings import NmsSettings
from fastdet_kernels.yolo_spec import YoloSpec


def yolo_decode(
    heads: Sequence[Tensor],
    spec: YoloSpec,
    input_size: tuple[int, int],
    *,
    backend: Backend = "auto",
) -> Tensor:
    """Every prediction, as float32 [B, N, 5 + C], ordered by head, row, column and anchor.

    The columns are cx, cy, w, h in input pixels, objectness, then class probabilities not yet
    multiplied by objectness. A Gaussian head's probabilities include its box's certainty.

    Args:
        heads: One [B, anchors * fields, H, W] tensor for each head of `spec`, in any layout.
        input_size: The (height, width) of the network's input.
    """
    batch, num_rows, device = check_once(_check_heads, heads, spec)
    kernels, input_size = kernels_for(backend, device), checked_size("input_size", input_size)
    if not batch:
        return torch.empty(0, num_rows, 5 + spec.num_classes, dtype=torch.float32, device=device)
    return kernels.yolo_decode(heads, spec, input_size)


def yolo_detect(
    heads: Sequence[Tensor],
    spec: YoloSpec,
    input_size: tuple[int, int],
    settings: NmsSettings,
    *,
    content: Tensor | None = None,
    class_mask: Tensor | None = None,
    backend: Backend = "auto",
) -> PaddedDetections:
    """Decode, threshold and NMS in one step. `rows` index the rows of `yolo_decode`.

    Boxes are fractions of the image's width and height, where Darknet runs its NMS.

    Args:
        content: [B, 4], for letterboxed images: each one's left, top, width and height as
            fractions of the input. By default an image fills the input.
        class_mask: Bool [C]. Only classes marked True are detected.
    """
    batch, _, device = check_once(_check_heads, heads, spec)
    if settings.conf < 0:
        raise FastdetError(f"conf: expected a number from 0 up, got {settings.conf}")
    if settings.plus_one:
        raise FastdetError("plus_one needs boxes in pixels: use yolo_decode, then padded_nms")
    content = dense("content", content, (batch, 4), "float", device)
    class_mask = dense("class_mask", class_mask, (spec.num_classes,), "bool", device)
    kernels, input_size = kernels_for(backend, device), checked_size("input_size", input_size)
    if not batch:
        return nothing_found(0, settings.max_det, device)
    return kernels.yolo_detect(heads, spec, input_size, settings, content, class_mask)


def _check_heads(heads: Sequence[Tensor], spec: YoloSpec) -> tuple[int, int, torch.device]:
    """Returns the batch size, the rows per image and the device."""
    if isinstance(heads, Tensor) or len(heads) != len(spec.heads):
        found = "one bare tensor" if isinstance(heads, Tensor) else len(heads)
        raise FastdetError(f"heads: expected a list of {len(spec.heads)} tensors, got {found}")
    check_tensor("heads[0]", heads[0], ("B", "channels", "H", "W"))
    batch, device, dtype = heads[0].shape[0], heads[0].device, heads[0].dtype
    num_rows = 0
    for index, (head, description) in enumerate(zip(heads, spec.heads, strict=True)):
        name, anchors = f"heads[{index}]", len(description.anchors)
        check_tensor(name, head, (batch, anchors * spec.fields, "H", "W"), "float", device)
        _, _, height, width = head.shape
        if head.dtype is not dtype:
            raise FastdetError(f"{name}: expected {dtype} like heads[0], got {head.dtype}")
        if not height * width:
            raise FastdetError(f"{name}: expected at least one cell, got {height} x {width}")
        num_rows += height * width * anchors
    check_score_count(num_rows * spec.num_classes)
    return batch, num_rows, device
