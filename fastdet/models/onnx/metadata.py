"""What Ultralytics, YOLOv5 and `fastdet export` write into an ONNX file about their models."""

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fastdet.models.model import EvaluationSettings, Model
from fastdet.models.names import stored_names
from fastdet.models.rows import RowDecoder
from fastdet.options import DetectOptions, Layout
from fastdet_kernels.errors import FastdetError
from fastdet_kernels.settings import NmsSettings

_LONGEST_VALUE = 2**20
_NMS_RULES = "diou_exponent", "clip", "top_k_per_class"


@dataclass(frozen=True)
class Metadata:
    origin: str
    entries: Mapping[str, str]

    @property
    def is_own_export(self) -> bool:
        return self.entries.get("letterbox") in ("true", "false")

    @property
    def has_nms(self) -> bool:
        """Ultralytics has put NMS into the graph."""
        arguments = self.value("args")
        return isinstance(arguments, dict) and arguments.get("nms") is True

    @property
    def layouts(self) -> tuple[Layout, ...]:
        if self.is_own_export:
            return ("fastdet",)
        if self.entries.get("head", "").startswith("RTDETR"):
            return ("rtdetr",)
        return ("end2end",) if self.has_nms or self.value("end2end") is True else ()

    @property
    def point_columns(self) -> int:
        """How many columns a pose model has for its keypoints."""
        match self.value("kpt_shape"):
            case [int(points), int(values)] if min(points, values) > 0:
                return points * values
        return 0

    @property
    def task(self) -> str | None:
        return "pose" if "kpt_shape" in self.entries else self.entries.get("task")

    @property
    def names(self) -> list[str] | None:
        return stored_names(self.value("names"))

    @property
    def size(self) -> tuple[int, int] | None:
        match self.value("imgsz"):
            case [int(height), int(width)]:
                return height, width
            case int(side):
                return side, side
        return None

    def count(self, key: str, default: int) -> int:
        value = self.value(key)
        return value if isinstance(value, int) and value > 0 else default

    def value(self, key: str) -> Any:
        """An entry as plain data, or None if it is absent or anything else. Nothing in it runs."""
        text = self.entries.get(key, "")
        if len(text) > _LONGEST_VALUE:
            raise FastdetError(f"{self.origin}: expected at most 1 MiB of {key} in its metadata")
        try:
            return json.loads(text) if self.is_own_export else ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return None


def export_entries(model: Model) -> dict[str, str]:
    """The metadata of `fastdet export`, which `as_exported` reads."""
    protocol = model.evaluation
    entries = {
        "names": model.names,
        "letterbox": model.input.letterbox,
        "float_resize": model.input.float_resize,
        "nms": {key: model.decoder.nms_rules.get(key) for key in _NMS_RULES},
        "evaluation": [protocol.conf, protocol.iou, protocol.max_det, protocol.max_per_class],
    }
    return {key: json.dumps(value) for key, value in entries.items()}


def as_exported(model: Model, metadata: Metadata) -> Model:
    """`model` with the resizing and NMS of the one that was exported. Older files say less."""
    layout = model.spec
    try:
        stated = metadata.value("nms") or {}
        rules = {key: stated[key] for key in _NMS_RULES if key in stated}
        if rules.get("clip") is not None:
            rules["clip"] = tuple(rules["clip"])
        NmsSettings(max_det=1, **rules)
        evaluation = model.evaluation
        if protocol := metadata.value("evaluation"):
            conf, iou, max_det, max_per_class = protocol
            for most in max_det, max_per_class:
                DetectOptions(conf, iou, most)
            evaluation = EvaluationSettings(conf, iou, max_det, max_per_class)
    except (TypeError, ValueError, FastdetError) as error:
        raise FastdetError(f"{metadata.origin}: its metadata is damaged ({error})") from None
    form = replace(
        model.input,
        letterbox=metadata.value("letterbox") is True,
        float_resize=metadata.value("float_resize") is True,
    )
    decoder = RowDecoder(replace(layout, nms_rules={**layout.nms_rules, **rules}), len(model.names))
    return replace(model, input=form, decoder=decoder, evaluation=evaluation)
