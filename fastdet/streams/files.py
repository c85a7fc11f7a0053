"""Image and video files as sources of frames."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fastdet.media.choice import FrameChoice, Position, ValueRange
from fastdet.media.images import read_image, read_picture, read_pictures
from fastdet.streams.events import Begin, Frame, FrameSource
from fastdet.threads.crew import Producer

if TYPE_CHECKING:
    from fastdet.media.video.packets import Damage


@dataclass(eq=False)
class ImageFile(FrameSource):
    """Each page of an image file. Without `pages`, a file that has several is an error."""

    path: Path
    value_range: ValueRange | None
    pages: bool
    keeps_pixels: bool = False
    least_jpeg_side: int | None = None

    def __post_init__(self) -> None:
        self.name = self.path

    def read(self) -> Producer[Begin | Frame]:
        arguments = self.path, self.value_range, self.least_jpeg_side
        pages = read_pictures(*arguments) if self.pages else [read_picture(*arguments)]
        for index, picture in enumerate(pages):
            frame = Frame(self, index, None, picture)
            if self.keeps_pixels and picture.full_size:
                frame.bgr = partial(read_image, self.path, self.value_range)
            elif self.keeps_pixels:
                frame.bgr, frame.held_bytes = picture.bgr, picture.pixels.nbytes
            yield frame


@dataclass(eq=False)
class VideoFile(FrameSource):
    """The chosen frames of a video file. The arguments are those of `read_video`."""

    path: Path
    choice: FrameChoice
    threads: int
    damage: "Damage"
    after: Position | None = None
    keeps_pixels: bool = False
    skips_still: bool = False

    def __post_init__(self) -> None:
        self.name = self.path

    def read(self) -> Producer[Begin | Frame]:
        from fastdet.media.video.reader import VideoInfo, read_video

        reading = read_video(self.path, self.choice, self.threads, self.damage, self.after)
        with closing(reading):
            for item in reading:
                if item is None:
                    yield None
                elif isinstance(item, VideoInfo):
                    yield Begin(self, item)
                elif self.keeps_pixels:
                    yield Frame(self, item.index, item.time, item.pixels(), item.bgr, item.nbytes)
                else:
                    yield Frame(self, item.index, item.time, item.pixels())


def damage_message(source: Path | str, problem: str) -> str:
    name = "standard input" if source == "-" else source
    return f"{name}: damaged: {problem}. The frames that decode are kept"
