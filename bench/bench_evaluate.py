"""A whole evaluation, beside the same detector in the loop that people write for pycocotools."""

import json
from functools import partial

import pytest

import fastdet
from bench.inputs import TRAINED, photos


def pycocotools_loop(detector, data, folder):
    coco = pytest.importorskip("pycocotools.coco")
    cocoeval = pytest.importorskip("pycocotools.cocoeval")
    truth, results = coco.COCO(data), []
    category_ids = sorted(truth.cats)
    for image_id, image in truth.imgs.items():
        found = detector(folder / image["file_name"], conf=0.005, max_det=100)
        found.boxes[:, 2:] -= found.boxes[:, :2]
        rows = zip(found.boxes.tolist(), found.scores, found.class_ids, strict=True)
        results += [
            {"image_id": image_id, "category_id": category_ids[i], "bbox": box, "score": score}
            for box, score, i in rows
        ]
    run = cocoeval.COCOeval(truth, truth.loadRes(results), "bbox")
    run.evaluate()
    run.accumulate()
    run.summarize()
    return run.stats[0]


@pytest.mark.parametrize("contender", ["fastdet", "a loop and pycocotools"])
def test_evaluate(race, contender):
    folder = photos(1)[0].parent
    data, detector = folder.parent / "annotations/instances_val2017.json", fastdet.load(TRAINED)
    call = ours = partial(fastdet.evaluate, detector, data)
    if contender != "fastdet":
        call = partial(pycocotools_loop, detector, data, folder)
        assert call() == pytest.approx(ours().metrics["ap"], abs=1e-3)
    count = len(json.loads(data.read_text())["images"])
    race("evaluate", f"{TRAINED.stem}, {count} COCO images", contender, call, rounds=3)
