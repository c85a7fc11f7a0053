"""Photos far larger than the network's input: tiles, and JPEG files decoded at a reduced size."""

import json
from collections import defaultdict
from functools import partial
from statistics import mean

import cv2
import numpy as np
import pytest

import fastdet
from bench.inputs import TRAINED, need_reference_data, photos
from bench.peers.sliced import sahi_detect
from bench.scratch import made_once
from fastdet.evaluation.dataset import EvaluatedImage
from fastdet.evaluation.voc_metric import voc_scores
from fastdet.inference.tiles import tiles_of

TILE = 640
PLACEMENTS = range(100, 108)  # The rules that join tiles were chosen on seeds 0 to 31.
HEIGHT, WIDTH = 3464, 4618
_CELL, _ROWS, _COLUMNS = 860, 4, 5


def _coco():
    folder = photos(1)[0].parent
    return folder, json.loads((folder.parent / "annotations/instances_val2017.json").read_text())


def write_enlarged(path, times=8):
    """The photos at `times` their size, with a sensor's noise, beside their annotations."""
    (folder, source), rng = _coco(), np.random.default_rng(0)
    grain = rng.normal(0, 4, (640 * times, 640 * times, 1)).round().astype(np.int16)
    for photo in source["images"]:
        height, width = photo["height"] * times, photo["width"] * times
        photo.update(height=height, width=width)
        pixels = cv2.imread(folder / photo["file_name"])
        pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_CUBIC)
        noisy = (pixels + grain[:height, :width]).clip(0, 255).astype(np.uint8)
        cv2.imwrite(path.with_name(photo["file_name"]), noisy, [cv2.IMWRITE_JPEG_QUALITY, 90])
    for label in source["annotations"]:
        label["bbox"], label["area"] = [x * times for x in label["bbox"]], label["area"] * times**2
    path.write_text(json.dumps(source))


def write_mosaics(path, seed):
    """The photos at uneven offsets in pictures of 16 megapixels, beside their annotations."""
    (folder, source), rng = _coco(), np.random.default_rng(seed)
    images, annotations, per_mosaic = [], [], _ROWS * _COLUMNS
    for number, first in enumerate(range(0, len(source["images"]), per_mosaic)):
        canvas = np.full((HEIGHT, WIDTH, 3), 114, np.uint8)
        for cell, photo in enumerate(source["images"][first : first + per_mosaic]):
            pixels = cv2.imread(folder / photo["file_name"])
            height, width = pixels.shape[:2]
            top = cell // _COLUMNS * _CELL + int(rng.integers(_CELL - height))
            left = cell % _COLUMNS * _CELL + int(rng.integers(_CELL - width))
            canvas[top : top + height, left : left + width] = pixels
            for label in (x for x in source["annotations"] if x["image_id"] == photo["id"]):
                x, y, *size = label["bbox"]
                annotations.append(label | {"image_id": number, "bbox": [x + left, y + top, *size]})
        name = f"{number}.jpg"
        images.append({"id": number, "file_name": name, "height": HEIGHT, "width": WIDTH})
        cv2.imwrite(path.with_name(name), canvas, [cv2.IMWRITE_JPEG_QUALITY, 95])
    path.write_text(json.dumps(source | {"images": images, "annotations": annotations}))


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
