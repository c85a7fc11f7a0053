"""Each op beside its peers. The options in `bench/cases.py` replace these shapes."""

from collections import Counter
from dataclasses import replace
from functools import partial

import av
import cv2
import numpy as np
import pytest
import torch
import torchvision
from av.video.reformatter import VideoReformatter
from torch.utils._pytree import tree_leaves

from bench import inputs
from bench.cases import DTYPES, Case, any_given
from bench.checks import assert_agree, listed, unpadded
from bench.inputs import DEVICE, SIZE, SSD_CONFIGS
from bench.peers import common, ssd, yolo
from fastdet import ops
from fastdet.media.video.frames import DecodedFrame
from fastdet.models.ssd.decoder import halves

OURS = ["fastdet", *["fastdet in a CUDA graph"] * (DEVICE.type == "cuda")]
HEADS = "model pictures batch size classes dtype"
DETECT = f"{HEADS} conf iou"
contenders = partial(pytest.mark.parametrize, "contender")


def heads_cases(scenes, thresholds=(0.25, 0.001), **more):
    return [Case(x, batch=n, conf=y, **more) for x in scenes for n in (32, 1) for y in thresholds]


NMS_CASES = [Case("dense", boxes=count) for count in (10, 100)]
NMS_CASES += [Case(x, boxes=n) for x in ("dense", "wide") for n in (1000, 10_000, 100_000)]
SSD_CASES = heads_cases(SSD_CONFIGS, [0.01], boxes=200)
SSD_CASES += heads_cases(SSD_CONFIGS, [0.01, 0.25], boxes=5000)


@pytest.fixture
def race_op(race, request, case, contender):
    def race_op(given, ours, theirs, check, **options):
        """`theirs` makes the peer's call. `check` takes our result and the peer's."""
        call, result = ours, ours()
        if contender == "fastdet in a CUDA graph":
            call = common.recorded(ours)
            torch.testing.assert_close(call(), result, rtol=0, atol=0)
        elif contender != "fastdet":
            found = check(result, (call := theirs())())
            assert found != 0 or any_given(vars(request.config.option)), "nothing to compare"
        moved = sum(x.nbytes for x in tree_leaves([given, result]) if torch.is_tensor(x))
        op = request.node.originalname.removeprefix("test_")
        race(op, case, contender, call, moved=moved, **options)

    return race_op


def same_detections(ours, theirs):
    return assert_agree(unpadded(ours), listed(theirs))


def rules_of(case, max_det, iou=0.45):
    iou = iou if case.iou is None else case.iou
    return ops.NmsSettings(max_det=max_det, conf=case.conf or 0, iou=iou)


def own_heads(case, kind=object):
    shape = case.batch or 1, case.size, case.dtype
    heads, decoder, size = inputs.model_heads(case.model, case.pictures, *shape)
    if not isinstance(decoder.spec, kind):
        pytest.skip(f"this op does not read the heads of {case.model}")
    return heads, decoder, size


def yolo_input(case):
    if case.model:
        heads, decoder, size = own_heads(case, ops.YoloSpec)
        return heads, decoder.spec, size
    size = case.size or SIZE
    heads, spec = inputs.yolo_heads(case.scene, case.batch, size, case.classes or 80, case.dtype)
    return [x.contiguous() for x in heads] if case.scene == "NCHW" else heads, spec, size


def ssd_input(case):
    if case.model:
        heads, decoder, _ = own_heads(case, ops.SsdSpec)
        return *halves(heads), decoder.spec
    shape = case.batch, case.size, case.classes, case.dtype
    return inputs.ssd_heads(case.scene, case.boxes or 200, *shape)


def nms_input(case):
    """A model's boxes are those of its first picture with the best scores, or else all."""
    if case.model:
        heads, decoder, size = own_heads(case)
        rows = decoder.decode(heads, size, "auto")[0]
        scores, class_ids = (rows[:, 4:5] * rows[:, 5:]).max(1)
        best = scores.argsort(descending=True)[: case.boxes].sort().values
        boxes = torchvision.ops.box_convert(rows[best, :4], "cxcywh", "xyxy")
        scores, class_ids = scores[best], class_ids[best]
    else:
        boxes, scores, class_ids = inputs.nms_input(case.boxes, case.scene, case.classes or 80)
    dtype = getattr(torch, DTYPES[case.dtype or "fp32"])
    return boxes.to(dtype), scores.to(dtype), class_ids


def race_nms(race_op, case, contender, op, given):
    iou, ours, theirs = rules_of(case, 1).iou, getattr(ops, op), getattr(torchvision.ops, op)
    (boxes, scores, *class_ids), peer = given, partial(theirs, *given, iou)
    if boxes.dtype is not torch.float32:  # torchvision's areas overflow in fewer bits.
        peer = lambda: theirs(boxes.float(), scores.float(), *class_ids, iou)  # noqa: E731
    is_slow = contender == "torchvision" and len(boxes) > 50_000 and DEVICE.type == "cpu"
    check = lambda a, b: assert_agree(a.tolist(), b.tolist())  # noqa: E731
    race_op(given, partial(ours, *given, iou), lambda: peer, check, rounds=int(is_slow), warm=True)


@pytest.mark.cases("model pictures boxes dtype iou", NMS_CASES)
@contenders(["fastdet", "torchvision"])
def test_nms(race_op, case, contender):
    race_nms(race_op, case, contender, "nms", nms_input(case)[:2])


@pytest.mark.cases("model pictures boxes classes dtype iou", NMS_CASES)
@contenders(["fastdet", "torchvision"])
def test_batched_nms(race_op, case, contender):
    race_nms(race_op, case, contender, "batched_nms", nms_input(case))


@pytest.mark.cases(DETECT, heads_cases(["typical"]))
@contenders(["fastdet", "usual PyTorch"])
def test_padded_nms(race_op, case, contender):
    (heads, spec, size), rules = yolo_input(case), rules_of(case, 1000)
    decoder = yolo.Decoder(heads, spec, size)
    boxes, objectness, scores = decoded = decoder(heads)
    ours = partial(ops.padded_nms, boxes, scores, rules, objectness=objectness)
    usual = partial(yolo.usual, decoder, decoded, rules)
    race_op(decoded, ours, lambda: usual, same_detections)


@pytest.mark.cases(DETECT, heads_cases(["typical", "trained"]) + heads_cases(["crowded"], [0.25]))
@contenders([*OURS, *common.names("objectness first", DEVICE)])
def test_yolo_detect(race_op, case, contender):
    given = *yolo_input(case), rules_of(case, 1000)
    theirs = partial(yolo.pipeline, contender, *given)
    race_op(given, partial(ops.yolo_detect, *given), theirs, same_detections)


@pytest.mark.cases(f"{DETECT} boxes", SSD_CASES)
@contenders([*OURS, *common.names("scores first", DEVICE), "torchvision's SSD"])
def test_ssd_detect(race_op, case, contender):
    (locations, logits, spec), rules = ssd_input(case), rules_of(case, 200)
    detect, heads = partial(ops.ssd_detect, locations, logits, spec), (*locations, *logits)

    def same_counts(_, found):
        """torchvision gives no rows, so its nth detection of a class stands for ours."""
        theirs = Counter((i, x - 1) for i, y in enumerate(found) for x in y["labels"].tolist())
        alike = detect(replace(rules, clip=(1, 1), top_k_per_class=400))
        counts = Counter(x[:2] for x in unpadded(alike)), theirs
        return assert_agree(*([(*x, n) for x in each for n in range(each[x])] for each in counts))

    check = same_counts if contender == "torchvision's SSD" else same_detections
    theirs = partial(ssd.pipeline, contender, heads, spec.priors, rules)
    race_op(heads, partial(detect, rules), theirs, check)


@pytest.mark.cases(DETECT, heads_cases([None]))
@contenders([*OURS, *common.names("scores first", DEVICE)])
def test_anchor_free_detect(race_op, case, contender):
    size, objectness = case.size or (640, 640), None
    if case.model:
        heads, decoder, size = own_heads(case, ops.AnchorFreeSpec)
        spec, levels = decoder.spec, len(decoder.spec.strides)
        boxes, logits, objectness = (heads[x * levels :][:levels] or None for x in range(3))
    else:
        shape = case.batch, size, case.classes or 80, case.dtype
        boxes, logits, spec = inputs.anchor_free_heads(*shape)
    if objectness and contender not in OURS:
        pytest.skip("the PyTorch peers read no objectness")
    given = boxes, logits, spec, size, rules_of(case, 300, 0.7)
    ours = partial(ops.anchor_free_detect, *given, objectness=objectness)
    theirs = partial(yolo.pipeline, contender, (*boxes, *logits), *given[2:])
    race_op([given, objectness], ours, theirs, same_detections)


@pytest.mark.cases(HEADS, heads_cases(["channels last", "NCHW"], [None]))
@contenders([*OURS, "usual PyTorch"])
def test_yolo_decode(race_op, case, contender):
    heads, _, size = given = yolo_input(case)

    def check(rows, decoded):
        boxes, _, classes = decoded
        torch.testing.assert_close(classes, rows[..., 5:])
        sides = rows[..., 2:4] / rows.new_tensor(size[::-1])
        torch.testing.assert_close(boxes[..., 2:] - boxes[..., :2], sides)

    ours = partial(ops.yolo_decode, *given)
    race_op(heads, ours, lambda: partial(yolo.Decoder(*given), heads), check)


@pytest.mark.cases(HEADS, heads_cases(SSD_CONFIGS, [None]))
@contenders([*OURS, "usual PyTorch"])
def test_ssd_decode(race_op, case, contender):
    locations, logits, spec = given = ssd_input(case)
    usual = partial(ssd.decode, spec.priors, locations + logits)
    race_op(given, partial(ops.ssd_decode, *given), lambda: usual, torch.testing.assert_close)


@pytest.mark.cases("batch size", heads_cases(["1080p YUV"], [None], size=(416, 416)))
@contenders(["fastdet", "PyAV and OpenCV"])
def test_preprocess(race_op, case, contender):
    """From frames in host memory to a network's input on the device."""
    planes = np.random.default_rng(0).integers(0, 256, (case.batch, 1620, 1920), np.uint8)
    frames = [av.VideoFrame.from_ndarray(stacked, "yuv420p") for stacked in planes]
    decoded = [DecodedFrame(0, 0, frame, ops.Orientation()).pixels() for frame in frames]
    images = [x.layout.image(*map(torch.from_numpy, x.buffers)) for x in decoded]
    convert = partial(VideoReformatter().reformat, format="rgb24")

    def usual():
        resized = [cv2.resize(convert(x).to_ndarray(), case.size[::-1]) for x in frames]
        return torch.from_numpy(np.stack(resized)).to(DEVICE).permute(0, 3, 1, 2) / 255

    ours = partial(ops.preprocess, images, case.size, device=DEVICE)
    check = partial(torch.testing.assert_close, atol=4 / 255, rtol=0)
    race_op(torch.from_numpy(planes), ours, lambda: usual, check)
