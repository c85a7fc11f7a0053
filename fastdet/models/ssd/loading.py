"""Finding an SSD model's files, checking that they agree, and putting them together."""

from functools import partial
from pathlib import Path

from fastdet import catalogue
from fastdet.files import StrPath, beside
from fastdet.models.model import EvaluationSettings, InputFormat, Model
from fastdet.models.names import Names, class_names, coco_names
from fastdet.models.ssd.architecture import Architecture
from fastdet.models.ssd.checkpoint import Checkpoint, read_checkpoint
from fastdet.models.ssd.config import Config, Overrides, default_config, read_config, read_overrides
from fastdet.models.ssd.decoder import SsdDecoder
from fastdet.models.ssd.network import check_side, ssd_graph
from fastdet.models.ssd.origins import CONVENTIONS, implied_config
from fastdet.models.ssd.priors import make_priors
from fastdet_kernels.errors import FastdetError
from fastdet_kernels.ssd_spec import SsdSpec

_CONFIGS = (".yaml", ".yml")
_CHECKPOINTS = (".pth", ".safetensors", ".pt", ".ckpt", ".tar")


def is_ssd(model: Path) -> bool:
    built_in = str(model) in catalogue.SSD_CONFIGS.values()
    return built_in or model.suffix.lower() in (*_CONFIGS, *_CHECKPOINTS)


def load_ssd(
    model: StrPath,
    weights: StrPath | None,
    names: Names,
    size: tuple[int, int] | None,
    overrides: Overrides,
    bgr: bool,
) -> Model:
    model = Path(model)
    config_path, weights = _find_files(model, weights)
    # Another program's checkpoint says more of what is wrong than the YAML file beside it would.
    checkpoint = read_checkpoint(model, bgr) if weights == model else None
    config, changes = read_config(config_path) if config_path else {}, read_overrides(overrides)
    if weights is None:
        raise FastdetError(
            f"{model}: there is no {model.stem}.pth beside it. Name the weights file"
        )
    path = Path(weights)
    checkpoint = checkpoint or read_checkpoint(path, bgr)
    if config_path is None:
        config = implied_config(path, checkpoint)
    elif checkpoint.origin == "torchvision":
        raise FastdetError(
            f"{path}: a torchvision checkpoint has priors of its own, so {config_path} does not "
            "apply. Name the checkpoint alone as the model"
        )
    config = default_config() | config | CONVENTIONS[checkpoint.origin].config | changes
    side = config["INPUT.IMAGE_SIZE"]
    if size not in (None, (side, side)):
        raise FastdetError(f"size: the priors of {path} fix it at {side}x{side}, got {size}")
    if names is None:
        names = beside(model, ".names") or beside(path, ".names")
    return ssd_model(checkpoint, config, (config_path, path) if config_path else (path,), names)


def ssd_model(
    checkpoint: Checkpoint, config: Config, files: tuple[Path, ...], names: Names
) -> Model:
    conventions, side, path = CONVENTIONS[checkpoint.origin], config["INPUT.IMAGE_SIZE"], files[-1]
    _check_fit(config, checkpoint.architecture, " with ".join(map(str, files[::-1])))
    names = _usual_names(checkpoint, config) if names is None else names
    spec = SsdSpec(
        make_priors(config, conventions.clip_prior_centres),
        config["MODEL.CENTER_VARIANCE"],
        config["MODEL.SIZE_VARIANCE"],
        conventions.max_exponent,
    )
    return Model(
        network=ssd_graph(
            checkpoint.architecture, checkpoint.weights, side, config["INPUT.PIXEL_MEAN"]
        ),
        input=InputFormat((side, side), 3, letterbox=False, float_resize=conventions.float_resize),
        decoder=SsdDecoder(spec, conventions.nms_rules),
        names=class_names(names, checkpoint.architecture.num_scores - 1, path, background=True),
        evaluation=evaluation_settings(config),
        largest_layer=64 * side * side,
        files=files,
        check_size=partial(check_side, side),
        device=config["MODEL.DEVICE"],
        batch_size=config["TEST.BATCH_SIZE"],
        reading={"bgr": checkpoint.was_bgr},
    )


def _find_files(model: Path, weights: StrPath | None) -> tuple[Path | None, StrPath | None]:
    if model.suffix.lower() in _CHECKPOINTS:
        if weights is not None:
            raise FastdetError(f"{model}: this is a checkpoint, so no other weights can be named")
        return beside(model, *_CONFIGS), model
    config = model if model.is_file() else catalogue.FOLDER / f"{model.stem}.yaml"
    return config, weights or beside(model, *_CHECKPOINTS)


def _check_fit(config: Config, architecture: Architecture, place: str) -> None:
    def check(what: str, stated: object, needed: object) -> None:
        if stated != needed:
            raise FastdetError(f"{place}: the tensors need {what} to be {needed}, got {stated}")

    check("MODEL.NUM_CLASSES", config["MODEL.NUM_CLASSES"], architecture.num_scores)
    check("the length of INPUT.PIXEL_MEAN", len(config["INPUT.PIXEL_MEAN"]), 3)
    for key in ("FEATURE_MAPS", "STRIDES", "MIN_SIZES", "MAX_SIZES", "ASPECT_RATIOS"):
        stated = len(config[f"MODEL.PRIORS.{key}"])
        check(f"the levels of MODEL.PRIORS.{key}", stated, len(architecture.priors_per_cell))
    per_cell = tuple(2 + 2 * len(ratios) for ratios in config["MODEL.PRIORS.ASPECT_RATIOS"])
    check(
        "the priors per cell of MODEL.PRIORS.ASPECT_RATIOS", per_cell, architecture.priors_per_cell
    )
    side = config["INPUT.IMAGE_SIZE"]
    maps = tuple(config["MODEL.PRIORS.FEATURE_MAPS"])
    check(f"MODEL.PRIORS.FEATURE_MAPS at IMAGE_SIZE {side}", maps, architecture.feature_maps(side))


def _usual_names(checkpoint: Checkpoint, config: Config) -> Names:
    classes = checkpoint.architecture.num_scores - 1
    if not all(name.startswith(("voc", "coco")) for name in config["DATASETS.TEST"]):
        return None  # The same number of classes, but someone's own.
    if classes == 80 or (classes == 90 and checkpoint.origin == "torchvision"):
        return coco_names(with_gaps=classes == 90)
    return "voc" if classes == 20 else None


def evaluation_settings(config: Config) -> EvaluationSettings:
    per_image, per_class = config["TEST.MAX_PER_IMAGE"], config["TEST.MAX_PER_CLASS"]
    return EvaluationSettings(
        conf=config["TEST.CONFIDENCE_THRESHOLD"],
        iou=config["TEST.NMS_THRESHOLD"],
        max_det=per_image if per_image > 0 else None,
        max_per_class=per_class if per_class > 0 else None,
        datasets=tuple(config["DATASETS.TEST"]),
    )
