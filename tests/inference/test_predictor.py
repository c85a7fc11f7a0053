import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch

import fastdet
from fastdet import FastdetError
from fastdet.backends import prepare
from fastdet.inference.engine.cuda import Recording
from fastdet.inference.engine.graphs import Graphs
from fastdet.models.network import Forward
from fastdet.threads import lanes
from tests.media.clips import box_of, moving_square
from tests.models.builders import write_square_finder

IMAGES = list(moving_square(24))
RIGHT = [[box_of(index)] for index in range(24)]


def boxes(results):
    return [found.boxes.round().tolist() for found in results]


@pytest.fixture
def detector(tmp_path):
    return fastdet.load(write_square_finder(tmp_path))


@pytest.fixture
def four_threads(use_threads):
    use_threads(4)


@pytest.mark.parametrize(
    "replay", [lambda: None, lambda: torch.ones(2).view(3)], ids=["wrong", "raises"]
)
def test_a_faulty_graph_is_never_used(replay):
    cache = Graphs(lambda work: Recording(replay, [torch.zeros(1)], work()))
    with pytest.warns(UserWarning, match="A CUDA graph failed") as warnings:
        results = [cache.run(0, lambda x: [x[0] + 1], [torch.ones(1) * n]) for n in range(4)]
    assert ([x.item() for [x], _ in results], len(cache), len(warnings)) == ([1, 2, 3, 4], 0, 1)


@pytest.mark.parametrize(
    ("detections", "head", "kept"), [(0, 1.0, 1), (9, 1.001, 1), (9, 1.0, 0), (0, 1.5, 0)]
)
@pytest.mark.filterwarnings("ignore:A CUDA graph failed")
def test_a_replay_may_round_its_heads_differently(detections, head, kept):
    outputs = [torch.tensor([detections], dtype=torch.uint8), torch.tensor([head])]
    cache = Graphs(lambda work: Recording(lambda: None, outputs, work()))
    cache.run(0, lambda _: [torch.zeros(1, dtype=torch.uint8), torch.ones(1)], [], "now")
    assert len(cache) == kept


def test_a_shape_too_large_to_record_runs_without():
    record = mock.Mock(side_effect=torch.OutOfMemoryError)
    cache = Graphs(record)
    results = [cache.run(0, lambda x: [x[0] + 1], [torch.ones(1) * n]) for n in range(4)]
    assert ([x.item() for [x], _ in results], record.call_count) == ([1, 2, 3, 4], 1)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        MemoryError(),
        RuntimeError("CUDA error: out of memory\nCompile with `TORCH_USE_CUDA_DSA`"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
    ],
    ids=repr,
)
def test_running_out_of_memory_shrinks_the_batch(detector, monkeypatch, error):
    sizes, room = [], 2

    def limited(forward, batch):
        sizes.append(len(batch))
        if len(batch) > room:
            raise error
        return forward.run(batch)

    monkeypatch.setattr(
        "fastdet.inference.engine.engine.prepare",
        lambda *x: Forward(partial(limited, prepare(*x)), recordable=False),
    )
    detector = copy.copy(detector)  # It prepares its network afresh.
    monkeypatch.setattr(lanes, "lane_count", lambda: 1)
    detector.batch_size = 8
    assert boxes(detector(IMAGES[:13])) == RIGHT[:13]
    assert sizes == [8, 4, 2, 2, 2, 2, 2, 2, 1]
    room = 0
    with pytest.raises(FastdetError, match="out of memory, even for one image"):
        detector(IMAGES[:2])


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_an_input_too_large_for_the_memory_is_named(tmp_path):
    program = f"""
import numpy, psutil, resource, fastdet
detector = fastdet.load({str(write_square_finder(tmp_path))!r}, device="cpu", size=16384)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31,) * 2)
detector(numpy.zeros((9, 9, 3), "u1"))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "FastdetError: cpu: out of memory" in done.stderr.splitlines()[-1]


def test_one_detector_in_many_threads(detector, four_threads):
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda n: detector(IMAGES[n:]), [*range(24)] * 3))
    assert list(map(boxes, results)) == [RIGHT[n:] for n in range(24)] * 3


def test_lanes_divide_the_threads_and_change_no_setting(detector, four_threads):
    def settings():
        with ThreadPoolExecutor(1) as pool:
            in_a_new_thread = pool.submit(torch.get_num_threads).result()
        cudnn = torch.backends.cudnn
        flags = cudnn.benchmark, cudnn.allow_tf32, torch.backends.mkldnn.enabled
        return torch.get_num_threads(), in_a_new_thread, torch.is_grad_enabled(), flags

    before = settings()
    assert boxes(detector(IMAGES)) == RIGHT
    for parts, threads in (2, 2), (4, 1), (1, 4):
        assert lanes.in_lanes(lambda _: [torch.get_num_threads()], [0] * parts) == [threads] * parts
    assert settings() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_does_not_hang(tmp_path):
    program = f"""
import multiprocessing, numpy, torch, fastdet
torch.set_num_threads(2)
detector = fastdet.load({str(write_square_finder(tmp_path))!r}, device="cpu", size=640)
def count(images):
    return len(detector([numpy.zeros((9, 9, 3), "u1")] * images))
count(1), count(4)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map_async(count, [1, 4]).get(120))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[1, 4]\n"


def test_a_cpu_without_vectors_takes_the_plain_path(tmp_path, monkeypatch):
    monkeypatch.setattr("fastdet_kernels.cpu.codegen.vectors.INSTRUCTION_SET", None)
    monkeypatch.setattr("fastdet.backends.cpu.program.CpuProgram", None)
    assert boxes(fastdet.load(write_square_finder(tmp_path), device="cpu")(IMAGES)) == RIGHT


def test_a_used_detector_can_be_copied_and_sent_to_a_process(detector):
    detector(IMAGES)
    assert boxes(copy.deepcopy(detector)(IMAGES)) == RIGHT
    assert boxes(pickle.loads(pickle.dumps(detector))(IMAGES)) == RIGHT


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_lower_precisions_keep_their_average_precision(shared, precision):
    cfg = shared / "data/models/yolo-fastest-1.1-xl.cfg"
    full, lower = (
        fastdet.evaluate(fastdet.load(cfg, precision=x), shared / "data/coco").metrics["ap"]
        for x in ("fp32", precision)
    )
    assert lower == pytest.approx(full, abs=0.003)
