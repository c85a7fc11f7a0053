"""Giving an ONNX graph the one input that fastdet feeds: float [batch, channels, height, width]."""

from typing import NamedTuple

import numpy as np
import torch

from fastdet.models.onnx.editing import Editor, lengths_of
from fastdet.models.onnx.metadata import Metadata
from fastdet.models.onnx.runtime import Port
from fastdet.models.rows.recognition import check_input_shape
from fastdet_kernels.errors import FastdetError

FLOAT, _UINT8, _FLOAT16 = 1, 2, 10  # ONNX's numbers for these types.
FLOAT_TYPES = {FLOAT: torch.float32, _FLOAT16: torch.float16}
_SIZES = "orig_target_sizes"


class Input(NamedTuple):
    port: Port
    fixed_batch: int | None
    takes_any_size: bool
    takes_bytes: bool
    """Its type is uint8, until `take_floats` has changed that."""


def plain_input(editor: Editor, metadata: Metadata, size: tuple[int, int] | None) -> Input:
    """Leaves the picture as the only input, with its channels first. `size` is the user's."""
    from onnx import TensorProto

    origin, pictures = metadata.origin, [x for x in editor.inputs if x.name != _SIZES]
    lengths = lengths_of(pictures[0]) if len(pictures) == 1 else []
    is_last = len(lengths) == 4 and lengths[3] in (1, 3) and lengths[1] not in (1, 3)
    if len(lengths) != 4 or not (is_last or lengths[1] in (None, 1, 3)):
        axes = [x.type.tensor_type.shape.dim for x in editor.inputs[:8]]
        raise FastdetError(
            f"{origin}: expected one input of [batch, 1 or 3, height, width] or [batch, height, "
            f"width, 1 or 3], got {[[x.dim_value or x.dim_param for x in own] for own in axes]}"
        )
    [picture], declared = pictures, pictures[0].type.tensor_type
    if declared.elem_type not in (*FLOAT_TYPES, _UINT8):
        types = {number: name.lower() for name, number in TensorProto.DataType.items()}
        raise FastdetError(
            f"{origin}: expected an fp32, fp16 or uint8 input, got {types.get(declared.elem_type)}"
        )
    if is_last:
        own, picture.name = picture.name, "fastdet/planes"
        editor.add("Transpose", picture.name, perm=[0, 2, 3, 1], output=own)
        declared.shape.dim.insert(1, declared.shape.dim.pop())
    batch, channels, height, width = lengths = lengths_of(picture)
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
    check_input_shape(origin, (batch or 1, *shape))
    port = Port(picture.name, shape, FLOAT_TYPES.get(declared.elem_type, torch.float32))
    _fix_target_sizes(editor, port)
    return Input(port, batch, lengths[2:] == [None, None], declared.elem_type == _UINT8)


def take_floats(editor: Editor) -> str:
    """Puts floats from 0 to 255 in the place of a uint8 input, and gives the new input's name."""
    picture = editor.inputs[0]
    own, picture.name, picture.type.tensor_type.elem_type = picture.name, "fastdet/floats", FLOAT
    rounded_up = editor.add("Add", picture.name, editor.constant(0.5, np.float32))
    editor.add("Cast", rounded_up, to=_UINT8, output=own)
    return str(picture.name)


def _fix_target_sizes(editor: Editor, picture: Port) -> None:
    """A DETR scales its boxes to the width and height in a second input. Those become its own."""
    for sizes in [x for x in editor.inputs if x.name == _SIZES]:
        batch = editor.add("Gather", editor.add("Shape", picture.name), editor.constant([0]))
        shape = editor.add("Concat", batch, editor.constant([2]), axis=0)
        own = editor.add("Expand", editor.constant([picture.shape[:0:-1]]), shape)
        editor.add("Cast", own, to=sizes.type.tensor_type.elem_type, output=_SIZES)
        editor.graph.input.remove(sizes)
