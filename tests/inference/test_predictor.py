import copy
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import fastdet
from fastdet import FastdetError
from fastdet.inference.engine import graphs
from fastdet.inference.engine.cuda import Recording
from fastdet.inference.engine.graphs import Graphs
from fastdet.media.images import Picture, as_picture
from fastdet.models.graph.network import Graph
from fastdet.options import DetectOptions
from fastdet.streams.events import Frame, FrameSource
from fastdet.streams.pipeline import run_pipeline
from fastdet.threads import lanes
from tests.media.clips import box_of, moving_square, read, write_clip
from tests.models.builders import squares, write_square_finder

IMAGES = list(moving_square(24))
RIGHT = [[box_of(index)] for index in range(24)]


def boxes(results):
    return [found.boxes.round().tolist() for found in results]


def record_on_a_cpu(work):
    """Like a CUDA graph, it keeps the arguments of its recording, and reuses its outputs."""
    outputs = [torch.full_like(output, 7) for output in work()]

    def replay():
        for old, new in zip(outputs, work(), strict=True):
            old.copy_(new)

    return Recording(replay, outputs, work())


class Pictures(FrameSource):
    def __init__(self, images):
        self._images = images

    def read(self):
        for index, image in enumerate(self._images):
            yield Frame(self, index, None, as_picture(image, "bgr"))


@pytest.fixture
def with_graphs(tmp_path, few_programs, monkeypatch, use_threads):
    """A detector on real graphs where there is a GPU, and on a GPU's network everywhere."""
    monkeypatch.setattr(
        Graph, "prepare", lambda x, device, dtype, _: x.to(device).with_triton(dtype)
    )

    def load(precision="fp32", **model):
        cfg = write_square_finder(tmp_path, **model)
        detector = fastdet.load(cfg, precision=precision, backend="triton")
        if detector.device.type == "cpu":
            engine = detector._engine
            engine._graphs, engine._turn, engine._per_lane = (
                Graphs(record_on_a_cpu),
                threading.RLock(),
                99,
            )
        return detector

    use_threads(1)
    return load


@pytest.fixture
def detector(tmp_path):
    return fastdet.load(write_square_finder(tmp_path))


@pytest.fixture
def four_threads(use_threads):
    use_threads(4)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::UserWarning")
class TestGraphs:
    def test_one_graph_serves_new_images_sizes_and_thresholds(self, with_graphs):
        detector = with_graphs(net="letter_box=1", box_bias=(0, 0, 1.1, 0))
        pair = squares(red=[(32, 16), (48, 16)])
        with torch.inference_mode():
            earlier = [detector(pair), detector(pair), detector(pair)]
        assert len(detector(pair, iou=0.6)) == 2
        assert len(detector(pair, conf=0.99)) == 0
        assert boxes([detector(squares(64, 192, red=[(64, 32)], side=32))]) == [[[32, 32, 128, 64]]]
        assert boxes(earlier) == [[[16, 16, 64, 32]]] * 3
        assert len(detector._engine._graphs) == 1

    def test_classes_may_change(self, with_graphs):
        detector, image = with_graphs(), squares(red=[(0, 0)], blue=[(32, 32)])
        wanted = ["red", "red", "blue", "red"]
        assert [detector(image, classes=name).labels for name in wanted] == [[x] for x in wanted]

    def test_a_full_buffer_is_redone(self, with_graphs, monkeypatch):
        monkeypatch.setattr("fastdet.ops.unpadded.FIRST_SLOTS", 2)
        detector, red = with_graphs(), squares(red=[(0, 0)], side=96)
        assert [len(detector(image)) for image in (IMAGES[0], IMAGES[0], red)] == [1, 1, 24]

    def test_overflow_in_a_replay_is_redone_in_fp32(self, with_graphs):
        detector = with_graphs("fp16", gain=3000)
        images = [squares(), squares(), squares(), IMAGES[0].copy()]
        images[3][48:, 80:, 1] = 255  # Green gives an objectness of -168,000.
        assert boxes(map(detector, images)) == [[], [], [], RIGHT[0]]
        assert torch.float32 in detector._engine._forwards

    def test_the_cache_is_bounded(self, with_graphs, monkeypatch):
        monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
        monkeypatch.setattr(graphs, "STALE_AFTER", 2)
        detector, kept = with_graphs(), []
        for count in (1, 1, 2, 2, 1, 3, 3, 3, 2, 2):
            assert boxes(detector(IMAGES[count : 2 * count])) == RIGHT[count : 2 * count]
            kept.append(sorted(key[1][0][0] for key in detector._engine._graphs._graphs))
        assert kept[3:] == [[1, 2], [1, 2], [1, 2], [1, 3], [1, 3], [1, 3], [2, 3]]

    def test_lone_frames_among_still_ones_replay_a_short_graph(self, with_graphs, tmp_path):
        detector, sizes, run = with_graphs(), [], Graphs.run

        def noting(graphs, variant, work, inputs, when):
            outputs, replayed = run(graphs, variant, work, inputs, when)
            sizes.append((len(inputs[0]), replayed))
            return outputs, replayed

        clip = write_clip(tmp_path / "a.mp4", [IMAGES[x // 20] for x in range(60)])
        with mock.patch.object(Graphs, "run", noting):
            frames = list(detector.video(clip, skip_still=True, batch_size=8))
        assert boxes(x.detections for x in frames) == [RIGHT[x // 20] for x in range(60)]
        assert sizes == [(1, True), (8, True), (1, True), (1, True)]

    def test_a_video_is_recorded_before_its_first_frame_and_never_after(
        self, with_graphs, tmp_path
    ):
        detector = with_graphs()
        frames = detector.video(write_clip(tmp_path / "a.mp4", 8), batch_size=3)
        assert [(boxes([x.detections]), len(detector._engine._graphs)) for x in frames] == [
            ([right], 1) for right in RIGHT[:8]
        ]
        assert detector.graph_replays == 3  # The last batch, of two, as well.

    def test_a_job_whose_first_batch_is_short_gets_a_full_ones_graph(self, with_graphs):
        detector = with_graphs(net="letter_box=1")
        # As in a resumed job: one new picture, many files that are done, then more pictures.
        sources = [Pictures(IMAGES[:1]), *[Pictures([])] * 300, Pictures(IMAGES[1:6])]
        batches = run_pipeline(detector.predictor(DetectOptions(), 4), sources, 1)
        frames = [[x.detections for x in batch if isinstance(x, Frame)] for batch in batches]
        assert list(map(boxes, filter(None, frames))) == [RIGHT[:1], RIGHT[1:5], RIGHT[5:6]]
        assert (len(detector._engine._graphs), detector.graph_replays) == (1, 3)

    def test_a_job_of_one_batch_records_nothing(self, with_graphs, tmp_path):
        detector = with_graphs()
        assert len(list(detector.video(write_clip(tmp_path / "a.mp4", 2), batch_size=3))) == 2
        assert len(detector._engine._graphs) == 0

    def test_pictures_of_all_kinds_share_a_batch(self, with_graphs, tmp_path):
        detector = with_graphs()
        predictor = detector.predictor(DetectOptions())
        frames = [x.pixels() for x in read(write_clip(tmp_path / "a.mp4", 3))[0]]
        on_device = torch.from_numpy(IMAGES[4][..., ::-1].copy()).to(detector.device)
        pictures = [*frames, as_picture(IMAGES[3], "bgr"), Picture(on_device, "rgb")]
        with ThreadPoolExecutor(2) as pool:  # Each thread fills a block of its own.
            staged = list(pool.map(predictor.stage, pictures))
        floats = predictor.stage(Picture(on_device / 255, "rgb"))
        assert boxes(predictor.run(predictor.batch(staged[::-1]))) == RIGHT[:5][::-1]
        assert boxes(predictor.run(predictor.batch([*staged[2:4], floats]))) == RIGHT[2:5]

    def test_threads_take_turns(self, with_graphs):
        detector = with_graphs()
        with ThreadPoolExecutor(4) as pool:
            assert boxes(pool.map(detector, IMAGES[:10])) == RIGHT[:10]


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


def test_running_out_of_memory_shrinks_the_batch(detector, monkeypatch):
    sizes, forward, room = [], Graph._checked, 2

    def limited(network, program, batch):
        sizes.append(len(batch))
        if len(batch) > room:
            raise torch.OutOfMemoryError
        return forward(network, program, batch)

    monkeypatch.setattr(Graph, "_checked", limited)
    monkeypatch.setattr(lanes, "lane_count", lambda: 1)
    detector.batch_size, detector._engine._graphs = 8, None
    assert boxes(detector(IMAGES[:13])) == RIGHT[:13]
    assert sizes == [8, 4, 2, 2, 2, 2, 2, 2, 1]
    room = 0
    with pytest.raises(FastdetError, match="out of memory, even for one image"):
        detector(IMAGES[:2])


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


def test_a_cpu_without_vectors_or_onednn_takes_the_plain_path(tmp_path, monkeypatch):
    monkeypatch.setattr("fastdet.models.graph.cpu.INSTRUCTION_SET", None)
    monkeypatch.setattr("fastdet.models.graph.onednn.onednn_works", lambda _: False)
    monkeypatch.setattr("fastdet.models.graph.onednn.PackedConv", None)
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
