"""What a device can do: its precisions, and what its errors mean."""

from collections.abc import Sequence

import torch

from fastdet.options import Precision, check_choice
from fastdet_kernels.errors import FastdetError

DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int16": torch.int16,
}
_LACK_OF_MEMORY = (
    "out of memory",  # The CUDA driver, and Triton.
    "ALLOC_FAILED",  # cuBLAS, and cuDNN 8.
    "ALLOCATION_FAILED",  # cuDNN 9.
    "can't allocate memory",  # PyTorch on a CPU.
    "bad_alloc",
    "Failed to allocate",  # OpenCV and ONNX Runtime.
)


def try_arithmetic(device: torch.device) -> torch.device:
    """Raise whatever stops PyTorch from running a kernel on `device`. A bare fill may need none."""
    total = torch.ones(2, device=device).add(1).sum()
    if total.item() != 4:
        raise RuntimeError("its arithmetic is wrong")
    return total.device


def one_line(error: BaseException) -> str:
    """The gist of an error. Triton's compiler ends with it, after the source that it quotes."""
    lines = [x.strip() for x in str(error).splitlines() if x.strip()] or [type(error).__name__]
    quotes_source = lines[0].startswith("at ")
    return lines[-1 if quotes_source else 0].removesuffix(".")[:300]


def listed_device(names: Sequence[str]) -> str:
    """The one kind, "cpu" or "cuda", of several devices. This takes no memory on them."""
    gpus = {f"cuda:{index}" for index in range(torch.cuda.device_count())}
    if set(names) == {"cpu"} or set(names) <= gpus:
        return names[0].partition(":")[0]
    raise FastdetError(
        f"device: expected only cpu, or only GPUs that are present such as cuda:0,cuda:1, got "
        f"{','.join(names)!r}"
    )


def choose_precision(
    precision: Precision, device_type: str, fixed: Precision = "auto"
) -> Precision:
    """`fixed` is the model's only precision, if it has one."""
    check_choice("precision", precision, Precision)
    if fixed != "auto":
        if precision not in ("auto", fixed):
            raise FastdetError(
                f"precision: the model's file fixes it at {fixed}, got {precision}. Use auto"
            )
        return fixed
    if precision == "auto":
        return "fp16" if device_type == "cuda" else "fp32"
    return precision


def is_lack_of_memory(error: BaseException, batch_size: int | None = None) -> bool:
    # cuDNN passes over the plans that lack memory, and then says that it has none.
    no_plan = "unable to find an engine" in str(error) and batch_size != 1
    says_so = any(words in str(error) for words in _LACK_OF_MEMORY)
    return no_plan or says_so or isinstance(error, torch.OutOfMemoryError | MemoryError)
