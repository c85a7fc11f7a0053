"""What every kernel launch shares: the device guard, compiler options and grid arithmetic."""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime import driver

# In a whole grid: enough to fill the largest cards several times. For one image: about as many as
# run at once, so that a grid with nothing to do ends quickly.
_PROGRAMS, _PROGRAMS_PER_IMAGE = 2048, 256
_ALREADY_CURRENT = nullcontext()
OLDEST_CAPABILITY = 75
# Two threads that first use a kernel together would each compile it, or launch it half loaded.
_DISPATCHING = threading.RLock()
# Triton unloads a kernel that is freed. Plans and CUDA graphs go on using its bare handle.
_LOADED: set[Any] = set()


def launch_options(registers: int = 128, **more: object) -> dict[str, object]:
    """Without a register budget, ptxas spills a little to fit one more program on a processor."""
    return {"num_warps": 8, **({} if torch.version.hip else {"maxnreg": registers}), **more}


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` current. Triton launches on the current device, whichever holds the tensors."""
    if INTERPRETED:
        return _INTERPRETER_TURN
    if device.index is None or device.index == torch.cuda.current_device():
        return _ALREADY_CURRENT
    return torch.cuda.device(device)


def dispatch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> Any:
    """`kernel[grid](...)`, from any thread. The compiled kernel is returned, and stays loaded."""
    with _DISPATCHING:
        _LOADED.add(compiled := kernel[grid](*arguments, **options))
    return compiled


def striding_grid(batch: int, most_items: int, fewest_programs: int = 1) -> tuple[int, int]:
    """A grid whose programs step through each image's items, of which only the device knows."""
    return batch, max(fewest_programs, min(most_items, _PROGRAMS_PER_IMAGE, _PROGRAMS // batch))


def ceil_div(total: int, block: int) -> int:
    return -(-total // block)


def round_up(total: int, block: int) -> int:
    return ceil_div(total, block) * block


def block_size(length: int, largest: int) -> int:
    """The power of two that covers `length`, or `largest` if none up to it does."""
    return min(largest, 1 << (length - 1).bit_length())


@triton.jit
def _probe_kernel(out_ptr: tl.tensor) -> None:
    tl.store(out_ptr, 1)


INTERPRETED = not isinstance(_probe_kernel, triton.JITFunction)
_INTERPRETER_TURN = threading.RLock()  # It patches Triton for the whole process while it runs.


def probe(device: torch.device) -> None:
    """Raise whatever stops Triton from building and launching a kernel on `device`."""
    if device.type != "cuda" and not INTERPRETED:
        raise RuntimeError(
            "Triton needs a CUDA device, or TRITON_INTERPRET=1 set before Python starts"
        )
    with on_device(device):
        target = None if INTERPRETED else driver.active.get_current_target()
        if target and target.backend == "cuda" and target.arch < OLDEST_CAPABILITY:
            raise RuntimeError(f"expected sm_{OLDEST_CAPABILITY} or later, got sm_{target.arch}")
        dispatch(_probe_kernel, (1,), torch.empty(1, dtype=torch.int32, device=device))
