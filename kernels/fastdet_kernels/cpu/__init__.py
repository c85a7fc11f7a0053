"""The portable backend, compiled by Numba. Tensors on other devices make a trip to the CPU."""

from fastdet_kernels.cpu.detection.anchor_free_detect import anchor_free_detect
from fastdet_kernels.cpu.detection.nms import nms
from fastdet_kernels.cpu.detection.padded_nms import padded_nms
from fastdet_kernels.cpu.detection.ssd_decode import ssd_decode
from fastdet_kernels.cpu.detection.ssd_detect import ssd_detect
from fastdet_kernels.cpu.detection.yolo_decode import yolo_decode
from fastdet_kernels.cpu.detection.yolo_detect import yolo_detect
from fastdet_kernels.cpu.preprocess import preprocess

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
