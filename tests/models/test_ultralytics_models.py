"""Models that the real Ultralytics builds, against its own predictor."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

import fastdet
from fastdet import FastdetError, ops
from tests.compat.real_ultralytics import ABSENT, offline_ultralytics, seeded_yolo
from tests.models.yolo_builders import scene

pytestmark = pytest.mark.filterwarnings("ignore")
SIZE = 128, 160
IMAGES = [scene(*size) for size in [(333, 701), (201, 150), (61, 97), SIZE]]


@pytest.fixture
def ultralytics(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with offline_ultralytics() as package:
        yield package or pytest.skip(ABSENT)


def build(ultralytics, name):
    style = ops.InputStyle("centre", 114)
    images = list(map(torch.from_numpy, IMAGES))
    batch = ops.preprocess(images, SIZE, color="bgr", letterbox=True, style=style)
    return seeded_yolo(ultralytics, name, batch)


def assert_same(found, result):
    expected = result.boxes.data.numpy()
    expected = expected[(expected[:, 2:4] > expected[:, :2]).all(1)]  # Others lie in the border.
    rows = np.column_stack([found.boxes, found.scores, found.class_ids])
    assert len(rows) == len(expected) == 20
    close = (abs(rows[:, None] - expected) <= [0.05] * 4 + [1e-4, 0]).all(2)
    assert close.any(0).all()
    assert close.any(1).all()


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("yolov8n", "yolov8"),
        ("yolov10n", "end2end"),
        ("yolo11n", "yolov8"),
        ("yolo26n", "end2end"),
    ],
)
def test_the_predictors_detections(ultralytics, name, layout):
    yolo, options = build(ultralytics, name), {"imgsz": SIZE, "device": "cpu", "verbose": False}
    if layout == "end2end":
        yolo.model.end2end, options["nms"] = True, False
    is_dynamic = name == "yolo11n"
    path = yolo.export(format="onnx", simplify=False, dynamic=is_dynamic, **options)
    as_module, as_onnx = (fastdet.load(x, size=SIZE, device="cpu") for x in (yolo, path))
    other_way = fastdet.load(path, device="cpu", rect=not is_dynamic)
    for detector, rect in (as_module, True), (as_onnx, is_dynamic), (other_way, not is_dynamic):
        assert "because fastdet knows its layers" in repr(detector)
        assert (detector.model.reading["layout"], detector.size) == (layout, SIZE)
        assert detector.names == tuple(yolo.names.values())
        for image, found in zip(IMAGES, detector(IMAGES, conf=0.001), strict=True):
            # So that each image has some detections, and none reaches Ultralytics' limit.
            conf = float(found.scores[19:21].mean())
            [expected] = yolo.predict(image, conf=conf, iou=0.45, rect=rect, **options)
            assert_same(found[:20], expected)


@pytest.mark.parametrize("task", ["seg", "pose", "obb"])
def test_other_tasks_are_refused_even_without_their_metadata(ultralytics, task):
    module = ultralytics.YOLO(f"yolov8n-{task}.yaml", verbose=False).model
    with pytest.raises(FastdetError, match="this model's task is"):
        fastdet.load(module, size=SIZE, layout="yolov8")
    with pytest.raises(FastdetError, match=r"masks|keypoints|angles"):
        fastdet.load(torch.nn.Sequential(module), size=SIZE)


def test_a_pt_file_gives_the_command_that_exports_it(ultralytics):
    ultralytics.YOLO("yolov8n.yaml", verbose=False).save("my best.pt")
    Path("my best.yaml").write_text("nc: 80")
    with pytest.raises(FastdetError, match=r"name my best\.onnx as the model: yolo ") as refusal:
        fastdet.load("my best.pt")
    words = shlex.split(str(refusal.value).rpartition(": ")[2])
    assert words[:2] == ["yolo", "export"]
    arguments = dict(word.split("=") for word in words[2:])
    ultralytics.YOLO(arguments.pop("model")).export(**arguments, imgsz=64, simplify=False)
    assert fastdet.load("my best.onnx", device="cpu").size == (64, 64)
