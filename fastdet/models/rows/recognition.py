"""Telling a table's layout and classes from its shape, its metadata and one trial run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from fastdet.graph.graph import Graph
from fastdet.models.model import InputFormat, Model
from fastdet.models.names import Names, class_names
from fastdet.models.network import Network
from fastdet.models.rows.decoder import RowDecoder
from fastdet.models.rows.layouts import LAYOUTS, RowLayout
from fastdet.options import Layout, check_choice
from fastdet_kernels.box_coding import BoxCoding
from fastdet_kernels.errors import FastdetError

MOST_INPUT_VALUES = 2**28
_STRIDES = (8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (4, 8, 16, 32, 64), (16, 32)
_ASK = f"Name it with --layout or layout=, as one of {', '.join(get_args(Layout))}"
_ONLY_BOXES = "fastdet runs only models that find upright boxes"
_NUMBERED_CLASSES = 1000  # For a table whose width does not tell how many there are.
# Columns that could pass for classes: one class with COCO's 17 keypoints; YOLOv5-OBB's angles.
_POSE_COLUMNS, _ANGLE_COLUMNS = 52, 180
_MOST_FOR_AN_ABSENT_CLASS = 0.002
_VALUES_PER_PIXEL = 16  # In the largest layer of a typical network.


@dataclass(frozen=True)
class Evidence:
    """What is known of a network before its layout is."""

    origin: str
    """How messages name the network."""
    shape: tuple[int, int, int]
    """The channels, height and width of its input."""
    outputs: Sequence[Tensor]
    """Its outputs for one `trial_input`."""
    names: Sequence[str] | None = None
    """The class names that it carries."""
    layout: Layout | None = None
    """The layout that its metadata states."""


class Recognised(NamedTuple):
    name: Layout
    layout: RowLayout
    names: tuple[str, ...]
    output: int
    """Which of the network's outputs is the table."""
    shape: tuple[int, int, int]

    def model(self, network: Graph | Network, planar: bool, files: tuple[Path, ...] = ()) -> Model:
        """With `planar`, the network is given its input a channel at a time."""
        channels, height, width = self.shape
        style = self.layout.style._replace(planar=planar)
        return Model(
            network=network,
            input=InputFormat((height, width), channels, letterbox=True, style=style),
            decoder=RowDecoder(self.layout, len(self.names)),
            names=self.names,
            evaluation=self.layout.evaluation,
            largest_layer=_VALUES_PER_PIXEL * height * width,
            files=files,
            reading={"layout": self.name},
        )


def trial_input(origin: str, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    """A batch of blank pictures."""
    check_input_shape(origin, shape)
    return torch.full(shape, 0.5, dtype=dtype, device="cpu")


def check_input_shape(origin: str, shape: tuple[int, ...]) -> None:
    if min(shape) < 1 or math.prod(shape) > MOST_INPUT_VALUES:
        raise FastdetError(
            f"{origin}: expected an input of 1 to {MOST_INPUT_VALUES:,} values, got {list(shape)}"
        )


def refuse_rect(origin: str, rect: bool | None, not_lowered: str) -> None:
    if rect:
        raise FastdetError(
            f"{origin}: rect needs a model that runs on fastdet's own graph. This one does not, "
            f"because {not_lowered}"
        )


def check_task(origin: str, task: str | None) -> None:
    """`task` is Ultralytics' word for what a model does."""
    if task not in (None, "detect"):
        raise FastdetError(f"{origin}: this model's task is {str(task)[:40]!r}, and {_ONLY_BOXES}")


def recognise(evidence: Evidence, name: Layout | None, names: Names) -> Recognised:
    """`name` and `names` are the user's, and come before what the network says of itself."""
    if name is not None:
        check_choice("layout", name, Layout)
    output = _table_among_outputs(evidence)
    table, size = evidence.outputs[output].float().cpu(), evidence.shape[1:]
    if name and names is not None:
        evidence = replace(evidence, names=None)
    stated = name or evidence.layout
    name = stated or _only_fitting_layout(evidence, table)
    layout = LAYOUTS[name]
    rows = layout.rows(table)[0]
    # RT-DETR's table has the shape of finished detections, with other boxes.
    if not _may_have_shape(layout, rows) or (layout.finished and _is_in_fractions(rows)):
        raise FastdetError(
            f"{evidence.origin}: an output of {list(table.shape)} does not have the layout {name}"
        )
    # As a module, YOLOX decodes its grids itself, unless it is told not to.
    if name == "yolox" and not _is_in_pixels(rows, size):
        if not (strides := _strides_for(len(rows), size)):
            raise FastdetError(
                f"{evidence.origin}: {len(rows)} rows are not one for each cell of YOLOX's grids"
            )
        layout = replace(layout, strides=strides)
    if (count := _classes_in(layout, table)) is None:
        count = len(evidence.names) if evidence.names else None
    else:
        if evidence.names and len(evidence.names) != count:
            raise FastdetError(
                f"{evidence.origin}: it names {len(evidence.names)} classes, but as {name} its "
                f"output has {count} columns for them. Either the layout is another, or the rest "
                f"are masks, keypoints or angles, and {_ONLY_BOXES}"
            )
        if not evidence.names and (names is None or not stated):
            _check_all_are_classes(evidence.origin, name, rows, confirmed=bool(stated or names))
    names = evidence.names if names is None else names
    listed = class_names(names, count or (None if names else _NUMBERED_CLASSES), evidence.origin)
    return Recognised(name, layout, listed, output, evidence.shape)


def _table_among_outputs(evidence: Evidence) -> int:
    shapes, (_, height, width) = [list(x.shape) for x in evidence.outputs], evidence.shape
    if any(len(x) == 4 and x[2:] == [height // 4, width // 4] for x in shapes[1:]):
        raise FastdetError(f"{evidence.origin}: this model gives masks too, and {_ONLY_BOXES}")
    for index, output in enumerate(evidence.outputs):
        if output.ndim == 3 and len(output) == 1 and output.numel() and output.is_floating_point():
            return index
    raise FastdetError(
        f"{evidence.origin}: expected a table of predictions with 3 axes among the outputs for one "
        f"image, got {shapes[:8]}. No layout (--layout) reads those"
    )


def _only_fitting_layout(evidence: Evidence, table: Tensor) -> Layout:
    size, rows = evidence.shape[1:], table[0]
    fits: dict[Layout, bool] = {
        "yolov8": bool(_strides_for(rows.shape[1], size)) and not _is_in_fractions(rows.T),
        "yolov5": bool(_strides_for(len(rows) / 3, size)) and not _is_in_fractions(rows),
        # YOLOv6 has this shape with boxes in pixels, and wants another input.
        "yolox": bool(_strides_for(len(rows), size)) and not _is_in_pixels(rows, size),
        "end2end": _holds_detections(rows),
    }
    if sum(x.ndim == 3 for x in evidence.outputs) > 1:
        fits = {}  # Scores that come apart from their boxes can look like YOLOX's table.
    fitting = [
        name
        for name, layout in LAYOUTS.items()
        if fits.get(name) and _may_have_shape(layout, layout.rows(table)[0])
    ]
    if len(fitting) > 1 and (count := len(evidence.names or ())):
        fitting = [x for x in fitting if _classes_in(LAYOUTS[x], table) in (None, count)]
    if len(fitting) != 1:
        raise FastdetError(
            f"{evidence.origin}: an output of {list(table.shape)} for a {size[0]}x{size[1]} input "
            f"fits {' and '.join(fitting) or 'no layout for certain'}. {_ASK}"
        )
    return fitting[0]


def _classes_in(layout: RowLayout, table: Tensor) -> int | None:
    """None where the table's width does not tell."""
    return None if layout.finished else layout.rows(table).shape[2] - layout.first_class_column


def _may_have_shape(layout: RowLayout, rows: Tensor) -> bool:
    return rows.shape[1] == 6 if layout.finished else rows.shape[1] > layout.first_class_column


def _strides_for(cells: float, size: tuple[int, int]) -> tuple[int, ...]:
    """The usual strides whose grids have this many cells, if any do."""
    return next((x for x in _STRIDES if BoxCoding(*size, x).levels()[1] == cells), ())


def _is_in_pixels(rows: Tensor, size: tuple[int, int]) -> bool:
    """Decoded centres lie all over the input, and raw ones within a few cells of 0."""
    return bool(rows[:, 0].median() > size[1] / 4)


def _is_in_fractions(rows: Tensor) -> bool:
    return bool(0 < rows[:, :4].abs().max() < 2)


def _holds_detections(rows: Tensor) -> bool:
    if rows.shape[1] != 6 or _is_in_fractions(rows):
        return False
    are_corners = (rows[:, 2:4] >= rows[:, :2]).float().mean() > 0.9
    return bool(are_corners and (rows[:, 5] == rows[:, 5].round()).all())


def _check_all_are_classes(origin: str, name: Layout, rows: Tensor, confirmed: bool) -> None:
    """For a network that does not list its classes. `confirmed`: the user has settled doubt."""
    scores = rows[:, 4:]
    if ((scores < -0.01) | (scores > 1.01)).any():
        raise FastdetError(
            f"{origin}: as {name}, its class columns are not all scores from 0 to 1. Either the "
            "layout (--layout) is another, or some are masks, keypoints or angles, and "
            f"{_ONLY_BOXES}"
        )
    count, in_doubt = rows.shape[1] - LAYOUTS[name].first_class_column, False
    if name == "yolov8" and count > 1:
        # A rotated box's angle is the last column. Unlike a class, it has a value everywhere.
        in_doubt = count == _POSE_COLUMNS or bool(rows[:, -1].median() > _MOST_FOR_AN_ABSENT_CLASS)
    if not confirmed and (in_doubt or (name == "yolov5" and count > _ANGLE_COLUMNS)):
        raise FastdetError(
            f"{origin}: nothing says whether its {count} columns are all classes, or some are "
            f"keypoints or angles. If it is a plain detector, pass --layout {name} or "
            f"layout={name!r}"
        )
