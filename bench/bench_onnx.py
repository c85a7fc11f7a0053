"""Video to JSON Lines with an ONNX model, beside that model alone and Ultralytics' `predict`."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

import fastdet
from bench.inputs import DEVICE, TRAINED, photos
from bench.scratch import made_once
from bench.videos import command, decode_only, encode, street_frames
from fastdet import ops
from fastdet.models.onnx.runtime import onnx_runtime
from tests.compat.real_ultralytics import offline_ultralytics, real_non_max_suppression, seeded_yolo

TABLE, FRAMES, SIZE = "ONNX video", 240, (640, 640)
SIZES = {"1080p": (1920, 1080), "360p": (640, 360)}
CONTENDERS = "fastdet", "model only", "decode only", "Ultralytics"


def seeded_export(path):
    frames = [torch.from_numpy(x.to_ndarray(format="rgb24")) for x in street_frames(4)]
    batch = ops.preprocess(frames, SIZE, letterbox=True, style=ops.InputStyle("centre", 114))
    with offline_ultralytics() as ultralytics:
        yolo = seeded_yolo(ultralytics, path.stem, batch)
        yolo.save(path.with_suffix(".pt"))  # The export goes beside it.
        exported = ultralytics.YOLO(path.with_suffix(".pt")).export(
            format="onnx", imgsz=SIZE, dynamic=DEVICE.type == "cuda", simplify=False, device="cpu"
        )
    Path(exported).replace(path)


def model_only(path, detector):
    """ONNX Runtime on input that is ready. It is timed in each way of using the cores."""
    runtime, cores = onnx_runtime(), torch.get_num_threads()
    if DEVICE.type == "cuda":
        batch = torch.rand(detector.batch_size, 3, *detector.size, device=DEVICE)
        run = detector.model.network.prepare(detector.device, batch.dtype, False).run
        return {"": lambda: [run(batch[: FRAMES - x]) for x in range(0, FRAMES, len(batch))]}
    pixels = torch.rand(1, 3, *detector.size).numpy()

    def with_threads(threads):
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads
        session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        inputs = {session.get_inputs()[0].name: pixels}

        def run():
            with ThreadPoolExecutor(cores // threads) as pool:
                list(pool.map(lambda _: session.run(None, inputs) and None, range(FRAMES)))

        return run

    return {"": with_threads(cores), ", an image on each core": with_threads(1)}


def predict_loop(yolo, video, out):
    options = {"conf": 0.25, "iou": 0.45, "imgsz": SIZE, "rect": False, "device": str(DEVICE)}
    with out.open("w") as file:
        for result in yolo.predict(video, stream=True, verbose=False, **options):
            rows = result.boxes.data.tolist()
            found = [{"box": x[:4], "score": x[4], "class_id": int(x[5])} for x in rows]
            file.write(json.dumps({"detections": found}) + "\n")


def best_scores(path):
    records = map(json.loads, path.read_text().splitlines())
    return [max((x["score"] for x in record["detections"]), default=0.25) for record in records]


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ["yolo11n", "yolox-nano"])
def test_onnx_video(race, model_folder, tmp_path, name, size, contender):
    photos(0)  # Skips the row where the reference data is absent.
    if (
        DEVICE.type == "cuda"
        and "CUDAExecutionProvider" not in onnx_runtime().get_available_providers()
    ):
        pytest.skip("needs onnxruntime-gpu")
    case, out = f"{name}, {FRAMES} frames at {size}", tmp_path / "out"
    if name == "yolox-nano":
        if contender == "Ultralytics":
            pytest.skip("Ultralytics does not run YOLOX")
        model = TRAINED.with_name("yolox-nano.onnx")
    elif real_non_max_suppression() is None:  # Ultralytics is not installed.
        return race.measured(f"{TABLE}, in frames a second", case, contender, None)
    else:
        model = made_once(model_folder, f"{name}.onnx", seeded_export)
    write = partial(encode, frames=street_frames(FRAMES), size=SIZES[size])
    video = made_once(model_folder, f"onnx-{size}.mp4", write)
    ours = partial(command, [video], out, "--model", model)
    if contender == "fastdet":
        calls = {"": ours}
    elif contender == "model only":
        calls = model_only(model, fastdet.load(model))
    elif contender == "decode only":
        calls = {"": partial(decode_only, [video])}
    else:
        ours()
        expected, theirs = best_scores(out / f"{video.name}.jsonl"), tmp_path / "theirs.jsonl"
        with offline_ultralytics() as ultralytics:  # Only here, since it changes thread counts.
            call = partial(predict_loop, ultralytics.YOLO(model, task="detect"), video, theirs)
            race(TABLE, case, contender, call, rounds=2, frames=FRAMES)
        assert best_scores(theirs) == pytest.approx(expected, abs=0.05)
        return
    for variant, call in calls.items():
        race(TABLE, case, contender + variant, call, rounds=2, frames=FRAMES)
