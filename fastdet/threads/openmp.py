"""Living beside PyTorch's OpenMP threads: limiting them, borrowing them, and forking."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import count
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from fastdet_kernels.cpu import threads

_SHARING = ContextVar("_SHARING", default=False)
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@cache
def libraries() -> list[Any]:
    found = ThreadpoolController().select(user_api="openmp").lib_controllers
    return [x for x in found if x.prefix != "vcomp"]  # Microsoft's count is not per thread.


def limit_threads(most: int) -> None:
    """Limit PyTorch's ops in this thread alone, which `torch.set_num_threads` cannot do."""
    torch.get_num_threads()  # PyTorch would set its own count at a thread's first op.
    for library in libraries():
        library.set_num_threads(most)


@cache
def survive_forks() -> None:
    """Limit a forked child to one thread. It would hang on OpenMP's, which a fork does not keep."""
    if libraries() and hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: limit_threads(1))


@contextmanager
def sharing_threads(share: bool = True) -> Iterator[None]:
    """Within this, kernels run on PyTorch's threads. Use it where they alternate with its ops.

    Those threads spin for milliseconds after each op, and would take cores from any others.
    """
    outer = _SHARING.set(share or _SHARING.get())
    try:
        yield
    finally:
        _SHARING.reset(outer)


def with_helpers(work: Callable[[int], None], most: int) -> None:
    """As `threads.with_helpers`, for work that any one of its calls would complete alone."""
    start_team = _team_starter() if most > 1 and _SHARING.get() else None
    if start_team is None:
        return threads.with_helpers(work, most)
    numbers, errors = count(), list[BaseException]()

    def take_part(_: object) -> None:
        try:
            if (number := next(numbers)) < most:
                work(number)
        except BaseException as error:  # Such as Ctrl-C, which cannot pass through OpenMP.
            errors.append(error)

    start_team(_Callback(take_part), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]


@cache
def _team_starter() -> Any:
    """What a compiler calls for `#pragma omp parallel`, in the library that PyTorch itself uses."""
    survive_forks()
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
