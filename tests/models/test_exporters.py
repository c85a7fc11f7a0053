"""What other exporters write: each form is read right or refused, whatever layout is named."""

import json
import warnings
from pathlib import Path
from typing import get_args

import cv2
import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn
from torch.nn import functional
from torchvision.ops import batched_nms, box_convert

import fastdet
from fastdet import FastdetError, catalogue
from fastdet.options import Layout
from tests.models.builders import squares
from tests.models.row_builders import (
    IMAGES,
    NAMES,
    RIGHT,
    SIZE,
    SquareFinder,
    Then,
    described,
    write_onnx,
)
from tests.models.test_onnx import NAMED, command, in_a_folder, load, on_this_device  # noqa: F401
from tests.models.test_oracle import assert_same_detections

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
DEVIATION = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
PIXELS = torch.tensor([96.0, 64, 96, 64])
# A DETR stretches its pictures. This square fills a cell only then.
STRETCHED = [IMAGES[0], cv2.resize(IMAGES[3], (96, 128), interpolation=cv2.INTER_NEAREST)]
RIGHT_STRETCHED = [RIGHT[0], [("red", [0, 0, 16, 32]), ("blue", [80, 96, 96, 128])]]


class After(nn.Module):
    def __init__(self, start, module):
        super().__init__()
        self.start, self.module = start, module

    def forward(self, images):
        return self.module(self.start(images))


def from_imagenet(module, bgr_bytes=False):
    def restored(images):
        images = images * DEVIATION + MEAN
        return images[:, [2, 1, 0]] * 255 if bgr_bytes else images

    return After(restored, module)


def rows_then(finish, layout="yolov8"):
    """`finish` is given the finder's boxes and class scores, a row for each prediction."""

    def split(table, _):
        rows = table.transpose(1, 2) if layout == "yolov8" else table
        return finish(rows[..., :4], rows[..., -2:])

    return Then(SquareFinder(layout, decodes=True), split)


def corners(boxes):
    return box_convert(boxes, "cxcywh", "xyxy")


def best_class(boxes, scores):
    score, class_id = scores.max(2, keepdim=True)
    return torch.cat([boxes, score, class_id.float()], 2)


def queries(finish):
    return rows_then(lambda boxes, scores: finish(boxes[:, 96:120] / PIXELS, scores[:, 96:120]))


class Detr(nn.Module):
    def __init__(self, ids=None):
        super().__init__()
        self.ids = ids
        self.queries = queries(lambda boxes, scores: (corners(boxes), scores))

    def forward(self, images, sizes):
        boxes, scores = self.queries(images)
        scores, places = scores.flatten(1).topk(20)
        boxes = (boxes * sizes.repeat(1, 2)[:, None]).gather(
            1, places[..., None].repeat(1, 1, 4) // 2
        )
        labels = places - places // 2 * 2
        return labels if self.ids is None else self.ids[labels], boxes, scores


def rf_detr(classes=lambda scores: scores):
    return from_imagenet(queries(lambda x, scores: (x, (classes(scores) + 1e-4).logit())))


def yolov8_then(finish):
    return Then(SquareFinder("yolov8"), finish)


def deepstream(layout):
    return rows_then(lambda boxes, scores: best_class(corners(boxes), scores), layout)


def in_fractions(boxes, scores):
    return torch.cat([boxes / PIXELS, scores], 2)


def with_masks(layout):
    return Then(SquareFinder(layout, [5, -5, 0.9]), lambda x, images: (x, images[..., ::4, ::4]))


TWO_INPUTS = {"images": torch.zeros(1, 3, *SIZE), "orig_target_sizes": torch.tensor([[1, 1]])}
DETR = {"inputs": TWO_INPUTS, "outputs": ["labels", "boxes", "scores"], "dynamic": [0]}
# The layout that reads each model, and how it is exported.
MODELS = {
    **{x: (x, SquareFinder(x), {}) for x in ("yolov8", "yolov5", "yolox", "end2end")},
    "decoded yolox": ("yolox", SquareFinder("yolox", decodes=True), {}),
    "older yolox": ("yolox", from_imagenet(SquareFinder("yolox"), bgr_bytes=True), {}),
    "yolov6": ("yolov5", Then(SquareFinder("yolov5"), lambda x, _: x[:, :126]), {}),
    "transposed": ("yolov8", yolov8_then(lambda x, _: x.transpose(1, 2)), {}),
    "transposed yolov5": (
        "yolov5",
        Then(SquareFinder("yolov5"), lambda x, _: x.transpose(1, 2)),
        {},
    ),
    "fractions": ("yolov8", rows_then(lambda *x: in_fractions(*x).transpose(1, 2)), {}),
    "transposed fractions": ("yolov8", rows_then(in_fractions), {}),
    "end2end fractions": ("end2end", queries(lambda x, y: best_class(corners(x), y)), {}),
    "two tables": ("yolov8", yolov8_then(lambda x, _: (x / 2, x)), {}),
    **{f"deepstream {x}": ("deepstream", deepstream(x), {}) for x in ("yolov8", "yolov5", "yolox")},
    **{f"{x} with masks": (x, with_masks(x), {}) for x in ("yolov8", "yolov5")},
    "pose": ("yolov8", SquareFinder("yolov8", [40, 20, 0.9]), {"kpt_shape": [1, 3]}),
    "detr": ("detr", Detr(), DETR),
    "rtdetr": ("rtdetr", queries(best_class), {"head": "RTDETRDecoder"}),
    "older rtdetr": (
        "rtdetr",
        queries(lambda x, y: torch.cat([x, y + 1e-5], 2)),
        {"head": "RTDETRDecoder"},
    ),
    "rfdetr": ("rfdetr", rf_detr(), {"outputs": ["dets", "labels"]}),
    "scores apart": (None, rows_then(lambda boxes, scores: (scores.repeat(1, 1, 4), boxes)), {}),
    "corners": (
        None,
        rows_then(lambda x, y: torch.cat([corners(x), y + 0.001], 2).transpose(1, 2)),
        {},
    ),
    "scores alone": (None, rows_then(lambda _, scores: scores.repeat(1, 1, 4)[:, :96]), {}),
    "scores above 1": (
        None,
        rows_then(lambda x, y: torch.cat([x, y + 1.3], 2).transpose(1, 2)),
        {},
    ),
}


@pytest.mark.filterwarnings("ignore:.*are left out")
@pytest.mark.parametrize("name", MODELS)
def test_every_model_with_every_layout(name):
    own, module, export = MODELS[name]
    path = write_onnx("a.onnx", module, **export)
    images, right = (STRETCHED, RIGHT_STRETCHED) if "detr" in name else (IMAGES, RIGHT)
    for layout in None, *get_args(Layout):
        if own and layout in (None, own):
            detector = load(path, layout=layout, names=NAMES)
            assert (detector.model.reading["layout"], described(detector(images))) == (own, right)
            continue
        with pytest.raises(FastdetError) as refusal:
            load(path, layout=layout)
        advice = str(refusal.value).partition("It may have the layout ")[2]
        assert advice.partition(".")[0] == (own or "")


@pytest.mark.parametrize("name", ["fractions", "deepstream yolov8", "detr", "rtdetr", "rfdetr"])
def test_other_forms_in_triton_and_in_decode(name, backend, device):
    _, module, export = MODELS[name]
    path = write_onnx("a.onnx", module, **export)
    detector = load(path, names=NAMES, device=on_this_device(device), backend=backend)
    assert described([detector(IMAGES[3])]) == RIGHT[3:]
    rows = detector.decode(torch.from_numpy(IMAGES[3]).permute(2, 0, 1).flip(0)[None] / 255)[0]
    expected = [[8, 8, 16, 16, 1, 0.9, 0], [88, 56, 16, 16, 1, 0, 0.8]]
    best = rows[rows[:, 5:].argmax(0)].cpu()
    torch.testing.assert_close(best, torch.tensor(expected), atol=2e-4, rtol=0)


def test_many_unsorted_detections_may_need_nms():
    many = Then(deepstream("yolov8"), lambda rows, _: rows.repeat(1, 8, 1))
    with pytest.raises(FastdetError, match="may have the layout deepstream or end2end"):
        load(path := write_onnx("a.onnx", many))
    assert described(load(path, layout="deepstream", names=NAMES)(IMAGES)) == RIGHT


def test_a_module_with_two_tables():
    assert described(load(MODELS["two tables"][1], size=SIZE, names=NAMES)(IMAGES)) == RIGHT


def test_a_trial_that_does_not_tell_the_scaling_says_so():
    blind = Then(SquareFinder("yolox"), lambda x, _: x * torch.tensor([1] * 4 + [0] * 3))
    path = write_onnx("a.onnx", blind)
    with pytest.warns(UserWarning, match=r"so 0-255 is taken\. State it with --normalise"):
        load(path)
    with warnings.catch_warnings(action="error"):
        assert load(path, normalise="0-255").model.reading == {"layout": "yolox"}


def test_a_detr_without_a_sign_needs_its_name():
    path = write_onnx("a.onnx", queries(best_class))
    with pytest.raises(FastdetError, match=r"for certain\. It may have the layout rtdetr"):
        load(path)
    assert described(load(path, layout="rtdetr", names=NAMES)(STRETCHED)) == RIGHT_STRETCHED


def test_a_detr_shows_its_classes_and_its_backbone():
    assert load(write_onnx("a.onnx", Detr(), **DETR)).names == ("0", "1")
    larger = Detr()
    larger.queries = from_imagenet(larger.queries)
    model = onnx.load(write_onnx("a.onnx", larger, **DETR))
    model.graph.initializer.append(numpy_helper.from_array(np.ones(1), "model.backbone.dinov3.cls"))
    onnx.save(model, "a.onnx")
    assert described(load("a.onnx", names=NAMES)(STRETCHED)) == RIGHT_STRETCHED


def test_cocos_ids_get_their_names():
    placed = torch.eye(91)[[18, 90]]
    path = write_onnx("a.onnx", rf_detr(lambda x: x @ placed), outputs=["dets", "labels"])
    looked_up = write_onnx("b.onnx", Detr(ids=torch.tensor([18, 90])), **DETR)
    for detector in load(path), load(path, names="coco"), load(looked_up):
        found = detector(IMAGES[3])
        assert (found.labels, found.class_ids.tolist()) == (["dog", "toothbrush"], [18, 90])


@pytest.mark.parametrize(("name", "word"), [("yolov8 with masks", "masks"), ("pose", "keypoints")])
def test_one_line_says_what_is_left_out(name, word):
    _, module, export = MODELS[name]
    cv2.imwrite("a.png", IMAGES[3])
    output = command(f"detect a.png --model {write_onnx('a.onnx', module, **export)}")
    assert output.count(f"its {word} are left out") == 1


class Convolutional(nn.Module):
    """A finder of cells of stride 8 that fastdet can lower, with YOLOv8's or YOLOv5's head."""

    def __init__(self, layout="yolov8", lone_class=None):
        super().__init__()
        self.layout, colours = layout, torch.tensor([[9.0, 0, -9], [-8, 0, 8]]).view(2, 3, 1, 1)
        self.boxes, self.classes = nn.ModuleList(), nn.ModuleList()
        for stride in 8, 16, 32:
            scores, bias = colours.expand(2, 3, stride, stride) / stride**2, [-7.0, -7.0]
            scores = scores * (stride == 16)
            if layout == "yolov5":  # Objectness is redness. A lone class has this logit.
                box, lone = torch.zeros(4, 3, stride, stride), scores[1:] * (lone_class is None)
                scores = torch.cat([box, scores[:1], lone]).repeat(3, 1, 1, 1)
                bias = [0, 0, 0, 0, -7.0, -7.0 if lone_class is None else lone_class] * 3
            self.classes.append(self._convolution(scores, bias))
            self.boxes.append(self._convolution(torch.zeros(4, 3, stride, stride), [0.5] * 4))

    @staticmethod
    def _convolution(kernel, bias):
        convolution = nn.Conv2d(3, len(kernel), kernel.shape[2], kernel.shape[2])
        convolution.weight.data, convolution.bias.data = kernel.contiguous(), torch.tensor(bias)
        return convolution

    def forward(self, images):
        levels = []
        for stride, boxes, classes in zip((8, 16, 32), self.boxes, self.classes, strict=True):
            sides = (torch.arange(x // stride) + 0.5 for x in SIZE[::-1])
            cells = torch.stack(torch.meshgrid(*sides, indexing="xy")).flatten(1)
            scores = classes(images).flatten(2).sigmoid()
            if self.layout == "yolov5":
                centre, size, rest = scores.view(1, 3, 6, -1).split(2, 2)
                box = [(centre * 2 - 1 + cells) * stride, (size * 2) ** 2 * stride]
                levels.append(torch.cat([*box, rest], 2).transpose(2, 3).flatten(1, 2))
            else:
                near, far = boxes(images).flatten(2).chunk(2, 1)
                box = [(cells + (far - near) / 2) * stride, (near + far) * stride]
                levels.append(torch.cat([*box, scores], 1))
        return torch.cat(levels, 1 if self.layout == "yolov5" else 2)


def planes(images):
    return images.permute(0, 3, 1, 2)


# What a model does to its input first, its example, and the `normalise` that it needs.
INPUTS = {
    "channels last": (planes, torch.zeros(1, *SIZE, 3), None),
    "uint8": (lambda x: x.float() / 255, torch.zeros(1, 3, *SIZE, dtype=torch.uint8), None),
    "both": (lambda x: planes(x.float() / 255), torch.zeros(1, *SIZE, 3, dtype=torch.uint8), None),
    "0-255": (lambda x: x / 255, torch.zeros(1, 3, *SIZE), "0-255"),
    "imagenet": (lambda x: x * DEVIATION + MEAN, torch.zeros(1, 3, *SIZE), "imagenet"),
    "imagenet last": (lambda x: planes(x) * DEVIATION + MEAN, torch.zeros(1, *SIZE, 3), "imagenet"),
}


@pytest.mark.parametrize("lowered", [False, True])
@pytest.mark.parametrize("name", INPUTS)
def test_inputs_on_both_roads(name, lowered):
    start, example, normalise = INPUTS[name]
    module = Convolutional() if lowered else SquareFinder("yolov8")
    path = write_onnx("a.onnx", After(start, module), inputs={"images": example}, **NAMED)
    detector = load(path, normalise=normalise)
    assert (detector.model.not_lowered is None) == lowered
    assert described(detector(IMAGES)) == RIGHT
    best = module.eval()(torch.from_numpy(IMAGES[3]).permute(2, 0, 1).flip(0)[None] / 255)
    assert detector(IMAGES[3]).scores == pytest.approx(best[0, 4:].amax(1).tolist(), abs=1e-5)


@pytest.mark.parametrize("module", [Convolutional(), SquareFinder("yolov8")], ids=["ours", "its"])
def test_a_normalised_module(module):
    detector = load(from_imagenet(module), size=SIZE, names=NAMES, normalise="imagenet")
    assert (detector.model.not_lowered is None) == isinstance(module, Convolutional)
    assert described(detector(IMAGES)) == RIGHT


def test_scalings_that_cannot_be():
    start, example, _ = INPUTS["uint8"]
    path = write_onnx("a.onnx", After(start, SquareFinder("yolov8")), inputs={"images": example})
    for normalise, message in ("imagenet", "takes bytes"), ("yes", "expected one of 0-1, 0-255"):
        with pytest.raises(FastdetError, match=message):
            load(path, normalise=normalise)
    with pytest.raises(FastdetError, match="normalise is for PyTorch and ONNX models"):
        load("markers", normalise="imagenet")


@pytest.mark.parametrize("lowered", [False, True])
@pytest.mark.parametrize(
    ("logit", "metadata", "factor"),
    [(0.0, {}, 1), (4.0, {}, 1), (4.0, {"names": ["red"]}, 0.982014), (None, {}, 0)],
    ids=["yolov7", "yolov7 as it starts", "yolov5", "a trained class"],
)
def test_a_lone_class_that_was_not_trained(logit, metadata, factor, lowered):
    module = Convolutional("yolov5", logit)
    module = module if lowered else Then(module, lambda rows, _: rows.clamp(min=-99))
    detector = load(write_onnx("a.onnx", module, **metadata))
    assert (detector.model.not_lowered is None) == lowered
    expected = [factor * torch.tensor(2.0).sigmoid().item()] * bool(factor)
    assert detector(squares(red=[(16, 16)])).scores == pytest.approx(expected, abs=1e-5)


def test_an_nms_in_the_file_keeps_low_scores():
    def suppressed(boxes, scores):
        rows = best_class(corners(boxes), scores)[0]
        rows = rows[rows[:, 4] > 0.85]
        rows = rows[batched_nms(rows[:, :4], rows[:, 4], rows[:, 5] * 0, 0.7)[:30]]
        return functional.pad(rows, (0, 0, 0, 30 - rows.shape[0]))[None]

    example = torch.from_numpy(IMAGES[3]).permute(2, 0, 1).flip(0)[None] / 255
    export = {"inputs": {"images": example}, "args": {"nms": True}, **NAMED}
    detector = load(write_onnx("a.onnx", rows_then(suppressed), **export))
    assert described([detector(IMAGES[3])]) == RIGHT[3:]
    assert detector(IMAGES[3], conf=0.85).labels == ["red"]
    # Its NMS has no more work than the call asks for.
    run = detector.model.network.prepare(detector.device, example.dtype, False).run_for_conf
    assert [int((run(example, x)[0][..., 4] > 0).sum()) for x in (0.5, 0.85)] == [2, 1]


@pytest.mark.parametrize("step", [2.5, 1.33])
def test_scores_that_are_quantised_with_their_boxes(step):
    model = onnx.load(write_onnx("a.onnx", SquareFinder("yolov8"), outputs=["table"], **NAMED))
    model.graph.initializer.append(numpy_helper.from_array(np.float32(step), "step"))
    model.graph.node.append(helper.make_node("QuantizeLinear", ["table", "step"], ["bytes"]))
    model.graph.node.append(helper.make_node("DequantizeLinear", ["bytes", "step"], ["rounded"]))
    model.graph.output[0].name = "rounded"
    onnx.save(model, "a.onnx")
    with pytest.raises(FastdetError, match=f"quantised in steps of {step:.2g}"):
        load("a.onnx")


def test_a_data_file_that_ends_in_zeros():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        module = After(nn.Conv2d(3, 3, 9, padding=4), SquareFinder("yolov8"))
    module.start.bias.data.zero_()
    module.start.weight.data /= 9
    model = onnx.load(write_onnx("a.onnx", module, **NAMED))
    model.graph.initializer.append(numpy_helper.from_array(np.zeros(300, "f"), "a bias"))
    onnx.save(model, "a.onnx", save_as_external_data=True, location="a.data", size_threshold=900)
    load("a.onnx")
    whole = Path("a.data").read_bytes()
    for written in 0, 800:
        Path("a.data").write_bytes(whole[:written].ljust(len(whole), b"\0"))
        with pytest.raises(FastdetError, match=r"a\.data: .* unfinished download"):
            load("a.onnx")


def test_deimv2_gives_the_recorded_detections_and_ap(shared):
    recorded = json.loads((shared / "oracle/deimv2-atto.json").read_text())
    detector = load(shared / "data/models/deimv2-atto.onnx", names="coco")
    for name in recorded:
        image = cv2.imread(shared / "data/images" / name)
        assert_same_detections(detector(image), recorded[name], image.shape)
    result = fastdet.evaluate(detector, shared / "data/coco")
    assert 100 * result.metrics["ap"] == pytest.approx(27.96, abs=0.2)


def test_a_trained_yolox_that_wants_imagenets_scaling(shared):
    model = onnx.load(shared / "data/models/yolox-nano.onnx")
    constants = {"factor": 255 * DEVIATION, "offset": 255 * MEAN, "order": torch.tensor([2, 1, 0])}
    model.graph.initializer.extend(
        numpy_helper.from_array(x.numpy(), k) for k, x in constants.items()
    )
    model.graph.node.insert(0, helper.make_node("Gather", ["rgb", "order"], ["images"], axis=1))
    model.graph.node.insert(0, helper.make_node("Add", ["scaled", "offset"], ["rgb"]))
    model.graph.node.insert(0, helper.make_node("Mul", ["picture", "factor"], ["scaled"]))
    model.graph.input[0].name = "picture"
    onnx.save(model, "older.onnx")
    with warnings.catch_warnings(action="error", category=UserWarning):
        detector = load("older.onnx")
    assert (detector.model.reading["normalise"], detector.model.not_lowered) == ("imagenet", None)
    recorded = json.loads((shared / "oracle/yolox-nano.json").read_text())["dog.jpg"]
    image = cv2.imread(shared / "data/images/dog.jpg")
    assert_same_detections(detector(image), recorded, image.shape)


def test_a_named_yolox(shared, monkeypatch):
    """YOLOX-Nano, of the same exporter and release, stands in for the published file."""
    name = "yolox-tiny"
    nano, entry = shared / "data/models/yolox-nano.onnx", catalogue.models()[name]
    download = entry.downloads[0]._replace(size=nano.stat().st_size, hash=None)
    monkeypatch.setitem(catalogue.models(), name, entry._replace(downloads=(download,)))
    monkeypatch.setenv("FASTDET_MODELS", ".")
    Path(download.name).symlink_to(nano)
    detector = load(name)
    assert detector.model.not_lowered is None
    assert detector(shared / "data/images/dog.jpg").labels[:3] == ["dog", "bicycle", "car"]
