"""Ultralytics' exports of other heads than a plain detector's, against its own predictor."""

import pytest
import torch

import fastdet
from tests.models.test_ultralytics_models import (  # noqa: F401
    IMAGES,
    SIZE,
    assert_same,
    build,
    ultralytics,
)

pytestmark = pytest.mark.filterwarnings("ignore")
OPTIONS = {"imgsz": SIZE, "device": "cpu", "verbose": False}


def assert_as_predicted(detector, model, **options):
    for image in IMAGES[:2]:
        conf = float(detector(image, conf=0, iou=0.7).scores[19:21].mean())
        expected = model.predict(image, conf=conf, iou=0.7, rect=False, **OPTIONS | options)[0]
        assert_same(detector(image, conf, iou=0.7), expected)


@pytest.mark.parametrize(
    ("name", "layout"),
    [("yolov8n-seg", "yolov8"), ("yolo11n-pose", "yolov8"), ("yolo26n-seg", "end2end")],
)
def test_the_boxes_of_segmentation_and_pose(ultralytics, name, layout):  # noqa: F811
    yolo, options = build(ultralytics, name), {}
    for part in yolo.model.modules():  # `predict` drops a box whose mask is empty, so fill them.
        if isinstance(part, torch.nn.Conv2d) and part.out_channels == 32 and part.bias is not None:
            part.bias.data.fill_(5)
    if layout == "end2end":
        yolo.model.end2end, options["nms"] = True, False
    path = yolo.export(format="onnx", simplify=False, dynamic="v8" in name, **OPTIONS, **options)
    with pytest.warns(UserWarning, match=r"its (masks|keypoints) are left out"):
        detector = fastdet.load(path, device="cpu", rect=False)
    assert (detector.model.reading, detector.model.not_lowered) == ({"layout": layout}, None)
    assert_as_predicted(detector, yolo, **options)


def test_an_export_with_nms_gives_the_scores_below_its_own_conf(ultralytics):  # noqa: F811
    yolo = build(ultralytics, "yolov8n")
    path = yolo.export(format="onnx", simplify=False, nms=True, conf=0.9, **OPTIONS)
    assert_as_predicted(fastdet.load(path, device="cpu"), yolo)


def test_rt_detr(ultralytics):  # noqa: F811
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = ultralytics.RTDETR("yolov8n-rtdetr.yaml")
    # Fresh weights let the signal die away, unless batch norm has seen real statistics.
    for part in model.model.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.train().momentum = 1.0
    pictures = torch.rand(4, 3, 20, 20, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        model.model(torch.nn.functional.interpolate(pictures, 160))
    model.model.eval()
    path = model.export(format="onnx", simplify=False, **OPTIONS | {"imgsz": 160})
    detector = fastdet.load(path, device="cpu")
    assert detector.model.reading == {"layout": "rtdetr"}
    assert_as_predicted(detector, model, imgsz=160)
