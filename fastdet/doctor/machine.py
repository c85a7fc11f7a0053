"""What is installed on this machine, and what a detector will run on."""

import platform
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version

import cv2
import torch

from fastdet.inference.placement import Placement
from fastdet.inference.verdicts import describe_gpu
from fastdet.ops.backends import uses_triton
from fastdet.options import Backend

_PACKAGES = ("fastdet", "torch", "triton", "numba", "numpy", "av")
_EXTRAS = ("pyarrow", "ray", "onnx", "onnxruntime", "onnxruntime-gpu", "onnxscript", "supervision")


def with_version(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"


def installed() -> Iterator[str]:
    yield f"Python {platform.python_version()} on {platform.platform()}"
    yield ", ".join([*map(with_version, _PACKAGES), f"OpenCV {cv2.__version__}"])
    yield f"Optional: {', '.join(map(with_version, _EXTRAS))}"
    yield f"cpu: {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    if torch.cuda.is_available():
        targets = torch._C._cuda_getArchFlags() if torch.backends.cuda.is_built() else "no GPU"
        yield f"PyTorch has code for {targets}, with CUDA {torch.version.cuda}"
        for index in range(torch.cuda.device_count()):
            yield f"cuda:{index}: {describe_gpu(torch.device('cuda', index))}"
    elif torch.version.cuda or torch.version.hip:
        yield "PyTorch finds no GPU or no driver"
    else:
        yield "This PyTorch has no GPU support"


def kernels_name(backend: Backend, device: torch.device) -> str:
    return "Triton" if uses_triton(backend, device) else "Numba"


def what_runs(placement: Placement) -> Iterator[str]:
    from fastdet_kernels.cpu.codegen.vectors import INSTRUCTION_SET

    device, backend, graphs = placement
    # The trial has tried Triton in a child. Here, a faulty kernel could end the report.
    triton = device.type == "cuda" and backend != "torch"
    yield f"Kernels: {'Triton' if triton else 'Numba'}, on {device}"
    if device.type == "cpu":
        ours = f"Winograd and direct kernels on {INSTRUCTION_SET}, in fp32"
        theirs = "PyTorch's, because Numba finds no AVX2, AVX-512 or NEON"
        yield f"Convolutions: {ours if INSTRUCTION_SET else theirs}"
    else:
        yield f"Convolutions: cuDNN{' and Triton' * triton}{', in CUDA graphs' * graphs}"
