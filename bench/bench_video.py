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
from bench.peers import opencv, runtimes
from bench.scratch import made_once
from bench.videos import command, decode_only, encode, street_frames
from fastdet.options import DetectOptions
from fastdet.store.records import read_records
from fastdet.streams.pipeline import default_workers
from tests.compat.real_ultralytics import offline_ultralytics
from tests.media.clips import read

ON_GPU, CORES = DEVICE.type == "cuda", torch.get_num_threads()
# On a GPU, the job must be long beside the command's loading and recording.
FILES, FRAMES = (32, 480) if ON_GPU else (2, 120)
SIZES = {"1080p": (1920, 1080), "360p": (640, 360)}
HALVES = ["decode only", "model only"]
DARKNET = ["fastdet", "detector.video", *HALVES, "OpenCV DNN on the CPU"]
ON_CPU = [
    "fastdet int16",
    "ONNX Runtime fp32",
    "OpenVINO fp32",
    "OpenVINO default",
    "OpenVINO int8",
]
LOWERED = ["fastdet", *ON_CPU * (not ON_GPU)]
ROWS = [(TRAINED.stem, size, CORES, x) for size in SIZES for x in DARKNET]
ROWS += [("yolov8n", "1080p", CORES, x) for x in (*LOWERED, *HALVES, "Ultralytics")]
ROWS += [
    ("yolov8n", "360p", n, x) for n in sorted({CORES if ON_GPU else 1, CORES}) for x in LOWERED
]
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
    for result in yolo.predict(path, stream=True, **options):
        yield [
            {"box": x[:4], "score": x[4], "class_id": int(x[5])} for x in result.boxes.data.tolist()
        ]


@pytest.mark.parametrize(("name", "size", "threads", "contender"), ROWS, indirect=["threads"])
def test_video(race, model_folder, tmp_path, name, size, threads, contender):
    paths, model = archive(model_folder, size), model_file(name, model_folder)
    detector, out, (runtime, _, precision) = (
        fastdet.load(model),
        tmp_path / "out",
        contender.rpartition(" "),
    )
    if detector.device.type != DEVICE.type:
        pytest.skip("needs onnxruntime-gpu")
    case = f"{name}, {size}, {threads} thread{'s' * (threads > 1)}"
    enter = partial(
        race,
        "video" if model == TRAINED else "ONNX video",
        case,
        runtimes.with_precision(contender),
    )
    whole = {"rounds": 2, "frames": FILES * FRAMES}
    first = read(paths[0], end=(detector.batch_size + 9) / 10)[0]

    def race_loop(loop):
        """A peer's loop over the first file. Each frame's best score must be ours."""

        def write():
            with (tmp_path / "theirs").open("w") as file:
                file.writelines(json.dumps({"detections": x}) + "\n" for x in loop(paths[0]))

        command(paths[:1], out, model=model)
        enter(write, rounds=1, frames=FRAMES)
        theirs = map(json.loads, (tmp_path / "theirs").read_text().splitlines())
        ours, theirs = (
            [max((x["score"] for x in record["detections"]), default=0.25) for record in records]
            for records in (read_records(out / f"{paths[0].name}.jsonl"), theirs)
        )
        assert theirs == pytest.approx(ours, abs=0.05)

    if contender.startswith("fastdet"):
        job = partial(command, paths, out, *["--precision", precision] * bool(runtime), model=model)
        job("--end", 1)
        enter(job, warm=True, **whole)
    elif contender == "detector.video":
        enter(lambda: deque(detector.video(paths, workers=default_workers()), maxlen=0), **whole)
    elif contender == "decode only":
        enter(partial(decode_only, paths), **whole)
    elif contender == "model only":  # With its NMS, on a batch that is already on the device.
        predictor = detector.predictor(DetectOptions())
        batch = predictor.batch([predictor.stage(x.pixels()) for x in first[: detector.batch_size]])
        enter(partial(predictor.run, batch), frames=detector.batch_size)
    elif contender in ON_CPU:  # The network alone, whose answers the networks' stage checks.
        batch = network_input(detector, [x.bgr() for x in first[:8]])
        if runtime == "OpenVINO":
            return enter(
                runtimes.openvino(precision, model, batch, batch[:2], model_folder), frames=8
            )
        enter(runtimes.onnx_runtime(model, batch), frames=8)
    elif contender == "Ultralytics":
        with offline_ultralytics() as ultralytics:
            if not ultralytics:
                enter(None, frames=FRAMES)
            race_loop(partial(predict_loop, ultralytics.YOLO(model, task="detect")))
    elif opencv.READS_DARKNET:
        race_loop(partial(opencv_loop, opencv.detection_model(model, detector.size)))
    else:
        enter(None, frames=FRAMES)
