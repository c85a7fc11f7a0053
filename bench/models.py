"""Whole models for the races: trained ones where they are at hand, and otherwise seeded ones."""

import math
import runpy
import shutil
from contextlib import ExitStack

import cv2
import numpy as np
import onnx
import pytest
import torch

import fastdet
from bench.inputs import TRAINED, need_reference_data, photos
from bench.scratch import made_once
from fastdet import catalogue, ops
from fastdet.graph.nodes import Convolution
from fastdet.graph.program import IMAGE
from fastdet.models.darknet import darknet_graph, read_architecture
from fastdet.models.darknet.weights import stored_convolutions
from tests.compat.real_ultralytics import ABSENT, offline_ultralytics, seeded_yolo
from tests.models.builders import HEADER
from tests.models.ssd_builders import ssd_state
from tests.ops.inputs import seeded
from tests.paths import SHARED

_ROWS_THAT_PASS = 0.009  # On objectness at 0.25, as for a trained model.
_CANDIDATES = 30  # For an image, likewise.
_CELLS_THAT_PASS = 0.006  # In an anchor-free model, likewise.
# The reference data's files, which run as fp32 graphs.
_TRAINED_ONNX = {"yolov8n": "-int8", "yolo11n-320": "-int8", "yolov5n": "-fp16", "yolox-nano": ""}
ONNX_MODELS = "yolov8n", "yolov8s", "yolo11n", "yolo11n-320", "yolo26n", "yolov5n", "yolox-nano"


def frames(count):
    """Seeded BGR frames of 1280x720, with detail at several scales."""
    rng = np.random.default_rng(0)

    def layer(height, width):
        return cv2.resize(rng.integers(0, 86, (height, width, 3), np.uint8), (1280, 720))

    return [layer(5, 8) + layer(18, 32) + layer(90, 160) for _ in range(count)]


def images_for(name, count):
    trained = "fastest" in name or name in _TRAINED_ONNX
    return list(map(cv2.imread, photos(count))) if trained else frames(count)


def model_file(name, folder):
    if "fastest" in name or name in (*_TRAINED_ONNX, "yolov8n-int8", "yolov7-tiny"):
        need_reference_data()
    if "fastest" in name or name == "yolov8n-int8":
        return TRAINED.with_name(f"{name}.cfg" if "fastest" in name else f"{name}.onnx")
    if name in _TRAINED_ONNX:
        return made_once(folder, f"{name}.onnx", _write_in_fp32)
    if name in ONNX_MODELS or name.endswith("-dynamic"):
        return made_once(folder, f"{name}.onnx", _write_seeded_export)
    if name == "ssd300":
        return made_once(folder, f"{name}.pth", _write_ssd)
    return made_once(folder, f"{name}.cfg", _write_darknet)


def _write_in_fp32(path):
    in_fp32 = runpy.run_path(SHARED / "tools/onnx_edits.py")["in_fp32"]
    onnx.save(in_fp32(TRAINED.with_name(f"{path.stem}{_TRAINED_ONNX[path.stem]}.onnx")), path)


def _write_seeded_export(path):
    """Boxes are computed only where a score passes, so as many must pass as in a trained model."""

    def shift_scores(conv, inputs, logits):
        conv.bias += math.log(1 / 3) - logits.amax(1).quantile(1 - _CELLS_THAT_PASS)

    name, dynamic, _ = path.stem.partition("-dynamic")
    pictures, style = [torch.from_numpy(x) for x in frames(4)], ops.InputStyle("centre", 114)
    size = (384, 640) if dynamic else (640, 640)
    batch = ops.preprocess(pictures, size, letterbox=True, color="bgr", style=style)
    with offline_ultralytics() as ultralytics:
        if not ultralytics:
            pytest.skip(ABSENT)
        yolo = seeded_yolo(ultralytics, name, batch)
        with ExitStack() as hooks, torch.no_grad():
            for part in yolo.model.modules():
                if getattr(part, "out_channels", 0) == 80 and part.bias is not None:
                    hooks.enter_context(part.register_forward_hook(shift_scores))
            yolo.model.train()(batch)
        yolo.save(path.with_suffix(".pt"))  # The export goes beside it.
        options = {"imgsz": 640, "dynamic": bool(dynamic), "simplify": False, "device": "cpu"}
        ultralytics.YOLO(path.with_suffix(".pt")).export(format="onnx", **options)


def _sample(size):
    resized = np.stack([cv2.resize(frame, size[::-1])[..., ::-1] for frame in frames(4)])
    return torch.from_numpy(resized).permute(0, 3, 1, 2) / 255


def _write_darknet(cfg):
    """Each layer is scaled to keep its activations near 1, and the heads to find a few objects."""
    built_in = catalogue.FOLDER / cfg.name
    shutil.copyfile(built_in if built_in.exists() else SHARED / "data/cfg" / cfg.name, cfg)
    architecture, generator = read_architecture(cfg), seeded(0)
    layers = stored_convolutions(architecture)
    weights = {
        index: (torch.randn(x.kernel_shape, generator=generator), torch.zeros(x.kernel_shape[0]))
        for index, x in layers.items()
    }
    network, fields = darknet_graph(architecture, weights), architecture.spec.fields
    heads, outputs = len(architecture.spec.heads), {IMAGE: _sample(architecture.input.size)}
    for index, (node, sources) in network.steps.items():
        if isinstance(node, Convolution):
            _calibrate(node, outputs[sources[0]], fields * (index in network.heads), heads)
        outputs[index] = node.run(*(outputs[x] for x in sources))
    with cfg.with_suffix(".weights").open("wb") as file:
        file.write(HEADER)
        for index, layer in layers.items():
            (kernel, bias), ones = weights[index], torch.ones(layer.kernel_shape[0])
            statistics = [ones, 0 * ones, ones] * layer.batch_norm
            file.write(torch.cat([bias, *statistics, kernel.flatten()]).numpy().tobytes())


def _calibrate(conv, x, fields, heads):
    """Changes the weights in place. `fields` is 0 unless the convolution is a head."""
    raw = conv.products(x)
    if not fields:  # Centring the inner layers too would make the network magnify rounding errors.
        conv.kernel.div_(raw.std())
        return
    spread, centre = torch.full_like(conv.bias, 2), torch.zeros_like(conv.bias)
    spread.view(-1, fields)[:, :4] = 0.3
    passing = torch.special.ndtri(torch.tensor(1 - _ROWS_THAT_PASS))
    centre.view(-1, fields)[:, 4] = math.log(1 / 3) - 2 * passing
    scale = spread / raw.std((0, 2, 3))
    conv.kernel.mul_(scale.view(-1, 1, 1, 1))
    conv.bias.copy_(centre - raw.mean((0, 2, 3)) * scale)
    rows = conv.products(x, conv.bias).permute(0, 2, 3, 1).reshape(-1, fields)
    rows = rows[rows[:, 4].sigmoid() > 0.25]
    margins = rows[:, 5:] - (0.25 / rows[:, 4:5].sigmoid()).logit()
    last = margins.flatten().topk(len(x) * _CANDIDATES // heads).values[-1]
    conv.bias.view(-1, fields)[:, 5:] -= last


def _write_ssd(path):
    state = {key: x.clone() for key, x in ssd_state().items()}
    torch.save(state, path)
    scores = fastdet.load(path, device="cpu").decode(_sample((300, 300))[:1])[0, :, 5:].double()
    # A class passes 0.25 while the background's weight is multiplied by less than its limit.
    total = scores.sum(1, keepdim=True)
    limits = (scores / 0.25 - total) / (1 - total).clamp(min=1e-6)
    boost = limits.flatten().topk(_CANDIDATES).values[-1].log()
    for key, bias in state.items():
        if "cls_headers" in key and key.endswith("bias"):
            bias[::21] += boost
    torch.save(state, path)
