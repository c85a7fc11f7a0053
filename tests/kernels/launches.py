"""Calls that reach every variant of every kernel, and a way to see what they launch."""

from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch
from triton.runtime.jit import KernelInterface

from fastdet.ops import AnchorFreeSpec, InputStyle, NmsSettings, SsdSpec, YoloHead, YoloSpec
from fastdet_kernels import gpu
from fastdet_kernels.box_coding import BoxCoding
from fastdet_kernels.gpu.epilogue import (
    ACTIVATIONS,
    Targets,
    epilogue,
    normalising_epilogue,
    pooled_epilogue,
)
from fastdet_kernels.gpu.plans import forget_plans
from fastdet_kernels.gpu.preprocess import render
from fastdet_kernels.settings import LiveSettings


class Launch(NamedTuple):
    kernel: Any
    grid: tuple
    args: tuple
    options: dict

    @property
    def name(self):
        return f"{self.kernel.fn.__module__}.{self.kernel.fn.__name__}"


@contextmanager
def recorded_launches():
    """Record the launches instead of making them."""
    launches = []

    def record(kernel, grid):
        return lambda *args, **options: launches.append(Launch(kernel, grid, args, options))

    with (
        mock.patch.object(KernelInterface, "__getitem__", record),
        mock.patch("torch.cuda.current_device", return_value=0),
    ):
        forget_plans()  # A plan that has run would go straight to its compiled kernels.
        yield launches


def yolo(device, kind, batch, classes, grids, anchors=3, dtype=torch.float32, last=False):
    spec = YoloSpec([YoloHead([(10, 14)] * anchors)] * len(grids), classes, kind)
    layout = torch.channels_last if last else torch.contiguous_format
    options = {"dtype": dtype, "device": device, "memory_format": layout}
    heads = [torch.empty(batch, anchors * spec.fields, side, side, **options) for side in grids]
    return heads, spec, (608, 608)


SSD300 = ((38, 4), (19, 6), (10, 6), (5, 6), (3, 4), (1, 4))
SSD512 = ((64, 4), (32, 6), (16, 6), (8, 6), (4, 6), (2, 4), (1, 4))


def ssd(device, batch, classes, levels, dtype=torch.float32, last=False):
    layout = torch.channels_last if last else torch.contiguous_format
    options = {"dtype": dtype, "device": device, "memory_format": layout}
    locations, logits = (
        [torch.empty(batch, n * values, side, side, **options) for side, n in levels]
        for values in (4, 1 + classes)
    )
    priors = torch.empty(sum(side * side * n for side, n in levels), 4, device=device)
    return locations, logits, SsdSpec(priors)


def anchor_free(device, batch, classes, sides, bins=16, objectness=False, dtype=None, last=True):
    """Channels-last heads are slices of one buffer for each level."""
    widths = [4 * bins, classes, *[1] * objectness]
    kinds = [[], [], []]
    for side in sides:
        shape = batch, -(-sum(widths) // 8) * 8, side, side
        layout = torch.channels_last if last else torch.contiguous_format
        buffer = torch.empty(shape, dtype=dtype, device=device, memory_format=layout)
        for kind, width in enumerate(widths):
            kinds[kind].append(buffer.narrow(1, sum(widths[:kind]), width))
    coding = "yolox" if objectness and bins == 1 else "distances"
    strides = [640 // side for side in sides]
    return *kinds, AnchorFreeSpec(strides, classes, bins, coding), (640, 640)


def scored_boxes(device, batch, rows, classes, dtype=torch.float32):
    return (torch.empty(batch, rows, n, dtype=dtype, device=device) for n in (4, classes))


def fixed_shape_calls(device):
    """Every op but `nms`. An integer equal to 1 compiles as a constant, so some cases are tiny."""

    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device=device)

    plain = NmsSettings(max_det=300)
    diou = NmsSettings(max_det=300, diou_exponent=0.6)
    best = NmsSettings(max_det=1, multi_label=False, agnostic=True, top_k_per_class=1)
    ranked = NmsSettings(
        max_det=300, centred=True, rank_by_objectness=True, plus_one=True, clip=(9, 9)
    )
    live = LiveSettings(max_det=1024, max_candidates=2**16, thresholds=empty(2))
    live_diou = replace(live, diou_exponent=0.6)
    half, bfloat = torch.float16, torch.bfloat16
    every = empty(80, dtype=torch.bool)
    models = [
        (yolo(device, "yolo", 32, 80, (13, 26, 52), dtype=half, last=True), live, None, None),
        (yolo(device, "yolo", 1, 80, (13, 26), 3, half, True), live_diou, empty(1, 4), every),
        (yolo(device, "yolo", 32, 80, (19, 38, 76), dtype=half, last=True), plain, None, None),
        (yolo(device, "yolo", 1, 80, (13, 26)), diou, None, empty(80, dtype=torch.bool)),
        (yolo(device, "yolo", 1, 1, (1,), anchors=1), best, None, None),
        (yolo(device, "new_coords", 2, 601, (80, 40, 20, 10), 4, half), diou, empty(2, 4), None),
        (yolo(device, "region", 2, 20, (13,), anchors=5, dtype=bfloat), plain, None, None),
        (yolo(device, "region_linear", 2, 3, (13,), anchors=5), best, None, None),
        (yolo(device, "gaussian", 2, 10, (16, 32, 64), last=True), plain, empty(2, 4), None),
        (yolo(device, "gaussian", 2, 80, (13,), 3, half, True), plain, empty(2, 4), every),
    ]
    for model, settings, content, class_mask in models:
        yield gpu.yolo_decode, model
        yield gpu.yolo_detect, (*model, settings, content, class_mask)
    heads, *rest = yolo(device, "yolo", 2, 80, (13, 26), dtype=half)
    padded = [empty(2, *x.shape[2:], 256, dtype=half).permute(0, 3, 1, 2) for x in heads]
    yield gpu.yolo_decode, ([x.narrow(1, 0, 255) for x in padded], *rest)

    for model, settings, class_mask in [
        (ssd(device, 32, 20, SSD300, half, last=True), plain, None),
        (ssd(device, 1, 20, SSD300, half, last=True), live, None),
        (ssd(device, 1, 90, SSD300, last=True), plain, empty(90, dtype=torch.bool)),
        (ssd(device, 2, 80, SSD512, bfloat), best, None),
        (ssd(device, 2, 5, SSD512), plain, None),
        (ssd(device, 1, 1, [(1, 1)]), plain, None),
    ]:
        yield gpu.ssd_decode, model
        yield gpu.ssd_detect, (*model, settings, class_mask)

    live_best, sides = replace(live, max_candidates=None, multi_label=False), (80, 40, 20)
    for model, *rest in [
        (anchor_free(device, 32, 80, sides, dtype=half), live_best, empty(32, 4), None),
        (anchor_free(device, 1, 80, sides, dtype=half), plain, empty(1, 4), every),
        (anchor_free(device, 2, 80, sides, 1, dtype=half), plain, None, None),
        (anchor_free(device, 2, 80, (52, 26, 13), 1, True, half), plain, empty(2, 4), None),
        (anchor_free(device, 2, 601, (*sides, 10), 17, True, bfloat, False), plain, None, None),
        (anchor_free(device, 2, 7, sides, 64, last=False), plain, None, None),
        (anchor_free(device, 1, 1, (1,), 1), best, None, None),
    ]:
        yield gpu.anchor_free_detect, (*model, *rest)

    table = empty(2, 32, dtype=torch.int64)
    for channels, *rest in (3, half, 8), (3, torch.float32), (1, bfloat), (1, half, 8):
        yield render, ((416, 416), channels, table, *rest)
    for dtype, planar in (torch.float32, True), (half, True), (half, False):
        style = InputStyle("corner", 114, 255, bgr=True, planar=planar)
        yield render, ((416, 416), 3, table, dtype, None, style)

    for number, activation in enumerate(ACTIVATIONS):
        dtype = (half, torch.float32, bfloat)[number % 3]
        for channels, in_place in (64, True), (64, False), (255, True), (1, False):
            values, residual, slot = (
                empty(2, 13, 13, n, dtype=dtype).permute(0, 3, 1, 2).narrow(1, 0, channels)
                for n in (channels, channels, 2 * channels)
            )
            residual, slot = (residual, slot) if number % 2 or not in_place else (None, None)
            start, out = (
                (values, empty(channels, dtype=dtype), activation),
                [None, values][in_place],
            )
            yield epilogue, (*start, residual, Targets(out, slot))
            if channels == 64:
                window = [(2, (2, 2), (0, 0)), (3, (1, 1), (1, 1)), (13, (1, 1), (6, 6))][
                    number // 2
                ]
                yield pooled_epilogue, (*start, *window, Targets(out, slot))
    features = empty(2, 38, 38, 512, dtype=half).permute(0, 3, 1, 2)
    yield pooled_epilogue, (features, None, "linear", 2, (2, 2), (0, 0), Targets(features))
    yield (
        normalising_epilogue,
        (features, empty(512, dtype=half), "relu", empty(512), 1e-9, features),
    )

    class_ids, mask = empty(2, 5000, dtype=torch.int64), empty(80, dtype=torch.bool)
    for shape, *rest in [
        ((2, 8732, 21), plain, None, None, None),
        ((1, 1, 1), best, None, None, None),
        ((2, 8400, 80, half), best, None, None, mask),
        ((2, 5000, 80), ranked, None, empty(2, 5000), None),
        ((2, 5000, 1, bfloat), diou, class_ids, None, mask),
    ]:
        yield gpu.padded_nms, (*scored_boxes(device, *shape), *rest)

    # The tables of newer detectors: YOLOX's, YOLOv8's, an end-to-end one, and our own export.
    rows = replace(live, max_candidates=None, centred=True, multi_label=False)
    yolox, yolov8 = empty(2, 3549, 85), empty(2, 84, 8400, dtype=half).mT
    content, pixels = empty(2, 4), BoxCoding(640, 640)
    for table, first, settings, ids, area, coding in [
        (yolox, 5, rows, None, content, BoxCoding(416, 416, (8, 16, 32))),
        (empty(1, 1, 6), 5, rows, None, None, BoxCoding(1, 1, (1,))),
        (yolov8, 4, rows, None, content, pixels),
        (empty(2, 300, 5), 4, live, empty(2, 300, dtype=torch.int64), content, pixels),
        (yolox, 5, replace(diou, centred=True), None, None, pixels),
    ]:
        count = table.shape[2] - first
        boxes, scores = table.narrow(2, 0, 4), table.narrow(2, first, count)
        objectness = empty(*table.shape[:2]) if first == 5 else None
        yield gpu.padded_nms, (boxes, scores, settings, ids, objectness, None, area, coding)


def all_launches():
    with recorded_launches() as launches:
        for op, arguments in fixed_shape_calls("cpu"):
            op(*arguments)
        for dtype, class_ids in [(torch.float32, None), (torch.float16, torch.arange(5000))]:
            for count in 99, 5000:
                boxes = torch.ones(count, 4, dtype=dtype)
                gpu.nms(boxes, boxes[:, 0], None if class_ids is None else class_ids[:count], 0.5)
        with mock.patch.object(gpu.launch, "INTERPRETED", True):
            gpu.launch.probe(torch.device("cpu"))
    return launches
