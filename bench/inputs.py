"""Seeded inputs that give NMS the work that a trained model gives it, and real models' heads."""

import math
from functools import lru_cache
from itertools import cycle, islice
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import fastdet
from bench.cases import DTYPES
from fastdet import catalogue
from fastdet.media.images import as_picture
from fastdet.media.suffixes import IMAGE_SUFFIXES
from fastdet.models.darknet import read_architecture
from fastdet.models.ssd.config import default_config, read_config
from fastdet.models.ssd.priors import make_priors
from fastdet.ops import AnchorFreeSpec, SsdSpec, YoloSpec
from fastdet.options import DetectOptions
from tests.ops.inputs import clustered_boxes, seeded
from tests.paths import SHARED

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIZE = (608, 608)
TRAINED = SHARED / "data/models/yolo-fastest-1.1-xl.cfg"
STREET = SHARED / "data/videos/pedestrians.mp4"
SSD_CONFIGS = {"SSD300 VOC": "ssd300_voc0712", "SSD512 COCO": "ssd512_coco_trainval35k"}


def need_reference_data():
    if not SHARED.is_dir():
        pytest.skip(f"needs the trained models, photos and videos in {SHARED}")


def photos(count):
    need_reference_data()
    return sorted((SHARED / "data/coco").rglob("*.jpg"))[:count]


def _placed(heads, dtype):
    """Channels last, and by default in the device's usual precision."""
    dtype = getattr(torch, DTYPES[dtype or ("fp16" if DEVICE.type == "cuda" else "fp32")])
    return [x.to(DEVICE, dtype, copy=True, memory_format=torch.channels_last) for x in heads]


def network_input(detector, images):
    predictor = detector.predictor(DetectOptions())
    return predictor.batch([predictor.stage(as_picture(x, "bgr")) for x in images]).pixels()


@lru_cache(maxsize=1)
def model_heads(model, pictures, batch, size=None, dtype=None):
    """A model's heads on a file or folder of pictures, its decoder, and its input's size."""
    if pictures is None:
        paths = photos(batch)
    elif Path(pictures).is_dir():
        paths = sorted(x for x in Path(pictures).rglob("*") if x.suffix.lower() in IMAGE_SUFFIXES)
        assert paths, f"--pictures: no image in {pictures}"
    else:
        paths = [pictures]
    detector = fastdet.load(model, device=DEVICE, size=size, rect=False)
    heads = detector.on_heads(network_input(detector, islice(cycle(paths), batch)), list)
    heads = _placed(heads, dtype) if heads[0].ndim == 4 else heads  # Or else a finished table.
    return heads, detector.model.decoder, detector.size


def nms_input(count, scene, classes=80):
    """In a "dense" scene the objects share one small picture. A "wide" one grows with them."""
    spread = 1 if scene == "dense" else (count / 200) ** 0.5
    boxes = clustered_boxes(count, seed=count, spread=spread) + 200
    scores = torch.rand(count, generator=seeded(1))
    class_ids = torch.randint(classes, (count,), generator=seeded(2))
    return boxes.to(DEVICE), scores.to(DEVICE), class_ids.to(DEVICE)


def _correlated(batch, per_cell, fields, size, stride, generator):
    """Noise of each row's own, and noise that neighbours share as they do on an object."""
    grid = [math.ceil(side / stride) for side in size]
    coarse = torch.randn(batch, fields, *(max(1, x // 3) for x in grid), generator=generator)
    own = torch.randn(batch, per_cell, fields, *grid, generator=generator)
    return own, functional.interpolate(coarse, grid)[:, None]


@lru_cache(maxsize=1)
def yolo_heads(scene, batch, size=SIZE, classes=80, dtype=None):
    """YOLOv3's heads and spec. The "typical" logits are fitted to a trained model's candidates."""
    if scene == "trained":
        heads, decoder, _ = model_heads(TRAINED, None, batch, size, dtype)
        return heads, decoder.spec
    spec = YoloSpec(read_architecture(catalogue.FOLDER / "yolov3.cfg").spec.heads, classes)
    heads, generator = [], seeded(0)
    for stride, head in zip((32, 16, 8), spec.heads, strict=True):
        raw, shared = _correlated(batch, 3, spec.fields, size, stride, generator)
        ten_cells = (10 * stride / torch.tensor(head.anchors)).log()[..., None, None]
        raw[:, :, 2:4] = 0.15 * raw[:, :, 2:4] + ten_cells
        raw[:, :, 4:] = 0.45 * raw[:, :, 4:] + 0.89 * shared[:, :, 4:]
        raw[:, :, 4] = 3.63 * raw[:, :, 4] - 9.7
        main_class = shared[:, :, 5:] == shared[:, :, 5:].amax(2, keepdim=True)
        raw[:, :, 5:] = 2 * raw[:, :, 5:] - 10 + 4 * main_class
        if scene == "crowded":
            raw[:, :, 4] += 4.5
            raw[:, :, 5] += 13
        heads.append(raw.flatten(1, 2))
    return _placed(heads, dtype), spec


@lru_cache(maxsize=1)
def anchor_free_heads(batch, size=(640, 640), classes=80, dtype=None):
    """YOLOv8's boxes, logits and spec, as slices of one buffer for each level.

    As in a trained YOLOv8n on COCO photos, about 0.6% of the cells score above 0.25. That about
    14% score above 0.001 is assumed, from YOLOX-Nano.
    """
    spec, generator, levels = AnchorFreeSpec((8, 16, 32), classes), seeded(0), []
    for stride in spec.strides:
        own, shared = (x[:, 0] for x in _correlated(batch, 1, 5 + classes, size, stride, generator))
        distances = (5 + 0.5 * own[:, :4, None]) - torch.arange(16)[:, None, None]
        best = 4.06 * (0.45 * own[:, 4:5] + 0.89 * shared[:, 4:5]) - 11.3
        behind = shared[:, 5:].amax(1, keepdim=True) - shared[:, 5:]
        levels.append(torch.cat([-distances.abs().flatten(1, 2), best - 8 * behind], 1))
    boxes, logits = zip(*(x.split([64, classes], 1) for x in _placed(levels, dtype)), strict=True)
    return boxes, logits, spec


@lru_cache(maxsize=1)
def ssd_heads(name, candidates, batch, size=None, classes=None, dtype=None):
    """Locations, logits and their spec, with this many scores above 0.01 in the mean image."""
    config = default_config() | read_config(catalogue.FOLDER / f"{SSD_CONFIGS[name]}.yaml")
    if size:
        if size[0] != size[1]:
            pytest.skip("an SSD's input is square")
        cells = [math.ceil(size[0] / stride) for stride in config["MODEL.PRIORS.STRIDES"]]
        config |= {"INPUT.IMAGE_SIZE": size[0], "MODEL.PRIORS.FEATURE_MAPS": cells}
    scores = classes + 1 if classes else config["MODEL.NUM_CLASSES"]
    locations, logits, generator = [], [], seeded(0)
    for side, ratios in zip(
        config["MODEL.PRIORS.FEATURE_MAPS"], config["MODEL.PRIORS.ASPECT_RATIOS"], strict=True
    ):
        own, shared = _correlated(batch, 2 + 2 * len(ratios), 4 + scores, [side] * 2, 1, generator)
        raw = 0.45 * own + 0.89 * shared
        locations.append(raw[:, :, :4].flatten(1, 2))
        logits.append(1.5 * raw[:, :, 4:])
    weights = torch.cat([x[:4].movedim(2, -1).reshape(-1, scores) for x in logits]).exp()
    # A class passes while the background's logit is under its own limit, so a quantile sets it.
    others = weights[:, 1:].sum(1, keepdim=True)
    limits = ((weights[:, 1:] / 0.01 - others) / weights[:, :1]).flatten()
    passing = min(candidates * min(batch, 4), int((limits > 0).sum()))
    for level in logits:
        level[:, :, 0] += limits.topk(passing).values[-1].log() - 1e-3
    spec = SsdSpec(make_priors(config, clip_centres=True).to(DEVICE))
    return _placed(locations, dtype), _placed([x.flatten(1, 2) for x in logits], dtype), spec
