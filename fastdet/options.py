"""The choices that the Python API and the command line share."""

from dataclasses import dataclass
from numbers import Integral, Real
from operator import index
from typing import Any, Literal, get_args

from fastdet_kernels.errors import FastdetError

Backend = Literal["auto", "triton", "torch"]
Precision = Literal["auto", "fp32", "fp16", "bf16", "int16"]
Metric = Literal["auto", "coco", "voc", "voc07"]
Format = Literal["table", "jsonl", "csv", "parquet", "coco", "yolo", "darknet"]
Layout = Literal[
    "yolov8", "yolov5", "yolox", "deepstream", "end2end", "detr", "rtdetr", "rfdetr", "fastdet"
]
Scaling = Literal["0-1", "0-255", "imagenet"]
Color = Literal["bgr", "rgb"]

DEFAULT_CONF = 0.25
DEFAULT_IOU = 0.45
DEFAULT_ROLL = 600
MOST_IN_A_BATCH = 4096
MOST_WORKERS = 256
SMALLEST_TILE = 32


@dataclass(frozen=True)
class DetectOptions:
    """How one call or job detects, and what it keeps. See `Detector.__call__`."""

    conf: float = DEFAULT_CONF
    iou: float = DEFAULT_IOU
    max_det: int | None = None
    classes: tuple[int, ...] | None = None
    tile: int | None = None
    reduce_jpeg: bool = False
    agnostic: bool = False
    class_conf: tuple[float, ...] | None = None
    """Each class's threshold, where they differ. `conf` is then the lowest."""

    def __post_init__(self) -> None:
        check_share("conf", self.conf)
        check_share("iou", self.iou)
        most = self.max_det
        if most is not None and not (isinstance(most, Integral) and most > 0):
            raise FastdetError(f"max_det: expected None or an integer from 1, got {most!r}")
        tile = self.tile
        if tile is not None and not (isinstance(tile, Integral) and tile >= SMALLEST_TILE):
            raise FastdetError(
                f"tile: expected None or a number of pixels from {SMALLEST_TILE}, got {tile!r}"
            )
        if tile and self.reduce_jpeg:
            raise FastdetError("tiles need every pixel, so JPEG files cannot be reduced for them")


def check_choice(name: str, value: object, choices: Any) -> None:
    if value not in get_args(choices):
        raise FastdetError(f"{name}: expected one of {', '.join(get_args(choices))}, got {value!r}")


def check_share(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise FastdetError(f"{name}: expected a number from 0 to 1, got {value!r}")


def check_count(name: str, value: object, most: int = 2**31) -> None:
    if not isinstance(value, Integral) or not 1 <= int(value) <= most:
        raise FastdetError(f"{name}: expected an integer from 1 to {most:,}, got {value!r}")


def checked_size(name: str, size: Any) -> tuple[int, int]:
    """`size` as plain integers."""
    try:
        height, width = map(index, size)
    except (TypeError, ValueError):
        height = width = 0
    if height < 1 or width < 1:
        raise FastdetError(f"{name}: expected a positive (height, width), got {size!r}")
    return height, width
