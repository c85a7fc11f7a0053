"""What a source of frames gives the pipeline: `Begin`, a `Frame` for each picture, then `End`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fastdet.detections import Detections
from fastdet.inference.preprocess import Pixels, Staged
from fastdet.streams.stillness import StillFrames
from fastdet.threads.crew import Producer
from fastdet_kernels.errors import FastdetError

if TYPE_CHECKING:
    from fastdet.media.video.reader import VideoInfo


@dataclass(slots=True)
class Begin:
    """A video has been opened. It comes again if the video has to be read anew."""

    source: Any
    info: "VideoInfo"


@dataclass(slots=True)
class Frame:
    """A video's frame or an image's page. The pipeline turns its `picture` into `detections`."""

    source: Any
    index: int
    time: float | None
    picture: Pixels | None
    """None for a frame that needs no detection."""
    bgr: Callable[[], np.ndarray] | None = None
    """Gives the upright pixels, if they are kept."""
    held_bytes: int = 0
    """The size of what `bgr` keeps."""
    extra: Any = None
    """Whatever the source wants to pass to the consumer."""
    still: bool = False
    """It gets no detections, since it looks like its source's last frame that did."""
    staged: Staged | None = None
    detections: Detections | None = None


@dataclass(slots=True)
class End:
    source: Any
    error: FastdetError | None
    """Why reading stopped early, if it did."""


Event = Begin | Frame | End


class FrameSource(ABC):
    """One file's frames. A decoding thread reads it, and its events name it as `source`."""

    name: Path | str
    """A file's path, or what a feed is called in messages and records."""
    skips_still = False

    @abstractmethod
    def read(self) -> Producer[Begin | Frame]:
        """In between its events comes None, often enough to let the thread stop."""

    def events(self) -> Producer[Event]:
        try:
            yield from _marking_still(self.read()) if self.skips_still else self.read()
        except FastdetError as error:
            yield End(self, error)
        else:
            yield End(self, None)


def _marking_still(events: Producer[Begin | Frame]) -> Producer[Begin | Frame]:
    judge = StillFrames()
    with closing(events):
        for event in events:
            if isinstance(event, Frame) and event.picture and event.time is not None:
                event.still = judge.is_still(event.picture, event.time)
                event.picture = None if event.still else event.picture
            yield event
