"""The one choice of what runs a network: our CPU kernels, cuDNN with Triton, or plain PyTorch."""

from typing import Literal

import numpy as np
import torch

from fastdet.backends.forward import Forward, Network
from fastdet.graph.graph import Graph

Runner = Literal["fastdet's CPU kernels", "cuDNN and Triton", "PyTorch"]


def runner_for(device: torch.device, dtype: torch.dtype, triton: bool) -> Runner:
    """What runs a graph on this device, in this precision."""
    if device.type != "cpu":
        return "cuDNN and Triton" if triton else "PyTorch"
    from fastdet_kernels.cpu.codegen.vectors import INSTRUCTION_SET

    has_kernels = INSTRUCTION_SET and dtype in (torch.float32, torch.int16)
    return "fastdet's CPU kernels" if has_kernels else "PyTorch"


def int16_problem(network: Graph | Network, device: torch.device) -> str | None:
    """Why this network cannot multiply in int16 on this device, and what to use. None if it can."""
    if device.type != "cpu":
        return f"int16 is for a CPU. On {device}, use fp16, or else name the device cpu"
    from fastdet_kernels.cpu.codegen.vectors import MULTIPLIES_INT16

    if not MULTIPLIES_INT16:
        return "int16 needs an x86 processor with AVX2 or AVX-512. On this one, use fp32"
    if not isinstance(network, Graph):
        return "int16 needs a model that runs on fastdet's own kernels. For this one, use auto"
    return None


def prepare(
    network: Graph | Network, device: torch.device, dtype: torch.dtype, triton: bool
) -> Forward:
    """The network, ready to run. Each backend is imported only if it is chosen."""
    if device.type == "cpu":
        _keep_freed_memory()
    if not isinstance(network, Graph):
        return network.prepare(device, dtype, triton)
    match runner_for(device, dtype, triton):
        case "fastdet's CPU kernels":
            from fastdet.backends.cpu.program import CpuProgram

            program = CpuProgram(network, dtype is torch.int16)
            return Forward(program, False, compiled=program.compiled, run_for_conf=program)
        case "cuDNN and Triton":
            from fastdet.backends.gpu import gpu_forward

            return gpu_forward(network, device, dtype)
        case "PyTorch":
            return Forward(network.to(device, dtype), recordable=True)


def _keep_freed_memory() -> None:
    """Spare each call the page faults of fresh memory, which can double a network's time.

    glibc keeps freed blocks up to the size of the largest that it has seen freed, to 32 MiB.
    """
    np.empty(31 << 20, np.uint8)
