"""Reading an ONNX file and its external data into memory, so that ONNX Runtime opens no file."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastdet.files import check_not_stand_in, naming
from fastdet.models.zero_tails import UNFINISHED, file_ends_in_zeros, stops_short
from fastdet_kernels.errors import FastdetError

MOST_BYTES = 2**31 - 2**24  # Protocol Buffers stop at 2 GiB.


class OnnxFile(NamedTuple):
    model: Any
    """The `onnx.ModelProto`, with all of its tensors inside."""
    files: tuple[Path, ...]
    metadata: dict[str, str]


def read_onnx(path: Path) -> OnnxFile:
    import onnx
    from google.protobuf.message import DecodeError

    check_not_stand_in(path)
    with naming(path):
        _check_size(path, total := path.stat().st_size)
        content = path.read_bytes()
    try:
        model = onnx.ModelProto.FromString(content)
    except (DecodeError, UnicodeDecodeError):
        model = onnx.ModelProto()
    if not model.HasField("graph"):
        raise FastdetError(f"{path}: the file is damaged, cut short, or not ONNX")
    ends_of_kernels: dict[Path, list[tuple[int, Any]]] = {}
    for part in list(_nodes_and_tensors(model)):
        if isinstance(part, onnx.NodeProto):
            if part.op_type == "EPContext":
                raise FastdetError(
                    f"{path}: the file holds compiled code (EPContext), which fastdet does not "
                    "run. Use the ONNX file that it was compiled from"
                )
        elif part.data_location == onnx.TensorProto.EXTERNAL:
            data_file, start, length = _external_span(path, part)
            _check_size(path, total := total + length)
            with naming(data_file), data_file.open("rb") as file:
                file.seek(start)
                part.raw_data = file.read(length)
            part.ClearField("external_data")
            part.ClearField("data_location")
            kernels = ends_of_kernels.setdefault(data_file, [])
            kernels += [(start + length, part)] if len(part.dims) in (2, 4) else []
    for data_file, kernels in ends_of_kernels.items():
        if kernels and file_ends_in_zeros(data_file):
            _check_last_kernel(data_file, max(kernels, key=lambda x: x[0])[1])
    metadata = {entry.key: str(entry.value) for entry in model.metadata_props}
    return OnnxFile(model, (path, *ends_of_kernels), metadata)


def _check_last_kernel(data_file: Path, kernel: Any) -> None:
    """A data file may end in a bias of zeros, but no trained layer's weights are all 0."""
    values = np.frombuffer(kernel.raw_data, np.uint8)
    width, filters = len(values) // max(1, math.prod(kernel.dims)), kernel.dims[0]
    if width and len(values) == width * math.prod(kernel.dims):
        non_zero = np.asarray(values.reshape(filters, -1, width).any(2))
        if not non_zero.any() or stops_short(non_zero):
            raise FastdetError(f"{data_file}: its weights end in zeros, {UNFINISHED}")


def _check_size(path: Path, total: int) -> None:
    if total > MOST_BYTES:
        raise FastdetError(f"{path}: expected a model of under 2 GiB, got {total:,} bytes or more")


def _nodes_and_tensors(message: Any) -> Iterator[Any]:
    """Wherever they are: in subgraphs, functions, attributes and sparse tensors too."""
    kind = message.DESCRIPTOR.name
    if kind in ("NodeProto", "TensorProto"):
        yield message
    if kind not in ("TensorProto", "ValueInfoProto"):
        for field, value in message.ListFields():
            if field.message_type is not None:
                for child in [value] if hasattr(value, "ListFields") else value:
                    yield from _nodes_and_tensors(child)


def _external_span(path: Path, tensor: Any) -> tuple[Path, int, int]:
    """The file that holds the tensor's bytes, their start and their length."""
    entries = {entry.key: str(entry.value) for entry in tensor.external_data}
    location = entries.get("location", "")
    # The model may be a link. A download cache links its data too, into the same other folder.
    folders = path.parent.resolve(), path.resolve().parent
    # Nothing outside is even looked at: on Windows, that could reach a network share.
    is_below = not ("\0" in location or Path(location).anchor or ".." in Path(location).parts)
    data_file = path.parent / location
    if is_below and not os.path.lexists(data_file):
        data_file = folders[1] / location
    if not (is_below and any(map(Path(os.path.realpath(data_file)).is_relative_to, folders))):
        raise FastdetError(
            f"{path}: its external data, {location[:200]!r}, lies outside the model's own folder"
        )
    if not os.path.isfile(data_file):  # noqa: PTH113
        raise FastdetError(f"{path}: its external data, {location[:200]!r}, is not beside it")
    size = data_file.stat().st_size
    try:
        start = int(entries.get("offset", 0))
        length = int(entries.get("length", size - start))
    except ValueError:
        start = length = -1
    if min(start, length) < 0 or start + length > size:
        raise FastdetError(f"{data_file}: the file is cut short, or is not the data of {path}")
    return data_file, start, length
