"""Keeping jobs on one output folder apart. The system frees a lock when its holder dies."""

import json
import math
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import ne
from pathlib import Path

import filelock

from fastdet.files import naming, write_whole
from fastdet.interrupts import stop_if_interrupted
from fastdet.store.ledger import LEDGER
from fastdet_kernels.errors import FastdetError

SECONDS_FOR_WORKERS_TO_LEAVE = 20
"""How long the workers of a killed job may still hold their locks."""


class Busy(FastdetError):
    """Another process holds a lock."""


@contextmanager
def locked(entry: Path, seconds: float = math.inf) -> Iterator[None]:
    """Hold the lock beside a ledger's file, after waiting up to `seconds` for it."""
    path, deadline = entry.with_suffix(".lock"), time.monotonic() + seconds
    with naming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path, thread_local=False)
        while not lock.is_locked:
            try:
                lock.acquire(min(seconds, 0.2))
            except filelock.Timeout:
                stop_if_interrupted()
                if time.monotonic() >= deadline:
                    raise Busy(f"{path}: another run holds this lock") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def reserved(folder: Path, settings: list[str], paths: list[str]) -> Iterator[None]:
    """Announce a job in `folder`. Raises if a running job has other settings or any of the `paths`.

    Enter this under the folder's own lock. `settings` are digests, which are compared in order as
    far as both jobs have them.
    """
    announcements = folder / LEDGER / "running"
    for other in announcements.glob("*.json"):
        if running := _read_if_running(other):
            if any(map(ne, running["settings"], settings)):
                raise FastdetError(f"{folder}: another job is writing here, with other settings")
            if not set(running["paths"]).isdisjoint(paths):
                raise FastdetError(
                    f"{folder}: another job is working on the same sources. Wait for it to end"
                )
    own = announcements / f"{uuid.uuid4().hex}.json"
    try:
        with locked(own):
            write_whole(own, json.dumps({"settings": settings, "paths": paths}).encode())
            yield
    finally:
        _withdraw(own)


def _read_if_running(announcement: Path) -> dict[str, list[str]] | None:
    try:
        with locked(announcement, seconds=0):
            pass
    except Busy:
        with naming(announcement), suppress(FileNotFoundError):  # It may have ended just now.
            return dict(json.loads(announcement.read_bytes()))
    _withdraw(announcement)
    return None


def _withdraw(announcement: Path) -> None:
    for path in announcement, announcement.with_suffix(".lock"):
        with suppress(OSError):  # One that stays does no harm, since nobody holds its lock.
            path.unlink()
