"""Telling how to read a network's table, from what its file says and from trial runs."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.graph.graph import Graph
from fastdet.models.model import InputFormat, Model
from fastdet.models.names import COCO_IDS, UNCOUNTED, Names, class_names
from fastdet.models.network import Network
from fastdet.models.rows.decoder import RowDecoder
from fastdet.models.rows.fitting import Fit, fits_of
from fastdet.models.rows.layouts import LAYOUTS, RowLayout
from fastdet.models.rows.scaling import blobs, normalised, takes_bytes
from fastdet.options import Layout, Scaling, check_choice
from fastdet_kernels.errors import FastdetError

MOST_INPUT_VALUES = 2**28
_ONLY_BOXES = "fastdet runs only models that find upright boxes"
# Columns that could pass for classes: one class with COCO's 17 keypoints; YOLOv5-OBB's angles.
_POSE_COLUMNS, _ANGLE_COLUMNS = 52, 180
_MOST_FOR_AN_ABSENT_CLASS = 0.002
_VALUES_PER_PIXEL = 16  # In the largest layer of a typical network.


class Stated(NamedTuple):
    """What the user has told `fastdet.load`. It comes before what a network says of itself."""

    layout: Layout | None = None
    names: Names = None
    normalise: Scaling | None = None


@dataclass(frozen=True)
class Evidence:
    """What is known of a network before its layout is."""

    origin: str
    """How messages name the network."""
    shape: tuple[int, int, int]
    """The channels, height and width of its input."""
    outputs: Sequence[Tensor] = ()
    """Its outputs for one `trial_input`."""
    run: Callable[[Tensor], Sequence[Tensor]] | None = None
    """Gives its outputs for one picture [1, *shape] on the CPU."""
    names: Sequence[str] | None = None
    """The class names that it carries."""
    classes: int | None = None
    """The number of its classes, where its graph shows that and its table does not."""
    layouts: tuple[Layout, ...] = ()
    """The layouts that its metadata or its graph points to."""
    scaling: Scaling | None = None
    """The scaling of its input, where its graph shows that."""
    extra_columns: int = 0
    """The columns that hold masks or keypoints."""


class Recognised(NamedTuple):
    name: Layout
    layout: RowLayout
    names: tuple[str, ...]
    output: int
    """Which of the network's outputs is the table."""
    shape: tuple[int, int, int]

    def model(self, network: Graph | Network, planar: bool, files: tuple[Path, ...] = ()) -> Model:
        """With `planar`, the network is given its input a channel at a time."""
        (channels, height, width), layout = self.shape, self.layout
        in_bytes = layout.scaling == "0-255"
        style = layout.style._replace(
            white=255.0 if in_bytes else 1.0, bgr=layout.style.bgr and in_bytes, planar=planar
        )
        # Only what is unusual is stored, so that the jobs of earlier releases still resume.
        reading: dict[str, Any] = {"layout": self.name}
        if layout.scaling != next(x.scaling for name, x in LAYOUTS if name == self.name):
            reading["normalise"] = layout.scaling
        if layout.nms_rules.get("rank_by_objectness"):
            reading["score"] = "objectness"
        return Model(
            network=normalised(network) if layout.scaling == "imagenet" else network,
            input=InputFormat((height, width), channels, layout.letterbox, style=style),
            decoder=RowDecoder(layout, len(self.names)),
            names=self.names,
            evaluation=layout.evaluation,
            largest_layer=_VALUES_PER_PIXEL * height * width,
            files=files,
            reading=reading,
        )


def trial_input(origin: str, shape: tuple[int, ...]) -> Tensor:
    """A batch of blank pictures."""
    check_input_shape(origin, shape)
    return torch.full(shape, 0.5, dtype=torch.float32, device="cpu")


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
        advice = "Export it as ONNX to get its boxes" if task in ("segment", "pose") else None
        raise FastdetError(
            f"{origin}: this model's task is {str(task)[:40]!r}"
            + (f". {advice}" if advice else f", and {_ONLY_BOXES}")
        )


def recognise(evidence: Evidence, stated: Stated) -> Recognised:
    for argument, choices in ("layout", Layout), ("normalise", Scaling):
        if (value := getattr(stated, argument)) is not None:
            check_choice(argument, value, choices)
    output = _table_among_outputs(evidence)
    table = evidence.outputs[output].float().cpu()

    def run(picture: Tensor) -> Tensor:
        assert evidence.run
        return evidence.run(picture)[output].float().cpu()

    fits = _possible_fits(evidence, table, stated)
    name, layout = _chosen(evidence, table, fits, stated, run)
    rows = layout.rows(table)[0]
    if (name, layout.rows_per_cell, rows.shape[1]) == ("yolov5", 3, 6):
        layout = _with_one_class(layout, layout.rows(run(blobs(evidence.shape)))[0], evidence)
    return Recognised(
        name, layout, _names(evidence, name, layout, rows, stated), output, evidence.shape
    )


def _table_among_outputs(evidence: Evidence) -> int:
    shapes, (_, height, width) = [list(x.shape) for x in evidence.outputs], evidence.shape
    if any(len(x) == 4 and x[2:] == [height // 4, width // 4] for x in shapes[1:]):
        raise FastdetError(
            f"{evidence.origin}: this model gives masks too. Export it as ONNX to get its boxes"
        )
    tables = [
        index
        for index, x in enumerate(evidence.outputs)
        if x.ndim == 3 and len(x) == 1 and x.numel() and x.is_floating_point()
    ]
    if tables:  # Of two that are alike, the first is YOLOv9's auxiliary one.
        return tables[len(tables) == 2 and shapes[tables[0]] == shapes[tables[1]]]
    raise FastdetError(
        f"{evidence.origin}: expected a table of predictions with 3 axes among the outputs for one "
        f"image, got {shapes[:8]}. No layout reads those"
    )


def _possible_fits(evidence: Evidence, table: Tensor, stated: Stated) -> list[Fit]:
    """The likeliest of the layouts that the table may have, whichever the user has named."""
    classes = len(evidence.names) if evidence.names and stated.names is None else None
    signs = evidence.layouts
    fits = [*fits_of(table, evidence.shape[1:], evidence.extra_columns, classes, signs)]
    if sum(x.ndim == 3 for x in evidence.outputs) > 1:
        # Scores that come apart from their boxes can pass for boxes that are small numbers.
        fits = [x for x in fits if not (x.layout.strides or x.layout.in_fractions)]
    for is_likelier in (
        lambda x: x.name in signs,
        lambda x: x.has_usual_rows and (x.name in signs or not x.layout.needs_a_sign),
        lambda x: not x.is_turned,
        lambda x: _classes_in(x.layout, table) == classes,
    ):
        fits = list(filter(is_likelier, fits)) or fits
    return fits


def _chosen(
    evidence: Evidence,
    table: Tensor,
    fits: list[Fit],
    stated: Stated,
    run: Callable[[Tensor], Tensor],
) -> tuple[Layout, RowLayout]:
    origin, scaling = evidence.origin, stated.normalise or evidence.scaling
    if evidence.scaling == "0-255" != scaling:
        raise FastdetError(f"normalise: {origin} takes bytes, so expected 0-255, got {scaling!r}")
    is_unsure = False
    if scaling is None and len({x.layout.scaling == "0-255" for x in fits}) > 1:
        tried = next(x.layout for x in fits if x.layout.scaling == "0-255")
        in_bytes = takes_bytes(run, tried, evidence.shape)
        is_unsure = in_bytes is None
        fits = [x for x in fits if is_unsure or (x.layout.scaling == "0-255") == in_bytes]
    names = list(dict.fromkeys(x.name for x in fits))
    is_certain = len(names) == 1 and (
        names[0] in evidence.layouts or (fits[0].has_usual_rows and not fits[0].layout.needs_a_sign)
    )
    if not (stated.layout in names if stated.layout else is_certain):
        raise _no_fit(evidence, table, stated.layout, names)
    own = [x for x in fits if x.name == (stated.layout or names[0])]
    name, layout, *_ = next((x for x in own if x.layout.scaling == stated.normalise), own[0])
    if is_unsure and len({x.layout.scaling for x in own}) > 1:
        warnings.warn(
            f"{origin}: a trial does not tell how its input is scaled, so {layout.scaling} is "
            "taken. State it with --normalise or normalise=",
            stacklevel=2,
        )
    layout = replace(layout, scaling=scaling or layout.scaling)
    if layout.scaling == "imagenet" and evidence.shape[0] != 3:
        raise FastdetError(f"normalise: imagenet is for colour, and {origin} takes grey pictures")
    return name, layout


def _no_fit(
    evidence: Evidence, table: Tensor, named: Layout | None, possible: list[Layout]
) -> FastdetError:
    _, height, width = evidence.shape
    shapes = ", ".join(str(list(x.shape)) for x in evidence.outputs[:8] if x.ndim == 3)
    problem = f"does not have the layout {named}" if named else "fits no layout"
    if not possible:
        advice = (
            ". Either it does not start with boxes, or its other columns are not all scores from 0 "
            "to 1, as masks, keypoints, angles and badly quantised scores are not"
        )
    else:
        problem += "" if named else " for certain"
        advice = (
            f". It may have the layout {' or '.join(possible)}. Name it with --layout or layout="
        )
    return FastdetError(
        f"{evidence.origin}: an output of {shapes} for a {height}x{width} input {problem}{advice}"
    )


def _with_one_class(layout: RowLayout, rows: Tensor, evidence: Evidence) -> RowLayout:
    """YOLOv5 and YOLOv7 do not train a lone class, so its column stays high all over a picture.

    YOLOv7 then scores by objectness alone. YOLOv5, whose files carry names, multiplies by nearly 1.
    """
    lowest = float(rows[:, 5].min())
    is_untrained = lowest > 0.1 and not (evidence.names and lowest > 0.9)
    rules = {**layout.nms_rules, "rank_by_objectness": True}
    return replace(layout, nms_rules=rules) if is_untrained else layout


def _classes_in(layout: RowLayout, table: Tensor) -> int | None:
    """None where the table's width does not tell."""
    return None if layout.finished else layout.rows(table).shape[2] - layout.first_class_column


def _names(
    evidence: Evidence, name: Layout, layout: RowLayout, rows: Tensor, stated: Stated
) -> tuple[str, ...]:
    origin, names = evidence.origin, evidence.names if stated.names is None else stated.names
    count = evidence.classes if layout.finished else rows.shape[1] - layout.first_class_column
    if stated.names is None and evidence.names and count not in (None, len(evidence.names)):
        raise FastdetError(
            f"{origin}: it names {len(evidence.names)} classes, but as {name} its output has "
            f"{count} columns for them. If all of those are classes, name them with --names or "
            f"names=. Else the rest are masks, keypoints or angles, and {_ONLY_BOXES}"
        )
    if names is None and count and not (stated.layout or evidence.layouts):
        # A rotated box's angle is the last column. Unlike a class, it has a value everywhere.
        is_angle = count > 1 and rows[:, -1].median() > _MOST_FOR_AN_ABSENT_CLASS
        in_doubt = {"yolov8": count == _POSE_COLUMNS or is_angle, "yolov5": count > _ANGLE_COLUMNS}
        if in_doubt.get(name):
            raise FastdetError(
                f"{origin}: nothing says whether its {count} columns are all classes, or some are "
                f"keypoints or angles. If it is a plain detector, pass --layout {name} or "
                f"layout={name!r}"
            )
    if names is None and count == COCO_IDS and not layout.rows_per_cell:
        names = "coco"
    return class_names(names, count or (None if names else UNCOUNTED), origin)
