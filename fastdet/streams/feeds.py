"""Sources whose frames come at their own pace: cameras, pipes and the user's own images."""

import atexit
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fastdet.addresses import is_address, parse_address
from fastdet.files import StrPath
from fastdet.inference.predictor import Predictor
from fastdet.inference.preprocess import Pixels
from fastdet.media.choice import FrameChoice
from fastdet.media.images import Image, Picture, as_picture
from fastdet.options import Color
from fastdet.streams.events import Begin, Frame, FrameSource
from fastdet.threads import CAMERA_THREAD
from fastdet.threads.crew import Producer
from fastdet_kernels.errors import FastdetError

STANDARD_INPUT = "-"
_SECONDS_BETWEEN_CHECKS = 0.02
_SECONDS_TO_STOP = 0.3


class Shot(Protocol):
    """One frame as it arrived."""

    index: int
    time: float

    def pixels(self) -> Pixels: ...
    def bgr(self) -> np.ndarray: ...


class Feed(FrameSource):
    """Frames from an iterator that may block. It runs in a thread that nothing waits long for.

    Attributes:
        is_camera: The newest frame wins. Only one is in the pipeline, until `received` is called.
        waits_for_first_result: The iterator is not asked for a second frame before `received`.
        dropped: How many chosen frames a newer one has replaced.
        failure: An exception of the user's own iterator, to be raised after its frames.
        damage: The first fault in a pipe's video. It is set before any frame that follows it.
    """

    name: str

    def __init__(
        self,
        name: str,
        shots: Callable[[threading.Event], Iterator[Shot]],
        choice: FrameChoice,
        is_camera: bool = False,
    ) -> None:
        self.name, self.is_camera, self.dropped = name, is_camera, 0
        self.failure: BaseException | None = None
        self.damage: str | None = None
        self._shots, self._choice = shots, choice
        self._changed, self._stopping = threading.Condition(), threading.Event()
        self._waiting: Shot | None = None
        self._has_ended = self._is_under_way = self._has_given_frames = False
        self.waits_for_first_result = False

    def received(self) -> None:
        """Say that a result of this feed has left the pipeline."""
        with self._changed:
            self._is_under_way = self.waits_for_first_result = False
            self._changed.notify_all()

    def note_damage(self, problem: str) -> None:
        self.damage = self.damage or problem

    def read(self) -> Producer[Begin | Frame]:
        started = time.time() if self.is_camera else 0.0
        end = started + (self._choice.end or math.inf)
        thread_name = CAMERA_THREAD if self.is_camera else "fastdet"
        thread = threading.Thread(None, self._pull, thread_name, (started, end), daemon=True)
        thread.start()
        if self.is_camera:
            atexit.register(self._wait_for, thread)
        try:
            while not (self._has_ended and self._waiting is None):
                if self.is_camera and time.time() >= end:  # Even if it is silent.
                    if not self._has_given_frames:
                        raise FastdetError(f"{self.name}: no frame came")
                    break
                shot = self._take()
                yield Frame(self, shot.index, shot.time, shot.pixels(), shot.bgr) if shot else None
        finally:
            self._stopping.set()
            self.received()
            thread.join(_SECONDS_TO_STOP)
            if not thread.is_alive():
                atexit.unregister(self._wait_for)
        if isinstance(self.failure, FastdetError):
            error, self.failure = self.failure, None
            raise error

    def _wait_for(self, thread: threading.Thread) -> None:
        """A camera's read calls back into Python, and would crash once that has shut down."""
        self._stopping.set()
        thread.join()

    def _take(self) -> Shot | None:
        with self._changed:
            if self._waiting is None or self._is_under_way:
                self._changed.wait(_SECONDS_BETWEEN_CHECKS)
            if self._waiting is None or self._is_under_way:
                return None
            shot, self._waiting, self._is_under_way = self._waiting, None, self.is_camera
            self._changed.notify_all()
            return shot

    def _pull(self, started: float, end: float) -> None:
        previous = None
        try:
            for shot in self._shots(self._stopping):
                if self._stopping.is_set() or shot.time >= end:
                    break
                self._has_given_frames = True
                if self._choice.wants(shot.index, shot.time - started, previous):
                    self._offer(shot)
                previous = shot.time - started
        except BaseException as error:
            self.failure = error
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _offer(self, shot: Shot) -> None:
        with self._changed:
            self.dropped += self._waiting is not None
            self._waiting = shot
            self._changed.notify_all()
            if not self.is_camera:
                self._changed.wait_for(self._may_go_on)

    def _may_go_on(self) -> bool:
        return self._stopping.is_set() or (
            self._waiting is None and not self.waits_for_first_result
        )


def is_feed(source: StrPath) -> bool:
    """Whether a source that the user named is a camera, standard input or a named pipe."""
    if source == STANDARD_INPUT or is_address(source):
        return True
    with suppress(OSError):
        return Path(source).is_fifo()
    return False


def open_feeds(
    sources: Iterable[StrPath], choice: FrameChoice, say: Callable[[str], None]
) -> list[Feed]:
    """A feed for each source. `say` is told when a camera is lost, and when it is back."""
    from fastdet.media.video.live import camera_frames
    from fastdet.media.video.pipes import pipe_frames

    def feed_of(source: StrPath) -> Feed:
        if is_address(source):
            address = parse_address(str(source))
            return Feed(
                address.label, partial(camera_frames, address, choice, say=say), choice, True
            )
        if not is_feed(source):
            raise FastdetError("cameras and pipes need a job of their own, without files")
        path = None if source == STANDARD_INPUT else Path(source)
        pipe: Feed = Feed(
            str(source), lambda _: pipe_frames(path, choice, pipe.note_damage), choice
        )
        return pipe

    feeds = list(map(feed_of, dict.fromkeys(sources)))
    for number, feed in enumerate(feeds):  # Cameras may differ only in what a label leaves out.
        if feed.name in (x.name for x in feeds[:number]):
            feed.name += f" ({number + 1})"
    return feeds


def prepare_feeds(predictor: Predictor, feeds: Sequence[Feed]) -> None:
    """Fit the feeds and the predictor to each other, before a live pipeline runs them."""
    for feed in feeds:
        # A CUDA graph is recorded before the first result. An iterator's CUDA calls would spoil it.
        feed.waits_for_first_result = predictor.engine.has_graphs
    if all(feed.is_camera for feed in feeds) and not predictor.options.tile:
        # A GPU would fill a larger batch with copies.
        predictor.batch_size = min(predictor.batch_size, len(feeds))


@dataclass
class _OwnImage:
    index: int
    time: float
    picture: Picture

    def pixels(self) -> Picture:
        return self.picture

    def bgr(self) -> np.ndarray:
        return self.picture.bgr()


def image_feed(images: Iterable[Image], color: Color, choice: FrameChoice) -> Feed:
    """The user's images, timed by when they come."""

    def shots(_: threading.Event) -> Iterator[Shot]:
        first = None
        for index, image in enumerate(images):
            now = time.monotonic()
            first = now if first is None else first
            pixels, order, _size = as_picture(image, color, choice.value_range)
            yield _OwnImage(index, round(now - first, 6), Picture(_copied(pixels), order))

    return Feed("frames", shots, choice)


def _copied(pixels: Any) -> Any:
    """A copy of the pixels, since a capture loop often fills one buffer again and again."""
    if not isinstance(pixels, Tensor):
        return pixels.copy()
    pixels = pixels.clone()
    torch.cuda.current_stream(pixels.device).synchronize()  # Other streams will read the copy.
    return pixels
