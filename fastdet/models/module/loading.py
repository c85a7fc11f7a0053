"""From a module to a model: lowered to our graph where it can be, and else a copy in PyTorch."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from fastdet.models.importer import NotLowered
from fastdet.models.model import Model
from fastdet.models.module.network import ModuleNetwork, copy_of, outputs_of
from fastdet.models.module.tracing import trace_module
from fastdet.models.names import Names, stored_names
from fastdet.models.rows import Evidence, Stated, recognise
from fastdet.models.rows.recognition import check_task, refuse_rect, trial_input
from fastdet.models.rows.scaling import blobs
from fastdet.options import Layout, Scaling
from fastdet_kernels.errors import FastdetError


def load_module(
    model: nn.Module,
    names: Names,
    size: tuple[int, int] | None,
    layout: Layout | None,
    normalise: Scaling | None,
    rect: bool | None,
    device: torch.device,
) -> Model:
    module = _unwrapped(model)
    origin, task = type(module).__name__, getattr(module, "task", None)
    is_ultralytics = hasattr(module, "yaml")  # Only there do `task` and `end2end` mean this.
    check_task(origin, task if is_ultralytics else None)
    is_end_to_end = is_ultralytics and getattr(module, "end2end", False)
    if (size := size or _training_size(module)) is None:
        raise FastdetError(f"{origin}: a module needs its input size. Name it, as in size=640")
    first = next((x for x in module.modules() if isinstance(x, nn.Conv2d)), None)
    shape = 1 if first is not None and first.in_channels == 1 else 3, *size
    blank = trial_input(origin, (1, *shape)).to(device)
    try:
        with torch.inference_mode(False):
            own, planar, outputs = _tried_copy(module, blank)
    except Exception as error:  # It is the user's code.
        reason = str(error).partition("\n")[0]
        raise FastdetError(
            f"{origin}: a copy of it fails on an input of {list(blank.shape)} on {device}: {reason}"
        ) from error
    evidence = Evidence(
        origin, shape, outputs, lambda x: outputs_of(copy_of(own, True), x.to(device)),
        stored_names(getattr(module, "names", None)), layouts=("end2end",) if is_end_to_end else (),
    )  # fmt: skip
    found = recognise(evidence, Stated(layout, names, normalise))
    as_it_is = found.model(ModuleNetwork(own, shape, found.output, planar), planar)
    settled = Stated(None, names, found.layout.scaling)
    try:
        trace = trace_module(own, as_it_is.input.style.white * blobs(shape), found.output)
        lowered = trace.lowered.model(replace(evidence, layouts=(found.name,)), settled, rect, True)
        trace.check(as_it_is.decoder)
    except NotLowered as error:
        refuse_rect(origin, rect, str(error))
        return replace(as_it_is, not_lowered=f"PyTorch, because {error}")
    return lowered


def _unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    # Calling Ultralytics' `YOLO` runs its whole predictor, and its `train` starts training.
    inner, packages = getattr(module, "model", None), {x.__module__ for x in type(module).__mro__}
    is_wrapper = "ultralytics.engine.model" in packages
    return inner if is_wrapper and isinstance(inner, nn.Module) else module


def _training_size(module: nn.Module) -> tuple[int, int] | None:
    """Ultralytics keeps it with a model's other arguments."""
    arguments = getattr(module, "args", None)
    side = arguments.get("imgsz") if isinstance(arguments, Mapping) else None
    return (side, side) if isinstance(side, int) else None


def _tried_copy(module: nn.Module, blank: Tensor) -> tuple[nn.Module, bool, list[Tensor]]:
    """Our copy, whether it needs its input a channel at a time, and its outputs."""
    own = copy_of(module).to(blank.device).float()
    with suppress(NotImplementedError):  # An exported program has no modes.
        own.eval()
    with suppress(Exception):  # A `view` can fail on channels-last tensors, even only in a batch.
        fast = copy_of(own).to(memory_format=torch.channels_last)
        _, outputs = (
            outputs_of(copy_of(fast, True), batch.to(memory_format=torch.channels_last))
            for batch in (torch.cat([blank, blank]), blank)
        )
        return fast, False, outputs
    return own, True, outputs_of(copy_of(own, True), blank)
