"""The hardware, versions and code that a run measures. As a program, it prints the first two."""

import hashlib
import json
import platform
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version

from tests.paths import ROOT

_PACKAGES = "torch torchvision triton numba numpy av onnxruntime openvino nncf ncnn"
_SECONDS_TO_ANSWER = 120


def describe_run(commit=None):
    """A child asks for the hardware, which keeps PyTorch and CUDA out of this process."""
    try:
        command = [sys.executable, "-m", "bench.machine"]
        answer = subprocess.check_output(command, cwd=ROOT, timeout=_SECONDS_TO_ANSWER)
    except subprocess.SubprocessError as error:
        raise SystemExit(f"PyTorch does not start here, so nothing can run: {error}") from error
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": commit or _output("git", "--git-dir=.git", "describe", "--always", "--dirty"),
        "source": source_digest(),
        **json.loads(answer.splitlines()[-1]),
    }


def source_digest(root=ROOT):
    """Names the product's code, also in a copy without git."""
    digest = hashlib.sha256()
    for path in sorted([*root.glob("fastdet/**/*.py"), *root.glob("kernels/**/*.py")]):
        digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:12]


def _output(*command):
    with suppress(OSError, subprocess.SubprocessError):
        options = {"cwd": ROOT, "stderr": subprocess.DEVNULL, "text": True, "timeout": 20}
        return subprocess.check_output(command, **options).strip()
    return None


def _hardware_and_versions():
    import torch
    from pytest_benchmark.plugin import get_cpu_info

    from fastdet_kernels.cpu.codegen.vectors import INSTRUCTION_SET, WIDTH

    versions = {"Python": platform.python_version()}
    for package in _PACKAGES.split():
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    with suppress(ImportError):
        versions["OpenCV"] = import_module("cv2").__version__
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    if gpu:
        driver = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        versions |= {"CUDA": torch.version.cuda, "driver": driver and driver.split()[0]}
        with suppress(RuntimeError):
            versions["cuDNN"] = torch.backends.cudnn.version()
    return {
        "gpu": gpu,
        "cpu": get_cpu_info().get("brand_raw") or platform.machine(),
        "vectors": f"{INSTRUCTION_SET} ({32 * WIDTH} bits)" if INSTRUCTION_SET else None,
        "threads": torch.get_num_threads(),
        "versions": versions,
    }


if __name__ == "__main__":
    print(json.dumps(_hardware_and_versions()))
