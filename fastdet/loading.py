"""From a model's name, files or module to a detector. The table of model families is here."""

import os
from collections.abc import Callable
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from fastdet import catalogue
from fastdet.detector import Detector
from fastdet.files import StrPath
from fastdet.inference.engine.devices import choose_precision
from fastdet.inference.placement import find_device, place
from fastdet.inference.verdicts import Route
from fastdet.models.darknet import load_darknet
from fastdet.models.model import Model
from fastdet.models.module import load_module
from fastdet.models.names import Names
from fastdet.models.onnx import is_onnx, load_onnx
from fastdet.models.ssd import Overrides, is_ssd, load_ssd
from fastdet.options import Backend, Layout, Precision, Scaling, checked_size
from fastdet_kernels.errors import FastdetError


class Family(NamedTuple):
    name: str
    accepts: Callable[[Any], bool]
    """Is given a `Path` or an `nn.Module`."""
    load: Callable[..., Model]
    """Is given the model, then those it names of weights, names, size, layout, normalise, rect,
    overrides, bgr and device. A user who passes one of the others gets an error."""

    def takes(self, argument: str) -> bool:
        return argument in signature(self.load).parameters


# The first that accepts a model loads it.
FAMILIES = [
    Family("PyTorch", lambda model: isinstance(model, nn.Module), load_module),
    Family("ONNX", is_onnx, load_onnx),
    Family("SSD", is_ssd, load_ssd),
    Family("Darknet", lambda _: True, load_darknet),
]


def load(
    model: StrPath | nn.Module = catalogue.DEFAULT_MODEL,
    weights: StrPath | None = None,
    names: Names = None,
    *,
    device: str | int | torch.device = "auto",
    precision: Precision = "auto",
    size: int | tuple[int, int] | None = None,
    layout: Layout | None = None,
    normalise: Scaling | None = None,
    rect: bool | None = None,
    backend: Backend = "auto",
    overrides: Overrides = (),
    bgr: bool = False,
    cuda_graphs: bool = True,
) -> Detector:
    """Load a Darknet, VGG-SSD or ONNX model, or a copy of a PyTorch module.

    Args:
        model: An .onnx, .cfg or .yaml file, a file of weights, a name that `fastdet models` lists,
            or an `nn.Module`.
        weights: By default, the file with the model's name, beside it.
        names: A list, "coco", "voc", or a file: a name on each line, a Darknet .data file or an
            Ultralytics data.yaml. By default the model's own, or the .names file beside it.
        device: "auto" takes a GPU where there is one that passes its check.
        precision: Of the network. "auto" is fp16 on a GPU and fp32 on a CPU, where "int16" is
            faster. A file that needs ONNX Runtime has its own.
        size: The input's (height, width), for a module, a dynamic ONNX file or a Darknet model.
        layout: Of an ONNX model's or a module's output, where shapes and metadata leave doubt.
        normalise: How its input is scaled, where that is not its layout's usual way: "0-1",
            "0-255", or "imagenet" for RGB less ImageNet's mean, over its deviation.
        rect: Pad each picture only to a multiple of the stride. By default, as Ultralytics does:
            for modules and dynamic ONNX files.
        backend: For preprocessing, decode and NMS. See `fastdet.ops`.
        overrides: SSD settings in place of the config's, as a dict or [KEY, VALUE, ...].
        bgr: The SSD weights were trained on BGR images.
        cuda_graphs: Turn these off if other threads of the program synchronise the whole GPU.
    """
    if size is not None:
        size = checked_size("size", (size, size) if isinstance(size, int) else size)
    source = model if isinstance(model, nn.Module) else _existing(model)
    family = next(family for family in FAMILIES if family.accepts(source))
    given: dict[str, Any] = {
        "weights": weights, "names": names, "size": size, "layout": layout, "rect": rect,
        "normalise": normalise, "overrides": overrides or (), "bgr": bgr,
    }  # fmt: skip
    for name, value in given.items():
        if not family.takes(name) and value:
            label = type(model).__name__ if isinstance(model, nn.Module) else model
            others = " and ".join(other.name for other in FAMILIES if other.takes(name))
            raise FastdetError(f"{label}: {name} is for {others} models, not {family.name} ones")
    slowest = Route.CPU if device == "auto" and backend != "triton" else None
    placed = None
    if isinstance(model, nn.Module):  # Its trial run needs a device that is known to work.
        if device == "auto":
            device = next((x.device for x in model.parameters() if x.is_cuda), device)
        placed = place(device, backend, cuda_graphs, slowest=slowest)
        given["device"] = placed.device
    elif device != "auto":
        find_device(device)  # Before a download.
    loaded = family.load(model, **{name: x for name, x in given.items() if family.takes(name)})
    asked = loaded.device if device == "auto" else device
    placed = placed or place(asked, backend, cuda_graphs, model_problem=loaded.gpu_problem)
    precision = choose_precision(precision, placed.device.type, loaded.precision)
    return Detector(loaded, placed.device, precision, placed.backend, placed.cuda_graphs)


def _existing(model: StrPath) -> Path:
    """The model as a path, once it is known to be a file or a built-in name."""
    if not isinstance(model, str | os.PathLike):
        raise FastdetError(
            f"model: expected a name, a path or an nn.Module, got {type(model).__name__}"
        )
    built_in = [*catalogue.models(), *catalogue.SSD_CONFIGS.values()]
    if not os.path.exists(model) and str(model).removesuffix(".yaml") not in built_in:  # noqa: PTH110
        raise FastdetError(
            f"{model}: no such file, and not a built-in network ({', '.join(built_in)})"
        )
    return Path(model)
