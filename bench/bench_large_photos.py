"""Photos far larger than the network's input: tiles, and JPEG files decoded at a reduced size."""

from collections import defaultdict
from functools import partial
from statistics import mean

import cv2
import numpy as np
import pytest

import fastdet
from bench.inputs import TRAINED, need_reference_data
from bench.large_photos import write_enlarged, write_mosaics
from bench.peers.sliced import sahi_detect
from bench.scratch import made_once
from fastdet.evaluation.dataset import EvaluatedImage
from fastdet.evaluation.voc_metric import voc_scores
from fastdet.inference.tiles import tiles_of

TILE = 640
PLACEMENTS = range(100, 108)  # The rules that join tiles were chosen on seeds 0 to 31.


@pytest.fixture(scope="module")
def detector():
    need_reference_data()
    return fastdet.load(TRAINED)


@pytest.fixture
def mosaics(model_folder):
    return made_once(model_folder, "mosaics.json", partial(write_mosaics, seed=PLACEMENTS[0]))


def test_accuracy_of_tiles(note, detector, model_folder):
    """With 80 photos, a placement moves the score by a point or two, so several are averaged."""
    sahi, scores = sahi_detect(detector, TILE, detector.model.evaluation.conf), defaultdict(list)
    for seed in PLACEMENTS:
        data = made_once(model_folder, f"mosaics-{seed}.json", partial(write_mosaics, seed=seed))
        score = partial(fastdet.evaluate, detector, data, images=data.parent, metric="voc")
        whole = score()
        scores["fastdet"].append(100 * score(tile=TILE).metrics["ap50"])
        scores["no tiles"].append(100 * whole.metrics["ap50"])
        # The dataset lists COCO's classes in the model's order.
        found = sahi and [
            EvaluatedImage(image.truths, *map(np.array, sahi(data.with_name(f"{number}.jpg"))))
            for number, image in enumerate(whole._evaluated)
        ]
        scores["SAHI"].append(found and 100 * voc_scores(found, False, False).figures["ap50"])
    for name, combine in ("mean", mean), ("lowest", min), ("highest", max):
        case = f"16 MP mosaics, {name} of {len(PLACEMENTS)} placements"
        for contender, values in scores.items():
            note("tiles, in mAP50", case, contender, values[0] and combine(values))


@pytest.mark.parametrize("contender", ["fastdet", "SAHI"])
def test_speed_of_tiles(race, detector, mosaics, contender):
    detect = partial(detector, tile=TILE)
    if contender == "SAHI" and not (detect := sahi_detect(detector, TILE, 0.25)):
        pytest.skip("SAHI is not installed")
    call = partial(detect, mosaics.with_name("0.jpg"))
    race("tiles", "a 16 MP JPEG file", contender, call, rounds=5)


@pytest.mark.parametrize("contender", ["fastdet", "the same tiles as a list"])
def test_cost_of_cutting_and_joining(race, detector, mosaics, contender):
    pixels = cv2.imread(mosaics.with_name("1.jpg"))
    tiles = [pixels[y1:y2, x1:x2].copy() for x1, y1, x2, y2 in tiles_of(pixels.shape[:2], TILE)]
    whole = partial(detector, pixels, tile=TILE)
    call = whole if contender == "fastdet" else partial(detector, tiles)
    race("tiles", "a 16 MP array", contender, call, rounds=7)


@pytest.mark.parametrize("contender", ["fastdet", "decoding in full"])
def test_reduced_jpeg(race, note, detector, model_folder, contender):
    data, reduces = made_once(model_folder, "enlarged.json", write_enlarged), contender == "fastdet"
    result = fastdet.evaluate(detector, data, images=data.parent, reduce_jpeg=reduces)
    for name, key in ("AP", "ap"), ("AP50", "ap50"):
        case = f"{name} of the COCO photos, enlarged eight times"
        note("reduced JPEG, in points", case, contender, 100 * result.metrics[key])
    call = partial(detector, sorted(data.parent.glob("*.jpg"))[:16], reduce_jpeg=reduces)
    race("reduced JPEG", "16 files of about 18 MP", contender, call, rounds=5)
