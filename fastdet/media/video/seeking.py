"""Scattered frames of a video, without decoding what lies between them.

One pass over the packets serves them all, and works where a file has no index or its clock jumps.
Where skipping misleads, the rest comes from decoding every frame.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from fractions import Fraction
from itertools import chain, dropwhile, islice, pairwise, tee
from pathlib import Path

from fastdet.media.choice import FrameChoice, Position
from fastdet.media.video.clock import is_timed_by_dts, steadied
from fastdet.media.video.container import open_video
from fastdet.media.video.decoder import decode
from fastdet.media.video.frames import DecodedFrame
from fastdet.media.video.packets import Packet, ignore, read_packets
from fastdet.media.video.reader import VideoInfo, read_video
from fastdet.media.video.skipping import LostCount, skip_groups
from fastdet.threads.cores import usable_cores
from fastdet_kernels.errors import FastdetError

Span = tuple[float, float]
"""A start and an end in seconds, both included."""
Goal = Callable[[], float]
"""Gives the time of the frame that is wanted next."""

_SAME_TIME = 1e-4
_LONGEST_REORDERING = 17  # Frames.


class Seeker:
    """Gives a video's frames with the times and pixels that `read_video` gives them."""

    def __init__(
        self, path: Path, choice: FrameChoice, is_damaged: bool, rate: float | None = None
    ) -> None:
        """`choice` says which track and which range of values, and takes every frame.

        With `rate`, a frame's time is its number over that, whatever the file says.
        """
        self._path, self._choice, self._threads = path, choice, usable_cores()
        self._is_damaged, self._rate = is_damaged, rate
        with closing(read_video(path, choice, 1, ignore)) as reading:
            info = next(x for x in reading if isinstance(x, VideoInfo))
            self._first = next(x for x in reading if isinstance(x, DecodedFrame))
        self.info = info._replace(rate=Fraction(rate)) if rate else info

    def at(self, positions: Iterable[Position]) -> Generator[DecodedFrame, None, None]:
        """One frame for each position. They must be in order, without repeats."""
        wanted, ahead = tee(positions)
        with closing(_inside(((x.time, x.time) for x in ahead), self._skipping)) as frames:
            for position in wanted:
                frame = None
                with suppress(LostCount):
                    frame = next(frames, None)
                if frame is None or abs(frame.time - position.time) > _SAME_TIME:
                    break
                yield replace(frame, index=position.frame)
            else:
                return
        with closing(self._every_frame()) as frames:  # Skipping misled, so frames are counted.
            for missed in chain([position], wanted):
                if not (frame := next((x for x in frames if x.index == missed.frame), None)):
                    raise FastdetError(f"{self._path}: there is no frame {missed.frame:,}")
                yield frame

    def within(self, spans: Sequence[Span]) -> Generator[DecodedFrame, None, None]:
        """The frames in any of the spans, which are in order. A frame's `index` is not kept."""
        given, reached = -math.inf, 0  # The last frame's time, and how many spans have a frame.
        with suppress(LostCount), closing(_inside(spans, self._skipping)) as frames:
            for frame in frames:
                while reached < len(spans) and spans[reached][0] - _SAME_TIME <= frame.time:
                    if frame.time > spans[reached][1] + _SAME_TIME:
                        raise LostCount
                    reached += 1
                yield frame
                given = frame.time
            if reached == len(spans):
                return
        with closing(_inside(spans, lambda _: self._every_frame())) as frames:
            yield from dropwhile(lambda frame: frame.time <= given + _SAME_TIME, frames)

    def _every_frame(self) -> Generator[DecodedFrame, None, None]:
        with closing(read_video(self._path, self._choice, self._threads, ignore)) as reading:
            for frame in (x for x in reading if isinstance(x, DecodedFrame)):
                yield replace(frame, time=frame.index / self._rate) if self._rate else frame

    def _skipping(self, goal: Goal) -> Generator[DecodedFrame, None, None]:
        """Frames in order, of which those before the goal may lack.

        Raises `LostCount` if decoding cannot begin where a skip ended, as with gradual refresh.
        """
        with open_video(self._path, self._choice.track) as video:
            kind = "dts" if is_timed_by_dts(video) else "pts"
            tick, period = video.time_base, 1 / self.info.rate
            packets = steadied(video, read_packets(video, ignore), round(period / tick))
            if (first := getattr(self._first.decoded, kind)) is None or self._rate:
                kind, tick, packets, first = "dts", period, _counted(packets), self._first_count()
            if first is None:
                raise LostCount
            origin, time = float(first * tick) - self._first.time, self._first.time
            lead = float(_LONGEST_REORDERING * period) if kind == "dts" else -_SAME_TIME
            awaits_keyframe = False

            def is_early(packet: Packet) -> bool:
                stamp = getattr(packet, kind)
                return stamp is not None and stamp <= (origin + goal() - lead) / tick

            def needed() -> Iterator[Packet]:
                nonlocal awaits_keyframe
                for item in skip_groups(video, packets, is_early):
                    if isinstance(item, list):
                        awaits_keyframe = True
                    else:
                        yield item

            for frame in decode(video, needed(), self._threads, ignore):
                stamp = getattr(frame, kind)
                time = time + period if stamp is None else float(stamp * tick) - origin
                if awaits_keyframe and frame.key_frame and time <= goal() + _SAME_TIME:
                    awaits_keyframe = False
                if not awaits_keyframe:
                    yield replace(self._first, time=round(time, 6), decoded=frame)
                elif time >= goal() - _SAME_TIME:
                    break
            if awaits_keyframe:
                raise LostCount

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


def _inside(
    spans: Iterable[Span], read: Callable[[Goal], Generator[DecodedFrame, None, None]]
) -> Generator[DecodedFrame, None, None]:
    """Those of the frames from `read` that lie in any of the spans."""
    remaining = iter(spans)
    span = next(remaining, None)
    with closing(read(lambda: span[0] if span else math.inf)) as frames:
        while span and (frame := next(frames, None)):
            while span and frame.time > span[1] + _SAME_TIME:
                span = next(remaining, None)
            if span and frame.time >= span[0] - _SAME_TIME:
                yield frame
