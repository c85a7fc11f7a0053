"""Finding a Darknet model's files and putting them together."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from fastdet import catalogue
from fastdet.files import StrPath, beside
from fastdet.models.darknet.architecture import Architecture, read_architecture
from fastdet.models.darknet.decoder import DarknetDecoder
from fastdet.models.darknet.network import darknet_graph
from fastdet.models.darknet.weights import read_weights
from fastdet.models.model import EvaluationSettings, Model
from fastdet.models.names import Names, class_names
from fastdet_kernels.errors import FastdetError


def load_darknet(
    model: StrPath, weights: StrPath | None, names: Names, size: tuple[int, int] | None
) -> Model:
    cfg, weights = _find_cfg(model, weights)
    architecture = read_architecture(cfg)
    weights = weights or beside(cfg, ".weights")
    if weights is None:
        raise FastdetError(
            f"{cfg}: there is no {cfg.stem}.weights beside it. Name the weights file"
        )
    architecture = replace(
        architecture, input=replace(architecture.input, size=size or architecture.input.size)
    )
    architecture.shapes(architecture.input.size)  # Before the slow part.
    if names is None:
        entry = catalogue.models().get(model) if isinstance(model, str) else None
        names = catalogue.FOLDER / f"{entry.names}.names" if entry else beside(cfg, ".names")
    loaded = darknet_model(architecture, read_weights(Path(weights), architecture), names)
    return replace(loaded, files=(cfg, Path(weights)))


def darknet_model(
    architecture: Architecture, weights: Mapping[int, tuple[Tensor, Tensor]], names: Names = None
) -> Model:
    graph = darknet_graph(architecture, weights)
    return Model(
        network=graph,
        input=architecture.input,
        decoder=DarknetDecoder(architecture.spec, {"diou_exponent": architecture.diou_exponent}),
        names=class_names(names, architecture.spec.num_classes, architecture.path),
        evaluation=EvaluationSettings(conf=0.005),
        largest_layer=graph.largest_output,
        check_size=architecture.shapes,
        files=(architecture.path,),
    )


def _named_file(model: str, suffix: str) -> Path:
    for download in catalogue.models()[model].downloads:
        if download.name.endswith(suffix):
            from fastdet.downloads import fetch

            return fetch(download)
    return catalogue.FOLDER / f"{model}{suffix}"


def _find_cfg(model: StrPath, weights: StrPath | None) -> tuple[Path, StrPath | None]:
    """The cfg that `model` stands for, and the weights if either argument names them."""
    if isinstance(model, str) and model in catalogue.models():
        return _named_file(model, ".cfg"), weights or _named_file(model, ".weights")
    path = Path(model)
    if path.suffix.lower() != ".weights":
        return path, weights
    cfg = beside(path, ".cfg")
    if cfg is None or weights is not None:
        raise FastdetError(
            f"{path}: weights need a cfg. Name the cfg or a built-in network as the model, and "
            "this file as the weights"
        )
    return cfg, path
