"""Each way of using a detector gives the CPU's detections, through Triton and replayed graphs."""

import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchvision
import triton
from typer.testing import CliRunner

import fastdet
from bench.checks import share_matched
from fastdet import ops
from fastdet.cli import app
from fastdet_kernels import cpu
from fastdet_kernels.gpu.plans import forget_plans
from tests.gpu.squares import IMAGES, RIGHT, boxes
from tests.models import row_builders as rows
from tests.models import yolo_builders as yolo
from tests.models.builders import squares, write_square_finder
from tests.ops.inputs import clustered_boxes, tied_scores

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::UserWarning")]


def test_the_main_job(shared, tmp_path, monkeypatch):
    video, detectors = shared / "data/videos/pedestrians.mp4", []

    def records(out, *more):
        model = shared / "data/models/yolo-fastest-1.1-xl.cfg"
        words = ["detect", video, "--model", model, "--end", 0.4, "--batch-size", 2, "--out", out]
        result = CliRunner().invoke(app, list(map(str, [*words, *more])))
        assert (result.exit_code, "warning" in result.stderr) == (0, False)
        return list(map(json.loads, (out / f"{video.name}.jsonl").read_text().splitlines()))

    def load(**arguments):
        detectors.append(fastdet.load(**arguments))
        return detectors[-1]

    expected = records(tmp_path / "cpu", "--device", "cpu")
    monkeypatch.setattr("fastdet.cli.run.load", load)
    for name in cpu.__all__:
        monkeypatch.setattr(cpu, name, None)
    found = records(tmp_path / "gpu")
    assert (len(found), detectors[0].precision, detectors[0].graph_replays) == (4, "fp16", 2)
    assert share_matched(found, expected, 0.25, 0.03, 0.9) == 1


def test_single_calls(load):
    detector = load("auto")
    assert boxes(map(detector, IMAGES[:4])) == RIGHT[:4]
    assert detector.graph_replays == 3


@pytest.mark.parametrize("on_the_gpu", [False, True])
def test_a_feed(load, on_the_gpu):
    detector, images = load("auto"), iter(IMAGES)
    if on_the_gpu:
        images = (torch.from_numpy(x).cuda().flip(2).permute(2, 0, 1) for x in IMAGES)
    assert boxes(x.detections for x in detector.video(images, batch_size=8)) == RIGHT
    assert detector.graph_replays >= 3


def test_tiles(tmp_path):
    cfg, image = write_square_finder(tmp_path), squares(128, 192, red=[(32, 32)], side=32)
    on_gpu, on_cpu = (fastdet.load(cfg, size=64, device=x) for x in ("cuda", "cpu"))
    expected = on_cpu(image, tile=64)
    assert len(expected)
    for _ in range(3):
        np.testing.assert_allclose(on_gpu(image, tile=64).boxes, expected.boxes, atol=0.1)
    assert on_gpu.graph_replays


def test_a_module(monkeypatch):
    # The pretend GPU's tensors are on the CPU as far as a dispatch mode can tell.
    monkeypatch.setattr("fastdet.models.module.network.can_record", lambda *_: True)
    detector = fastdet.load(rows.SquareFinder("yolov8"), names=rows.NAMES, size=rows.SIZE)
    assert [rows.described(detector(rows.IMAGES)) for _ in range(3)] == [rows.RIGHT] * 3
    assert detector.graph_replays == 2


def assert_alike_in_fp16(found, expected):
    yolo.assert_same(found, expected, 0.25, pixels=1, score=0.01, class_ties=0.05)


@pytest.mark.parametrize(
    ("layout", "blocks", "width"),
    [
        ("yolov8", [yolo.c2f, yolo.sppf], 16),
        ("end2end", [yolo.attention], 16),
        ("yolov5", [yolo.average_pools, yolo.batch_norm], 11),
        ("yolox", [yolo.sum_of_several], 16),
    ],
)
def test_a_lowered_file_in_fp16(tmp_path, layout, blocks, width):
    module = yolo.tiny_yolo(*blocks, tail=yolo.TAILS[layout], stem="focus", width=width)
    file, images = yolo.export(module, tmp_path / "tiny.onnx"), yolo.IMAGES[3:]
    on_gpu, on_cpu = (fastdet.load(file, device=x) for x in ("cuda", "cpu"))
    assert "fp16 on cuda:0, in cuDNN and Triton" in repr(on_gpu)
    for _ in range(2):  # Without NMS, whose ties fp16 could decide otherwise.
        assert_alike_in_fp16(on_gpu(images, iou=1), on_cpu(images, iou=1))
    assert on_gpu.graph_replays == 1


def test_each_input_size_of_a_lowered_module_has_its_own_graph():
    module = yolo.tiny_yolo(yolo.c2f, yolo.sppf, stem="focus")
    on_gpu, on_cpu = (fastdet.load(module, size=yolo.SIZE, device=x) for x in ("cuda", "cpu"))
    wide, tall, other_wide = yolo.scene(40, 96), yolo.scene(64, 30), yolo.scene(45, 96)
    for images in [wide, tall], [tall, other_wide], [wide, tall]:
        assert_alike_in_fp16(on_gpu(images, iou=1), on_cpu(images, iou=1))
    assert (len(on_gpu._engine._graphs), on_gpu.graph_replays) == (2, 4)
    frames = on_gpu.video(iter(images := [wide, tall, other_wide]), iou=1)
    assert_alike_in_fp16([x.detections for x in frames], on_cpu(images, iou=1))


def test_several_detectors_in_several_threads(load):
    detectors = [load("auto"), load("fp32")]
    with ThreadPoolExecutor(4) as pool:
        assert boxes(pool.map(lambda n: detectors[n % 2](IMAGES[n]), range(12))) == RIGHT[:12]
    assert all(x.graph_replays for x in detectors)


def test_no_kernel_is_unloaded_when_threads_first_use_it_together(monkeypatch):
    unloaded, together = [], threading.Barrier(2)
    if not hasattr(triton.knobs.runtime, "kernel_unload_hook"):
        pytest.skip("this Triton never unloads a kernel")
    monkeypatch.setattr(triton.knobs.runtime, "kernel_unload_hook", lambda *x: unloaded.append(x))

    def forget_kernels():
        for kernel in (x for x in gc.get_objects() if type(x) is triton.JITFunction):
            kernel.device_caches.clear()
        gc.collect()

    def check(count):
        given = clustered_boxes(count), tied_scores(count)
        together.wait()
        kept = ops.nms(*(x.cuda() for x in given), 0.45)
        assert kept.tolist() == torchvision.ops.nms(*given, 0.45).tolist()

    forget_plans()
    with ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            forget_kernels()
            list(pool.map(check, (300, 600)))
    assert unloaded == []
