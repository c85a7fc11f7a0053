"""Running the bundled model on a GPU by each route, and comparing with the CPU.

`inference/verdicts.py` runs this as a child process, since an illegal access spoils a process's
CUDA context for good. The routes go from the plainest to the fastest, and each builds on the one
before, so the first failure ends the trial.

    python -m fastdet.doctor.trial cuda:0 findings.jsonl
"""

import json
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

from fastdet.demo import scenes
from fastdet.detections import Detections
from fastdet.detector import Detector
from fastdet.doctor.kernels import kernel_checks
from fastdet.inference.engine.devices import (
    choose_precision,
    is_lack_of_memory,
    one_line,
    try_arithmetic,
)
from fastdet.inference.preprocess import Pixels
from fastdet.inference.verdicts import ROUTES, Route
from fastdet.loading import load
from fastdet.media.images import Picture
from fastdet.media.planes import YuvLayout, YuvPlanes
from fastdet.ops.backends import kernels_for
from fastdet.options import DEFAULT_IOU, Backend, DetectOptions
from fastdet_kernels.yuv import Orientation

_INPUT_SIZE, _PICTURE_SIZE = (128, 192), (150, 240)
# By picture number. A shape is recorded when it comes again, so the last batch is a bare replay.
_BATCHES = [0], [0, 1, 2], [1, 2, 0], [2, 0, 1]
# Each marker scores far above this, and nothing else comes near it.
_CONF = 0.5
_MOST_PIXELS_OFF, _MOST_SCORE_OFF = 1.5, 0.03


def trial_pictures() -> list[Pixels]:
    """Three pictures of two markers each: RGB, YUV and BGR."""
    rng, (height, width), images = np.random.default_rng(0), _PICTURE_SIZE, []
    for _ in range(3):
        images.append(image := scenes.background(rng, height, width, clutter=10))
        for kind, x in zip(rng.permutation([scenes.QR, scenes.ARUCO]), (60, 180), strict=True):
            side = int(rng.integers(64, 84))
            sheet = scenes.printed(rng, scenes.marker(rng, int(kind)), side)
            centre = np.array([x, height / 2]) + rng.uniform(-9, 9, 2)
            scenes.paste(image, sheet, scenes.pose(centre, side, 0.1, np.zeros(2)))
    lengths = height * width, height * width // 4, height * width // 4
    yuv = cv2.cvtColor(images[1], cv2.COLOR_BGR2YUV_I420).ravel()
    layout = YuvLayout(height, width, lengths, "bt601", False, Orientation())
    planes = YuvPlanes(np.split(yuv, np.cumsum(lengths[:2])), layout)
    return [Picture(images[0], "rgb"), planes, Picture(images[2], "bgr")]


def _detect(
    detector: Detector, note: Callable[..., None], iou: float = DEFAULT_IOU
) -> Iterator[Detections]:
    predictor, pictures = detector.predictor(DetectOptions(_CONF, iou)), trial_pictures()
    for batch in _BATCHES:
        note(log="")  # A sign of life. With cold caches, all that compiles could pass for a hang.
        yield from predictor.predict(batch, pictures.__getitem__)


def _check_same(found: Detections, expected: Detections, before_nms: Detections) -> None:
    """Rounding may decide a tie in NMS, so any of the CPU's boxes for an object will do."""
    if sorted(found.labels) != sorted(expected.labels):
        raise RuntimeError(f"it finds {len(found)} objects, unlike the CPU's {len(expected)}")
    is_close = (
        (found.class_ids[:, None] == before_nms.class_ids)
        & (abs(found.boxes[:, None] - before_nms.boxes).max(2) <= _MOST_PIXELS_OFF)
        & (abs(found.scores[:, None] - before_nms.scores) <= _MOST_SCORE_OFF)
    )
    if not is_close.any(1).all():
        raise RuntimeError("its boxes or scores differ from the CPU's")


def run_trial(device: torch.device, note: Callable[..., None]) -> None:
    """Try each route, and `note` the fields of `Verdict` as they become known."""
    try_arithmetic(device)
    on_cpu = load("markers", device="cpu", size=_INPUT_SIZE)
    precision = choose_precision("auto", device.type)
    expected, before_nms = [*_detect(on_cpu, note)], [*_detect(on_cpu, note, iou=1)]
    for route in ROUTES:
        backend: Backend = "torch" if route is Route.PYTORCH else "triton"
        kernels_for(backend, device)
        detector = Detector(on_cpu.model, device, precision, backend, route is Route.GRAPHS)
        for results in zip(_detect(detector, note), expected, before_nms, strict=True):
            _check_same(*results)
        if route is Route.TRITON:  # The bundled model does not reach every kernel.
            for name, line, passed in kernel_checks(device, triton=True):
                note(log=f"    {name:19}{line}\n")
                if not passed:
                    raise RuntimeError(f"{name}: {line}")
        if route is Route.GRAPHS and not detector.graph_replays:
            raise torch.OutOfMemoryError("no memory was left to record a graph")
        note(route=route, log=f"  {route.title}: the CPU's detections\n")


def _append(path: Path, **fields: object) -> None:
    with path.open("a", encoding="ascii") as file:
        file.write(json.dumps(fields) + "\n")


def main(device: str, findings: str) -> None:
    note = partial(_append, Path(findings))
    warnings.filterwarnings("error", "A CUDA graph failed")
    try:
        run_trial(torch.device(device), note)
    except Exception as error:
        is_busy = is_lack_of_memory(error, 1) or "busy or unavailable" in str(error)
        note(problem=one_line(error), lasts=not is_busy, log=traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])
