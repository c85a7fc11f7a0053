"""Preprocessing, decode and NMS on tensors of any device.

Every op takes `backend`: "auto" uses Triton for CUDA tensors and the portable CPU code otherwise,
"triton" insists on Triton, and "torch" on the portable code. No op records gradients.
"""

from fastdet.ops.anchor_free import anchor_free_detect
from fastdet.ops.images import preprocess
from fastdet.ops.ssd import ssd_decode, ssd_detect
from fastdet.ops.suppression import batched_nms, nms, padded_nms
from fastdet.ops.ultralytics import non_max_suppression, non_max_suppression_v5
from fastdet.ops.yolo import yolo_decode, yolo_detect
from fastdet.threads.cores import fit_torch_to_quota
from fastdet_kernels.anchor_free_spec import AnchorFreeSpec
from fastdet_kernels.padded import PaddedDetections
from fastdet_kernels.sampling import InputStyle
from fastdet_kernels.settings import NmsSettings
from fastdet_kernels.ssd_spec import SsdSpec
from fastdet_kernels.yolo_spec import YoloHead, YoloSpec
from fastdet_kernels.yuv import Orientation, YuvImage

__all__ = [
    "AnchorFreeSpec",
    "InputStyle",
    "NmsSettings",
    "Orientation",
    "PaddedDetections",
    "SsdSpec",
    "YoloHead",
    "YoloSpec",
    "YuvImage",
    "anchor_free_detect",
    "batched_nms",
    "nms",
    "non_max_suppression",
    "non_max_suppression_v5",
    "padded_nms",
    "preprocess",
    "ssd_decode",
    "ssd_detect",
    "yolo_decode",
    "yolo_detect",
]

fit_torch_to_quota()  # Whatever part of fastdet runs PyTorch imports this package first.
