"""Video files to JSON Lines, beside their two halves and the loops that people write instead."""

import json
import shutil
from collections import deque
from functools import partial

import cv2
import pytest
import torch

import fastdet
from bench.inputs import DEVICE, TRAINED, network_input
from bench.models import model_file
from bench.peers import runtimes
from bench.scratch import made_once
from bench.videos import command, decode_only, encode, street_frames
from fastdet.options import DetectOptions
from fastdet.streams.pipeline import default_workers
from tests.compat.real_ultralytics import offline_ultralytics
from tests.media.clips import read

ON_GPU, CORES = DEVICE.type == "cuda", torch.get_num_threads()
# On a GPU, the job must be long beside the command's loading and recording.
FILES, FRAMES = (32, 480) if ON_GPU else (2, 120)
SIZES = {"1080p": (1920, 1080), "360p": (640, 360)}
HALVES = ["decode only", "model only"]
DARKNET = ["fastdet", "detector.video", *HALVES, "OpenCV DNN on the CPU"]
LOWERED = ["fastdet", *["fastdet int16", *runtimes.ON_ONNX] * (not ON_GPU)]
ROWS = [(TRAINED.stem, size, CORES, x) for size in SIZES for x in DARKNET]
ROWS += [("yolov8n", "1080p", CORES, x) for x in (*LOWERED, *HALVES, "Ultralytics")]
ROWS += [("yolov8n", "360p", n, x) for n in sorted({1, CORES}) for x in LOWERED]
ROWS += [("yolov8n-int8", "360p", CORES, x) for x in ("fastdet", "model only")]


def archive(folder, size):
    """Copies of a street scene, encoded again at one size."""

    def write(first):
        encode(first, street_frames(FRAMES), SIZES[size])
        for number in range(1, FILES):
            shutil.copy(first, first.with_stem(f"copy-{number}"))

    return sorted(made_once(folder, f"{size}.mp4", write).parent.iterdir())


def opencv_loop(model, path):
    capture = cv2.VideoCapture(str(path))
    while (frame := capture.read()[1]) is not None:
        found = zip(*model.detect(frame, 0.25, 0.45), strict=True)
        yield [{"box": b.tolist(), "score": float(s), "class_id": int(c)} for c, s, b in found]


def predict_loop(yolo, path):
    options = {"conf": 0.25, "iou": 0.45, "rect": False, "device": str(DEVICE), "verbose": False}
    for rows in (x.boxes.data.tolist() for x in yolo.predict(path, stream=True, **options)):
        yield [{"box": x[:4], "score": x[4], "class_id": int(x[5])} for x in rows]


def best_score(record):
    return max((x["score"] for x in record["detections"]), default=0.25)


def race_loop(enter, loop, model, path, folder):
    """A peer's loop over a file, or None if it is absent. Each frame's best score must be ours."""

    def write():
        with (folder / "theirs").open("w") as file:
            file.writelines(json.dumps({"detections": x}) + "\n" for x in loop(path))

    enter(loop and write, rounds=1, frames=FRAMES)
    command([path], folder / "out", model=model)
    files = folder / f"out/{path.name}.jsonl", folder / "theirs"
    records = (map(json.loads, x.read_text().splitlines()) for x in files)
    ours, theirs = (list(map(best_score, each)) for each in records)
    assert theirs == pytest.approx(ours, abs=0.05)


@pytest.mark.parametrize(("name", "size", "threads", "contender"), ROWS, indirect=["threads"])
def test_video(race, model_folder, tmp_path, name, size, threads, contender):
    paths, model = archive(model_folder, size), model_file(name, model_folder)
    if (detector := fastdet.load(model)).device.type != DEVICE.type:
        pytest.skip("needs onnxruntime-gpu")
    case = f"{name}, {size}, {threads} thread{'s' * (threads > 1)}"
    table, whole = "video" if model == TRAINED else "ONNX video", {"frames": FILES * FRAMES}
    enter = partial(race, table, case, runtimes.with_precision(contender))
    first = read(paths[0], end=(detector.batch_size + 9) / 10)[0]
    if contender.startswith("fastdet"):
        precision = ["--precision", "int16"] * ("int16" in contender)
        job = partial(command, paths, tmp_path / "out", *precision, model=model)
        job("--end", 1)
        enter(job, rounds=2, warm=True, **whole)
    elif contender == "detector.video":
        enter(lambda: deque(detector.video(paths, workers=default_workers()), 0), rounds=2, **whole)
    elif contender == "decode only":
        enter(partial(decode_only, paths), rounds=2, **whole)
    elif contender == "model only":  # With its NMS, on a batch that is already on the device.
        predictor = detector.predictor(DetectOptions())
        batch = predictor.batch([predictor.stage(x.pixels()) for x in first[: detector.batch_size]])
        enter(partial(predictor.run, batch), frames=detector.batch_size)
    elif (
        contender in runtimes.ON_ONNX
    ):  # The network alone. The networks' stage checks its answers.
        batch = network_input(detector, [x.bgr() for x in first[:8]])
        enter(runtimes.on_onnx(contender, model, batch, batch[:2], model_folder), frames=8)
    elif contender == "Ultralytics":
        with offline_ultralytics() as ultralytics:
            loop = ultralytics and partial(predict_loop, ultralytics.YOLO(model, task="detect"))
            race_loop(enter, loop, model, paths[0], tmp_path)
    else:
        theirs = runtimes.opencv_model(model, detector.size)
        race_loop(enter, theirs and partial(opencv_loop, theirs), model, paths[0], tmp_path)
