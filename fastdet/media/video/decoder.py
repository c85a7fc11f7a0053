"""Packets to frames, keeping every frame that decodes."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice

import av

from fastdet.media.video.container import MAX_PIXELS, Opened, open_video
from fastdet.media.video.packets import Damage, Packet, ignore, read_packets

MOST_THREADS = 8
# No decoder holds back more frames than its threads and its reordering need.
_LONGEST_DELAY = MOST_THREADS + 16
SKIPPING_CODECS = ("h264", "hevc", "mpeg2video")
"""Codecs whose decoder can read a packet's headers without decoding its picture."""
LONGEST_GROUP = 2000
"""The most packets from one keyframe to the next that are worth holding in memory."""


def configure(video: Opened, threads: int) -> None:
    """Set up the video's decoder, unless it has already had a packet."""
    codec = video.stream.codec_context
    if codec.is_open:
        return
    codec.thread_type, codec.thread_count = "AUTO", min(threads, MOST_THREADS)
    # With several frames in flight, one bad AV1 packet takes good ones with it.
    one_frame = {"max_frame_delay": "1"} if codec.name == "libdav1d" else {}
    codec.options = {"max_pixels": str(MAX_PIXELS), **one_frame}


def read_headers(video: Opened, keyframe: Packet) -> None:
    """Show a configured decoder a keyframe that is passed over. Later ones may need its headers."""
    codec = video.stream.codec_context
    if codec.codec.canonical_name in SKIPPING_CODECS:
        codec.skip_frame = "ALL"
        with suppress(av.FFmpegError):
            video.stream.decode(keyframe)
        codec.skip_frame = "DEFAULT"


def decode(
    video: Opened, packets: Iterable[Packet], threads: int, damage: Damage
) -> Iterator[av.VideoFrame]:
    configure(video, threads)
    if video.stream.codec_context.name == "mjpeg":
        yield from _jpeg_frames(video, packets, damage)
        return
    tail, latest = _Tail(), None
    for frame in _frames(video.stream, tail.keeping(packets), damage):
        if frame.pts is not None:
            latest = frame.pts if latest is None else max(latest, frame.pts)
        yield frame
    if threads > 1 and tail.ends_after(latest):
        # An error while threads drain loses the frames behind it. One thread does not.
        with open_video(video.path, video.track) as again:
            again.stream.codec_context.thread_count = 1
            for frame in _frames(again.stream, tail.packets, damage):
                if frame.pts is not None and (latest is None or frame.pts > latest):
                    yield frame


def checked_frames(
    video: Opened, packets: Iterable[Packet], damage: Damage
) -> Iterator[av.VideoFrame]:
    """As `decode`, for a pipe: its decoder is set up already, and it cannot be opened again."""
    if video.stream.codec_context.name == "mjpeg":
        return _jpeg_frames(video, packets, damage)
    return _frames(video.stream, packets, damage)


def first_frames(video: Opened, count: int) -> Iterator[av.VideoFrame]:
    """A look at the start of the video, which leaves its reading where it is."""
    with open_video(video.path, video.track) as probe:
        yield from islice(decode(probe, read_packets(probe, ignore), 1, ignore), count)


def _jpeg_frames(
    video: Opened, packets: Iterable[Packet], damage: Damage
) -> Iterator[av.VideoFrame]:
    """The MJPEG decoder tells of lost data only by refusing the frame, so another decodes that."""
    strict, lenient = video.stream, None
    options = strict.codec_context.options
    strict.codec_context.options = {**options, "err_detect": "explode"}
    with ExitStack() as stack:
        for packet in packets:
            try:
                yield from strict.decode(packet)
            except av.FFmpegError:
                damage("a frame has errors")
                if lenient is None:
                    if video.size:  # The file's own stream knows how its frames are turned.
                        again = stack.enter_context(open_video(video.path, video.track))
                        lenient = again.stream.codec_context
                    else:
                        lenient = av.CodecContext.create("mjpeg", "r")
                    lenient.options = options
                with suppress(av.FFmpegError):
                    yield from lenient.decode(packet)


def _frames(
    stream: av.VideoStream, packets: Iterable[Packet], damage: Damage
) -> Iterator[av.VideoFrame]:
    for packet in chain(packets, [None]):
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            damage("a frame does not decode")
            continue
        for frame in frames:
            if frame.is_corrupt:
                damage("a frame has errors")
            yield frame


class _Tail:
    """The last packets, from a keyframe that lies before any that a decoder may still hold."""

    def __init__(self) -> None:
        self.packets: list[Packet] = []

    def keeping(self, packets: Iterable[Packet]) -> Iterator[Packet]:
        keyframe = 0
        for packet in packets:
            since = len(self.packets) - keyframe
            if since > LONGEST_GROUP:
                self.packets, keyframe = [], 0
            elif packet.is_keyframe and since >= _LONGEST_DELAY:
                self.packets, keyframe = self.packets[keyframe:], since
            if self.packets or packet.is_keyframe:
                self.packets.append(packet)
            yield packet

    def ends_after(self, pts: int | None) -> bool:
        shown = (x.pts for x in self.packets if x.pts is not None and not x.is_discard)
        return any(pts is None or later > pts for later in shown)
