"""How many cores this process may keep busy, given its affinity and its container's quota."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def usable_cores() -> int:
    cores = len(_allowed_cpus())
    return min(cores, _quota() or cores)


@cache
def fit_torch_to_quota() -> None:
    """Lower PyTorch's default number of threads to the quota. A number that was chosen stays.

    PyTorch counts the host's cores. Threads beyond the quota spend it on waiting for each other.
    """
    import torch

    quota, threads = _quota(), torch.get_num_threads()
    is_chosen = any(map(os.environ.get, ("OMP_NUM_THREADS", "MKL_NUM_THREADS")))
    if quota is None or threads <= quota or is_chosen:
        return
    # PyTorch does not tell whether `set_num_threads` was called, but its default is one of these.
    if threads in (len(_allowed_cpus()), _physical_cores(), torch.get_num_interop_threads()):
        torch.set_num_threads(quota)


def _allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _physical_cores() -> int:
    folder = _ROOT / "sys/devices/system/cpu"
    return len({_text(folder / f"cpu{x}/topology/thread_siblings_list") for x in _allowed_cpus()})


@cache
def _quota() -> int | None:
    """The lowest CPU quota of this process's control groups, rounded up to whole cores."""
    quotas = []
    for group in _control_groups():
        version_1 = [_text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        with suppress(ValueError, ZeroDivisionError):  # No quota is "max", -1, or no file.
            allowed, period = map(int, _text(group / "cpu.max").split() or version_1)
            quotas += [math.ceil(allowed / period)] if allowed > 0 else []
    return min(quotas, default=None)


def _control_groups() -> Iterator[Path]:
    """The folders of the groups that may limit this process's CPU: its own, and those above."""
    own = {}
    for line in _text(_ROOT / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _text(_ROOT / "proc/self/mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        if (group := own.get(file_system.partition(" ")[0])) is not None:
            top, folder = mount.split()[3:5]
            # A container may see its own group at the top, under the name that the host gives it.
            below = group.relative_to(top) if group.is_relative_to(top) else PurePosixPath()
            yield from (_ROOT / folder.lstrip("/") / x for x in (below, *below.parents))


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
