"""The kernels as `torch.ops.fastdet`, for `torch.compile` and `torch.export`.

Eager calls go round the dispatcher, whose cost is that of a small NMS. A schema has no room for a
dataclass, so settings and specs travel as lists of numbers.
"""

from collections.abc import Callable, Sequence
from dataclasses import fields
from itertools import islice
from types import UnionType
from typing import Any, get_args, get_origin

import torch
from torch import Tensor
from torch.utils._pytree import _register_namedtuple

from fastdet.options import Backend
from fastdet_kernels.anchor_free_spec import AnchorFreeSpec
from fastdet_kernels.box_coding import BoxCoding
from fastdet_kernels.padded import PaddedDetections, allocate_padded
from fastdet_kernels.sampling import ByteImage, InputStyle, empty_batch
from fastdet_kernels.settings import NmsSettings
from fastdet_kernels.ssd_spec import SsdSpec
from fastdet_kernels.yolo_spec import YoloHead, YoloSpec
from fastdet_kernels.yuv import Matrix, Orientation, YuvImage

_LIBRARY = torch.library.Library("fastdet", "DEF")
_OPS: Any = torch.ops.fastdet
_PADDED = f"({', '.join(['Tensor'] * len(PaddedDetections._fields))})"
_YOLO = "Tensor[] heads, float[] spec, str kind, int[] size"
_SSD = "Tensor[] locations, Tensor[] logits, Tensor priors, float[] coding"
_MATRICES = get_args(Matrix)

# So that an exported program that returns one can be saved.
_register_namedtuple(PaddedDetections, serialized_type_name="fastdet.ops.PaddedDetections")


def _plain_type(annotation: Any) -> Any:
    """`tuple` for `tuple[float, float] | None`, and likewise."""
    given = get_args(annotation)[0] if isinstance(annotation, UnionType) else annotation
    return get_origin(given) or given


_SETTINGS_TYPES = {field.name: _plain_type(field.type) for field in fields(NmsSettings)}


class TracedKernels:
    """Has the signatures of a backend's fixed-shape kernels."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def padded_nms(self, boxes: Tensor, scores: Tensor, settings: NmsSettings, *more: Any) -> Any:
        *tensors, coding = more
        sizes = [] if coding is None else [coding.height, coding.width, *coding.strides]
        given = boxes, scores, _flat(settings), *tensors, sizes
        return PaddedDetections(*self._call(_OPS.padded_nms, *given))

    def yolo_decode(self, heads: Sequence[Tensor], spec: YoloSpec, size: Any) -> Any:
        return self._call(_OPS.yolo_decode, heads, _flat_spec(spec), spec.kind, size)

    def yolo_detect(self, heads: Any, spec: YoloSpec, size: Any, settings: Any, *more: Any) -> Any:
        model = heads, _flat_spec(spec), spec.kind, size
        return PaddedDetections(*self._call(_OPS.yolo_detect, *model, _flat(settings), *more))

    def ssd_decode(self, locations: Any, logits: Any, spec: SsdSpec) -> Any:
        return self._call(_OPS.ssd_decode, locations, logits, spec.priors, spec.coding)

    def ssd_detect(
        self, locations: Any, logits: Any, spec: SsdSpec, settings: Any, mask: Any
    ) -> Any:
        model = locations, logits, spec.priors, spec.coding
        return PaddedDetections(*self._call(_OPS.ssd_detect, *model, _flat(settings), mask))

    def anchor_free_detect(self, *given: Any) -> Any:
        *heads, spec, size, settings, content, mask = given
        model = *heads, [spec.num_classes, spec.bins, *spec.strides], spec.coding, size
        found = self._call(_OPS.anchor_free_detect, *model, _flat(settings), content, mask)
        return PaddedDetections(*found)

    def preprocess(self, images: Sequence[ByteImage], *more: Any) -> Any:
        tensors: list[Tensor] = []
        forms: list[float] = []
        for image in images:
            if isinstance(image, YuvImage):
                tensors += [image.y, image.u, image.v]
                flags = image.full_range, *image.orientation
                forms += map(float, (_MATRICES.index(image.matrix), image.pixel_aspect, *flags))
            else:
                tensors, forms = [*tensors, image], [*forms, -1.0, 1.0, 0.0, 0.0, 0.0, 0.0]
        *options, style, device = more
        return self._call(_OPS.preprocess, tensors, forms, *options, *style, device)

    def _call(self, op: Any, *arguments: Any) -> Any:
        return op(self._backend, *map(_detached, arguments))


def _detached(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_detached(item) for item in value]
    return value.detach() if isinstance(value, Tensor) else value


def _flat(settings: NmsSettings) -> list[float]:
    """For each field, the number of its values and then those. None has no values."""
    flat: list[float] = []
    for name, kind in _SETTINGS_TYPES.items():
        value = getattr(settings, name)
        values = () if value is None else value if kind is tuple else (value,)
        flat += [float(len(values)), *[float(x) for x in values]]
    return flat


def _settings(flat: Sequence[float]) -> NmsSettings:
    named: dict[str, Any] = {}
    rest = iter(flat)
    for name, kind in _SETTINGS_TYPES.items():
        values = tuple(islice(rest, int(next(rest))))
        named[name] = kind(values if kind is tuple else values[0]) if values else None
    return NmsSettings(**named)


def _flat_spec(spec: YoloSpec) -> list[float]:
    flat = [float(spec.num_classes)]
    for head in spec.heads:
        flat += [float(len(head.anchors)), head.scale_x_y, head.centre_shift]
        flat += [size for anchor in head.anchors for size in anchor]
    return flat


def _spec(flat: Sequence[float], kind: Any) -> YoloSpec:
    heads, values = [], iter(flat[1:])
    for count in values:
        scale, shift, *sizes = islice(values, 2 + 2 * int(count))
        heads.append(YoloHead(tuple(zip(sizes[::2], sizes[1::2], strict=True)), scale, shift))
    return YoloSpec(tuple(heads), int(flat[0]), kind)


def _images(tensors: Sequence[Tensor], forms: Sequence[float]) -> list[ByteImage]:
    images: list[ByteImage] = []
    rest = iter(tensors)
    for start in range(0, len(forms), 6):
        number, aspect, *flags = forms[start : start + 6]
        if number < 0:
            images.append(next(rest))
        else:
            (y, u, v), (full_range, *turn) = islice(rest, 3), map(bool, flags)
            matrix = _MATRICES[int(number)]
            images.append(YuvImage(y, u, v, matrix, full_range, Orientation(*turn), aspect))
    return images


def define_operator(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    """Add `torch.ops.fastdet.<name>`. `fake` gives empty results of the shapes that `run` would."""
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastdet::{name}", fake, lib=_LIBRARY)
    return getattr(_OPS, name)


def register(kernels_for: Callable[[Backend, torch.device], Any]) -> None:
    def define(
        name: str, schema: str, arguments: Callable[..., Any], fake: Callable[..., Any]
    ) -> None:
        def run(backend: Backend, *given: Any) -> Any:
            first = given[0] if isinstance(given[0], Tensor) else given[0][0]
            device = given[-1] if name == "preprocess" else first.device
            return getattr(kernels_for(backend, device), name)(*arguments(*given))

        define_operator(name, f"(str backend, {schema}", run, lambda _, *x: fake(*x))

    define(
        "padded_nms",
        "Tensor boxes, Tensor scores, float[] settings, Tensor? class_ids, Tensor? objectness, "
        f"Tensor? class_mask, Tensor? content, int[] coding) -> {_PADDED}",
        lambda *x: (*x[:2], _settings(x[2]), *x[3:-1], _coding(x[-1])),
        lambda boxes, _, settings, *__: _padded_like(boxes, settings),
    )
    define("yolo_decode", f"{_YOLO}) -> Tensor", _yolo_arguments, _rows_like)
    define(
        "yolo_detect",
        f"{_YOLO}, float[] settings, Tensor? content, Tensor? class_mask) -> {_PADDED}",
        lambda *x: (*_yolo_arguments(*x[:4]), _settings(x[4]), *x[5:]),
        lambda heads, *x: _padded_like(heads[0], x[3]),
    )
    define("ssd_decode", f"{_SSD}) -> (Tensor, Tensor)", _ssd_arguments, _boxes_and_scores_like)
    define(
        "ssd_detect",
        f"{_SSD}, float[] settings, Tensor? class_mask) -> {_PADDED}",
        lambda *x: (*_ssd_arguments(*x[:4]), _settings(x[4]), x[5]),
        lambda locations, *x: _padded_like(locations[0], x[3]),
    )
    define(
        "anchor_free_detect",
        "Tensor[] boxes, Tensor[] logits, Tensor[] objectness, int[] spec, str coding, int[] size, "
        f"float[] settings, Tensor? content, Tensor? class_mask) -> {_PADDED}",
        lambda *x: (*x[:3], _anchor_free_spec(*x[3:5]), tuple(x[5]), _settings(x[6]), *x[7:]),
        lambda boxes, *x: _padded_like(boxes[0], x[5]),
    )
    define(
        "preprocess",
        "Tensor[] tensors, float[] forms, int[] size, int channels, bool letterbox, bool bgr, "
        "str placement, float fill, float white, bool bgr_out, bool planar, Device device) "
        "-> Tensor",
        _preprocess_arguments,
        _batch_like,
    )


def _anchor_free_spec(flat: Sequence[int], coding: Any) -> AnchorFreeSpec:
    num_classes, bins, *strides = flat
    return AnchorFreeSpec(tuple(strides), num_classes, bins, coding)


def _coding(sizes: Sequence[int]) -> BoxCoding | None:
    return BoxCoding(sizes[0], sizes[1], tuple(sizes[2:])) if sizes else None


def _preprocess_arguments(tensors: Any, forms: Any, size: Any, *more: Any) -> tuple[Any, ...]:
    channels, letterbox, bgr, *style, device = more
    return (
        _images(tensors, forms),
        tuple(size),
        channels,
        letterbox,
        bgr,
        InputStyle(*style),
        device,
    )


def _batch_like(*given: Any) -> Tensor:
    images, size, channels, _, _, style, device = _preprocess_arguments(*given)
    return empty_batch((len(images), channels, *size), style, torch.float32, device)


def _yolo_arguments(heads: Any, spec: Any, kind: str, size: Any) -> tuple[Any, ...]:
    return heads, _spec(spec, kind), tuple(size)


def _ssd_arguments(locations: Any, logits: Any, priors: Tensor, coding: Any) -> tuple[Any, ...]:
    return locations, logits, SsdSpec(priors, *coding)


def _padded_like(batch: Tensor, settings: Sequence[float]) -> tuple[Tensor, ...]:
    return tuple(allocate_padded(batch.shape[0], _settings(settings).max_det, batch.device))


def _rows_like(heads: Sequence[Tensor], flat: Any, kind: str, _: Any) -> Tensor:
    spec = _spec(flat, kind)
    rows = sum(x.shape[1] // spec.fields * x.shape[2] * x.shape[3] for x in heads)
    return heads[0].new_empty(heads[0].shape[0], rows, 5 + spec.num_classes, dtype=torch.float32)


def _boxes_and_scores_like(locations: Any, logits: Any, priors: Tensor, _: Any) -> Any:
    batch, scores = logits[0].shape[0], logits[0].shape[1] * 4 // locations[0].shape[1]
    return priors.new_empty(batch, priors.shape[0], 4), priors.new_empty(
        batch, priors.shape[0], scores
    )
