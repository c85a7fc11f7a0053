"""Images in host memory to detections in host memory."""

import re
from functools import lru_cache, partial

import pytest
import torch

import fastdet
from bench.checks import in_own_thread
from bench.inputs import DEVICE
from bench.models import frames, images_for, model_file
from bench.peers import pytorch, runtimes
from bench.peers.common import names

ON_GPU = DEVICE.type == "cuda"
if ON_GPU:
    MODELS, PEERS = ["yolov4-tiny", "yolov3", "ssd300"], names("recorded", DEVICE)
else:
    MODELS = ["yolo-fastest-1.1-xl", "yolov4-tiny", "yolov3"]
    PEERS = ["usual PyTorch", "OpenCV DNN"]

load = lru_cache(maxsize=1)(fastdet.load)


@lru_cache(maxsize=1)
def images_and_our_scores(name, path, count):
    images, detector = images_for(name, count), load(path, cuda_graphs=False)
    return images, [found.scores for found in in_own_thread(detector, images)]


def assert_best_scores_agree(ours, theirs, tolerance):
    """Each peer has its own NMS or precision, so only the best score of an image is comparable."""
    ours, theirs = ([float(max(x, default=0.25)) for x in each] for each in (ours, theirs))
    assert max(ours) > 0.25
    assert theirs == pytest.approx(ours, abs=tolerance)


@pytest.mark.parametrize("contender", ["fastdet", *PEERS])
@pytest.mark.parametrize("count", [1, 32])
@pytest.mark.parametrize("name", MODELS)
def test_detector(race, model_folder, name, count, contender):
    count = count if ON_GPU else min(count, 2 if name == "yolov3" else 8)
    path = model_file(name, model_folder)
    entry = "detector", f"{name}, {count} image{'s' * (count > 1)}", contender
    images, expected = images_and_our_scores(name, path, count)
    detector = load(path, cuda_graphs=False)
    if contender == "fastdet":
        detect = fastdet.load(path)
        scores = lambda found: found.scores  # noqa: E731
    elif contender == "OpenCV DNN":
        model = runtimes.opencv_model(path, detector.size) or race(*entry, None)
        detect = lambda images: [model.detect(x, 0.25, 0.45) for x in images]  # noqa: E731
        scores = lambda found: found[1]  # noqa: E731
    else:
        best = partial(pytorch.best, detector, count, contender)
        detect = pytorch.usual(detector.model, DEVICE) if "usual" in contender else best()
        scores = lambda found: found[:, 4]  # noqa: E731
    assert_best_scores_agree(expected, map(scores, detect(images)), 0.05)
    race(*entry, partial(detect, images), rounds=3 if name == "yolov3" and not ON_GPU else None)


@pytest.mark.skipif(not ON_GPU, reason="the CPU's share is in the network table")
@pytest.mark.parametrize("name", ["yolov3", "ssd300"])
def test_share_of_convolutions(note, model_folder, name):
    # A graph's kernels are not attributed to their ops.
    detector, images = load(model_file(name, model_folder), cuda_graphs=False), frames(32)
    detector(images)
    with torch.profiler.profile() as profile:
        detector(images)
    events = profile.key_averages()
    inside = sum(x.self_device_time_total for x in events if re.match("aten::.*conv", x.key))
    total = sum(x.self_device_time_total for x in events if x.device_type.name == "CUDA")
    assert 0 < inside < total
    note("GPU time in convolutions, in %", f"{name}, 32 images", "fastdet", 100 * inside / total)
