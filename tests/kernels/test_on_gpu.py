"""What only a real GPU can show. The value tests in tests/ops use one too where it is present."""

from functools import partial

import pytest
import torch

import fastdet
from fastdet import ops
from fastdet.graph.convolving import convolve
from tests.models.builders import squares, write_square_finder
from tests.ops.inputs import yolo_model

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
detect = partial(
    ops.yolo_detect, settings=ops.NmsSettings(max_det=300, conf=0.01), backend="triton"
)


def on_gpu(seed=0, device="cuda"):
    heads, spec, size = yolo_model(grids=[(13, 13), (26, 26)], num_classes=20, batch=8, seed=seed)
    return [head.to(device) for head in heads], spec, size


def test_no_host_wait_and_the_same_result_on_every_run():
    model = on_gpu()
    first = detect(*model)
    torch.cuda.set_sync_debug_mode("error")
    try:
        repeats = [detect(*model) for _ in range(50)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(all(map(torch.equal, first, repeat)) for repeat in repeats)


def test_a_cuda_graph_replays_on_new_heads():
    model, other = on_gpu(), on_gpu(seed=1)
    expected = detect(*other)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = detect(*model)
    graph.replay()
    for head, new in zip(model[0], other[0], strict=True):
        head.copy_(new)
    graph.replay()
    assert all(map(torch.equal, found, expected))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    first, second = (detect(*on_gpu(device=f"cuda:{i}")) for i in range(2))
    assert torch.equal(first.rows.cpu(), second.rows.cpu())


def test_fp32_convolutions_are_not_rounded_to_tf32():
    x = torch.full((4, 256, 32, 32), 1 + 2**-14, device="cuda")
    kernel, bias = torch.ones(256, 256, 1, 1, device="cuda"), torch.zeros(256, device="cuda")
    assert (convolve(x, kernel, bias, (1, 1), (0, 0), 1, 1) > 256.01).all()


def test_preprocessing_host_images_makes_no_wait():
    images = [torch.full((90, 70, 3), 255, dtype=torch.uint8)] * 2
    ops.preprocess(images, (32, 32), device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = ops.preprocess(images, (32, 32), device="cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (batch == 1).all()


def test_a_replayed_call_copies_back_once(tmp_path):
    detector, images = fastdet.load(write_square_finder(tmp_path)), [squares(red=[(0, 0)])] * 4
    for _ in range(3):
        detector(images)
    with torch.profiler.profile() as profile:
        detector(images, conf=0.3)
    names = [event.name for event in profile.events()]
    assert names.count("cudaGraphLaunch") == sum("Memcpy DtoH" in name for name in names) == 1


def test_a_real_shortage_of_memory_shrinks_the_batch(tmp_path):
    detector = fastdet.load(write_square_finder(tmp_path), size=2048)
    images = [torch.zeros(3, 8, 8, dtype=torch.uint8, device="cuda")] * 32
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 2**29
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        assert [len(detector(images)) for _ in range(3)] == [32] * 3
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert detector._engine.most_that_fit < 32
