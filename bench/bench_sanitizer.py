"""The Triton kernels under NVIDIA's compute-sanitizer, on the work in `bench/workloads.py`."""

import ast
import os
import shutil
import subprocess
import sys

import pytest

from bench.inputs import DEVICE, need_reference_data
from bench.workloads import WORKLOADS
from tests.paths import ROOT

SANITIZER = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
FOUND_ERRORS, CAN_RUN = 99, DEVICE.type == "cuda" and SANITIZER
pytestmark = pytest.mark.skipif(not CAN_RUN, reason="needs a GPU and compute-sanitizer")


def kernel_names():
    """Only these are checked. Checking cuDNN's kernels too would take most of the time."""
    paths = [*ROOT.glob("kernels/fastdet_kernels/gpu/**/*.py"), ROOT / "bench/planted_fault.py"]
    return {
        node.name
        for path in paths
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.FunctionDef)
        and "jit" in str([*map(ast.unparse, node.decorator_list)])
    }


def sanitize(tool, module, *words):
    command = [
        SANITIZER, f"--tool={tool}", f"--error-exitcode={FOUND_ERRORS}", "--launch-timeout=0",
        "--print-limit=10", "--show-backtrace=device",
        # PyTorch makes calls that it expects to fail. The padding keeps a neighbour out of reach.
        *["--report-api-errors=no", "--padding=1024"] * (tool == "memcheck"),
        *(f"--kernel-name=kernel_name={name}" for name in sorted(kernel_names())),
        sys.executable, "-m", module, *words,
    ]  # fmt: skip
    # Inside one of PyTorch's large cached blocks, no access is out of bounds.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, env=environment, text=True, **streams)


def test_a_planted_fault_is_found():
    """Without this, a clean run might mean that the sanitizer checked nothing."""
    done = sanitize("memcheck", "bench.planted_fault")
    assert "Invalid __global__ write" in done.stdout, done.stdout


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_clean(model_folder, tool, workload):
    if workload == "video":
        need_reference_data()
    done = sanitize(tool, "bench.workloads", workload, model_folder)
    assert done.returncode == 0, done.stdout
    assert "SUMMARY: 0 " in done.stdout, done.stdout
