"""The host's share of the GPU path, against a driver that does nothing. No GPU time is in these."""

import ctypes
import shutil
from collections import deque
from functools import partial
from time import process_time

import av
import pytest
import torch
from typer.testing import CliRunner

import fastdet
from bench.clock import time_calls
from bench.inputs import SIZE, nms_input, ssd_heads, yolo_heads
from fastdet import ops
from fastdet.cli import app
from fastdet.inference.engine.cuda import Recording
from fastdet.inference.engine.graphs import Graphs
from tests.media.clips import write_clip
from tests.models.builders import squares, write_square_finder

emulator = pytest.importorskip("ptx_emulator")
plans = pytest.importorskip("fastdet_kernels.gpu.plans")

FRAMES = 4000
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's names for two of `mallopt`'s settings.


@pytest.fixture(autouse=True)
def plain_memory(monkeypatch):
    """Like a GPU's allocator, neither fill new memory nor give any back to the system."""
    monkeypatch.setattr(torch, "empty", emulator.empty)
    ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2**30)
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**25)


@pytest.fixture
def idle_driver(monkeypatch):
    monkeypatch.setattr(emulator.nv.CudaLauncher, "__call__", emulator.call)
    plans.forget_plans()  # A plan keeps the launcher that it first ran with.
    emulator.lib.emu_mode(0, 0)
    yield
    emulator.lib.emu_mode(1, 1)
    plans.forget_plans()


def call_of(op, size):
    if op == "nms":
        return partial(ops.nms, *nms_input(size, "dense")[:2], 0.45)
    if op == "ssd_detect":
        heads = ssd_heads("ssd300_voc0712", 200, size)
        return partial(ops.ssd_detect, *heads, ops.NmsSettings(max_det=200, conf=0.01))
    rules = [ops.NmsSettings(max_det=1000)] * (op == "yolo_detect")
    return partial(getattr(ops, op), *yolo_heads("typical", size), SIZE, *rules)


@pytest.mark.parametrize(
    ("op", "size"),
    [(op, batch) for op in ("yolo_detect", "ssd_detect", "yolo_decode") for batch in (1, 8)]
    + [("nms", count) for count in (100, 1000, 100_000)],
)
def test_an_op(race, idle_driver, op, size):
    seconds = time_calls(partial(call_of(op, size), backend="triton"), 0.4, 2)["seconds"]
    case = f"nms, {size:,} boxes" if op == "nms" else f"{op}, batch {size}"
    race.measured("host time of a Triton op, in µs", case, "fastdet", 1e6 * seconds)


def test_a_video_job_with_a_free_model(race, tmp_path, monkeypatch):
    """Frames of 96x64 with four objects each, in batches of 32 whose graph replays at no cost."""
    picture = squares(red=[(0, 0), (32, 0), (64, 0), (0, 32)])
    first = write_clip(tmp_path / "a.mp4", [picture] * FRAMES)
    paths, out = [first, shutil.copy(first, tmp_path / "b.mp4")], tmp_path / "out"
    monkeypatch.setattr("fastdet.backends.runner_for", lambda *_: "PyTorch")  # It can be recorded.
    detector = fastdet.load(cfg := write_square_finder(tmp_path), backend="triton")
    detector.batch_size, detector._engine.on_cpu = 32, False
    detector._engine._graphs = Graphs(lambda work: Recording(lambda: None, *[work()] * 2))
    monkeypatch.setattr("fastdet.cli.run.load", lambda **_: detector)

    def job():
        shutil.rmtree(out, ignore_errors=True)
        words = map(str, ["detect", *paths, "--model", cfg, "--out", out])
        assert CliRunner().invoke(app, list(words)).exit_code == 0

    def decode():
        for path in paths:
            with av.open(path) as container:
                codec = container.streams.video[0].codec_context
                codec.thread_type, codec.thread_count = "AUTO", 2
                deque(container.decode(video=0), maxlen=0)

    def cpu_seconds(call):
        started = process_time()
        call()
        return process_time() - started

    for contender, call in ("fastdet", job), ("decoding alone", decode):
        each = sorted(cpu_seconds(call) for _ in range(5))[2] / FRAMES / len(paths)
        race.measured("host time of a video job, in µs", "one frame", contender, 1e6 * each)
    assert (out / "b.mp4.jsonl").read_text().count('"red"') == 4 * FRAMES
