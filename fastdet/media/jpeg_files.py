"""Saving pictures that people will look at, or train on."""

import math
from pathlib import Path

import cv2
import numpy as np

from fastdet.files import write_whole
from fastdet_kernels.errors import FastdetError


def save_jpeg(bgr: np.ndarray, path: Path, quality: int = 95) -> None:
    # Full chroma keeps the edges of small coloured objects.
    chroma = cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444
    is_encoded, data = cv2.imencode(".jpg", bgr, (cv2.IMWRITE_JPEG_QUALITY, quality, *chroma))
    if not is_encoded:
        raise FastdetError("the picture is too large for a JPEG file")
    write_whole(path, data.tobytes())


def shrunk(bgr: np.ndarray, longest_side: int) -> np.ndarray:
    height, width = bgr.shape[:2]
    if (scale := longest_side / max(height, width)) >= 1:
        return bgr
    size = math.ceil(width * scale), math.ceil(height * scale)
    return cv2.resize(bgr, size, interpolation=cv2.INTER_AREA)
