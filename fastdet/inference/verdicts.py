"""Which route works on a GPU, as found by a trial in a child process and then kept on disk."""

import ctypes
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from enum import IntEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import platformdirs
import torch

import fastdet_kernels
from fastdet.files import write_whole
from fastdet_kernels.errors import FastdetError

MOST_SECONDS_FOR_A_STEP = 120.0
"""A trial that reports nothing for so long is taken to hang."""
_LONGEST_LOG = 6000
_STOPPED_FROM_OUTSIDE = -2, -9, -15  # Ctrl-C, a kill for lack of memory, and a shutdown.


class Route(IntEnum):
    """The ways to run a detector, slowest first. Each on a GPU needs the one before it."""

    CPU, PYTORCH, TRITON, GRAPHS = range(4)

    @property
    def title(self) -> str:
        return ("the CPU", "PyTorch", "Triton kernels", "CUDA graphs")[self]


ROUTES = Route.PYTORCH, Route.TRITON, Route.GRAPHS


@dataclass
class Verdict:
    route: int = Route.CPU
    """The fastest `Route` that gave the CPU's detections."""
    problem: str = ""
    """Why the next route failed, in one line."""
    lasts: bool = True
    """False if the GPU was full or busy, which says nothing of the next time."""
    log: str = ""
    """What a bug report needs."""


_THIS_PROCESS: dict[torch.device, Verdict] = {}


def verdict_on(device: torch.device, afresh: bool = False) -> Verdict:
    """The kept verdict for this card, driver and software. A trial runs if there is none."""
    if afresh or device not in _THIS_PROCESS:
        path = platformdirs.user_cache_path("fastdet") / "gpus" / f"{_setup_digest(device)}.json"
        _THIS_PROCESS[device] = (not afresh and _read(path)) or _try_once(device, path, afresh)
    return _THIS_PROCESS[device]


def describe_gpu(device: torch.device) -> str:
    gpu = _properties(device)
    size, capability = f"{gpu.total_memory >> 30} GiB", f"sm_{gpu.major}{gpu.minor}"
    return f"{gpu.name}, {size}, {capability}, driver {_driver_version()}"


def _properties(device: torch.device) -> Any:
    # PyTorch's first CUDA call warns at length of a card that is too old, as the verdict will.
    with warnings.catch_warnings(action="ignore"):
        return torch.cuda.get_device_properties(device)


def _driver_version() -> str:
    with suppress(OSError):
        return Path("/sys/module/nvidia/version").read_text("ascii").strip()
    version = ctypes.c_int()
    with suppress(OSError, AttributeError):  # Windows and WSL tell only their CUDA version.
        library = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        library.cuDriverGetVersion(ctypes.byref(version))
    major, rest = divmod(version.value, 1000)
    return f"for CUDA {major}.{rest // 10}" if major else "unknown"


def _setup_digest(device: torch.device) -> str:
    """Changes with the card, its driver, PyTorch, Triton or any file of fastdet."""
    triton = find_spec("triton")
    files = [triton.origin] if triton and triton.origin else []
    for package in Path(__file__).parents[1], Path(fastdet_kernels.__file__).parent:
        for parent, folders, names in os.walk(package):
            folders[:] = [x for x in folders if x != "__pycache__"]
            files += [f"{parent}/{x}" for x in names if x.endswith(".py")]
    stamps = sorted((x.st_size, x.st_mtime_ns) for x in map(os.stat, files))
    card = describe_gpu(device), str(getattr(_properties(device), "uuid", ""))
    return hashlib.sha256(repr((card, str(torch.__version__), stamps)).encode()).hexdigest()[:24]


def _read(path: Path) -> Verdict | None:
    with suppress(OSError, ValueError, TypeError):
        return Verdict(**json.loads(path.read_bytes()))
    return None


def _try_once(device: torch.device, path: Path, afresh: bool) -> Verdict:
    """Threads and processes that start together wait for one trial."""
    import filelock
    from rich.console import Console

    with ExitStack() as stack:
        with suppress(OSError):  # Without a writable cache, each process has its own trial.
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock")))
        if not afresh and (kept := _read(path)):
            return kept
        with Console(stderr=True).status(f"Checking {device}, and compiling its kernels"):
            verdict = _run_trial(device)
        if verdict.lasts:
            with suppress(FastdetError):
                write_whole(path, json.dumps(asdict(verdict)).encode())
        return verdict


def _run_trial(device: torch.device) -> Verdict:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        findings, printed = Path(folder, "findings"), Path(folder, "printed")
        findings.touch()
        command = [sys.executable, "-P", "-m", "fastdet.doctor.trial", str(device), str(findings)]
        # The child must import the very packages that this process did.
        found_in = os.pathsep.join(str(Path(x).absolute()) for x in sys.path)
        environment = os.environ | {"PYTHONPATH": found_in, "PYTHONFAULTHANDLER": "1"}
        try:
            with printed.open("wb") as file:
                child = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment
                )
        except OSError as error:
            return Verdict(problem=f"the check could not start: {error}", lasts=False)
        status = _wait_for(child, findings)
        verdict = Verdict()
        for line in findings.read_text("ascii").split("\n")[:-1]:
            fields = json.loads(line)
            verdict = Verdict(**asdict(verdict) | fields | {"log": verdict.log + fields["log"]})
        if verdict.route != Route.GRAPHS:
            verdict.problem = verdict.problem or _sudden_end(status)
            verdict.lasts &= status not in _STOPPED_FROM_OUTSIDE
            verdict.log += printed.read_text("utf-8", "replace")[-_LONGEST_LOG:]
        return verdict


def _sudden_end(status: int | None) -> str:
    if status is None:
        return f"the check hung for {MOST_SECONDS_FOR_A_STEP:.0f} s"
    return f"the check crashed ({signal.strsignal(-status) if status < 0 else f'status {status}'})"


def _wait_for(child: "subprocess.Popen[bytes]", findings: Path) -> int | None:
    """The trial's exit status, or None if it stops making progress."""
    try:
        reported, since = 0, time.monotonic()
        while time.monotonic() < since + MOST_SECONDS_FOR_A_STEP:
            with suppress(subprocess.TimeoutExpired):
                return child.wait(0.5)
            if (size := findings.stat().st_size) > reported:
                reported, since = size, time.monotonic()
        return None
    finally:
        child.kill()
        with suppress(subprocess.TimeoutExpired):  # A process stuck in the driver cannot be killed.
            child.wait(5)
