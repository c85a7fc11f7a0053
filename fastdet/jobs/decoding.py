"""The decoding threads' side of a job: each of its files or feeds as a source of frames."""

import threading
from contextlib import closing
from fractions import Fraction

from fastdet.jobs.feed_writer import LiveSource
from fastdet.jobs.writers import Writer
from fastdet.media.choice import FrameChoice
from fastdet.store.records import Record
from fastdet.streams.events import Begin, Event, Frame, FrameSource
from fastdet.streams.feeds import Feed
from fastdet.streams.files import ImageFile, VideoFile
from fastdet.threads.crew import Producer
from fastdet_kernels.errors import FastdetError

# The most pixels in one frame each of all videos being drawn. Their codecs keep dozens of frames.
_MOST_DRAWN_PIXELS = 3840 * 2160
_SECONDS_BETWEEN_CHECKS = 0.05
_NOMINAL_RATE = Fraction(25)  # For a feed's drawn video, whose frames keep their own times.


class DrawingRoom:
    """Limits how many large videos are drawn at once."""

    def __init__(self) -> None:
        self._pixels: dict[object, int] = {}
        self._left = threading.Condition()

    def enter(self, video: object, pixels: int) -> Producer[Begin | Frame]:
        while True:
            with self._left:
                others = sum(self._pixels.values())
                if not others or others + pixels <= _MOST_DRAWN_PIXELS:
                    self._pixels[video] = pixels
                    return
                self._left.wait(_SECONDS_BETWEEN_CHECKS)
            yield None

    def leave(self, video: object) -> None:
        with self._left:
            self._pixels.pop(video, None)
            self._left.notify_all()


class SourceReader(FrameSource):
    """Reads the frames of a file or a feed that its writer still needs.

    A frame that an earlier run recorded has that record as its `extra`, and is not detected again.

    Attributes:
        feed: The camera or pipe, if it is one.
        pending: How many frames a video should still give. None until it has begun.
        write_error: Set when writing fails, to make the decoding thread give up on this source.
        last_detected: The record that a still frame repeats.
    """

    last_detected: Record

    def __init__(
        self,
        writer: Writer,
        choice: FrameChoice,
        skips_still: bool,
        threads: int,
        room: DrawingRoom | None,
        least_jpeg_side: int | None,
    ) -> None:
        source, self._least_jpeg_side = writer.source, least_jpeg_side
        self.feed = source.feed if isinstance(source, LiveSource) else None
        self.name = self.feed.name if self.feed else source.path
        self.writer, self._choice, self._threads, self._room = writer, choice, threads, room
        self.write_error: FastdetError | None = None
        self.pending: int | None = None
        self.skips_still, self.has_new_results = skips_still, False

    def events(self) -> Producer[Event]:
        try:
            yield from super().events()
        finally:
            if self._room:
                self._room.leave(self)

    def read(self) -> Producer[Begin | Frame]:
        source = self.writer.source
        try:
            self.writer.open()
            if self.feed:
                yield from self._feed_frames(self.feed)
            elif self.writer.needs_frames:
                yield from self._frames() if source.is_video else self._pages()
        except FastdetError:
            raise
        except Exception as error:  # A library's surprise at one file must not cost the others.
            raise FastdetError(f"{self.name}: reading failed with {error!r}") from error

    def _feed_frames(self, feed: Feed) -> Producer[Begin | Frame]:
        """A feed's frames, numbered on from those that it has stored."""
        from fastdet.media.video.reader import VideoInfo

        writer, aspect = self.writer, None
        first = writer.after.frame + 1 if writer.after else 0
        with closing(feed.read()) as frames:
            for frame in frames:
                if self.write_error:
                    return
                if feed.damage:
                    writer.note_damage(feed.damage)
                if isinstance(frame, Frame):
                    if writer.draws and frame.picture and frame.picture.pixel_aspect != aspect:
                        aspect = frame.picture.pixel_aspect
                        shape = Fraction(aspect).limit_denominator(2**12)
                        yield Begin(self, VideoInfo(_NOMINAL_RATE, 0, shape))
                    frame.source, frame.index = self, first + frame.index
                    frame.bgr = frame.bgr if writer.draws or writer.keeps_pictures else None
                yield frame
        if feed.failure:
            raise feed.failure
        if feed.damage:
            writer.note_damage(feed.damage)

    def _pages(self) -> Producer[Begin | Frame]:
        writer, pages = self.writer, 0
        image = ImageFile(
            writer.source.path,
            self._choice.value_range,
            True,
            keeps_pixels=True,
            least_jpeg_side=self._least_jpeg_side,
        )
        try:
            for page in image.read():
                if self.write_error:
                    return
                assert isinstance(page, Frame)
                if not writer.draws_page(pages):
                    page.bgr, page.held_bytes = None, 0
                page.source, pages = self, pages + 1
                yield self._with_stored_record(page)
        except FastdetError as error:
            if not pages:
                raise
            writer.note_damage(f"{error}. The pages before frame {pages} are kept")

    def _frames(self) -> Producer[Begin | Frame]:
        from fastdet.media.video.container import open_video

        writer, path = self.writer, self.writer.source.path
        if writer.draws and self._room:
            with open_video(path, self._choice.track) as opened:
                pixels = opened.stream.codec_context.width * opened.stream.codec_context.height
            yield from self._room.enter(self, pixels)
        video = VideoFile(
            path, self._choice, self._threads, writer.note_damage, writer.after, writer.draws
        )
        with closing(video.read()) as events:
            for event in events:
                if self.write_error:
                    return
                if event is not None:
                    event.source = self
                if not isinstance(event, Frame):
                    yield event
                    continue
                yield self._with_stored_record(event) if writer.draws else event
                if event.index > writer.until:
                    return

    def _with_stored_record(self, frame: Frame) -> Frame:
        if stored := next(self.writer.stored, None):
            if stored["frame"] != frame.index:
                raise FastdetError(
                    f"{self.writer.source.path}: its records do not match its frames. "
                    "Delete its results to redo them"
                )
            frame.extra, frame.picture = stored, None
        return frame
