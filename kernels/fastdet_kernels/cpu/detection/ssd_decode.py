"""Per-level locations [B, A * 4, H, W] and logits [B, A * C, H, W] to boxes and softmax scores.

PyTorch's vectorised, threaded softmax writes straight into the output, with no concatenation.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastdet_kernels.cpu.codegen.jit import Array, as_float32, as_stored, compiled, row_start
from fastdet_kernels.cpu.detection.ssd_math import Coding, decode_corners
from fastdet_kernels.ssd_spec import SsdSpec


@compiled
def _write_boxes(
    out: Array,
    first_row: int,
    shape: tuple[int, ...],
    memory: Array,
    table: Array | None,
    strides: tuple[int, ...],
    priors: Array,
    coding: Coding,
) -> None:
    batch, channels, height, width = shape
    for image in range(batch):
        row = first_row
        for y in range(height):
            for x in range(width):
                for channel in range(0, channels, 4):
                    start = row_start(strides, image, channel, y, x)
                    corners, _ = decode_corners(
                        memory, table, start, strides[1], priors, row, coding
                    )
                    for side in range(4):
                        out[image, row, side] = corners[side]
                    row += 1


def ssd_decode(
    locations: Sequence[Tensor], logits: Sequence[Tensor], spec: SsdSpec
) -> tuple[Tensor, Tensor]:
    priors, rows = as_float32(spec.priors), (len(logits[0]), len(spec.priors))
    num_scores = logits[0].shape[1] * 4 // locations[0].shape[1]
    # NumPy asks for huge pages, which spares a large batch most of its page faults.
    boxes, scores = (torch.from_numpy(np.empty((*rows, n), np.float32)) for n in (4, num_scores))
    first_row = 0
    for location, logit in zip(locations, logits, strict=True):
        stored = as_stored(location)
        _write_boxes(boxes.numpy(), first_row, tuple(location.shape), *stored, priors, spec.coding)
        raw = logit.detach().permute(0, 2, 3, 1).reshape(len(logit), -1, num_scores).cpu()
        targets = scores.narrow(1, first_row, raw.shape[1])
        # An image at a time, since softmax writes in place only to a contiguous tensor.
        for image in range(len(raw)):
            torch.softmax(raw[image], 1, torch.float32, out=targets[image])
        first_row += raw.shape[1]
    return boxes.to(spec.priors.device), scores.to(spec.priors.device)
