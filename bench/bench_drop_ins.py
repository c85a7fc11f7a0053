"""Each adapter beside the call that it replaces.

Ultralytics, torchvision and OpenCV are the real ones. The others are written from their
descriptions.
"""

from functools import partial

import cv2
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torchvision.models import detection

import fastdet
from bench.checks import in_own_thread
from bench.inputs import DEVICE, SIZE, TRAINED, photos, ssd_heads, yolo_heads
from bench.models import frames, model_file
from bench.peers import pytorch, ssd
from fastdet import catalogue, ops
from fastdet.compat import dnn, tutorial
from fastdet.compat import ssd as lufficc
from tests.compat import originals
from tests.compat.real_ultralytics import real_non_max_suppression

pytestmark = pytest.mark.parametrize("contender", ["fastdet", "the original"])
batches = pytest.mark.parametrize("batch", [1, 32])


@pytest.fixture
def duel(race, contender):
    def duel(case, ours, theirs, summary):
        """`summary` reduces an answer to figures that must agree."""
        check = torch.no_grad()(lambda call: summary(call()))
        assert in_own_thread(check, ours) == pytest.approx(in_own_thread(check, theirs), rel=0.02)
        with torch.no_grad():
            race("drop-ins", case, contender, ours if contender == "fastdet" else theirs)

    return duel


def total_score(images, column=4):
    return sum(float(rows[:, column].sum()) for rows in images)


@batches
@pytest.mark.parametrize("conf", [0.25, 0.001])
@pytest.mark.parametrize("layout", ["YOLOv8", "end to end"])
def test_non_max_suppression(duel, race, contender, layout, conf, batch):
    case = f"non_max_suppression, {layout}, conf {conf}, batch {batch}"
    if (ultralytics := real_non_max_suppression()) is None:
        race("drop-ins", case, contender, None)
    rows = ops.yolo_decode(*yolo_heads("trained", batch), SIZE)
    table = torch.cat([rows[..., :4], rows[..., 5:] * rows[..., 4:5]], 2).mT.contiguous()
    if layout == "end to end":
        table = pad_sequence(ops.non_max_suppression(table, 1e-6), batch_first=True)
    ours, theirs = (partial(nms, table, conf) for nms in (ops.non_max_suppression, ultralytics))
    duel(case, ours, theirs, total_score)


@batches
def test_non_max_suppression_v5(duel, batch):
    rows = ops.yolo_decode(*yolo_heads("trained", batch), SIZE)
    ours = partial(ops.non_max_suppression_v5, rows)
    theirs = partial(originals.yolov5_nms, rows, 0.25, 0.45, 80)
    duel(f"non_max_suppression, YOLOv5, batch {batch}", ours, theirs, total_score)


@batches
def test_predict_transform(duel, batch):
    heads, spec = yolo_heads("trained", batch)
    arguments = heads[-1].float().contiguous(), SIZE[0], spec.heads[-1].anchors, 80
    ours = partial(tutorial.predict_transform, *arguments)
    theirs = partial(originals.tutorial_decode, *arguments)
    duel(f"predict_transform, batch {batch}", ours, theirs, total_score)


@batches
def test_write_results(duel, batch):
    rows = ops.yolo_decode(*yolo_heads("trained", batch), SIZE)
    ours = partial(tutorial.write_results, rows, 0.5, 80)
    theirs = partial(originals.tutorial_nms, rows, 0.5, 0.4)
    duel(f"write_results, batch {batch}", ours, theirs, lambda found: total_score([found], 5))


def test_tutorial_network(duel, model_folder):
    cfg = model_file("yolov3", model_folder)
    model, x = tutorial.Darknet(cfg), torch.rand(1, 3, 416, 416, device=DEVICE)
    model.load_weights(cfg.with_suffix(".weights"))
    model.to(DEVICE).eval()
    theirs = partial(originals.tutorial_forward, model, x)
    duel("the tutorial's Darknet, YOLOv3", partial(model, x), theirs, total_score)


@batches
def test_accelerate(duel, batch):
    locations, logits, spec = ssd_heads("SSD300 VOC", 200, batch)
    model = detection.ssd300_vgg16(weights=None, weights_backbone=None, num_classes=21)
    flat = ssd.flatten(locations + logits, len(spec.priors))
    outputs = dict(zip(("bbox_regression", "cls_logits"), flat, strict=True))
    arguments = outputs, [300 * originals.corners(spec.priors)] * batch, [(300, 300)] * batch
    theirs = partial(model.postprocess_detections, *arguments)
    ours = partial(fastdet.accelerate(model).postprocess_detections, *arguments)
    case = f"accelerate, post-processing, batch {batch}"
    duel(case, ours, theirs, lambda found: sum(float(x["scores"].sum()) for x in found))


def test_torchvision_ssd(duel, tmp_path):
    torch.manual_seed(0)
    options = {"weights": None, "weights_backbone": None, "num_classes": 21, "score_thresh": 0.25}
    model = detection.ssd300_vgg16(**options).eval().requires_grad_(False)
    for head in model.head.classification_head.module_list:
        head.weight /= 6  # Untrained logits are so wide that every prior would pass.
    torch.save(model.state_dict(), tmp_path / "ssd.pth")
    detector, model = fastdet.load(tmp_path / "ssd.pth", device=DEVICE), model.to(DEVICE)
    image = torch.from_numpy(*frames(1)).permute(2, 0, 1).to(DEVICE)
    ours, theirs = (lambda: detector(image).scores), (lambda: model([image / 255])[0]["scores"])
    duel("torchvision's ssd300_vgg16", ours, theirs, lambda scores: float(scores.max()))


def test_lufficc(duel, model_folder):
    cfg, weights = lufficc.cfg.clone(), model_file("ssd300", model_folder)
    cfg.merge_from_file(catalogue.FOLDER / "ssd300_voc0712.yaml")
    cfg.TEST.CONFIDENCE_THRESHOLD = 0.1
    model, plain = lufficc.build_detection_model(cfg).to(DEVICE), fastdet.load(weights).model
    model.load(weights)
    x = torch.rand(1, 3, 300, 300, device=DEVICE)
    rules, network = ops.NmsSettings(max_det=100, conf=0.1), pytorch.users_network(plain, DEVICE)
    ours = lambda: model(x * 255 - model.mean)[0]["scores"]  # noqa: E731
    theirs = lambda: ssd.usual(plain.spec.priors, network(x), rules)[0][1]  # noqa: E731
    duel("lufficc's SSD300", ours, theirs, lambda scores: float(scores.sum()))


@pytest.mark.parametrize("call", ["Net.forward", "DetectionModel.detect"])
def test_dnn(duel, race, contender, call):
    case, image = f"{call}, {TRAINED.stem}", cv2.imread(photos(1)[0])
    if not hasattr(cv2.dnn, "readNetFromDarknet"):
        race("drop-ins", case, contender, None)

    def using(module):
        net = module.readNet(str(TRAINED), str(TRAINED.with_suffix(".weights")))
        if call == "DetectionModel.detect":
            model = module.DetectionModel(net)
            model.setInputParams(1 / 255, (320, 320), swapRB=True)
            return lambda: model.detect(image, 0.25, 0.45)[1].max()
        net.setInput(cv2.dnn.blobFromImage(image, 1 / 255, (320, 320), swapRB=True))
        return lambda: net.forward(net.getUnconnectedOutLayersNames())[0][:, 4].max()

    duel(case, using(dnn), using(cv2.dnn), float)
