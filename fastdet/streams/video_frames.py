"""`Detector.video`: the frames of videos and feeds, with their detections."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from fastdet.detections import Detections
from fastdet.inference.predictor import Predictor
from fastdet.media.choice import FrameChoice
from fastdet.streams.events import End, Event, Frame
from fastdet.streams.feeds import Feed, prepare_feeds
from fastdet.streams.files import VideoFile, damage_message
from fastdet.streams.pipeline import decoder_threads, run_pipeline
from fastdet_kernels.errors import FastdetError


@dataclass(frozen=True)
class VideoFrame:
    source: Path | str
    """A file's path, or the name of a feed. A camera's address has no password here."""
    index: int
    """Its number in the video, from 0, counting the frames that were not chosen or were dropped."""
    time: float
    """Seconds from the video's start. For a camera, the Unix time at which it was decoded."""
    detections: Detections
    _bgr: Callable[[], np.ndarray] = field(repr=False)
    still: bool = False
    """With `skip_still`: nothing had changed, so its detections are those of an earlier frame."""

    @cached_property
    def image(self) -> np.ndarray:
        """Upright BGR pixels, converted when first asked for."""
        return self._bgr()


def detect_videos(
    predictor: Predictor, paths: Sequence[Path], choice: FrameChoice, workers: int, skip_still: bool
) -> Generator[VideoFrame, None, None]:
    problems: dict[Path | str, str] = {}
    threads = decoder_threads(min(workers, len(paths)))

    def damage(path: Path, problem: str) -> None:
        problems.setdefault(path, damage_message(path, problem))

    sources = (
        VideoFile(x, choice, threads, partial(damage, x), keeps_pixels=True, skips_still=skip_still)
        for x in paths
    )
    with closing(run_pipeline(predictor, sources, workers, skips_still=skip_still)) as batches:
        yield from _frames(batches, problems)


def detect_feeds(
    predictor: Predictor, feeds: Sequence[Feed], skip_still: bool
) -> Generator[VideoFrame, None, None]:
    prepare_feeds(predictor, feeds)
    for feed in feeds:
        feed.skips_still = skip_still
    with closing(run_pipeline(predictor, feeds, len(feeds), live=True)) as batches:
        yield from _frames(batches, {})


def _frames(
    batches: Iterable[list[Event]], problems: dict[Path | str, str]
) -> Generator[VideoFrame, None, None]:
    """The batches' frames. After the last, this raises with each source's entry in `problems`."""
    latest: dict[Feed | VideoFile, Detections] = {}
    for events in batches:
        for source in {x.source for x in events if isinstance(x.source, Feed)}:
            source.received()
        for event in events:
            source, name = event.source, event.source.name
            if isinstance(event, End):
                latest.pop(source, None)
                if isinstance(source, Feed) and source.failure:
                    raise source.failure
                if event.error:
                    problems[name] = str(event.error)
                elif isinstance(source, Feed) and source.damage:
                    problems[name] = damage_message(name, source.damage)
            elif isinstance(event, Frame):
                found = latest[source] if event.still else event.detections
                assert found is not None
                assert event.time is not None
                assert event.bgr
                if source.skips_still:  # The caller gets a copy, which it may change.
                    latest[source], found = found, found[np.arange(len(found))]
                yield VideoFrame(name, event.index, event.time, found, event.bgr, event.still)
    if problems:
        raise FastdetError("\n".join(problems.values()))
