"""What each precision costs the trained models, on the reference data's COCO photos."""

from functools import lru_cache

import pytest
import torch

import fastdet
from bench.inputs import DEVICE, network_input, photos
from bench.models import model_file

MODELS = (
    "yolov8n",
    "yolo11n-320",
    "yolov5n",
    "yolox-nano",
    "yolo-fastest-1.1-xl",
    "yolo-fastest-1.1",
)
PRECISIONS = "fp32", *["int16"] * (DEVICE.type == "cpu"), "fp16", "bf16"
MOST_AP_LOST_BY_INT16 = 0.1


@lru_cache(maxsize=len(PRECISIONS))
def measured(path, precision):
    """The AP, and the best score of every row of every photo."""
    detector, files = fastdet.load(path, names="coco", precision=precision, rect=False), photos(80)
    rows = (detector.decode(network_input(detector, [x])) for x in files)
    scores = torch.cat([x[..., 4] * x[..., 5:].amax(2) for x in rows])
    if precision not in ("fp32", "int16"):  # On a CPU, a second pass in these takes too long.
        return None, scores
    return 100 * fastdet.evaluate(detector, files[0].parents[1]).metrics["ap"], scores


@pytest.mark.parametrize("contender", PRECISIONS)
@pytest.mark.parametrize("name", MODELS)
def test_precision(note, model_folder, name, contender):
    path = model_file(name, model_folder)
    (exact_ap, exact), (ap, scores) = measured(path, "fp32"), measured(path, contender)
    if ap is not None:
        note("AP, and its change in int16", name, contender, ap - exact_ap * (contender != "fp32"))
        assert ap >= exact_ap - MOST_AP_LOST_BY_INT16
    if contender != "fp32":
        note("worst error of a score", name, contender, (scores - exact).abs().max())
