"""Seeded inputs that give NMS the work that a trained model gives it."""

from functools import lru_cache

import pytest
import torch
from torch.nn import functional

import fastdet
from fastdet import catalogue
from fastdet.inference.preprocess import Stager
from fastdet.media.images import as_picture
from fastdet.models.darknet import read_architecture
from fastdet.models.ssd.config import default_config, read_config
from fastdet.models.ssd.priors import make_priors
from fastdet.ops import AnchorFreeSpec, SsdSpec
from tests.ops.inputs import clustered_boxes, seeded
from tests.paths import SHARED

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIZE = (608, 608)
TRAINED = SHARED / "data/models/yolo-fastest-1.1-xl.cfg"
STREET = SHARED / "data/videos/pedestrians.mp4"


def photos(count):
    if not SHARED.is_dir():
        pytest.skip(f"needs the trained model and the photos in {SHARED}")
    return sorted((SHARED / "data/coco").rglob("*.jpg"))[:count]


def nms_input(count, scene):
    """In a "dense" scene the objects share one small picture. A "wide" one grows with them."""
    boxes = clustered_boxes(
        count, seed=count, spread=1 if scene == "dense" else (count / 200) ** 0.5
    )
    scores, class_ids = (
        torch.rand(count, generator=seeded(1)),
        torch.randint(80, (count,), generator=seeded(2)),
    )
    return (boxes + 200).to(DEVICE), scores.to(DEVICE), class_ids.to(DEVICE)


@lru_cache(maxsize=1)
def yolo_heads(scene, batch):
    """Heads and their spec, channels last, in the device's default precision."""
    heads, spec = _trained_heads(batch) if scene == "trained" else _synthetic_heads(scene, batch)
    return _placed(heads), spec


def _placed(heads):
    dtype = torch.float16 if DEVICE.type == "cuda" else torch.float32
    return [head.to(DEVICE, dtype, memory_format=torch.channels_last) for head in heads]


def _trained_heads(batch):
    pictures = [as_picture(path, "bgr") for path in photos(batch)]
    model = fastdet.load(TRAINED, device=DEVICE, size=SIZE).model
    stager = Stager(model.input, DEVICE, "auto")
    pixels = stager.batch(list(map(stager.stage, pictures))).pixels()
    return model.network.to(DEVICE)(pixels), model.spec


def _correlated(batch, per_cell, fields, side, generator):
    """Noise of each row's own, and noise that neighbours share as they do on an object."""
    coarse = torch.randn(batch, fields, *[max(1, side // 3)] * 2, generator=generator)
    own = torch.randn(batch, per_cell, fields, side, side, generator=generator)
    return own, functional.interpolate(coarse, (side, side))[:, None]


def _synthetic_heads(scene, batch):
    """YOLOv3's heads. The "typical" logits are fitted to a trained model's candidate counts."""
    spec, generator = read_architecture(catalogue.FOLDER / "yolov3.cfg").spec, seeded(0)
    heads = []
    for side, head in zip((19, 38, 76), spec.heads, strict=True):
        raw, shared = _correlated(batch, 3, spec.fields, side, generator)
        ten_cells = (10 * SIZE[0] / side / torch.tensor(head.anchors)).log()[..., None, None]
        raw[:, :, 2:4] = 0.15 * raw[:, :, 2:4] + ten_cells
        raw[:, :, 4:] = 0.45 * raw[:, :, 4:] + 0.89 * shared[:, :, 4:]
        raw[:, :, 4] = 3.63 * raw[:, :, 4] - 9.7
        main_class = shared[:, :, 5:] == shared[:, :, 5:].amax(2, keepdim=True)
        raw[:, :, 5:] = 2 * raw[:, :, 5:] - 10 + 4 * main_class
        if scene == "crowded":
            raw[:, :, 4] += 4.5
            raw[:, :, 5] += 13
        heads.append(raw.flatten(1, 2))
    return heads, spec


@lru_cache(maxsize=1)
def anchor_free_heads(batch):
    """YOLOv8's boxes, logits and spec at 640 pixels, as slices of one buffer for each level.

    As in a trained YOLOv8n on COCO photos, about 0.6% of the cells score above 0.25. That about
    14% score above 0.001 is assumed, from YOLOX-Nano.
    """
    spec, generator, levels = AnchorFreeSpec((8, 16, 32), 80), seeded(0), []
    for side in 80, 40, 20:
        own, shared = (x[:, 0] for x in _correlated(batch, 1, 4 + 1 + 80, side, generator))
        distances = (5 + 0.5 * own[:, :4, None]) - torch.arange(16)[:, None, None]
        best = 4.06 * (0.45 * own[:, 4:5] + 0.89 * shared[:, 4:5]) - 11.3
        behind = shared[:, 5:].amax(1, keepdim=True) - shared[:, 5:]
        levels.append(torch.cat([-distances.abs().flatten(1, 2), best - 8 * behind], 1))
    boxes, logits = zip(*(level.split([64, 80], 1) for level in _placed(levels)), strict=True)
    return boxes, logits, spec


@lru_cache(maxsize=1)
def ssd_heads(name, candidates, batch):
    """Locations, logits and their spec, with this many scores above 0.01 in the mean image."""
    config, generator = default_config() | read_config(catalogue.FOLDER / f"{name}.yaml"), seeded(0)
    scores, locations, logits = config["MODEL.NUM_CLASSES"], [], []
    for side, ratios in zip(
        config["MODEL.PRIORS.FEATURE_MAPS"], config["MODEL.PRIORS.ASPECT_RATIOS"], strict=True
    ):
        own, shared = _correlated(batch, 2 + 2 * len(ratios), 4 + scores, side, generator)
        raw = 0.45 * own + 0.89 * shared
        locations.append(raw[:, :, :4].flatten(1, 2))
        logits.append(1.5 * raw[:, :, 4:])
    rows = torch.cat([x[:4].movedim(2, -1).reshape(-1, scores) for x in logits])
    # A class passes while the background's logit is under its own limit, so a quantile sets it.
    weights = rows.exp()
    others = weights[:, 1:].sum(1, keepdim=True)
    limits = ((weights[:, 1:] / 0.01 - others) / weights[:, :1]).flatten()
    boost = limits.topk(candidates * min(batch, 4)).values[-1].log() - 1e-3
    for level in logits:
        level[:, :, 0] += boost
    spec = SsdSpec(make_priors(config, clip_centres=True).to(DEVICE))
    return _placed(locations), _placed([level.flatten(1, 2) for level in logits]), spec
