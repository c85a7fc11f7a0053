"""An evaluation's result: as figures, as a table and as files."""

import json
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from fastdet.evaluation.coco_metric import as_bbox
from fastdet.evaluation.counts import judge, rankings
from fastdet.evaluation.dataset import Dataset, EvaluatedImage
from fastdet.evaluation.mistakes import MOST_PICTURES, mistakes_jpeg, worst_images
from fastdet.evaluation.plot import precision_recall_svg
from fastdet.evaluation.scores import Scores
from fastdet.files import StrPath, naming, write_whole
from fastdet.inference.tiles import shrinking_hint
from fastdet.models.model import EvaluationSettings
from fastdet.options import Metric
from fastdet.wording import printable
from fastdet_kernels.errors import FastdetError

FORMAT_VERSION = 1

_COCO_COLUMNS = {"AP": ("ap", "ap"), "AP50": ("ap50", "ap50")}
_VOC_COLUMNS = {
    "11-point": ("ap_11_point", "map_11_point"),
    "all-point": ("ap_all_points", "map_all_points"),
}
_UNPAIRED_CAPTIONS = {
    "images_without_labels": "Images without a label file, scored as empty",
    "labels_without_images": "Label files without an image, not scored",
    "images_left_out": "Images without an XML file, not scored",
}


class Evaluation:
    """What `fastdet.evaluate` returns. `str()` of it is the table.

    Attributes:
        metrics: What metrics.json holds: "ap", "ap50" and the rest, from 0 to 1.
    """

    def __init__(
        self,
        dataset: Dataset,
        evaluated: Sequence[EvaluatedImage],
        scores: Scores,
        settings: EvaluationSettings,
        metric: Metric,
        at_conf: float,
        at_iou: float,
        names: Sequence[str],
        matches: Mapping[int, int],
    ) -> None:
        """`names` are the model's, and `matches` has the dataset's class for each scored one."""
        self._dataset, self._evaluated = dataset, evaluated
        self._classes = sorted(scores.classes.items(), key=self._by_name)
        objects = Counter(x.class_index for each in evaluated for x in each.truths if not x.ignored)
        matching = at_iou, dataset.inclusive_corners and metric != "coco", metric == "coco"
        judged = [judge(image, *matching) for image in evaluated]
        overall, self._rankings = rankings(evaluated, judged)
        self._worst = worst_images(evaluated, judged, at_conf)
        each = settings.class_conf or [settings.conf] * len(names)
        own = {index: class_id for class_id, index in matches.items()}
        best = {index: x.best(each[own[index]]) for index, x in self._rankings.items()}
        self.metrics: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "data": str(dataset.source),
            "images": len(evaluated),
            "images_without_labels": dataset.images_without_labels,
            "labels_without_images": dataset.labels_without_images,
            "images_left_out": dataset.images_left_out,
            "metric": metric,
            "protocol": scores.protocol,
            "conf": float(settings.conf),
            "class_conf": settings.class_conf and dict(zip(names, each, strict=True)),
            "iou": float(settings.iou),
            "agnostic": settings.agnostic,
            "max_det": settings.max_det and int(settings.max_det),
            "max_per_class": settings.max_per_class,
            "tile": settings.tile and int(settings.tile),
            "reduce_jpeg": bool(settings.reduce_jpeg),
            **scores.figures,
            "per_class": [
                {
                    "name": dataset.names[index],
                    "category_id": dataset.category_ids[index],
                    "objects": objects[index],
                    **score.figures,
                }
                for index, score in self._classes
            ],
            "counts": {
                "conf": float(at_conf),
                "iou": float(at_iou),
                **overall.counts(at_conf),
                **overall.best(settings.conf),
                "best_class_conf": {
                    names[own[index]]: best[index]["best_conf"]
                    for index in sorted(best, key=own.__getitem__)
                    if best[index]["best_conf"] is not None
                },
                "per_class": [
                    {"name": dataset.names[index], **x.counts(at_conf), **best[index]}
                    for index, x in sorted(self._rankings.items(), key=self._by_name)
                ],
                "worst_images": [dataset.samples[x.sample].image_id for x in self._worst],
            },
        }

    def _by_name(self, item: tuple[int, object]) -> str:
        return self._dataset.names[item[0]]

    def __repr__(self) -> str:
        return f"<Evaluation: {self.metrics['protocol']}: {self.metrics['ap']:.4f}>"

    def __str__(self) -> str:
        metrics, classes = self.metrics, self.metrics["per_class"]
        columns = _COCO_COLUMNS if metrics["metric"] == "coco" else _VOC_COLUMNS
        rows = [["class", "objects", *columns]]
        total = {**metrics, "name": "mean", "objects": sum(x["objects"] for x in classes)}
        for entry in (*classes, total):
            figures = (entry[keys[entry is total]] for keys in columns.values())
            rows.append(
                [printable(entry["name"]), entry["objects"], *(f"{100 * x:.2f}" for x in figures)]
            )
        caps = {"image": metrics["max_det"], "class": metrics["max_per_class"]}
        shrunk = sum(image.is_shrunk for image in self._evaluated)
        return "\n".join(
            [
                *_aligned(rows),
                "",
                *_counts_table(metrics["counts"]),
                "",
                f"{metrics['protocol']}: {100 * metrics['ap']:.2f}",
                f"Score above {metrics['conf']:g}"
                + " or a class's own threshold" * bool(metrics["class_conf"])
                + f", NMS at {metrics['iou']:g}"
                + " across classes" * metrics["agnostic"]
                + "".join(f", best {cap} per {unit}" for unit, cap in caps.items() if cap),
                f"Images: {metrics['images']:,}, from {printable(metrics['data'])}",
                *(
                    f"{text}: {metrics[key]:,}"
                    for key, text in _UNPAIRED_CAPTIONS.items()
                    if metrics[key]
                ),
                *([shrinking_hint(shrunk)] if shrunk else []),
            ]
        )

    def detections(self) -> list[dict[str, Any]]:
        """Every detection in COCO's results format, with the dataset's image and category ids."""
        ids = self._dataset.category_ids
        return [
            {
                "image_id": sample.image_id,
                "category_id": ids[index],
                "bbox": as_bbox(box),
                "score": score,
            }
            for sample, image in zip(self._dataset.samples, self._evaluated, strict=True)
            for box, score, index in zip(
                image.boxes.tolist(),
                image.scores.tolist(),
                image.class_indices.tolist(),
                strict=True,
            )
        ]

    def save(self, folder: StrPath) -> None:
        """Write the worst mistakes, detections.json, the plot and, last, metrics.json."""
        best = self.metrics["counts"]["best_conf"]
        marks = {i: x.counts(best) for i, x in self._rankings.items() if best is not None}
        curves = [(self._dataset.names[i], score, marks.get(i)) for i, score in self._classes]
        files = {
            Path(folder, "detections.json"): json.dumps(self.detections()),
            Path(folder, "precision-recall.svg"): precision_recall_svg(curves, best),
            Path(folder, "metrics.json"): json.dumps(self.metrics, indent=2),
        }
        if self._dataset.source.resolve() in map(Path.resolve, files):
            raise FastdetError(f"{self._dataset.source}: this is an input, so save somewhere else")
        for number, worst in zip_longest(range(1, MOST_PICTURES + 1), self._worst):
            path = Path(folder, f"mistakes-{number:02}.drawn.jpg")
            if worst:
                write_whole(
                    path, mistakes_jpeg(self._dataset, self._evaluated[worst.sample], worst)
                )
            else:  # An earlier evaluation may have had more.
                with naming(path):
                    path.unlink(missing_ok=True)
        for path, text in files.items():
            write_whole(path, f"{text}\n".encode())


def _aligned(rows: list[list[Any]]) -> list[str]:
    width = max(len(row[0]) for row in rows)
    return [f"{name:{width}}" + "".join(f"{x:>11}" for x in rest) for name, *rest in rows]


def _counts_table(counts: dict[str, Any]) -> list[str]:
    rows: list[list[Any]] = [["class", "true", "false", "missed", "precision", "recall", "F1"]]
    rows[0].append("best conf")
    for x in *counts["per_class"], counts | {"name": "all"}:
        if x["true_positives"] or x["false_positives"] or x["misses"]:
            shares = (x[key] for key in ("precision", "recall", "f1"))
            rows.append([printable(x["name"]), x["true_positives"], x["false_positives"]])
            rows[-1] += x["misses"], *("-" if y is None else f"{100 * y:.1f}" for y in shares)
            rows[-1].append("-" if x["best_conf"] is None else f"{x['best_conf']:g}")
    lines = [
        f"At a score above {counts['conf']:g} and an IoU of {counts['iou']:g}:",
        *_aligned(rows),
    ]
    if counts["best_conf"] is not None:
        lines.append(
            f"The best F1, {100 * counts['best_f1']:.1f}, is at --conf {counts['best_conf']:g}"
        )
    own = counts["best_class_conf"].items()
    if pairs := [f"{name}={conf:g}" for name, conf in own if conf != counts["best_conf"]]:
        flag = shlex.quote(",".join([*pairs, f"{counts['best_conf']:g}"]))
        lines.append(f"Each class's best F1 is at --conf {printable(flag)}")
    return lines
