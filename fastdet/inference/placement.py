"""Choosing a detector's device, kernels and CUDA graphs: the fastest that give right answers."""

import os
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from fastdet.inference.engine.devices import one_line, try_arithmetic
from fastdet.inference.verdicts import Route, Verdict, verdict_on
from fastdet.ops.backends import kernels_for
from fastdet.options import Backend, check_choice
from fastdet_kernels.errors import FastdetError

DeviceName = str | int | torch.device

# By the fastest route that works: what a detector then does, and how a user asks for that.
_SLOWER = {
    Route.CPU: ("on the CPU", "device='cpu' or --device cpu"),
    Route.PYTORCH: ("without Triton", "backend='torch' or --backend torch"),
    Route.TRITON: ("without CUDA graphs", "cuda_graphs=False or --no-cuda-graphs"),
}


class Placement(NamedTuple):
    device: torch.device
    backend: Backend = "auto"
    cuda_graphs: bool = True


def place(
    name: DeviceName,
    backend: Backend = "auto",
    cuda_graphs: bool = True,
    *,
    slowest: Route | None = None,
    model_problem: Callable[[torch.device], str | None] | None = None,
) -> Placement:
    """Where to run, after the GPU's trial. A slower route than was asked for costs one warning.

    Args:
        slowest: Below this route, raise. By default a named device or backend allows no step down.
        model_problem: Says why the model cannot run on a GPU, if it cannot.
    """
    check_choice("backend", backend, Backend)
    device = find_device(name)
    if device.type != "cuda":
        kernels_for(backend, device)  # Fail now, not at the first image.
        return Placement(device, backend, cuda_graphs)
    wanted = Route.PYTORCH if backend == "torch" else Route.GRAPHS if cuda_graphs else Route.TRITON
    if slowest is None:
        slowest = Route.CPU if name == "auto" and backend != "triton" else wanted
    route, problem = _fastest_route(device, model_problem)
    if route >= wanted:
        return Placement(device, backend, cuda_graphs)
    way, arguments = _SLOWER[route]
    if route < slowest:
        raise FastdetError(f"{problem}. To run {way}, pass {arguments}")
    warnings.warn(f"Running {way}. {problem}.", stacklevel=3)
    return placement_for(route, device, backend)


def placement_for(route: Route, device: torch.device, backend: Backend = "auto") -> Placement:
    if route is Route.CPU:
        return Placement(torch.device("cpu"), backend, False)
    return Placement(device, "torch" if route is Route.PYTORCH else backend, route is Route.GRAPHS)


def find_device(name: DeviceName) -> torch.device:
    """The device of this name, if it is present. A GPU gets its number, and is not used yet."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
        if device.type != "cuda":
            return try_arithmetic(device)
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (index := device.index) is None and count:
            with warnings.catch_warnings(action="ignore"):  # As in `verdicts._properties`.
                # Under torchrun, each rank has its own GPU.
                own = os.environ.get("LOCAL_RANK") if count > 1 else None
                index = int(own or torch.cuda.current_device())
        if index is None or index >= count:
            raise RuntimeError(f"PyTorch finds {count or 'no'} GPU{'s' * (count > 1)}")
        return torch.device("cuda", index)
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise FastdetError(
            f"device: expected auto, cpu, or a GPU that is present such as cuda:0, got {name!r} "
            f"({one_line(error)})"
        ) from error


def explain(verdict: Verdict, device: torch.device) -> str:
    return f"{Route(verdict.route + 1).title} failed on {device}: {verdict.problem}"


def _fastest_route(
    device: torch.device, model_problem: Callable[[torch.device], str | None] | None
) -> tuple[Route, str]:
    """The fastest route that works, and what stops the next."""
    if model_problem and (problem := model_problem(device)):
        return Route.CPU, problem
    verdict = verdict_on(device)
    if verdict.route != Route.CPU:
        try:
            try_arithmetic(device)
        except RuntimeError as error:  # The GPU may have become full or busy since its trial.
            verdict = Verdict(problem=one_line(error))
    if verdict.route == Route.GRAPHS:
        return Route.GRAPHS, ""
    return Route(verdict.route), f"{explain(verdict, device)}. `fastdet doctor` checks it again"
