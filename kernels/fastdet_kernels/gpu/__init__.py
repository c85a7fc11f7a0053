"""The Triton backend. Only `nms` waits for the device, to learn its output's length."""

from fastdet_kernels.gpu.anchor_free_detect import anchor_free_detect
from fastdet_kernels.gpu.nms import nms
from fastdet_kernels.gpu.padded_nms import padded_nms
from fastdet_kernels.gpu.preprocess import preprocess
from fastdet_kernels.gpu.ssd_decode import ssd_decode
from fastdet_kernels.gpu.ssd_detect import ssd_detect
from fastdet_kernels.gpu.yolo_decode import yolo_decode
from fastdet_kernels.gpu.yolo_detect import yolo_detect

__all__ = [
    "anchor_free_detect",
    "nms",
    "padded_nms",
    "preprocess",
    "ssd_decode",
    "ssd_detect",
    "yolo_decode",
    "yolo_detect",
]
