"""The pool of threads that help with one computation: a kernel, a network or a list of images.

The caller always takes part, and never waits for a helper to start. So work may be nested, and goes
on at the speed of the threads that have a core.
"""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import TypeVar

_Part = TypeVar("_Part")
_Result = TypeVar("_Result")

_MOST_THREADS = 4096  # The pool starts a thread only when none is idle.


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """By process, since a fork keeps no threads."""
    return ThreadPoolExecutor(_MOST_THREADS, "fastdet")


def with_helpers(work: Callable[[int], None], threads: int) -> None:
    """Call `work(0)`, while helpers call it with 1 and up. They may start late, or never."""
    with suppress(RuntimeError):  # No thread starts once Python has begun to exit.
        for number in range(1, threads):
            _pool(os.getpid()).submit(work, number)
    work(0)


def in_parallel(
    work: Callable[[_Part], _Result], parts: Sequence[_Part], threads: int
) -> list[_Result]:
    """The result of `work` on each part. After an error, no further part begins."""
    if min(threads, len(parts)) <= 1:
        return [work(part) for part in parts]
    results = [Future[_Result]() for _ in parts]
    waiting = deque(zip(parts, results, strict=True))

    def take_parts(thread: int) -> None:
        with suppress(IndexError):
            while True:
                part, result = waiting.popleft()
                try:
                    result.set_result(work(part))
                except BaseException as error:
                    waiting.clear()
                    result.set_exception(error)

    try:
        with_helpers(take_parts, min(threads, len(parts)))
    finally:
        waiting.clear()
    return [result.result() for result in results]
