"""Decoding the raw heads of anchor-free networks, such as YOLOv8 to YOLO26 and YOLOX."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdet.ops.arguments import check_once, check_score_count, check_tensor, dense
from fastdet.ops.tracing import kernels_for
from fastdet.options import Backend, checked_size
from fastdet_kernels.anchor_free_spec import AnchorFreeSpec
from fastdet_kernels.errors import FastdetError
from fastdet_kernels.padded import PaddedDetections, nothing_found
from fastdet_kernels.settings import NmsSettings

_NAMES = "boxes", "logits", "objectness"


def anchor_free_detect(
    boxes: Sequence[Tensor],
    logits: Sequence[Tensor],
    spec: AnchorFreeSpec,
    input_size: tuple[int, int],
    settings: NmsSettings,
    *,
    objectness: Sequence[Tensor] | None = None,
    content: Tensor | None = None,
    class_mask: Tensor | None = None,
    backend: Backend = "auto",
) -> PaddedDetections:
    """Decode, threshold and NMS in one step. `rows` number the cells by level, then y, then x.

    Boxes are fractions of the image's width and height. A cell's box values have no effect unless
    its best score is above `conf`, and neither have its logits unless its objectness is.

    Args:
        boxes: One [B, 4 * bins, H, W] tensor for each level, with the bins of a side together.
        logits: One [B, C, H, W] tensor for each level. A score is the sigmoid of its logit.
        input_size: The (height, width) of the network's input.
        objectness: One [B, 1, H, W] tensor for each level. Its sigmoid multiplies the scores.
        content: [B, 4], for letterboxed images, as in `yolo_detect`.
        class_mask: Bool [C]. Only classes marked True are detected.
    """
    given = (boxes, logits) if objectness is None else (boxes, logits, objectness)
    for name, levels in zip(_NAMES, given, strict=False):
        if isinstance(levels, Tensor) or len(levels) != len(spec.strides):
            found = "one bare tensor" if isinstance(levels, Tensor) else len(levels)
            raise FastdetError(
                f"{name}: expected a list of {len(spec.strides)} tensors, got {found}"
            )
    objectness = () if objectness is None else objectness
    batch, device = check_once(_check_heads, [*boxes, *logits, *objectness], spec)
    if settings.conf < 0:
        raise FastdetError(f"conf: expected a number from 0 up, got {settings.conf}")
    if settings.plus_one or settings.rank_by_objectness:
        raise FastdetError("plus_one and rank_by_objectness do not apply to anchor-free heads")
    content = dense("content", content, (batch, 4), "float", device)
    class_mask = dense("class_mask", class_mask, (spec.num_classes,), "bool", device)
    kernels, input_size = kernels_for(backend, device), checked_size("input_size", input_size)
    if not batch:
        return nothing_found(0, settings.max_det, device)
    return kernels.anchor_free_detect(
        boxes, logits, objectness, spec, input_size, settings, content, class_mask
    )


def _check_heads(heads: Sequence[Tensor], spec: AnchorFreeSpec) -> tuple[int, torch.device]:
    """Check all levels' boxes, then logits, then any objectness. Returns their batch and device."""
    check_tensor("boxes[0]", heads[0], ("B", "channels", "H", "W"))
    batch, device, dtype = heads[0].shape[0], heads[0].device, heads[0].dtype
    levels, channels, num_rows = len(spec.strides), (4 * spec.bins, spec.num_classes, 1), 0
    for level in range(levels):
        check_tensor(f"boxes[{level}]", heads[level], (batch, channels[0], "H", "W"))
        _, _, height, width = heads[level].shape
        if not height * width:
            raise FastdetError(
                f"boxes[{level}]: expected at least one cell, got {height} x {width}"
            )
        for kind, head in enumerate(heads[level::levels]):
            name = f"{_NAMES[kind]}[{level}]"
            check_tensor(name, head, (batch, channels[kind], height, width), "float", device)
            if head.dtype is not dtype:
                raise FastdetError(f"{name}: expected {dtype} like boxes[0], got {head.dtype}")
        num_rows += height * width
    check_score_count(num_rows * spec.num_classes)
    return batch, device
