"""Scattered frames of a video, without decoding what lies between them.

One pass over the packets serves them all, and works where a file has no index or its clock jumps.
"""

import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice, pairwise, tee
from pathlib import Path

from fastdet.media.choice import FrameChoice, Position
from fastdet.media.video.clock import is_timed_by_dts, steadied
from fastdet.media.video.container import Opened, open_video
from fastdet.media.video.decoder import LONGEST_GROUP, decode, read_headers
from fastdet.media.video.frames import DecodedFrame
from fastdet.media.video.packets import Packet, ignore, read_packets
from fastdet.media.video.reader import VideoInfo, read_video
from fastdet_kernels.errors import FastdetError

Span = tuple[float, float]
"""A start and an end in seconds, both included."""

_SAME_TIME = 1e-4
_LONGEST_REORDERING = 17  # Frames.


class Seeker:
    """Gives a video's frames with the times and pixels that `read_video` gives them."""

    def __init__(self, path: Path, choice: FrameChoice, is_damaged: bool) -> None:
        """`choice` says which track and which range of values, and takes every frame."""
        self._path, self._choice, self._threads = path, choice, os.cpu_count() or 1
        self._is_damaged = is_damaged
        with closing(read_video(path, choice, 1, ignore)) as reading:
            self.info = next(x for x in reading if isinstance(x, VideoInfo))
            self._first = next(x for x in reading if isinstance(x, DecodedFrame))

    def at(self, positions: Iterable[Position]) -> Generator[DecodedFrame, None, None]:
        """One frame for each position. They must be in order, without repeats."""
        wanted, ahead = tee(positions)
        with closing(self.within((x.time, x.time) for x in ahead)) as frames:
            for position in wanted:
                frame = next(frames, None)
                if frame is None or abs(frame.time - position.time) > _SAME_TIME:
                    break
                yield replace(frame, index=position.frame)
            else:
                return
        with closing(self._every_frame()) as frames:  # The stamps misled, so frames are counted.
            for missed in chain([position], wanted):
                if not (frame := next((x for x in frames if x.index == missed.frame), None)):
                    raise FastdetError(f"{self._path}: there is no frame {missed.frame:,}")
                yield frame

    def within(self, spans: Iterable[Span]) -> Generator[DecodedFrame, None, None]:
        """The frames in any of the spans, which are in order. A frame's `index` is not kept."""
        remaining = iter(spans)
        span = next(remaining, None)
        with closing(self._skipping(lambda: span[0] if span else math.inf)) as frames:
            while span and (frame := next(frames, None)):
                while span and frame.time > span[1] + _SAME_TIME:
                    span = next(remaining, None)
                if span and frame.time >= span[0] - _SAME_TIME:
                    yield frame

    def _every_frame(self) -> Generator[DecodedFrame, None, None]:
        with closing(read_video(self._path, self._choice, self._threads, ignore)) as reading:
            yield from (x for x in reading if isinstance(x, DecodedFrame))

    def _skipping(self, goal: Callable[[], float]) -> Generator[DecodedFrame, None, None]:
        """Frames in order. `goal` gives the time that is wanted next, and earlier ones may lack."""
        with open_video(self._path, self._choice.track) as video:
            kind = "dts" if is_timed_by_dts(video) else "pts"
            tick, period = video.time_base, 1 / self.info.rate
            packets = steadied(video, read_packets(video, ignore), round(period / tick))
            if (first := getattr(self._first.decoded, kind)) is None:
                kind, tick, packets, first = "dts", period, _counted(packets), self._first_count()
            if first is None:
                yield from self._every_frame()
                return
            origin, time = float(first * tick) - self._first.time, self._first.time
            lead = float(_LONGEST_REORDERING * period) if kind == "dts" else -_SAME_TIME
            needed = _needed(video, packets, kind, lambda: (origin + goal() - lead) / tick)
            for frame in decode(video, needed, self._threads, ignore):
                stamp = getattr(frame, kind)
                time = time + period if stamp is None else float(stamp * tick) - origin
                yield replace(self._first, time=round(time, 6), decoded=frame)

    def _first_count(self) -> int | None:
        """The packet that gives the first frame, if each later packet seems to give one more."""
        with open_video(self._path, self._choice.track) as video:
            frames = decode(video, _counted(read_packets(video, ignore)), 1, ignore)
            counts = [x.dts or 0 for x in islice(frames, 2 * _LONGEST_REORDERING)]
        is_steady = all(b == a + 1 for a, b in pairwise(counts))
        return counts[0] if is_steady and not self._is_damaged else None


def _counted(packets: Iterator[Packet]) -> Iterator[Packet]:
    """A bare stream has no stamps, so each packet gets its number for one."""
    for number, packet in enumerate(packets):
        packet.dts = number
        yield packet


def _needed(
    video: Opened, packets: Iterator[Packet], kind: str, goal: Callable[[], float]
) -> Iterator[Packet]:
    """The packets from the last keyframe before each goal, which is a stamp of that `kind`."""
    held: list[Packet] = []
    has_skipped = False
    for packet in packets:
        stamp = getattr(packet, kind)
        is_early = stamp is not None and stamp <= goal()
        if is_early and packet.is_keyframe:
            if held and held[0].is_keyframe:
                read_headers(video, held[0])
            held, has_skipped = [], has_skipped or bool(held)
        held.append(packet)
        if not is_early or len(held) > LONGEST_GROUP or packet.has_sidedata("new_extradata"):
            if has_skipped:
                video.stream.codec_context.flush_buffers()
            yield from held
            held, has_skipped = [], False
    if has_skipped:
        video.stream.codec_context.flush_buffers()
    yield from held
