"""CUDA graphs: when they are recorded, and that their replays are right."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from fastdet.inference.engine import graphs
from fastdet.inference.engine.graphs import Graphs
from fastdet.media.images import Picture, as_picture
from fastdet.options import DetectOptions
from fastdet.streams.events import Frame, FrameSource
from fastdet.streams.pipeline import run_pipeline
from tests.gpu.squares import IMAGES, RIGHT, boxes
from tests.media.clips import read, write_clip
from tests.models.builders import squares

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::UserWarning")]


class Pictures(FrameSource):
    def __init__(self, images):
        self._images = images

    def read(self):
        for index, image in enumerate(self._images):
            yield Frame(self, index, None, as_picture(image, "bgr"))


def test_one_graph_serves_new_images_sizes_and_thresholds(load):
    detector = load(net="letter_box=1", box_bias=(0, 0, 1.1, 0))
    pair = squares(red=[(32, 16), (48, 16)])
    with torch.inference_mode():
        earlier = [detector(pair), detector(pair), detector(pair)]
    assert len(detector(pair, iou=0.6)) == 2
    assert len(detector(pair, conf=0.99)) == 0
    assert boxes([detector(squares(64, 192, red=[(64, 32)], side=32))]) == [[[32, 32, 128, 64]]]
    assert boxes(earlier) == [[[16, 16, 64, 32]]] * 3
    assert len(detector._engine._graphs) == 1


def test_classes_may_change(load):
    detector, image = load(), squares(red=[(0, 0)], blue=[(32, 32)])
    wanted = ["red", "red", "blue", "red"]
    assert [detector(image, classes=name).labels for name in wanted] == [[x] for x in wanted]


def test_a_full_buffer_is_redone(load, monkeypatch):
    monkeypatch.setattr("fastdet.ops.unpadded.FIRST_SLOTS", 2)
    detector, red = load(), squares(red=[(0, 0)], side=96)
    assert [len(detector(image)) for image in (IMAGES[0], IMAGES[0], red)] == [1, 1, 24]


def test_overflow_in_a_replay_is_redone_in_fp32(load):
    detector = load("fp16", gain=1500)
    images = [squares(), squares(), squares(), IMAGES[0].copy()]
    images[3][48:, 80:, 1] = 255  # Green gives an objectness of -84,000.
    assert boxes(map(detector, images)) == [[], [], [], RIGHT[0]]
    assert detector.precision == "fp16"


def test_the_cache_is_bounded(load, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    monkeypatch.setattr(graphs, "STALE_AFTER", 2)
    detector, kept = load(), []
    for count in (1, 1, 2, 2, 1, 3, 3, 3, 2, 2):
        assert boxes(detector(IMAGES[count : 2 * count])) == RIGHT[count : 2 * count]
        kept.append(sorted(key[1][0][0] for key in detector._engine._graphs._graphs))
    assert kept[3:] == [[1, 2], [1, 2], [1, 2], [1, 3], [1, 3], [1, 3], [2, 3]]


def test_a_video_gets_its_graph_although_the_cache_is_full(load, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 1)
    detector = load()
    assert boxes(map(detector, IMAGES[:2])) == RIGHT[:2]
    frames = detector.video(write_clip(tmp_path / "a.mp4", 4), batch_size=2)
    assert boxes(x.detections for x in frames) == RIGHT[:4]
    assert (len(detector._engine._graphs), detector.graph_replays) == (1, 1 + 2)


def test_lone_frames_among_still_ones_replay_a_short_graph(load, tmp_path):
    detector, sizes, run = load(), [], Graphs.run

    def noting(graphs, variant, work, inputs, when):
        outputs, replayed = run(graphs, variant, work, inputs, when)
        sizes.append((len(inputs[0]), replayed))
        return outputs, replayed

    clip = write_clip(tmp_path / "a.mp4", [IMAGES[x // 20] for x in range(60)])
    with mock.patch.object(Graphs, "run", noting):
        frames = list(detector.video(clip, skip_still=True, batch_size=8))
    assert boxes(x.detections for x in frames) == [RIGHT[x // 20] for x in range(60)]
    assert sizes == [(1, True), (8, True), (1, True), (1, True)]


def test_a_video_is_recorded_before_its_first_frame_and_never_after(load, tmp_path):
    detector = load()
    frames = detector.video(write_clip(tmp_path / "a.mp4", 8), batch_size=3)
    assert [(boxes([x.detections]), len(detector._engine._graphs)) for x in frames] == [
        ([right], 1) for right in RIGHT[:8]
    ]
    assert detector.graph_replays == 3  # The last batch, of two, as well.


def test_a_job_whose_first_batch_is_short_gets_a_full_ones_graph(load):
    detector = load(net="letter_box=1")
    # As in a resumed job: one new picture, many files that are done, then more pictures.
    sources = [Pictures(IMAGES[:1]), *[Pictures([])] * 300, Pictures(IMAGES[1:6])]
    batches = run_pipeline(detector.predictor(DetectOptions(), 4), sources, 1)
    frames = [[x.detections for x in batch if isinstance(x, Frame)] for batch in batches]
    assert list(map(boxes, filter(None, frames))) == [RIGHT[:1], RIGHT[1:5], RIGHT[5:6]]
    assert (len(detector._engine._graphs), detector.graph_replays) == (1, 3)


def test_a_job_of_one_batch_records_nothing(load, tmp_path):
    detector = load()
    assert len(list(detector.video(write_clip(tmp_path / "a.mp4", 2), batch_size=3))) == 2
    assert len(detector._engine._graphs) == 0


def test_pictures_of_all_kinds_share_a_batch(load, tmp_path):
    detector = load()
    predictor = detector.predictor(DetectOptions())
    frames = [x.pixels() for x in read(write_clip(tmp_path / "a.mp4", 3))[0]]
    on_device = torch.from_numpy(IMAGES[4][..., ::-1].copy()).to(detector.device)
    pictures = [*frames, as_picture(IMAGES[3], "bgr"), Picture(on_device, "rgb")]
    with ThreadPoolExecutor(2) as pool:  # Each thread fills a block of its own.
        staged = list(pool.map(predictor.stage, pictures))
    floats = predictor.stage(Picture(on_device / 255, "rgb"))
    assert boxes(predictor.run(predictor.batch(staged[::-1]))) == RIGHT[:5][::-1]
    assert boxes(predictor.run(predictor.batch([*staged[2:4], floats]))) == RIGHT[2:5]


def test_threads_take_turns(load):
    detector = load()
    with ThreadPoolExecutor(4) as pool:
        assert boxes(pool.map(detector, IMAGES[:10])) == RIGHT[:10]


@pytest.mark.parametrize(("backlog", "sizes"), [(9, [4, 4, 4]), (4, [4]), (25, [32])])
def test_a_feeds_backlog_is_not_padded_to_a_full_batch(load, backlog, sizes):
    predictor, images = load().predictor(DetectOptions()), IMAGES * 2
    predictor.short_size = 4
    staged = [predictor.stage(as_picture(x, "bgr")) for x in images[:backlog]]
    predictor.run(predictor.batch(staged[:1]), "now", pads=True)
    with mock.patch.object(Graphs, "run", autospec=True, side_effect=Graphs.run) as run:
        found = predictor.run(predictor.batch(staged), "never", pads=True)
    assert boxes(found) == (RIGHT * 2)[:backlog]
    assert [len(call.args[3][0]) for call in run.call_args_list] == sizes


def test_fp16_that_keeps_overflowing_stays_in_fp32_with_a_graph(load):
    detector, image = load("fp16", gain=1500), IMAGES[0].copy()
    image[48:, 80:, 1] = 255
    with pytest.warns(UserWarning, match="fp32 from now on") as warnings:
        assert boxes(map(detector, [image] * 5)) == RIGHT[:1] * 5
    before = detector.graph_replays
    assert boxes([detector(image)]) == RIGHT[:1]
    assert (len(warnings), detector.precision, detector.graph_replays - before) == (1, "fp32", 1)
