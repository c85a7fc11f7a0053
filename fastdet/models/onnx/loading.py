"""From an ONNX file to a model: lowered to our graph where it can be, and else in ONNX Runtime."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdet.files import StrPath, beside
from fastdet.models.importer import NotLowered, lower_onnx
from fastdet.models.model import Model
from fastdet.models.names import Names
from fastdet.models.onnx.file import read_onnx
from fastdet.models.onnx.metadata import Metadata, as_exported
from fastdet.models.onnx.runtime import (
    OnnxNetwork,
    Port,
    explaining,
    gpu_problem,
    onnx_runtime,
    open_session,
)
from fastdet.models.rows import Evidence, recognise
from fastdet.models.rows.recognition import check_input_shape, check_task, refuse_rect, trial_input
from fastdet.options import Layout
from fastdet_kernels.errors import FastdetError

_DTYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16}


class _Input(NamedTuple):
    port: Port
    fixed_batch: int | None
    takes_any_size: bool


def is_onnx(model: Path) -> bool:
    return model.suffix.lower() == ".onnx"


def load_onnx(
    model: StrPath,
    names: Names,
    size: tuple[int, int] | None,
    layout: Layout | None,
    rect: bool | None,
) -> Model:
    path, origin = Path(model), str(model)
    proto, files, entries = read_onnx(path)
    metadata = Metadata(origin, entries)
    check_task(origin, metadata.task)
    if entries.get("head", "").startswith("RTDETR"):
        raise FastdetError(f"{origin}: no layout reads the output of RT-DETR")
    port, fixed_batch, takes_any_size = _input_of(origin, proto, metadata, size)
    channels, height, width = port.shape
    check_input_shape(origin, shape := (fixed_batch or 1, channels, height, width))
    evidence = Evidence(origin, shape[1:], [], metadata.names, layout=metadata.layout)
    if names is None and metadata.names is None:
        names = beside(path, ".names")
    try:
        if metadata.is_own_export:
            raise NotLowered("it is an export of fastdet's, whose own model files are faster")
        lowered = lower_onnx(proto, port.name, shape)
        return replace(lowered.model(evidence, layout, names, rect, takes_any_size), files=files)
    except NotLowered as error:
        reason = str(error)
    refuse_rect(origin, rect, reason)
    onnx_runtime(f"{origin}: {reason}, so it needs")
    content = proto.SerializeToString()
    with explaining(origin):
        session = open_session(content, torch.device("cpu"), torch.get_num_threads())
        outputs, fixed_batch = _trial(origin, session, port, fixed_batch, metadata)
    found = recognise(replace(evidence, outputs=outputs), layout, names)
    table, described = outputs[found.output], session.get_outputs()[found.output]
    output = Port(described.name, tuple(table.shape[1:]), _dtype(origin, "output", described.type))
    loaded = replace(
        found.model(OnnxNetwork(origin, content, port, output, fixed_batch), True, files),
        precision="fp16" if port.dtype is torch.float16 else "fp32",
        # A CPU runs the layers image by image, so only these two grow with the batch.
        largest_layer=channels * height * width + table.numel(),
        not_lowered=f"ONNX Runtime, because {reason}",
        gpu_problem=partial(gpu_problem, content),
        batch_size=None if fixed_batch == 1 else fixed_batch,
    )
    return as_exported(loaded, metadata) if found.name == "fastdet" else loaded


def _dtype(origin: str, role: str, name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise FastdetError(f"{origin}: expected an fp32 or fp16 {role}, got {name}")
    return _DTYPES[name]


def _input_of(origin: str, proto: Any, metadata: Metadata, size: tuple[int, int] | None) -> _Input:
    from onnx import TensorProto

    weights = {x.name for x in proto.graph.initializer}
    inputs = [x for x in proto.graph.input if x.name not in weights]
    axes = [x.type.tensor_type.shape.dim for x in inputs[:8]]
    lengths = [x.dim_value if x.dim_value > 0 else None for x in axes[0]] if inputs else []
    if len(inputs) != 1 or len(lengths) != 4 or lengths[1] not in (None, 1, 3):
        raise FastdetError(
            f"{origin}: expected one input of [batch, 1 or 3, height, width], got "
            f"{[[x.dim_value or x.dim_param for x in own] for own in axes]}"
        )
    batch, channels, height, width = lengths
    if size and (height or size[0], width or size[1]) != size:
        raise FastdetError(f"size: {origin} fixes it at {height}x{width}, got {size[0]}x{size[1]}")
    if not (height and width):
        if not (size := size or metadata.size):
            raise FastdetError(f"{origin}: it takes any input size. Name one with --size or size=")
        height, width = height or size[0], width or size[1]
    if batch is None and metadata.has_nms:
        # Its NMS is written out for this many images, and further ones would come back empty.
        batch = metadata.count("batch", 1)
    shape = channels or metadata.count("channels", 3), height, width
    types = {number: name.lower() for name, number in TensorProto.DataType.items()}
    dtype = _dtype(origin, "input", f"tensor({types.get(inputs[0].type.tensor_type.elem_type)})")
    return _Input(Port(inputs[0].name, shape, dtype), batch, lengths[2:] == [None, None])


def _trial(
    origin: str, session: Any, port: Port, fixed_batch: int | None, metadata: Metadata
) -> tuple[list[Tensor], int | None]:
    """The outputs for one blank image, and the batch size unless any will do."""

    def run(count: int) -> list[Tensor]:
        blank = trial_input(origin, (count, *port.shape), port.dtype).numpy()
        arrays = session.run(None, {port.name: blank})
        are_floats = (isinstance(x, np.ndarray) and x.dtype.kind == "f" for x in arrays)
        return [
            torch.from_numpy(x) if is_float else torch.empty(0)
            for x, is_float in zip(arrays, are_floats, strict=True)
        ]

    def first_image(outputs: list[Tensor], count: int) -> list[Tensor]:
        return [x[:1] if x.shape[:1] == (count,) else x for x in outputs]

    if fixed_batch is None:
        # Some exports declare a dynamic batch, and yet have their example's size inside.
        with suppress(Exception):
            outputs = run(2)
            if {len(x) for x in outputs if x.ndim == 3} == {2}:
                return first_image(outputs, 2), None
        fixed_batch = metadata.count("batch", 1)
    return first_image(run(fixed_batch), fixed_batch), fixed_batch
