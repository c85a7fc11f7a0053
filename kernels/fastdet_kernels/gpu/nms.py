"""One image's boxes [N, 4] and scores [N] to the indices of the survivors.

N changes from call to call, so one plan serves every N up to a round number.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fastdet_kernels.gpu.detection import plan_detection
from fastdet_kernels.gpu.launch import round_up
from fastdet_kernels.gpu.padded_nms import box_selector
from fastdet_kernels.gpu.plans import LaunchPlan, layout_of, planner
from fastdet_kernels.padded import PaddedDetections
from fastdet_kernels.settings import NmsSettings

# Up to this many boxes, one program finishes before four more launches would have started.
MOST_IN_ONE_LAUNCH = 256


@planner
def _plan(
    most: int, iou: float, device: torch.device, boxes: Any, scores: Any, class_ids: Any
) -> LaunchPlan:
    """The tensors are given by their layouts, less their shapes."""
    settings = NmsSettings(max_det=most, conf=-math.inf, iou=iou, multi_label=False)
    strides = (0, *boxes[0]), (0, *scores[0], 1)
    selector = box_selector((1, most, 1), *strides, settings, class_ids is not None)
    return plan_detection(selector, settings, device, most <= MOST_IN_ONE_LAUNCH).plan


def nms(boxes: Tensor, scores: Tensor, class_ids: Tensor | None, iou: float) -> Tensor:
    count, device = boxes.shape[0], boxes.device
    plan = _plan(
        round_up(count, 256 if count <= 4096 else 4096), iou, device,
        layout_of(boxes)[1:], layout_of(scores)[1:],
        None if class_ids is None else layout_of(class_ids)[1:],
    )  # fmt: skip
    rows = torch.empty(count, dtype=torch.int64, device=device)
    kept = torch.empty(1, dtype=torch.int32, device=device)
    out = PaddedDetections(None, None, None, rows, kept, None, None)  # type: ignore[arg-type]
    plan.run((boxes, scores, class_ids, None, None), out, None, count)
    return rows[: int(kept)]
