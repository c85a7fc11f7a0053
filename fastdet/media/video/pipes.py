"""Decoding video from a pipe, with the checks for damage that a file gets. Nothing here seeks."""

import io
import os
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import av

from fastdet.files import naming
from fastdet.media.choice import FrameChoice
from fastdet.media.video.container import ANY_TAGS, FORMATS, Opened, as_fraction, picture_track
from fastdet.media.video.decoder import checked_frames
from fastdet.media.video.frames import DecodedFrame, aspect_follower
from fastdet.media.video.live import QUICK_START, configure_live, upright
from fastdet.media.video.packets import Damage, read_packets
from fastdet_kernels.errors import FastdetError

_KEPT_BYTES = 4 << 20


def pipe_frames(path: Path | None, choice: FrameChoice, damage: Damage) -> Iterator[DecodedFrame]:
    """Every frame in a named pipe, or with None on standard input, timed from the first one."""
    label, problems = "standard input" if path is None else str(path), list[str]()
    index, seconds, offset = -1, 0.0, None
    with naming(label), open(os.dup(0) if path is None else path, "rb", 0) as file:  # noqa: PTH123
        options, pipe = {"format_whitelist": FORMATS, **QUICK_START}, _Pipe(file)
        try:
            with av.open(pipe, "r", container_options=options, **ANY_TAGS) as container:
                stream = picture_track(label, container, choice.track)
                configure_live(stream)
                aspect = aspect_follower(stream)
                tick, period = as_fraction(stream.time_base), 1 / float(stream.guessed_rate or 25)
                video = Opened(Path(label), container, stream, tick, choice.track, size=0)
                packets = read_packets(video, problems.append, lambda: nullcontext(pipe.ends()))
                for index, frame in enumerate(checked_frames(video, packets, problems.append)):
                    following = seconds + period if index else 0.0
                    stamp = None if frame.pts is None else float(frame.pts * tick)
                    if stamp is not None and (offset is None or stamp + offset < seconds):
                        offset = following - stamp  # At the start, and where the clock jumps back.
                    seconds = following if stamp is None or offset is None else stamp + offset
                    if problems:
                        damage(f"{problems[0]}, near {seconds:.1f} s")
                        problems.clear()
                    yield upright(label, choice, index, seconds, frame, aspect())
        except av.FFmpegError as error:
            problems.append(str(error.strerror))
    if index < 0:
        raise FastdetError(
            f"{label}: no video came. An MP4 file can be piped only if its index is at its start"
        )
    if problems:
        damage(f"{problems[0]}, after {seconds:.1f} s")


class _Pipe:
    """A pipe that keeps its first and last bytes, which tell whether its video was whole."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._head, self._tail, self._size = file, bytearray(), bytearray(), 0

    def read(self, size: int) -> bytes:
        block = self._file.read(size)
        self._head += block[: _KEPT_BYTES - len(self._head)]
        self._tail += block
        del self._tail[:-_KEPT_BYTES]
        self._size += len(block)
        return block

    def ends(self) -> Any:
        """The pipe's content as a file, with zeros in the middle. This waits for the rest of it."""
        goal = self._size + _KEPT_BYTES // 2
        while self._size < goal and self.read(2**16):
            pass
        return _Hollow(bytes(self._head), bytes(self._tail), self._size)


class _Hollow(io.RawIOBase):
    """A file of `size` bytes that has zeros between its `head` and its `tail`."""

    def __init__(self, head: bytes, tail: bytes, size: int) -> None:
        self._head, self._tail, self._size, self._place = head, tail, size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def read(self, size: int = -1) -> bytes:
        start, tail_start = self._place, self._size - len(self._tail)
        self._place = end = max(start, self._size if size < 0 else min(start + size, self._size))
        before_tail = max(0, min(end, tail_start) - start)
        in_tail = self._tail[max(0, start - tail_start) : max(0, end - tail_start)]
        return self._head[start : start + before_tail].ljust(before_tail, b"\0") + in_tail
