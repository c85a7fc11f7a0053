"""From an ONNX file to a model: lowered to our graph where it can be, and else in ONNX Runtime."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdet import catalogue
from fastdet.files import StrPath, beside
from fastdet.models.importer import NotLowered, lower_onnx
from fastdet.models.model import Model
from fastdet.models.names import Names
from fastdet.models.onnx.editing import Editor
from fastdet.models.onnx.file import read_onnx
from fastdet.models.onnx.inputs import FLOAT_TYPES, Input, plain_input, take_floats
from fastdet.models.onnx.metadata import Metadata, as_exported
from fastdet.models.onnx.outputs import plain_output
from fastdet.models.onnx.runtime import (
    CONF,
    OnnxNetwork,
    Port,
    explaining,
    gpu_problem,
    onnx_runtime,
    open_session,
)
from fastdet.models.rows import Evidence, Stated, recognise
from fastdet.models.rows.recognition import check_task, refuse_rect, trial_input
from fastdet.options import Layout, Scaling
from fastdet_kernels.errors import FastdetError


def is_onnx(model: Path) -> bool:
    return model.suffix.lower() == ".onnx" or _named_download(model) is not None


def load_onnx(
    model: StrPath,
    names: Names,
    size: tuple[int, int] | None,
    layout: Layout | None,
    normalise: Scaling | None,
    rect: bool | None,
) -> Model:
    path, origin = Path(model), str(model)
    if download := _named_download(path):
        from fastdet.downloads import fetch

        path, entry = fetch(download), catalogue.models()[str(path)]
        names, normalise = entry.names if names is None else names, normalise or entry.normalise
    proto, files, entries = read_onnx(path)
    metadata, editor = Metadata(origin, entries), Editor(proto)
    if metadata.task not in ("segment", "pose"):
        check_task(origin, metadata.task)
    taken = plain_input(editor, metadata, size)
    channels, height, width = taken.port.shape
    evidence = Evidence(
        origin, (channels, height, width),
        names=metadata.names, layouts=metadata.layouts, scaling=_scaling(editor, taken),
    )  # fmt: skip
    evidence = plain_output(editor, metadata, evidence)
    if names is None and metadata.names is None:
        names = beside(path, ".names")
    stated = Stated(layout, names, normalise)
    try:
        if metadata.is_own_export:
            raise NotLowered("it is an export of fastdet's, whose own model files are faster")
        if len(editor.inputs) > 1:
            raise NotLowered("it has NMS inside")
        lowered = lower_onnx(proto, taken.port.name, (taken.fixed_batch or 1, *evidence.shape))
        return replace(lowered.model(evidence, stated, rect, taken.takes_any_size), files=files)
    except NotLowered as error:
        reason = str(error)
    refuse_rect(origin, rect, reason)
    onnx_runtime(f"{origin}: {reason}, so it needs")
    if taken.takes_bytes:
        taken = taken._replace(port=replace(taken.port, name=take_floats(editor)))
    loaded = _in_onnx_runtime(proto, taken, metadata, evidence, stated)
    return replace(loaded, files=files, not_lowered=f"ONNX Runtime, because {reason}")


def _named_download(model: Path) -> catalogue.Download | None:
    entry = catalogue.models().get(str(model))
    return next((x for x in entry.downloads if x.name.endswith(".onnx")), None) if entry else None


def _scaling(editor: Editor, taken: Input) -> Scaling | None:
    # DEIMv2 S to X have the outputs of its smaller models, but the input of their own backbone.
    has_dino = any("backbone.dinov3." in x.name for x in editor.graph.initializer)
    return "0-255" if taken.takes_bytes else "imagenet" if has_dino else None


def _in_onnx_runtime(
    proto: Any, taken: Input, metadata: Metadata, evidence: Evidence, stated: Stated
) -> Model:
    origin, port, content = evidence.origin, taken.port, proto.SerializeToString()
    with explaining(origin):
        session = open_session(content, torch.device("cpu"), torch.get_num_threads())
    run, fixed_batch = partial(_outputs, origin, session, port), taken.fixed_batch
    blank = trial_input(origin, (1, *port.shape))
    if fixed_batch is None:
        # Some exports declare a dynamic batch, and yet have their example's size inside.
        fixed_batch = metadata.count("batch", 1)
        with suppress(FastdetError):
            if {len(x) for x in run(2, blank, whole=True) if x.ndim == 3} == {2}:
                fixed_batch = None
    run = partial(run, fixed_batch or 1)
    found = recognise(replace(evidence, outputs=(outputs := run(blank)), run=run), stated)
    table, name = outputs[found.output], session.get_outputs()[found.output].name
    if table.dtype not in FLOAT_TYPES.values():
        raise FastdetError(f"{origin}: expected an fp32 or fp16 output, got {table.dtype}")
    output = Port(name, tuple(table.shape[1:]), table.dtype)
    takes_conf = len(session.get_inputs()) > 1
    loaded = replace(
        found.model(OnnxNetwork(origin, content, port, output, fixed_batch, takes_conf), True),
        precision="fp16" if port.dtype is torch.float16 else "fp32",
        # A CPU runs the layers image by image, so only these two grow with the batch.
        largest_layer=blank.numel() + table.numel(),
        gpu_problem=partial(gpu_problem, content),
        batch_size=None if fixed_batch == 1 else fixed_batch,
    )
    return as_exported(loaded, metadata) if found.name == "fastdet" else loaded


def _outputs(
    origin: str, session: Any, port: Port, count: int, picture: Tensor, whole: bool = False
) -> list[Tensor]:
    """The float outputs for `count` copies of a picture. Unless `whole`, only the first's part."""
    batch = picture.to(port.dtype).repeat(count, 1, 1, 1)
    with explaining(origin):
        conf = {CONF: np.zeros((), np.float32)} if len(session.get_inputs()) > 1 else {}
        arrays = session.run(None, {port.name: batch.numpy(), **conf})
    outputs = [
        torch.from_numpy(x)
        if isinstance(x, np.ndarray) and x.dtype.kind == "f"
        else batch[:0, 0, 0]
        for x in arrays
    ]
    return [x[:1] if x.shape[:1] == (count,) and not whole else x for x in outputs]
