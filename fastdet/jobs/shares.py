"""Dividing a job among processes. Each runs its share of the files as a lone process would."""

import math
import signal
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from fastdet.detector import Detector
from fastdet.files import OnFailure, SourceError
from fastdet.interrupts import Interrupted, deferred_signals
from fastdet.jobs.claims import OutputFolder
from fastdet.jobs.parts import Part, with_long_videos_cut
from fastdet.jobs.runner import Runner, RunOptions
from fastdet.jobs.sources import JobSource
from fastdet.jobs.tally import Tally
from fastdet.loading import load
from fastdet.options import DetectOptions
from fastdet.streams.pipeline import default_workers
from fastdet_kernels.errors import FastdetError

Share = list[JobSource]

_MOST_IMAGES = 1024
_SHARES_PER_WORKER = 4  # So that workers finish at about the same time.
_MOST_CRASHES_IN_A_ROW = 12


@dataclass(frozen=True)
class Job:
    """All that a worker process needs to run any share of a job."""

    model: tuple[tuple[str, Any], ...]
    """The arguments of `load`, apart from the device."""
    options: DetectOptions
    batch_size: int | None
    run_options: RunOptions
    folder: OutputFolder


class ShareResult(NamedTuple):
    tally: Tally
    failures: list[SourceError]


@lru_cache(maxsize=1)
def _detector(model: tuple[tuple[str, Any], ...], device: str) -> Detector:
    return load(**dict(model), device=device)


def run_share(job: Job, device: str, share: Share, update: Callable[[Tally], None]) -> ShareResult:
    if not job.folder.is_open():
        raise FastdetError(
            f"{job.folder.path}: a worker does not see this folder. Every machine needs the "
            "sources, the model and the output folder at the same paths"
        )
    failures: list[SourceError] = []
    predictor = _detector(job.model, device).predictor(job.options, job.batch_size)
    runner = Runner(predictor, job.run_options, failures.append, update)
    try:
        with deferred_signals(may_insist=False):  # Ray cancels a task by repeating Ctrl-C.
            deque(runner.run(share), maxlen=0)
    except Interrupted as interruption:
        signal.raise_signal(interruption.args[0])  # Now the signal may stop this worker.
        raise
    return ShareResult(runner.tally, failures)


class Shares:
    """The shares that wait for a worker, and the tally of those that have begun."""

    def __init__(
        self,
        job: Job,
        sources: Sequence[JobSource],
        workers: int,
        decoders: int,
        on_failure: OnFailure,
    ) -> None:
        """Each of the `workers` is a process that can use so many `decoders` on a long video."""
        options = job.run_options
        sources = with_long_videos_cut(job.folder, options.choice, sources, workers * decoders)
        parts: Share = [x for x in sources if isinstance(x, Part)]
        self._parts_left = Counter(x.whole for x in sources if isinstance(x, Part))
        # Long videos go first, and with their like, since a share lasts as long as its longest.
        videos = [x for x in sources if x.is_video and not isinstance(x, Part)]
        videos.sort(key=lambda x: -x.video_bytes)
        images = [source for source in sources if not source.is_video]
        at_once, shares = options.workers or default_workers(), workers * _SHARES_PER_WORKER
        self.waiting = deque[Share]()
        for files, size in (
            (parts, min(decoders, math.ceil(len(parts) / workers))),
            (videos, min(at_once, len(videos) // shares)),
            (images, min(_MOST_IMAGES, len(images) // shares)),
        ):
            size = max(1, size)
            self.waiting += (files[start : start + size] for start in range(0, len(files), size))
        self.running: dict[object, Tally] = {}
        self._finished, self._on_failure, self._crashes = Tally(), on_failure, 0
        self._suspects: set[JobSource] = set()
        self._most_crashes = _MOST_CRASHES_IN_A_ROW * workers

    @property
    def tally(self) -> Tally:
        return sum(self.running.values(), self._finished)

    def finished(self, key: object, share: Share, result: ShareResult) -> None:
        self.running.pop(key, None)
        self._finished, self._crashes = self._finished + result.tally, 0
        for failure in result.failures:
            self._on_failure(failure)
        self._after_parts(share)

    def crashed(self, key: object, share: Share) -> None:
        """Queue a dead worker's share again, in halves, until a file that kills it stands alone."""
        self.running.pop(key, None)
        if len(share) > 1:
            self.waiting += share[: len(share) // 2], share[len(share) // 2 :]
        elif share[0] not in self._suspects:
            self._suspects.add(share[0])
            self.waiting.append(share)
        elif isinstance(share[0], Part):
            self._after_parts(share)
        else:
            self._on_failure(SourceError(f"{share[0].path}: its worker died twice", share[0].path))
        self._crashes += 1
        if self._crashes > self._most_crashes:
            raise FastdetError("the workers keep dying. They may be out of memory")

    def _after_parts(self, share: Share) -> None:
        """Note that a share's parts have ended, and queue each video whose last part that was."""
        for video in (x.whole for x in share if isinstance(x, Part)):
            self._parts_left[video] -= 1
            if not self._parts_left[video]:
                self.waiting.appendleft([video])
