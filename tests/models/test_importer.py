"""ONNX files and modules on our own graph, against ONNX Runtime and PyTorch running them whole."""

import pickle
import runpy
import sys
from functools import partial
from unittest import mock

import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn
from torch.nn import functional

import fastdet
from fastdet import FastdetError
from tests.models import yolo_builders as yolo
from tests.models.yolo_builders import IMAGES, SIZE, Block, assert_same, export, tiny_yolo

CONF = 0.25
load = partial(fastdet.load, size=SIZE, device="cpu")


def lowered(model, **more):
    detector = load(model, **more)
    assert detector.model.not_lowered is None
    return detector


def as_it_is(model, **more):
    with mock.patch("fastdet.models.importer.lowering._OPSETS", ()):
        detector = load(model, **more)
    assert detector.model.not_lowered
    return detector


def assert_lowered_alike(model, images=IMAGES, iou=0.45, **bounds):
    ours = lowered(model, rect=False)
    theirs = as_it_is(model, layout=ours.model.reading["layout"])
    assert_same(ours(images, CONF, iou), theirs(images, CONF, iou), CONF, **bounds)
    return ours


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tiny.onnx"


@pytest.mark.parametrize("block", yolo.BLOCKS)
def test_each_block(file, block):
    assert_lowered_alike(export(tiny_yolo(yolo.BLOCKS[block]), file))


@pytest.mark.parametrize("stem", yolo.STEMS)
def test_each_stem(file, stem):
    assert_lowered_alike(export(tiny_yolo(stem=stem), file))


@pytest.mark.parametrize("form", ["static", "dynamic", "module"])
@pytest.mark.parametrize(("layout", "tail"), [*yolo.TAILS.items(), ("yolov5", yolo.Yolov7Tail)])
def test_each_tail(file, layout, tail, form):
    model = tiny_yolo(tail=tail)
    if form != "module":
        model = export(model, file, dynamic=form == "dynamic", opset_version=12)
    assert f"knows its layers and its {layout} decode" in repr(assert_lowered_alike(model))


@pytest.mark.parametrize(
    "options",
    [
        {"opset_version": 11, "do_constant_folding": False, "dynamic": True},
        {"opset_version": 13, "keep_initializers_as_inputs": True, "batch": 3},
        {"opset_version": 20},
    ],
    ids=str,
)
def test_all_blocks_at_an_odd_width_from_other_exporters(file, options):
    assert_lowered_alike(export(tiny_yolo(*yolo.BLOCKS.values(), width=11), file, **options))


def test_the_dynamo_exporter(file):
    module = tiny_yolo(yolo.attention, tail=yolo.EndToEndTail)
    assert_lowered_alike(export(module, file, dynamo=True, opset_version=22, verbose=False))


def test_a_simplified_file(file, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(simplified := tmp_path / "simplified.onnx")
    onnxruntime.InferenceSession(export(tiny_yolo(*yolo.BLOCKS.values()), file), options)
    assert_lowered_alike(simplified)


@pytest.mark.parametrize("fp32_input", [False, True])
@pytest.mark.parametrize("layout", ["yolov8", "yolov5"])
def test_a_file_converted_to_fp16(file, layout, fp32_input):
    model = onnx.load(export(tiny_yolo(yolo.attention, tail=yolo.TAILS[layout]), file))
    onnx.save(convert_float_to_float16(model, keep_io_types=fp32_input), file)
    # ONNX Runtime rounds its table to fp16, which a larger picture or a tie in NMS would magnify.
    detector = assert_lowered_alike(file, IMAGES[3:], iou=1, pixels=0.5, score=0.002)
    assert detector.precision == "fp32"


def layer(run):
    return lambda _: Block(run)


def grown(**options):
    return layer(
        lambda x: functional.interpolate(functional.max_pool2d(x, 2), x.shape[2:], **options)
    )


def changed(tail, **members):
    return tiny_yolo(tail=type(tail.__name__, (tail,), members))


# Each is one detail away from what fastdet knows. The text is a part of the reason that it gives.
NEAR_MISSES = {
    "another slope": (lambda: tiny_yolo(lambda _: nn.LeakyReLU(0.2)), "LeakyRelu"),
    "a clip that no probe reaches": (lambda: tiny_yolo(layer(lambda x: x.clamp(max=99))), "Clip"),
    "a gate from other values": (lambda: tiny_yolo(layer(lambda x: x * (2 * x).sigmoid())), "Conv"),
    "a difference": (lambda: tiny_yolo(layer(lambda x: x - x.relu())), "Conv"),
    "a mirror": (lambda: tiny_yolo(layer(lambda x: x.flip(3))), "Conv"),
    "a smooth resize": (lambda: tiny_yolo(grown(mode="bilinear")), "Resize"),
    "an oblong kernel": (lambda: tiny_yolo(lambda x: nn.Conv2d(x, x, (1, 3), 1, (0, 1))), "Conv"),
    "mirrored padding": (
        lambda: tiny_yolo(lambda x: nn.Conv2d(x, x, 3, 1, 1, padding_mode="reflect")),
        "Pad",
    ),
    "a dilated pool": (lambda: tiny_yolo(lambda _: nn.MaxPool2d(2, 1, 1, 2)), "MaxPool"),
    "attention of another scale": (lambda: tiny_yolo(partial(yolo.attention, scale=0.35)), "Conv"),
    "centres a little off": (lambda: changed(yolo.Yolov8Tail, middle=0.49), "no decode"),
    "a softmax of classes": (
        lambda: changed(yolo.Yolov8Tail, scores=lambda _, x: x.softmax(1)),
        "no decode",
    ),
    "scores a little low": (
        lambda: changed(yolo.EndToEndTail, scores=lambda _, x: x.sigmoid() * 0.999),
        "no decode",
    ),
    "a threshold": (
        lambda: changed(yolo.Yolov8Tail, scores=lambda _, x: x.sigmoid() * (x > -99)),
        "Greater",
    ),
    "sizes that are cubed": (lambda: changed(yolo.Yolov5Tail, power=3), "no decode"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_runs_as_it_is(file, name):
    build, reason = NEAR_MISSES[name]
    detector = load(export(build(), file))
    assert detector.runs_in.startswith("ONNX Runtime, because ")
    assert reason in detector.runs_in
    assert detector.runs_in in repr(detector)
    with pytest.raises(FastdetError, match=f"rect needs .*{reason}"):
        load(file, rect=True)


def test_operators_in_a_circle_are_an_error_of_the_file(file):
    model = onnx.load(export(tiny_yolo(), file))
    first = next(x for x in model.graph.node if x.op_type == "Conv")
    first.input[0] = model.graph.output[0].name
    onnx.save(model, file)
    with pytest.raises(FastdetError, match=file.name):
        load(file)


def doubled_unseen(x):
    x.data.mul_(2)
    return x


def half_cut_in_place(x):
    x.chunk(2, 1)[0].detach().relu_()
    return x


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (doubled_unseen, "its trace gives other results"),
        (half_cut_in_place, "its trace gives other results"),
        (lambda x: x + x.data.mean(), "its trace gives other results"),
        (lambda x: x if torch.jit.is_tracing() else 2 * x, "its trace gives other results"),
        (lambda x: x if x.max() < 99 else 2 * x, "reads values of the picture"),
        (lambda x: x if x.numpy(force=True).max() < 99 else 2 * x, "as an array or a list"),
        (lambda x: x + torch.special.i0e(x), "cannot be traced .*i0e"),
    ],
)
def test_a_module_that_a_trace_would_change_stays_in_pytorch(run, reason, capfd):
    with pytest.raises(FastdetError, match=reason):
        load(tiny_yolo(layer(run)), rect=True)
    assert capfd.readouterr() == ("", "")


def test_a_module_is_left_alone_and_its_detector_can_be_pickled():
    module = tiny_yolo(*yolo.BLOCKS.values(), width=11).double().train()
    before = {name: x.clone() for name, x in module.state_dict().items()}
    with torch.inference_mode(), torch.autocast("cpu"):
        detector = pickle.loads(pickle.dumps(lowered(module, rect=False)))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(x.training for x in module.modules())
    assert_same(detector(IMAGES, CONF), as_it_is(module)(IMAGES, CONF), CONF)


def test_a_lowered_file_needs_no_onnx_runtime(file, tmp_path, monkeypatch):
    expected = as_it_is(export(tiny_yolo(), file))(IMAGES, CONF)
    other = export(tiny_yolo(lambda _: nn.Hardswish()), tmp_path / "other.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert_same(lowered(file)(IMAGES, CONF), expected, CONF)
    with pytest.raises(FastdetError, match=r"no node for its HardSwish.*needs"):
        load(other)


@pytest.mark.parametrize("layout", yolo.TAILS)
def test_who_pads_only_to_the_stride_by_default(file, layout):
    module, pads_less = tiny_yolo(tail=yolo.TAILS[layout]), layout != "yolox"
    assert ("up to 128x192" in repr(lowered(module))) == pads_less
    assert ("up to" in repr(lowered(export(module, file, dynamic=True)))) == pads_less
    assert "up to" not in repr(lowered(export(module, file)))


@pytest.mark.parametrize("layout", yolo.TAILS)
def test_rect_gives_a_static_file_the_results_of_a_smaller_input(file, layout):
    module = tiny_yolo(yolo.attention, tail=yolo.TAILS[layout])
    # These fill their inputs, and so lie alike wherever a family puts its border.
    images = [yolo.scene(128, 96), yolo.scene(128, 160), yolo.scene(96, 192)]
    found = lowered(export(module, file), rect=True)(images, CONF)
    expected = [as_it_is(module, size=x.shape[:2], layout=layout)(x, CONF) for x in images]
    assert_same(found, expected, CONF)


@pytest.mark.parametrize("rect", [False, True])
def test_a_pictures_result_does_not_depend_on_its_batch(file, rect):
    detector = lowered(export(tiny_yolo(yolo.attention), file), rect=rect)
    alone = [detector(image, CONF) for image in IMAGES]
    frames = detector.video(iter(IMAGES), CONF, batch_size=3)
    assert_same([x.detections for x in frames], alone, CONF, 0, 0)
    assert_same(detector(IMAGES[::-1] * 2, CONF), alone[::-1] * 2, CONF, 0, 0)


@pytest.mark.parametrize("name", ["yolo11n-320-int8", "yolox-nano"])
def test_a_trained_model(shared, file, name):
    in_fp32 = runpy.run_path(str(shared / "tools/onnx_edits.py"))["in_fp32"]
    onnx.save(in_fp32(shared / f"data/models/{name}.onnx"), file)
    photos = sorted((shared / "data/images").glob("*.jpg"))
    found, expected = (x(file, size=None, rect=False)(photos, 0.1) for x in (lowered, as_it_is))
    assert_same(found, expected, 0.1, 0.5, 0.002)
