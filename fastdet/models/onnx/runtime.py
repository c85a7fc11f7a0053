"""Running a model in ONNX Runtime, on PyTorch's own memory."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdet.models.network import Forward
from fastdet_kernels.errors import FastdetError

CONF = "fastdet/conf"
"""A second input of graphs with NMS inside: the score below which they may drop a box."""
_ELEMENTS = {torch.float32: np.float32, torch.float16: np.float16}
_CUDA = "CUDAExecutionProvider"
# By default it times every convolution anew whenever the batch size changes, and rounds to TF32.
_CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": 0}
_LACK_OF_MEMORY = "Failed to allocate memory", "out of memory", "bad_alloc"
_FOR_A_GPU = (
    "For a GPU, run: pip uninstall -y onnxruntime && pip install --force-reinstall --no-deps "
    "onnxruntime-gpu (in a build for PyTorch's CUDA)"
)


def onnx_runtime(needed_by: str = "This model needs") -> Any:
    """The library, with its telemetry off."""
    if not find_spec("onnxruntime"):
        package = "onnxruntime-gpu" if torch.cuda.is_available() else "onnxruntime"
        raise FastdetError(f"{needed_by} ONNX Runtime. Run: pip install {package}")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # The call below comes too late for its first event.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def gpu_problem(content: bytes, device: torch.device) -> str | None:
    """Why ONNX Runtime cannot run this model on `device`, or None if it can."""
    try:
        with explaining(str(device)):
            open_session(content, device, 1)
    except FastdetError as error:
        return str(error)
    return None


@contextmanager
def explaining(origin: str, may_retry: bool = False) -> Iterator[None]:
    """Turn ONNX Runtime's errors, which share no base class, into ours."""
    try:
        yield
    except (FastdetError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        if may_retry and any(words in reason for words in _LACK_OF_MEMORY):
            raise torch.OutOfMemoryError(reason) from error  # A smaller batch is tried then.
        raise FastdetError(f"{origin}: ONNX Runtime cannot run it: {reason[:600]}") from error


def open_session(content: bytes, device: torch.device, threads: int) -> Any:
    runtime, on_gpu = onnx_runtime(), device.type == "cuda"
    if device.type != "cpu" and not (on_gpu and _CUDA in runtime.get_available_providers()):
        raise FastdetError(f"This build of ONNX Runtime cannot use {device}. {_FOR_A_GPU}")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Its errors are raised too, and its warnings are for exporters.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    # Between runs, its threads would spin on the cores that decode video.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    provider = (
        (_CUDA, {"device_id": device.index or 0} | _CUDA_OPTIONS)
        if on_gpu
        else "CPUExecutionProvider"
    )
    session = runtime.InferenceSession(
        content, options, [provider], enable_fallback=False, read_config_from_model=False
    )
    # Where CUDA's libraries do not load, it only logs that, and takes the CPU.
    if on_gpu and _CUDA not in session.get_providers():
        raise FastdetError(f"ONNX Runtime could not start on {device}. {_FOR_A_GPU}")
    return session


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    shape: tuple[int, ...]
    """For one image."""
    dtype: torch.dtype

    def binding(self, tensor: Tensor) -> tuple[Any, ...]:
        place = tensor.device.type, tensor.device.index or 0
        return self.name, *place, _ELEMENTS[self.dtype], tuple(tensor.shape), tensor.data_ptr()


@dataclass(frozen=True, repr=False)
class OnnxNetwork:
    origin: str
    content: bytes
    input: Port
    output: Port
    fixed_batch: int | None
    """The only batch size that the model takes, if it has one."""
    takes_conf: bool = False

    def prepare(self, device: torch.device, dtype: torch.dtype, triton: bool) -> Forward:
        # Lanes would each pad their few images to the fixed size.
        whole = (self.fixed_batch or 1) > 1
        run = partial(self._run, _Sessions(self.content, device))
        return Forward(run, recordable=False, uses_all_cores=whole, compiled=True, run_for_conf=run)

    def _run(self, sessions: "_Sessions", batch: Tensor, conf: float = 0) -> list[Tensor]:
        if batch.dtype is not self.input.dtype:  # The engine's second try, after an overflow.
            raise FastdetError(
                f"{self.origin}: its output holds NaN or infinity in fp16. Export it in fp32"
            )
        if batch.shape[1:] != self.input.shape:
            raise FastdetError(
                f"batch: expected images of {list(self.input.shape)}, got {list(batch.shape[1:])}"
            )
        # On a CPU, one image at a time stays in the cache.
        count, step = len(batch), self.fixed_batch or (max(1, len(batch)) if batch.is_cuda else 1)
        if missing := -count % step:
            batch = torch.cat([batch, batch[-1:].expand(missing, -1, -1, -1)])
        batch = batch.contiguous()
        table = batch.new_empty(len(batch), *self.output.shape, dtype=self.output.dtype)
        # ONNX Runtime changes the thread's current GPU, which `device_of` then restores.
        with explaining(self.origin, may_retry=True), torch.cuda.device_of(batch):
            session = sessions.for_this_thread()
            if batch.is_cuda:
                # ONNX Runtime has a stream of its own, and waits for that before it returns.
                torch.cuda.current_stream(batch.device).synchronize()
            # All are bound first, since each run leaves Python to start again from a cold cache.
            bindings = [session.io_binding() for _ in range(0, len(batch), step)]
            for index, bound in enumerate(bindings):
                part = slice(index * step, (index + 1) * step)
                bound.bind_input(*self.input.binding(batch[part]))
                bound.bind_output(*self.output.binding(table[part]))
                if self.takes_conf:  # A little lower, since an fp16 graph rounds it.
                    bound.bind_cpu_input(CONF, np.array(0.99 * conf, np.float32))
            for bound in bindings:
                session.run_with_iobinding(bound)
        return [table[:count]]


class _Sessions:
    """A session's threads are fixed: one session serves lanes of one core, and one the rest."""

    def __init__(self, content: bytes, device: torch.device) -> None:
        self._content, self._device, self._cores = content, device, torch.get_num_threads()
        self._opened: dict[tuple[int, int], Any] = {}
        self._opening = threading.Lock()

    def for_this_thread(self) -> Any:
        alone = torch.get_num_threads() == 1 or self._device.type != "cpu"
        threads = 1 if alone else self._cores  # Lanes of several cores share the session's threads.
        key = os.getpid(), threads  # A fork keeps no threads.
        if key not in self._opened:
            with self._opening:
                if key not in self._opened:
                    self._opened[key] = open_session(self._content, self._device, threads)
        return self._opened[key]
