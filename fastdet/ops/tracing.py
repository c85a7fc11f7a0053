"""Calls that PyTorch is recording into a graph. A kernel's result must not become its constant."""

from typing import cast

import torch
from torch._C import _get_dispatch_mode, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from fastdet.ops import backends, library
from fastdet.options import Backend
from fastdet_kernels.errors import FastdetError

_RECORDING_MODES = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY


def is_traced() -> bool:
    """Whether this thread is in `torch.compile`, `torch.export`, `torch.jit.trace` or `make_fx`."""
    if is_dynamo_compiling() or _is_tracing():
        return True
    return _len_torch_dispatch_stack() > 0 and any(map(_get_dispatch_mode, _RECORDING_MODES))


def kernels_for(backend: Backend, device: torch.device) -> backends.Kernels:
    """A backend's fixed-shape kernels, or while a graph is recorded, the operators for them."""
    if not is_traced():
        return backends.kernels_for(backend, device)
    refuse_onnx_export()
    if not is_dynamo_compiling() and _is_tracing():
        # A trace would keep none of the checks of shapes, on which the kernels rely.
        raise FastdetError(
            "of fastdet's ops, only nms and batched_nms work under torch.jit.trace. "
            "Use torch.export or torch.compile"
        )
    return cast(backends.Kernels, library.TracedKernels(backend))


def refuse_onnx_export() -> None:
    if not is_dynamo_compiling() and torch.onnx.is_in_onnx_export():
        raise FastdetError(
            "fastdet's ops cannot be exported to ONNX. Export the network without them, and run "
            "that file with fastdet.load"
        )


def refuse_export(name: str) -> None:
    """For a function whose Python code follows the data. `torch.compile` runs it between graphs."""
    if not is_dynamo_compiling() and is_traced():
        raise FastdetError(
            f"{name} cannot be traced or exported, since its lengths depend on the data. "
            "fastdet.ops.padded_nms works under torch.export"
        )
