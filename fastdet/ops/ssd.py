"""Decoding the raw heads of SSD networks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fastdet.ops.arguments import check_score_count, check_tensor, dense
from fastdet.ops.tracing import kernels_for
from fastdet.options import Backend
from fastdet_kernels.errors import FastdetError
from fastdet_kernels.padded import PaddedDetections, nothing_found
from fastdet_kernels.settings import NmsSettings
from fastdet_kernels.ssd_spec import SsdSpec

Heads = Sequence[Tensor] | Tensor


def ssd_decode(
    locations: Heads, logits: Heads, spec: SsdSpec, *, backend: Backend = "auto"
) -> tuple[Tensor, Tensor]:
    """Every prior's box and softmax scores, as float32 [B, N, 4] corners and [B, N, 1 + C].

    Args:
        locations: One [B, priors * 4, H, W] tensor for each level, or one flat [B, N, 4].
        logits: Likewise [B, priors * (1 + C), H, W] or [B, N, 1 + C], with the background first.
    """
    checked = _check_heads(locations, logits, spec)
    kernels = kernels_for(backend, spec.priors.device)
    if not checked.batch:
        empty = checked.spec.priors.new_empty
        return empty(0, len(spec.priors), 4), empty(0, len(spec.priors), 1 + checked.num_classes)
    return kernels.ssd_decode(checked.locations, checked.logits, checked.spec)


def ssd_detect(
    locations: Heads,
    logits: Heads,
    spec: SsdSpec,
    settings: NmsSettings,
    *,
    class_mask: Tensor | None = None,
    backend: Backend = "auto",
) -> PaddedDetections:
    """Decode, threshold and NMS in one step, on the heads that `ssd_decode` takes.

    The background is dropped: a class id is its label minus 1, and `class_mask` is bool [C].
    """
    checked, device = _check_heads(locations, logits, spec), spec.priors.device
    if settings.conf < 0:
        raise FastdetError(f"conf: expected a number from 0 up, got {settings.conf}")
    if settings.rank_by_objectness:
        raise FastdetError("rank_by_objectness: SSD has no objectness")
    class_mask = dense("class_mask", class_mask, (checked.num_classes,), "bool", device)
    kernels = kernels_for(backend, device)
    if not checked.batch:
        return nothing_found(0, settings.max_det, device)
    return kernels.ssd_detect(checked.locations, checked.logits, checked.spec, settings, class_mask)


class _Checked(NamedTuple):
    locations: Sequence[Tensor]
    logits: Sequence[Tensor]
    spec: SsdSpec
    batch: int
    num_classes: int


def _as_levels(name: str, heads: Heads) -> Sequence[Tensor]:
    if isinstance(heads, Sequence):
        return heads
    check_tensor(name, heads, ("B", "N", "values"))
    return [heads.transpose(1, 2).unsqueeze(2)]  # A view: one row of cells, with a prior each.


def _check_heads(locations: Heads, logits: Heads, spec: SsdSpec) -> _Checked:
    locations, logits = _as_levels("locations", locations), _as_levels("logits", logits)
    if not locations or len(locations) != len(logits):
        raise FastdetError(
            f"expected locations and logits for each level, got {len(locations)} and {len(logits)}"
        )
    check_tensor("locations[0]", locations[0], ("B", "channels", "H", "W"))
    check_tensor("logits[0]", logits[0], ("B", "channels", "H", "W"))
    batch, channels, _, _ = locations[0].shape
    device, num_scores = locations[0].device, max(2, logits[0].shape[1] * 4 // max(channels, 1))
    num_rows = 0
    for level, (location, logit) in enumerate(zip(locations, logits, strict=True)):
        name = f"locations[{level}]"
        check_tensor(name, location, (batch, "channels", "H", "W"), "float", device)
        _, channels, height, width = location.shape
        if channels % 4 or not channels * height * width:
            raise FastdetError(f"{name}: expected 4 channels a prior, got {list(location.shape)}")
        shape = batch, channels // 4 * num_scores, height, width
        check_tensor(f"logits[{level}]", logit, shape, "float", device)
        if location.dtype is not locations[0].dtype or logit.dtype is not logits[0].dtype:
            raise FastdetError(f"level {level}: expected the dtypes of level 0")
        num_rows += channels // 4 * height * width
    check_score_count(num_rows * num_scores)
    check_tensor("priors", spec.priors, (num_rows, 4), "float", device)
    if spec.priors.dtype is not torch.float32 or not spec.priors.is_contiguous():
        spec = replace(spec, priors=spec.priors.float().contiguous())
    return _Checked(locations, logits, spec, batch, num_scores - 1)
