"""On a CPU: fastdet's whole call, from image to detections, against its peers' networks alone."""

from functools import lru_cache, partial
from itertools import cycle

import cv2
import pytest
import torch

import fastdet
from bench.inputs import DEVICE, network_input
from bench.models import ONNX_MODELS, frames, images_for, model_file
from bench.peers import runtimes
from bench.scratch import made_once
from tests.compat.real_ultralytics import offline_ultralytics

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="these runtimes race on a CPU")

# The model, its input's (height, width) if not its own, and the length of a list if one is timed.
CASES = {name: (name, None, 8 * (name in ("yolov8n", "yolov8s"))) for name in ONNX_MODELS}
CASES |= {name: (name, None, 2) for name in ("yolov3", "yolov4", "ssd300")}
CASES |= {name: (name, None, 8) for name in ("yolov3-tiny", "yolov4-tiny", "yolo-fastest-1.1-xl")}
CASES |= {
    "untuned yolov4-tiny at 352x640": ("yolov4-tiny", (352, 640), 0),
    "untuned yolov7-tiny": ("yolov7-tiny", None, 0),
    "untuned yolo-fastest-1.1 at 256x448": ("yolo-fastest-1.1", (256, 448), 0),
}
CONTENDERS = "fastdet fp32", "fastdet int16", *runtimes.ON_ONNX, "ncnn fp32"
SLOW = "yolov3", "yolov4", "ssd300"
RMS_ERROR_OF_HEADS = {"fp32": 0.001, "int16": 0.03, "default": 0.3, "int8": 1}
ERROR_OF_BEST_SCORE = {"fp32": 0.002, "default": 0.1, "int8": 0.25}
THREADS = sorted({1, torch.get_num_threads()})
ROWS = [
    (case, threads, count, contender)
    for case, (name, _, length) in CASES.items()
    for threads in THREADS
    for count in (1, length if threads > 1 or name == "yolov8n" else 0)
    for contender in CONTENDERS
    if count and not (name in ONNX_MODELS and "ncnn" in contender)
]


@lru_cache(maxsize=2)
def loaded(path, size, precision):
    return fastdet.load(path, size=size, precision=precision, rect=False)


@lru_cache(maxsize=1)
def prepared(case, folder):
    """The model's file, eight images, the network's input for them, and the first one's heads."""
    name, size, _ = CASES[case]
    path, images = model_file(name, folder), images_for(name, 8)
    batch = network_input(detector := loaded(path, size, "fp32"), images)
    return path, images, batch, detector.model.network(batch[:1])


def best_score(table):
    """In the output of an ONNX file: YOLOv8's, an end-to-end one, or one with objectness."""
    if table.shape[1] < table.shape[2]:
        return table[0, 4:].max()
    return (table[0, :, 4] * (table[0, :, 5:].amax(1) if table.shape[2] > 6 else 1)).max()


@pytest.mark.parametrize(("case", "threads", "count", "contender"), ROWS, indirect=["threads"])
def test_network(race, model_folder, case, threads, count, contender):
    path, images, batch, expected = prepared(case, model_folder)
    (name, size, _), (runtime, _, precision) = CASES[case], contender.rpartition(" ")
    model, call = loaded(path, size, "fp32").model, None
    if runtime == "fastdet":
        # The work on a model's boxes depends on the picture, so single ones take turns.
        detector, turns = loaded(path, size, precision), cycle(images)
        call = partial(detector, images[:count]) if count > 1 else lambda: detector(next(turns))
    elif runtime == "ncnn":
        call = runtimes.ncnn(model.network, batch[:count], model_folder / f"{case}.param")
    else:
        if name not in ONNX_MODELS:
            path = made_once(model_folder, f"{case}.onnx", partial(runtimes.export, model.network))
        call = runtimes.on_onnx(contender, path, batch[:count], batch[:2], model_folder)
    if call and name in ONNX_MODELS and runtime != "fastdet":
        rows = model.decoder.decode(expected, model.input.size, "auto")
        error = best_score(torch.as_tensor(call()[0])) - (rows[..., 4:5] * rows[..., 5:]).max()
        assert abs(error) < ERROR_OF_BEST_SCORE[precision]
    elif call:
        heads = detector.on_heads(batch[:1], list) if runtime == "fastdet" else call()
        for head, right in zip(map(torch.as_tensor, heads), expected, strict=True):
            assert (head - right).square().mean().sqrt() < RMS_ERROR_OF_HEADS[precision]
    kind = f"{threads} thread{'s' * (threads > 1)}, {'lists' if count > 1 else 'one image'}"
    slow = {"rounds": 3, "warm": runtime != "fastdet"} if case in SLOW else {}
    race(f"network, {kind}", case, runtimes.with_precision(contender), call, frames=count, **slow)


@pytest.mark.parametrize("contender", ["fastdet fp32", "fastdet int16", "Ultralytics fp32"])
@pytest.mark.parametrize("name", ["yolov8n", "yolo11n"])
def test_a_1080p_picture(race, model_folder, name, contender):
    """Both pad it to 384x640, and use every core. Ultralytics runs the file in ONNX Runtime."""
    path = model_file(f"{name}-dynamic", model_folder)
    picture = cv2.resize(*frames(1), (1920, 1080))
    entry, (program, precision) = ("a 1080p picture", name, contender), contender.split()
    detector = fastdet.load(path, precision=precision)
    if program == "fastdet":
        return race(*entry, partial(detector, picture))
    expected = detector(picture).scores.max()
    with offline_ultralytics() as ultralytics:
        predict = ultralytics.YOLO(path, task="detect").predict
        call = partial(predict, picture, conf=0.25, iou=0.45, device="cpu", verbose=False)
        assert call()[0].boxes.conf.max().item() == pytest.approx(expected, abs=0.02)
        race(*entry, call)
