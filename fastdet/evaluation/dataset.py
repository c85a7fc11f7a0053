"""Labelled images, whatever format they came in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastdet.options import Metric
from fastdet_kernels.errors import FastdetError


class Truth(NamedTuple):
    """One labelled object."""

    corners: tuple[float, float, float, float]
    class_index: int
    ignored: bool = False
    """VOC's difficult or COCO's crowd: finding it is neither right nor wrong."""
    area: float | None = None
    """The object's stated area, which COCO's size ranges use in place of the box's."""


@dataclass(frozen=True)
class Sample:
    """One image file, with its labelled objects."""

    path: Path
    image_id: float | str
    truths: Sequence[Truth]
    size: tuple[float, float] | None = None
    """The (height, width) that the labels state."""


@dataclass(frozen=True)
class Dataset:
    source: Path
    samples: Sequence[Sample]
    names: Sequence[str]
    category_ids: Sequence[float | str]
    """The id that the dataset's own files give each class."""
    metric: Metric
    """The metric that results on this dataset are usually given in."""
    numbered: bool = False
    """Whether labels are YOLO's: a model's class numbers, and corners as fractions of the image."""
    inclusive_corners: bool = False
    """Whether corners are whole pixels that belong to the box, making it 1 wider and higher."""
    images_without_labels: int = 0
    """The number of samples that are empty for lack of a label file."""
    labels_without_images: int = 0
    """The number of label files that are in no sample."""
    images_left_out: int = 0
    """The number of images that lie beside the samples' own, but have no XML file."""


class EvaluatedImage(NamedTuple):
    """One image's truths and detections, in pixels and in the dataset's classes."""

    truths: Sequence[Truth]
    boxes: np.ndarray
    scores: np.ndarray
    class_indices: np.ndarray
    is_shrunk: bool = False
    """Whether the network saw the image too small to find its small objects."""


def finite_numbers(place: str, values: object, what: str, count: int) -> list[float]:
    """`values` as `count` floats. Otherwise an error says that `what` was expected at `place`."""
    try:
        numbers = [float(value) for value in values] if isinstance(values, list) else []
    except (TypeError, ValueError, OverflowError):
        numbers = []
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise FastdetError(f"{place}: expected {what}, got {str(values)[:80]}")
    return numbers
