"""Detecting on every image of a dataset, and scoring the result."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from numbers import Real

import numpy as np

from fastdet.detections import Detections
from fastdet.detector import Detector
from fastdet.evaluation.coco_metric import coco_scores
from fastdet.evaluation.dataset import Dataset, EvaluatedImage, Sample, Truth
from fastdet.evaluation.matching import match_classes
from fastdet.evaluation.opening import open_dataset
from fastdet.evaluation.ranks import on_every_rank
from fastdet.evaluation.report import Evaluation
from fastdet.evaluation.voc_metric import voc_scores
from fastdet.files import StrPath
from fastdet.media.choice import ValueRange, checked_range
from fastdet.models.class_choice import Classes, Conf, chosen_classes, thresholds_of
from fastdet.models.model import EvaluationSettings
from fastdet.options import DEFAULT_CONF, DetectOptions, Metric, check_choice
from fastdet.streams.events import End, Frame
from fastdet.streams.files import ImageFile
from fastdet.streams.pipeline import default_workers, run_pipeline
from fastdet_kernels.errors import FastdetError

Progress = Callable[[int, int], None]

_COCO_MAX_DET = 100


def evaluate(
    detector: Detector,
    data: StrPath,
    *,
    images: StrPath | None = None,
    split: str | None = None,
    metric: Metric = "auto",
    conf: Conf | None = None,
    iou: float | None = None,
    agnostic: bool = False,
    max_det: int | None = None,
    classes: Classes = None,
    value_range: ValueRange | None = None,
    tile: int | None = None,
    reduce_jpeg: bool = False,
    at_conf: float | None = None,
    at_iou: float = 0.5,
    distributed: bool = True,
    progress: Progress = lambda done, total: None,
) -> Evaluation:
    """Measure a detector's average precision. Thresholds default to the model's own protocol.

    Args:
        data: A Darknet .data file, an Ultralytics data.yaml, a COCO .json, a VOCdevkit, a folder
            of VOC or YOLO labels, or a name such as "voc_2007_test".
        images: The folder of images, where it is not the usual one.
        split: Such as "trainval". By default the validation split, and for VOC "test" first.
        metric: "coco", "voc" (all-point) or "voc07" (11-point). "auto" follows the dataset.
        conf: One threshold, or one for each class as in {"person": 0.1, "*": 0.01}.
        agnostic: Boxes suppress each other whatever their classes.
        classes: Score only these classes of the model.
        value_range: The values of black and white, in images of more than 8 bits.
        tile: Also look at overlapping squares of this many pixels, to find small objects.
        reduce_jpeg: Decode large JPEG files at a fraction of their size.
        at_conf: The score at which to count right and wrong detections. By default 0.25.
        at_iou: The overlap with an object at which those count as right.
        distributed: Under `torchrun`, share the images among the ranks, which must all call this.
        progress: Called with the images done and the total, for this rank.
    """
    check_choice("metric", metric, Metric)
    value_range = checked_range(value_range)
    dataset = open_dataset(data, split, images, detector.names)
    chosen = chosen_classes(classes, detector.names)
    wanted = None if chosen is None else [x in chosen for x in range(len(detector.names))]
    matches = match_classes(dataset, detector.names, wanted)
    scored = set(matches.values())
    if not any(
        x.class_index in scored and not x.ignored for s in dataset.samples for x in s.truths
    ):
        raise FastdetError(f"{dataset.source}: no object is labelled with a class to be scored")
    metric = dataset.metric if metric == "auto" else metric
    settings = detector.model.evaluation
    conf = settings.conf if conf is None else conf
    lowest, class_conf = thresholds_of(conf, detector.names, settings.conf)
    settings = replace(
        settings,
        conf=lowest,
        class_conf=class_conf,
        agnostic=bool(agnostic),
        iou=settings.iou if iou is None else iou,
        max_det=_max_det(settings, metric) if max_det is None else max_det,
        tile=tile,
        reduce_jpeg=reduce_jpeg,
    )
    # Classes that are not scored must still suppress the others, as they do in use.
    options = DetectOptions(
        lowest, settings.iou, settings.max_det, chosen if agnostic else tuple(sorted(matches)),
        tile, reduce_jpeg, bool(agnostic), class_conf,
    )  # fmt: skip
    at_conf = max(DEFAULT_CONF, settings.conf) if at_conf is None else at_conf
    if not (isinstance(at_conf, Real) and settings.conf <= at_conf <= 1):
        raise FastdetError(f"at_conf: expected a number from {settings.conf} to 1, got {at_conf!r}")
    if not (isinstance(at_iou, Real) and 0 < at_iou <= 1):
        raise FastdetError(f"at_iou: expected a number above 0 and up to 1, got {at_iou!r}")
    work = partial(
        _detect_share, detector, dataset, value_range, matches, options, settings.max_per_class,
        progress,
    )  # fmt: skip
    shares = on_every_rank(work, detector.device) if distributed else [work(0, 1)]
    by_number = {number: outcome for share in shares for number, outcome in share.items()}
    outcomes = [by_number[number] for number in range(len(dataset.samples))]
    if metric == "coco":
        scores = coco_scores(outcomes)
    else:
        scores = voc_scores(outcomes, metric == "voc07", dataset.inclusive_corners)
    return Evaluation(
        dataset, outcomes, scores, settings, metric, at_conf, at_iou, detector.names, matches
    )


def _max_det(settings: EvaluationSettings, metric: Metric) -> int | None:
    if metric == "coco":
        return min(settings.max_det or _COCO_MAX_DET, _COCO_MAX_DET)
    return settings.max_det


def _detect_share(
    detector: Detector,
    dataset: Dataset,
    value_range: ValueRange | None,
    matches: dict[int, int],
    options: DetectOptions,
    per_class: int | None,
    progress: Progress,
    rank: int,
    ranks: int,
) -> dict[int, EvaluatedImage]:
    # Whole batches are dealt out, so that no image's rounding depends on the number of ranks.
    size = detector.batch_size
    numbers = [number for number in range(len(dataset.samples)) if number // size % ranks == rank]
    indices = np.array([matches.get(class_id, -1) for class_id in range(len(detector.names))])
    scored, outcomes = set(matches.values()), dict[int, EvaluatedImage]()
    per_image = options.max_det
    if per_class and per_image and per_image <= per_class:
        per_class = None
    most = None if per_class or options.agnostic else per_image
    predictor = detector.predictor(replace(options, max_det=most))
    least = predictor.least_jpeg_side
    sources = (
        ImageFile(dataset.samples[x].path, value_range, pages=False, least_jpeg_side=least)
        for x in numbers
    )
    batches = run_pipeline(predictor, sources, default_workers(), in_order=True, deadline=math.inf)
    progress(0, len(numbers))
    with closing(batches):
        for event in chain.from_iterable(batches):
            if isinstance(event, End) and event.error:
                raise event.error  # A score without this image would be a different score.
            if not isinstance(event, Frame):
                continue
            number, found = numbers[len(outcomes)], event.detections
            assert found is not None
            found = found[indices[found.class_ids] >= 0]
            found = (found[_best_of_each_class(found, per_class)] if per_class else found)[
                :per_image
            ]
            truths = _in_pixels(dataset, dataset.samples[number], found.image_size)
            truths = [truth for truth in truths if truth.class_index in scored]
            is_shrunk = predictor.shrinks_notably(found.image_size)
            outcomes[number] = EvaluatedImage(
                truths, found.boxes, found.scores, indices[found.class_ids], is_shrunk
            )
            progress(len(outcomes), len(numbers))
    return outcomes


def _best_of_each_class(found: Detections, count: int) -> list[int]:
    seen: Counter[int] = Counter()
    rows = []
    for row, class_id in enumerate(found.class_ids.tolist()):
        seen[class_id] += 1
        if seen[class_id] <= count:
            rows.append(row)
    return rows


def _in_pixels(dataset: Dataset, sample: Sample, size: tuple[int, int]) -> Sequence[Truth]:
    height, width = size
    if sample.size and sample.size != size:
        raise FastdetError(
            f"{sample.path}: the labels are for a {sample.size[1]:g}x{sample.size[0]:g} image, and "
            f"this one is {width}x{height} when upright. It was resized or rotated after labelling"
        )
    if not dataset.numbered:
        return sample.truths
    return [
        Truth((x1 * width, y1 * height, x2 * width, y2 * height), index)
        for (x1, y1, x2, y2), index, _, _ in sample.truths
    ]
