import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import cv2
import onnx
import pytest
import torch
from typer.testing import CliRunner

import fastdet
from fastdet import FastdetError
from fastdet.cli import app
from fastdet.models.onnx import runtime
from tests.cli.commands import save, save_clip, saved
from tests.evaluation.datasets import write_darknet
from tests.models.row_builders import (
    IMAGES,
    LAYOUTS,
    NAMES,
    RIGHT,
    SIZE,
    SquareFinder,
    Then,
    described,
    write_onnx,
)
from tests.models.test_oracle import assert_same_detections

NAMED = {"names": dict(enumerate(NAMES))}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(path, **more):
    return fastdet.load(path, **{"device": "cpu", **more})


def finder(layout="yolov8", path="best.onnx", **more):
    return write_onnx(path, SquareFinder(layout), **{**NAMED, **more})


def on_this_device(device):
    if (
        device != "cpu"
        and "CUDAExecutionProvider" not in runtime.onnx_runtime().get_available_providers()
    ):
        pytest.skip("needs onnxruntime-gpu")
    return device


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_told_from_its_shape(layout, backend, device):
    path = write_onnx("best.ONNX", SquareFinder(layout))
    Path("best.names").write_text("red\nblue\n")
    detector = load(path, device=on_this_device(device), backend=backend)
    assert (detector.size, detector.model.reading) == (SIZE, {"layout": layout})
    count = 4 if backend == "torch" else 2
    assert described(detector(IMAGES[:count])) == RIGHT[:count]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_kind_of_picture_and_option(layout):
    detector = load(finder(layout))
    tensors = [torch.from_numpy(image).permute(2, 0, 1).flip(0) for image in IMAGES]
    for images in tensors, [x / 255 for x in tensors]:
        assert described(detector(images)) == RIGHT
    assert detector(IMAGES[3], classes="blue").labels == ["blue"]
    assert detector(IMAGES[3], max_det=1).labels == ["red"]
    assert described(pickle.loads(pickle.dumps(detector))(IMAGES)) == RIGHT


@pytest.mark.parametrize("layout", LAYOUTS)
def test_decode_gives_every_row_in_one_form(layout):
    detector = load(finder(layout))
    pixels = torch.from_numpy(IMAGES[3]).permute(2, 0, 1)[None].float()
    rows = detector.decode(pixels if layout == "yolox" else pixels.flip(1) / 255)[0]
    best = rows[rows[:, 5:].argmax(0)]
    expected = [[8, 8, 16, 16, 1, 0.9, 0], [88, 56, 16, 16, 1, 0, 0.8]]
    torch.testing.assert_close(best, torch.tensor(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("export", "fixed"),
    [
        ({"batch": 3}, 3),
        ({"dynamic": [0]}, None),
        ({"dynamic": [0], "args": {"nms": False}}, None),
        ({"dynamic": [0, 2, 3], "imgsz": list(SIZE)}, None),
        ({"dtype": torch.float16}, 1),
    ],
    ids=str,
)
def test_batch_sizes_and_precisions(export, fixed):
    detector = load(finder(**export))
    assert detector.model.network.fixed_batch == fixed
    assert detector.precision == ("fp16" if "dtype" in export else "fp32")
    for detector.batch_size in 1, 2, 8:
        assert described(detector(IMAGES)) == RIGHT


def test_a_batch_that_only_claims_to_be_dynamic():
    merged = Then(SquareFinder("yolov5"), lambda rows, _: rows.reshape(1, -1, 7))
    assert described(load(write_onnx("a.onnx", merged, dynamic=[0], **NAMED))(IMAGES)) == RIGHT
    with_nms = finder("end2end", dynamic=[0], args={"nms": True})
    assert load(with_nms).model.network.fixed_batch == 1


def test_sizes():
    path = finder(dynamic=[2, 3])
    with pytest.raises(FastdetError, match="Name one with --size"):
        load(path)
    assert load(path, size=(128, 192))(IMAGES[0]).labels == ["red"] * 4
    with pytest.raises(FastdetError, match="expected an input of 1 to"):
        load(path, size=2**20)
    with pytest.raises(FastdetError, match="fixes it at 64x96, got 32x32"):
        load(finder(), size=32)


def test_finished_detections_are_not_suppressed_again():
    twice = Then(SquareFinder("end2end"), lambda rows, _: torch.cat([rows, rows], 1))
    path = write_onnx("a.onnx", twice)
    assert load(path)(IMAGES[3], iou=0.1).labels == ["0", "0", "1", "1"]
    with pytest.raises(FastdetError, match="found class 1, and there are 1 names"):
        load(path, names=["red"])(IMAGES[3])


def with_a_row_less(layout, **more):
    """A table that is not one of the usual grids."""
    return Then(SquareFinder(layout, **more), lambda rows, _: rows[:, :-1])


def test_doubt_asks_for_the_layout():
    path = write_onnx("a.onnx", with_a_row_less("yolox", decodes=True), **NAMED)
    with pytest.raises(
        FastdetError, match=r"\[1, 125, 7\] .* layout yolox\. Name it with --layout"
    ):
        load(path)
    assert described(load(path, layout="yolox")(IMAGES)) == RIGHT
    with pytest.raises(FastdetError, match="does not have the layout end2end"):
        load(path, layout="end2end")
    with pytest.raises(FastdetError, match="layout: expected one of"):
        load(path, layout="yolov9")


@pytest.mark.parametrize("layout", [None, "yolov8"])
@pytest.mark.parametrize(
    ("extra", "metadata", "message"),
    [
        ([0], {"task": "obb"}, "task is 'obb'"),
        ([0] * 32, NAMED, "names 2 classes, but as yolov8 its output has 34"),
        ([40, 20, 0.5], {}, "not all scores"),
        ([-0.4], {}, "not all scores"),
    ],
)
def test_other_columns_are_not_read_as_classes(extra, metadata, message, layout):
    with pytest.raises(FastdetError, match=message):
        load(write_onnx("a.onnx", SquareFinder("yolov8", extra), **metadata), layout=layout)


def test_columns_that_may_be_an_angle():
    path = write_onnx("a.onnx", SquareFinder("yolov8", [0.1]))
    with pytest.raises(FastdetError, match=r"keypoints or angles.*--layout yolov8"):
        load(path)
    assert load(path, layout="yolov8").names == ("0", "1", "2")


def test_names_are_data():
    names = {1: "l'été 🍓", 0: "a\\b"}
    assert load(finder(names=names)).names == ("a\\b", "l'été 🍓")
    assert load(finder(), names={0: "x", 1: "y"}).names == ("x", "y")
    assert load(finder(names=["stale"]), names=NAMES).names == tuple(NAMES)
    assert load(finder(names="[open('ran', 'w'), 1]")).names == ("0", "1")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "fp16"}, "fixes it at fp32, got fp16"),
        ({"weights": "a.pth"}, "weights is for SSD and Darknet models, not ONNX ones"),
        ({"bgr": True}, "bgr is for SSD models"),
        ({"names": ["a"]}, "expected 2 names"),
    ],
    ids=str,
)
def test_arguments_that_do_not_fit(arguments, message):
    with pytest.raises(FastdetError, match=message):
        load(finder(), **arguments)


def test_files_that_do_not_run():
    whole = Path(finder()).read_bytes()
    for content, message in (whole[:-99], "damaged"), (b"", "empty"), (b"\0" * 99, "damaged"):
        Path("bad.onnx").write_bytes(content)
        with pytest.raises(FastdetError, match=message):
            load("bad.onnx")
    for operator, message in ("Unknown", "ONNX Runtime cannot run it"), ("EPContext", "compiled"):
        model = onnx.load_from_string(whole)
        model.graph.node[0].op_type = operator
        onnx.save(model, "bad.onnx")
        with pytest.raises(FastdetError, match=message):
            load("bad.onnx")
    overflowing = Then(SquareFinder("yolov8"), lambda x, _: x + x[:, 4:5] * 60000 * 60000)
    with pytest.raises(FastdetError, match="NaN or infinity in fp16"):
        load(write_onnx("a.onnx", overflowing, dtype=torch.float16, **NAMED))(IMAGES)


def with_external_data(location=None):
    """model/best.onnx, whose constants are in model/best.data, or are said to be elsewhere."""
    Path("model").mkdir(exist_ok=True)
    Path("model/best.data").unlink(missing_ok=True)
    onnx.save(
        onnx.load(finder()), path := "model/best.onnx", save_as_external_data=True,
        location="best.data", size_threshold=0, convert_attribute=True,
    )  # fmt: skip
    if location:  # In a node's attribute, which is easier to overlook than an initializer.
        model = onnx.load(path, load_external_data=False)
        tensors = (x.t for node in model.graph.node for x in node.attribute if x.t.external_data)
        next(tensors).external_data[0].value = location
        Path(path).write_bytes(model.SerializeToString())
    return path


def test_external_data_in_the_models_folder():
    detector = load(with_external_data())
    assert detector.model.files == (Path("model/best.onnx"), Path("model/best.data"))
    Path("linked").mkdir()
    for name in ("best.onnx", "best.data"):
        Path("linked", name).symlink_to(Path("model", name).resolve())
        assert described(load("linked/best.onnx")(IMAGES)) == RIGHT
    os.truncate("model/best.data", 9)
    with pytest.raises(FastdetError, match=r"best\.data: the file is cut short"):
        load("model/best.onnx")
    shutil.rmtree("model")
    assert described(detector(IMAGES)) == RIGHT


@pytest.mark.parametrize("location", ["../other.data", "{}/other.data", "link", "up/other.data"])
def test_external_data_elsewhere_is_refused(tmp_path, location):
    path = with_external_data(location.format(tmp_path))
    shutil.copy("model/best.data", "other.data")
    Path("model/link").symlink_to(tmp_path / "other.data")
    Path("model/up").symlink_to(tmp_path)
    with pytest.raises(FastdetError, match="outside the model's own folder"):
        load(path)


def test_a_gpu_is_never_swapped_for_the_cpu(monkeypatch):
    content, gpu = Path(finder()).read_bytes(), torch.device("cuda:0")
    library = runtime.onnx_runtime()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    monkeypatch.setattr(library, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(FastdetError, match=r"cannot use cuda:0.*onnxruntime-gpu"):
        runtime.open_session(content, gpu, 1)
    on_cpu = runtime.open_session(content, torch.device("cpu"), 1)
    monkeypatch.setattr(library, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(library, "InferenceSession", lambda *_, **__: on_cpu)
    with pytest.raises(FastdetError, match="could not start on cuda:0"):
        runtime.open_session(content, gpu, 1)


def test_without_the_extra(monkeypatch):
    path = finder()
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(FastdetError, match=r"no node for its CumSum.*Run: pip install onnxruntime"):
        load(path)


def command(words, status=0):
    result = CliRunner().invoke(app, [*words.split(), "--device", "cpu"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_detect_video_and_eval(tmp_path):
    path = write_onnx("a.onnx", with_a_row_less("yolox", decodes=True), **NAMED)
    save("in/a.png", blue=[(16, 32)])
    save_clip("in/b.mp4", 5)
    assert "--layout" in command(f"detect in --model {path}", 2)
    command(f"detect in --model {path} --layout yolox --out out")
    [found] = saved("out/a.png.jsonl")[0]["detections"]
    assert (found["name"], found["box"]) == ("blue", [16, 32, 32, 48])
    frames = load(path, layout="yolox").video("in/b.mp4")
    counts = [len(record["detections"]) for record in saved("out/b.mp4.jsonl")]
    assert counts == [len(frame.detections) for frame in frames]
    assert min(counts) > 0
    data = write_darknet(tmp_path)
    assert "mAP at IoU 0.5: " in command(f"eval --model {path} --layout yolox --data {data}")


def test_a_job_does_not_mix_scalings_or_external_data():
    save("a.png", red=[(0, 0)])
    write_onnx("a.onnx", SquareFinder("yolox", decodes=True))
    command("detect a.png --model a.onnx --out out --layout yolox")
    command("detect a.png --model a.onnx --out out --layout yolox --normalise 0-255")
    assert "normalise" in command(
        "detect a.png --model a.onnx --out out --layout yolox --normalise imagenet", 2
    )
    job = f"detect a.png --model {with_external_data()} --out other"
    command(job)
    command(f"{job} --layout yolov8")
    with Path("model/best.data").open("r+b") as file:
        file.write(b"\1")
    assert "other settings" in command(job, 2)


def test_several_devices_share_a_job():
    for index in range(2):
        save(f"in/{index}.png", red=[(16 * index, 0)])
    path = write_onnx("a.onnx", SquareFinder("yolox", decodes=True), dtype=torch.float16)
    words = f"detect in --model {path} --layout yolox --out out --device cpu,cpu"
    assert CliRunner().invoke(app, words.split()).exit_code == 0
    assert saved("out/1.png.jsonl")[0]["detections"][0]["box"] == [16, 0, 32, 16]


def test_yolox_nano_gives_the_recorded_detections(shared, backend, device, at_full_speed):
    recorded = json.loads((shared / "oracle/yolox-nano.json").read_text())
    model = shared / "data/models/yolox-nano.onnx"
    detector = load(model, device=on_this_device(device), backend=backend)
    for name in recorded:
        image = cv2.imread(shared / "data/images" / name)
        assert_same_detections(detector(image), recorded[name], image.shape)


def test_yolox_nano_has_the_recorded_ap(shared, backend, device):
    if backend == "triton" and device == "cpu":
        pytest.skip("too slow without a GPU")
    model = shared / "data/models/yolox-nano.onnx"
    detector = load(model, names="coco", device=on_this_device(device), backend=backend)
    result = fastdet.evaluate(detector, shared / "data/coco")
    assert 100 * result.metrics["ap"] == pytest.approx(30.39, abs=0.2)
