"""The chosen frames of a video, each with its number and its time."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from fastdet.media.choice import FrameChoice, Position, ValueRange
from fastdet.media.depth import common_extent, to_bytes
from fastdet.media.video.clock import is_timed_by_dts, steadied
from fastdet.media.video.container import Opened, as_fraction, open_video
from fastdet.media.video.decoder import decode, first_frames
from fastdet.media.video.frames import (
    DecodedFrame,
    aspect_follower,
    has_raw_values,
    orientation_of,
    raw_values,
)
from fastdet.media.video.packets import Damage, Packet, read_packets
from fastdet.media.video.sampling import Group, GroupDecoder, can_sample, groups_of
from fastdet.media.video.skipping import Landing, LostCount, Start, countable_start, skip_to
from fastdet_kernels.errors import FastdetError

_ASSUMED_RATE = Fraction(25)  # FFmpeg's, for a bare stream that does not say.
_SAMPLED_FRAMES = 8
_SPARSE = 3  # A choice of more than one frame in so many leaves too little to pass over.


class VideoInfo(NamedTuple):
    rate: Fraction
    seconds: float
    """As declared, or 0. It is good for nothing but progress."""
    pixel_aspect: Fraction
    """The width of a pixel over its height, in the upright picture."""


def read_video(
    path: Path, choice: FrameChoice, threads: int, damage: Damage, after: Position | None = None
) -> Generator[VideoInfo | DecodedFrame | None, None, None]:
    """The info, then frames. In between comes None, often enough to let the caller stop.

    Args:
        damage: Told of each fault, before any frame that follows it.
        after: The last frame that an earlier reading gave.
    """
    if choice.stride >= _SPARSE or choice.fps:
        with suppress(LostCount), open_video(path, choice.track) as video:
            info = _info(video)
            if choice.rate(info.rate) * _SPARSE > info.rate:
                raise LostCount
            yield info
            for frame in _sampled(video, choice, threads, after):
                after = Position(frame.index, frame.time) if frame else after
                yield frame
            if after:
                return
    shortcuts = [(after.time, after)] if after else []
    for seconds, checked in [*shortcuts, (choice.start, None), (0.0, None)]:
        with open_video(path, choice.track) as video:
            yield _info(video)
            problems: list[str] = []
            try:
                frames = _numbered(video, seconds, threads, problems.append, choice.value_range)
                with closing(frames):
                    yield from _chosen(
                        path, _reaching(checked, frames), choice, after, problems, damage
                    )
                return
            except LostCount:
                continue


def _info(video: Opened) -> VideoInfo:
    aspect = as_fraction(video.stream.sample_aspect_ratio) or Fraction(1)
    if aspect != 1 and any(orientation_of(x).transpose for x in first_frames(video, 1)):
        aspect = 1 / aspect
    return VideoInfo(_rate(video), max(0, video.container.duration or 0) / av.time_base, aspect)


def _rate(video: Opened) -> Fraction:
    stream = video.stream
    rate = stream.average_rate if stream.duration else None
    return as_fraction(rate or stream.guessed_rate) or _ASSUMED_RATE


def _depth_rule(
    video: Opened, value_range: ValueRange | None
) -> Callable[[av.VideoFrame], np.ndarray]:
    """Each frame is judged with the video's first ones, so that reading can begin anywhere."""
    sample = filter(has_raw_values, first_frames(video, 0 if value_range else _SAMPLED_FRAMES))
    others = common_extent(map(raw_values, sample))
    return lambda frame: to_bytes(
        raw_values(frame), video.path, value_range, frame.format.components[0].bits, others
    )


def _starts(video: Opened) -> tuple[float, float]:
    """The time from which the file's frames are counted, and the time of the track's start."""
    starts = [
        x.start_time * x.time_base
        for x in video.container.streams
        if x.start_time is not None and x.time_base and x.type in ("video", "audio")
    ]
    own_start = float((video.stream.start_time or 0) * video.time_base)
    # Sound may begin before zero, to prime its decoder. So may all, if the clock is about to wrap.
    return min(own_start, max(0.0, float(min(starts, default=0)))), own_start


def _packets(video: Opened, damage: Damage) -> Iterator[Packet]:
    return steadied(video, read_packets(video, damage), round(1 / _rate(video) / video.time_base))


def _lose_count(problem: str) -> None:
    raise LostCount


def _placed_groups(video: Opened, start: Start) -> Iterator[tuple[Group, dict[int, Position]]]:
    """Each group of pictures, with its frames' numbers and times by timestamp. None is decoded.

    Raises `LostCount` where the file is damaged, or its packets do not tell its frames.
    """
    origin, tick, numbers = _starts(video)[0], float(video.time_base), count()
    for group in groups_of(video, _packets(video, _lose_count), start.pts):
        times = {pts: round(pts * tick - origin, 6) + 0.0 for pts in group.stamps}
        yield group, {pts: Position(next(numbers), time) for pts, time in times.items()}


def _sampled(
    video: Opened, choice: FrameChoice, threads: int, after: Position | None
) -> Iterator[DecodedFrame | None]:
    """The chosen frames of a video without a flaw, decoding as little as possible."""
    if not can_sample(video) or (start := countable_start(video)) is None:
        raise LostCount
    end, last = math.inf if choice.end is None else choice.end, after.frame if after else -1
    index, decoder, aspect = -1, None, aspect_follower(video.stream)
    time: float | None = None
    for group, positions in _placed_groups(video, start):
        wanted, decoder = {}, decoder or GroupDecoder(video, threads)
        for pts, position in positions.items():
            previous, (index, time) = time, position
            if index == last and position != after:
                raise LostCount
            if index > last and time < end and choice.wants(index, time, previous):
                wanted[pts] = position
        for frame in decoder.frames(group, wanted):
            if has_raw_values(frame):
                raise LostCount
            yield DecodedFrame(*wanted[frame.pts or 0], frame, start.orientation, None, aspect())
        if time is not None and time >= end:
            return
        yield None
    if index < last:
        raise LostCount


def _numbered(
    video: Opened, seconds: float, threads: int, damage: Damage, value_range: ValueRange | None
) -> Generator[DecodedFrame | None, None, None]:
    """Every frame, from some point that is no later than `seconds`."""
    (origin, own_start), by_dts = _starts(video), is_timed_by_dts(video)
    tick, period = float(video.time_base), float(1 / _rate(video))
    landing, aspect = Landing(_packets(video, damage)), aspect_follower(video.stream)
    if seconds > 0:
        goal = (origin + seconds + 1e-6) / tick
        landing = yield from skip_to(video, landing.packets, goal, threads)
    time, orientation, depth_rule = -period, None, None
    for index, frame in enumerate(
        decode(video, landing.packets, threads, damage), landing.frame_index
    ):
        stamp = frame.dts if by_dts else frame.pts
        if orientation is None:
            if landing.pts is not None and not (frame.pts == landing.pts and frame.key_frame):
                raise LostCount
            orientation = landing.orientation or orientation_of(frame)
            origin = (stamp or 0) * tick - (own_start - origin) if by_dts else origin
        if depth_rule is None and has_raw_values(frame):
            depth_rule = _depth_rule(video, value_range)
        time = time + period if stamp is None else stamp * tick - origin
        yield DecodedFrame(index, round(time, 6) + 0.0, frame, orientation, depth_rule, aspect())
    if orientation is None:
        if landing.pts is not None:
            raise LostCount
        codec = video.stream.codec_context.codec.canonical_name
        raise FastdetError(f"{video.path}: no frame of this {codec} video decodes")


def _reaching(
    position: Position | None, frames: Iterator[DecodedFrame | None]
) -> Iterator[DecodedFrame | None]:
    """`frames`, if they pass through `position`."""
    for frame in frames:
        if position and frame and frame.index >= position.frame:
            if (frame.index, frame.time) != position:
                raise LostCount
            position = None
        yield frame
    if position:
        raise LostCount


def _chosen(
    path: Path,
    frames: Iterator[DecodedFrame | None],
    choice: FrameChoice,
    after: Position | None,
    problems: list[str],
    damage: Damage,
) -> Iterator[DecodedFrame | None]:
    last, previous, chosen = after.frame if after else -1, None, after is not None
    for frame in frames:
        if frame is None:
            yield None
            continue
        if frame.time >= (math.inf if choice.end is None else choice.end):
            break
        wanted = choice.wants(frame.index, frame.time, previous) and frame.index > last
        # Until the count has proved right, a fault may be one of skipping and not of the file.
        if problems and frame.index >= last:
            damage(f"{problems[0]}, near {frame.time:.1f} s")
            problems.clear()
        previous, chosen = frame.time, chosen or wanted
        yield frame if wanted else None
    else:
        if problems:
            damage(f"{problems[-1]}, after {previous:.1f} s")
    if not chosen:
        raise FastdetError(f"{path}: no frame lies in the chosen range")


def frame_positions(path: Path, track: int | None) -> Iterator[tuple[Position, bool]]:
    """The number and time that `read_video` gives each frame, and whether it is a keyframe.

    Raises `LostCount` for a file that is damaged, or whose packets do not tell its frames.
    """
    with open_video(path, track) as video:
        if (start := countable_start(video)) is None:
            raise LostCount
        for group, positions in _placed_groups(video, start):
            yield from ((x, pts == group.packets[0].pts) for pts, x in positions.items())
