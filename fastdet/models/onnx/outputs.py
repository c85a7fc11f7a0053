"""Making one table of an ONNX graph's outputs, and reading what the graph says about that table."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from fastdet.models.onnx.editing import Editor, lengths_of
from fastdet.models.onnx.inputs import FLOAT
from fastdet.models.onnx.metadata import Metadata
from fastdet.models.onnx.runtime import CONF
from fastdet.models.rows import Evidence
from fastdet_kernels.errors import FastdetError

_USUAL_MASK_COLUMNS = 32
_COARSEST_SCORES = 0.05  # The step between two quantised values.
_MOVING_VALUES = "Identity", "Transpose", "Cast"


def plain_output(editor: Editor, metadata: Metadata, evidence: Evidence) -> Evidence:
    """Leaves the table as the only output, where it is clear which that is."""
    outputs = {x.name: x for x in editor.graph.output}
    ranks = {name: len(lengths_of(x)) for name, x in outputs.items()}
    tables = [x for name, x in outputs.items() if ranks[name] == 3 or len(outputs) == 1]
    mask_columns = _mask_columns([*outputs.values()], metadata, evidence.shape)
    left_out = "masks" if mask_columns else "keypoints" if metadata.point_columns else None
    if [ranks.get(x) for x in ("boxes", "scores", "labels")] == [3, 2, 2]:
        column = editor.constant([0, 0, 1])
        evidence = replace(evidence, layouts=("detr",), classes=_classes_behind(editor, "labels"))
        columns = (editor.add("Reshape", x, column) for x in ("scores", "labels"))
        tables = [_joined(editor, "boxes", *columns)]
    elif ranks.get("dets") == ranks.get("labels") == 3:
        evidence = replace(evidence, layouts=("rfdetr",))
        tables = [_joined(editor, "dets", "labels")]
        left_out = "masks" if 4 in ranks.values() else None
    else:
        evidence = replace(evidence, extra_columns=mask_columns or metadata.point_columns)
        if len(tables) == 2 and _may_be_alike(*tables):
            del tables[0]  # YOLOv9's auxiliary head comes before its main one.
        # Deformable attention, on a choice of queries.
        if {"GridSample", "TopK"} <= {x.op_type for x in editor.graph.node}:
            evidence = replace(evidence, layouts=evidence.layouts or ("detr", "rtdetr"))
    if len(tables) == 1:
        _check_quantisation(editor, tables[0].name, evidence.origin)
        if len(outputs) > 1:
            editor.keep_output(tables[0])
    if left_out:
        message = f"{evidence.origin}: its {left_out} are left out, since fastdet gives only boxes"
        warnings.warn(message, stacklevel=2)
    _keep_low_scores(editor, metadata.has_nms)
    return evidence


def _joined(editor: Editor, *parts: str) -> Any:
    from onnx.helper import make_tensor_value_info

    table = editor.add("Concat", *(editor.add("Cast", x, to=FLOAT) for x in parts), axis=2)
    return make_tensor_value_info(table, FLOAT, [None] * 3)


def _may_be_alike(first: Any, second: Any) -> bool:
    pairs = zip(lengths_of(first), lengths_of(second), strict=True)
    return all(x == y or None in (x, y) for x, y in pairs)


def _mask_columns(outputs: list[Any], metadata: Metadata, shape: tuple[int, int, int]) -> int:
    """A row weighs each of the masks that are a second output, at a quarter of the input's size."""
    maps = [x for x in map(lengths_of, outputs) if len(x) == 4]
    quarter = [shape[1] // 4, shape[2] // 4]
    if len(maps) == 1 and len(outputs) > 1 and metadata.task in (None, "segment"):
        if maps[0][2:] == quarter or maps[0][1:] == [_USUAL_MASK_COLUMNS, None, None]:
            return maps[0][1] or _USUAL_MASK_COLUMNS
        if maps[0][1:3] == quarter:  # Channels last.
            return maps[0][3] or _USUAL_MASK_COLUMNS
    return _USUAL_MASK_COLUMNS if metadata.task == "segment" else 0


def _classes_behind(editor: Editor, labels: str) -> int | None:
    """A DETR's label is its score's place modulo the classes, or an id that it looks up by that."""
    for node in editor.leading_to(labels, through=lambda kind: kind in ("Sub", "Mul", "Cast")):
        if node.op_type in ("Div", "Mod", "Gather") and node.input:
            are_ids = node.op_type == "Gather"
            numbers = editor.constant_in(node.input[0 if are_ids else -1])
            if numbers is not None and 0 < numbers.max(initial=0) < 2**20:
                return int(numbers.max() + are_ids)
    return None


def _check_quantisation(editor: Editor, table: str, origin: str) -> None:
    *_, last = [None, *editor.leading_to(table, through=lambda kind: kind in _MOVING_VALUES)]
    if last and last.op_type == "DequantizeLinear" and len(last.input) > 1:
        step = editor.constant_in(last.input[1])
        if step is not None and step.size == 1 and step.item() > _COARSEST_SCORES:
            raise FastdetError(
                f"{origin}: its output is quantised in steps of {step.item():.2g}, which suit its "
                "boxes but leave nothing of its scores. Quantise it again, without the operators "
                "after its last convolutions"
            )


def _keep_low_scores(editor: Editor, has_nms: bool) -> None:
    """An NMS in the graph has the exporter's threshold. The new input CONF takes its place.

    No low score suppresses a higher one, so the detections above the old threshold stay the same.
    """
    from onnx import helper

    suppressions = [x for x in editor.graph.node if x.op_type == "NonMaxSuppression"]
    masks = [x.input[0] for x in editor.graph.node if x.op_type == "NonZero" and x.input]
    before = editor.leading_to(*masks, through=lambda kind: kind in ("Cast", "Identity"))
    comparisons = [x for x in before if x.op_type == "Greater" and (has_nms or suppressions)]
    for node, place in [(x, 4) for x in suppressions] + [(x, 1) for x in comparisons]:
        limit = editor.constant_in(node.input[place]) if place < len(node.input) else None
        if limit is not None and limit.size == 1 and 0 < limit.item() < 1:
            zero = editor.constant(np.zeros_like(limit), limit.dtype)
            own_type = helper.np_dtype_to_tensor_dtype(limit.dtype)
            conf = editor.add("Cast", CONF, to=own_type)
            node.input[place] = editor.add("Add", zero, conf)
            if editor.inputs[-1].name != CONF:
                editor.graph.input.append(helper.make_tensor_value_info(CONF, FLOAT, []))
