"""The inference and evaluation API of lufficc/SSD, in its older and its newer form."""

import copy
import logging
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastdet import ops
from fastdet.compat import distributed_util
from fastdet.compat.engine_cache import DetectorCache
from fastdet.compat.ssd_config import CfgNode, default_node
from fastdet.detector import Detector
from fastdet.evaluation import evaluate
from fastdet.files import StrPath
from fastdet.models.model import Model
from fastdet.models.ssd.checkpoint import Checkpoint, read_checkpoint, recognise
from fastdet.models.ssd.decoder import halves
from fastdet.models.ssd.loading import evaluation_settings, ssd_model
from fastdet.models.tensor_files import plain_state
from fastdet.ops.unpadded import all_of
from fastdet_kernels.errors import FastdetError

__all__ = [
    "build_detection_model",
    "build_ssd_model",
    "cfg",
    "distributed_util",
    "do_evaluation",
    "setup_logger",
]

cfg = default_node()


class Container(dict[str, Any]):
    """One image's "boxes", "labels" and "scores"."""

    img_width: int
    img_height: int

    def to(self, *args: Any, **kwargs: Any) -> Self:
        self.update({key: value.to(*args, **kwargs) for key, value in self.items()})
        return self

    def numpy(self) -> Self:
        self.update({key: value.numpy(force=True) for key, value in self.items()})
        return self

    def resize(self, size: tuple[int, int]) -> Self:
        """Scale the boxes to the pixels of an image of this (width, height)."""
        self["boxes"][:, 0::2] *= size[0] / self.img_width
        self["boxes"][:, 1::2] *= size[1] / self.img_height
        self.img_width, self.img_height = size
        return self


class _Ssd(nn.Module):
    """An SSD whose input is RGB [B, 3, size, size] from 0 to 255, less the config's mean."""

    mean: Tensor

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        self.cfg, self._cache = cfg, DetectorCache()
        self._model: Model | None = None
        mean = torch.tensor(cfg.checked()["INPUT.PIXEL_MEAN"], dtype=torch.float32)
        self.register_buffer("mean", mean.view(1, -1, 1, 1), persistent=False)

    def load(self, model: StrPath) -> None:
        self._load(Path(model), read_checkpoint(Path(model)))

    def load_state_dict(self, state_dict: Mapping[str, Any], *_: Any, **__: Any) -> Any:
        origin = Path("state_dict")
        self._load(origin, recognise(origin, plain_state(origin, state_dict)))
        return nn.modules.module._IncompatibleKeys([], [])

    def state_dict(self, *_: Any, **__: Any) -> Any:
        raise FastdetError("this model is for inference, and has no state to save")

    def detector(self) -> Detector:
        if (model := self._model) is None:
            raise FastdetError("the model has no weights yet: call load or load_state_dict")
        return self._cache.get([self.mean], lambda: copy.deepcopy(model))

    def _load(self, origin: Path, checkpoint: Checkpoint) -> None:
        self._model = ssd_model(checkpoint, self.cfg.checked(), (origin,), None)
        self._cache.clear()

    def _scaled(self, images: Tensor) -> Tensor:
        return (images.to(self.mean.device) + self.mean).div_(255)


class _SsdWithoutNms(_Ssd):
    def forward(self, x: Tensor, targets: None = None) -> tuple[Tensor, Tensor]:
        """Softmax scores [B, priors, classes], and relative corners [B, priors, 4]."""
        detector = self.detector()
        spec = detector.model.spec
        assert isinstance(spec, ops.SsdSpec)

        def decode(heads: list[Tensor]) -> tuple[Tensor, Tensor]:
            return ops.ssd_decode(*halves(heads), spec, backend=detector.backend)[::-1]

        return detector.on_heads(self._scaled(x), decode)


class _SsdWithNms(_Ssd):
    def forward(self, images: Tensor, targets: None = None) -> list[Container]:
        """Unclipped boxes in the input's pixels, and labels from 1."""
        detector, rules = self.detector(), evaluation_settings(self.cfg.checked())
        decoder = detector.model.decoder

        def detect(heads: list[Tensor]) -> Any:
            return all_of(
                lambda x: decoder.detect(heads, detector.size, x, None, None, "auto"),
                rules.max_det, conf=rules.conf, iou=rules.iou,
            )  # fmt: skip

        (found, counts), side = detector.on_heads(self._scaled(images), detect), detector.size[0]
        results = []
        for boxes, labels, scores, count in zip(
            found.boxes * side, found.class_ids + 1, found.scores, counts, strict=True
        ):
            results.append(
                Container(boxes=boxes[:count], labels=labels[:count], scores=scores[:count])
            )
            results[-1].img_width = results[-1].img_height = side
        return results


def build_ssd_model(cfg: CfgNode) -> nn.Module:
    return _SsdWithoutNms(cfg)


def build_detection_model(cfg: CfgNode) -> nn.Module:
    return _SsdWithNms(cfg)


def do_evaluation(
    cfg: CfgNode,
    model: Any,
    output_dir: StrPath | bool | None = None,
    distributed: bool = False,
    **_: Any,
) -> list[dict[str, Any]]:
    """Score each of `cfg.DATASETS.TEST`. The newer form, without `output_dir`, works too."""
    if isinstance(output_dir, bool | None):
        distributed, output_dir = distributed or bool(output_dir), Path(cfg.OUTPUT_DIR, "inference")
    config, own = cfg.checked(), getattr(model, "module", model).detector()
    settings = evaluation_settings(config)
    scored = replace(own.model, evaluation=settings)
    detector = Detector(scored, own.device, own.precision, own.backend, own.cuda_graphs)
    results = []
    for name in settings.datasets:
        result = evaluate(detector, name, distributed=distributed)
        if distributed_util.is_main_process() or not distributed:
            result.save(Path(output_dir, Path(name).resolve().stem))
            logging.getLogger("SSD.inference").info("%s\n%s", name, result)
        results.append({"metrics": {"mAP": result.metrics["ap"], **result.metrics}})
    return results


def setup_logger(
    name: str, distributed_rank: int, save_dir: StrPath | None = None
) -> logging.Logger:
    """A logger that, on rank 0, writes to standard output and to log.txt in `save_dir`."""
    logger = logging.getLogger(name)
    logger.setLevel(logging.DEBUG)
    if distributed_rank == 0 and not logger.handlers:
        logger.addHandler(logging.StreamHandler(sys.stdout))
        if save_dir:
            Path(save_dir).mkdir(parents=True, exist_ok=True)
            logger.addHandler(logging.FileHandler(Path(save_dir, "log.txt"), encoding="utf-8"))
        for handler in logger.handlers:
            handler.setFormatter(
                logging.Formatter("%(asctime)s %(name)s %(levelname)s: %(message)s")
            )
    return logger
