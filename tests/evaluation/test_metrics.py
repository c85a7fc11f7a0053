"""The metrics against lufficc's recorded answer, a plain loop, and pycocotools."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastdet
from fastdet import catalogue
from fastdet.evaluation.dataset import EvaluatedImage, Truth
from fastdet.evaluation.opening import open_dataset
from fastdet.evaluation.voc_metric import voc_scores


def test_voc_equals_lufficcs_answer(shared):
    recorded = json.loads((shared / "oracle/voc-metric.json").read_text())
    dataset = open_dataset(shared / "data/VOCdevkit", None, None)
    names = (catalogue.FOLDER / "voc.names").read_text().split()
    indices = np.array([dataset.names.index(x) if x in dataset.names else -1 for x in names])
    outcomes = []
    for sample in dataset.samples:
        rows = np.array(recorded["detections"][sample.image_id]).reshape(-1, 6)
        outcomes.append(
            EvaluatedImage(sample.truths, rows[:, :4], rows[:, 4], indices[rows[:, 5].astype(int)])
        )
    figures = voc_scores(outcomes, eleven_points=True, inclusive_corners=True).figures
    for key in ("map_11_point", "map_all_points"):
        assert figures[key] == pytest.approx(recorded[key], abs=1e-6)


def plain_voc(outcomes, index, added):
    def iou(a, b):
        shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + added, 0))
        areas = sum((x[2] - x[0] + added) * (x[3] - x[1] + added) for x in (a, b))
        return shared / (areas - shared)

    truths = [[x for x in each.truths if x.class_index == index] for each in outcomes]
    objects, taken, hits = sum(not x.ignored for each in truths for x in each), set(), []
    found = [(i, *row) for i, each in enumerate(outcomes) for row in zip(*each[1:4], strict=True)]
    for image, box, _, _ in sorted((x for x in found if x[3] == index), key=lambda x: -x[2]):
        overlaps = [iou(box, x.corners) for x in truths[image]]
        best = int(np.argmax(overlaps)) if max(overlaps, default=0) >= 0.5 else None
        if best is None or not truths[image][best].ignored:
            hits.append(best is not None and (image, best) not in taken)
            taken.add((image, best))
    points = [(sum(hits[:n]) / objects, sum(hits[:n]) / n) for n in range(1, len(hits) + 1)]

    def best_from(recall):
        return max((p for r, p in points if r >= recall), default=0)

    eleven = np.mean([best_from(i * 0.1) for i in range(11)])
    return eleven, np.mean([best_from(n / objects) for n in range(1, objects + 1)])


@settings(max_examples=60)
@given(seed=st.integers(0, 9999), inclusive=st.booleans())
def test_voc_equals_a_plain_loop(seed, inclusive):
    rng = np.random.default_rng(seed)

    def boxes(count):
        corner = rng.integers(0, 4, (count, 2))
        return np.hstack([corner, corner + rng.integers(2, 6, (count, 2))]).astype(float)

    outcomes = [EvaluatedImage([Truth((0, 0, 3, 3), 0)], boxes(0), np.empty(0), np.empty(0, int))]
    for truths, found in rng.integers(0, 9, (4, 2)):
        labels = [
            Truth(tuple(box), int(rng.integers(2)), rng.random() < 0.2) for box in boxes(truths)
        ]
        outcomes.append(
            EvaluatedImage(
                labels, boxes(found), rng.random(found).round(1), rng.integers(3, size=found)
            )
        )
    for index, score in voc_scores(outcomes, False, inclusive).classes.items():
        figures = score.figures["ap_11_point"], score.figures["ap_all_points"]
        assert figures == pytest.approx(plain_voc(outcomes, index, int(inclusive)))


@pytest.mark.parametrize(
    ("model", "ap", "ap50"),
    [("yolo-fastest-1.1-xl", 21.39, 39.64), ("yolo-fastest-1.1", 15.83, 31.11)],
)
def test_trained_models_on_coco(shared, model, ap, ap50):
    data = shared / "data/coco/annotations/instances_val2017.json"
    result = fastdet.evaluate(
        fastdet.load(shared / f"data/models/{model}.cfg", precision="fp32"), data
    )
    assert [100 * result.metrics[key] for key in ("ap", "ap50")] == pytest.approx(
        [ap, ap50], abs=0.1
    )

    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO(data)
    theirs = COCOeval(truth, truth.loadRes(result.detections()), "bbox")
    theirs.evaluate()
    theirs.accumulate()
    theirs.summarize()
    ours = [value for key, value in result.metrics.items() if key.startswith(("ap", "ar"))]
    assert ours == pytest.approx(theirs.stats.tolist(), abs=1e-6)
