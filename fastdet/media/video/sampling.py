"""Decoding only what a sparse choice of frames needs.

Packets give each frame's number and time without being decoded. A group of pictures that holds no
chosen frame is passed over, one that does is decoded up to its last chosen frame, and within it
the frames that nothing refers to are left out. Anything unexpected raises `LostCount`, and the
caller then decodes every frame.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import av

from fastdet.media.video.container import Opened
from fastdet.media.video.decoder import LONGEST_GROUP, SKIPPING_CODECS, configure, read_headers
from fastdet.media.video.packets import Packet
from fastdet.media.video.skipping import CountGuard, LostCount

_CODECS = (*SKIPPING_CODECS, "vp9", "av1", "mjpeg")  # In these, a packet is one frame.


class Group(NamedTuple):
    """The frames that are shown from one keyframe until the next."""

    packets: list[Packet]
    """In an open group these include the next keyframe, on which its last frames depend."""
    stamps: list[int]
    """The timestamps of its frames, in order."""


def can_sample(video: Opened) -> bool:
    return video.stream.codec_context.codec.canonical_name in _CODECS


def groups_of(video: Opened, packets: Iterable[Packet], first: int) -> Iterator[Group]:
    """`first` is the timestamp of the first frame that a whole decoding gives."""
    current, following, end = list[Packet](), list[Packet](), 0
    guard = CountGuard(video)

    def finished() -> Group:
        shown = [x for x in current + following[1:] if not x.is_discard]
        stamps = sorted(pts for x in shown if (pts := _stamp(x)) >= first)
        too_late = following and stamps and stamps[-1] >= _stamp(following[0])
        if too_late or len(set(stamps)) < len(stamps):
            raise LostCount
        return Group(current + following * (len(following) > 1), stamps)

    for packet in packets:
        if guard.doubts(packet):
            raise LostCount
        pts = _stamp(packet)
        if following and pts < end and not packet.is_keyframe:
            following.append(packet)  # Stored after the next keyframe, but shown before it.
            continue
        if following:
            yield finished()
            current, following = following[:1], []
        if packet.is_keyframe and current:
            following, end = [packet], pts
        elif current and (len(current) > LONGEST_GROUP or first <= pts < _stamp(current[0])):
            raise LostCount
        else:
            current.append(packet)
    if following:
        yield finished()
        current, following = following[:1], []
    yield finished()


def _stamp(packet: Packet) -> int:
    return packet.pts or 0


class GroupDecoder:
    def __init__(self, video: Opened, threads: int) -> None:
        configure(video, threads)
        self._video, self._stream, self._codec = video, video.stream, video.stream.codec_context
        name, header = self._codec.codec.canonical_name, self._codec.extradata or b""
        self._can_skip = name in SKIPPING_CODECS
        # HEVC's higher temporal layers may refer to frames that its decoder takes for unreferenced.
        one_layer = len(header) > 21 and header[0] == 1 and header[21] >> 3 & 7 == 1
        self._skips_unreferenced = self._can_skip and (name != "hevc" or one_layer)
        if name == "mjpeg":
            self._codec.options = {**self._codec.options, "err_detect": "explode"}

    def frames(self, group: Group, wanted: Collection[int]) -> Iterator[av.VideoFrame]:
        """The frames of `group` that have the `wanted` timestamps."""
        try:
            if wanted:
                yield from self._decode(group, wanted)
            elif group.packets:
                read_headers(self._video, group.packets[0])
        except av.FFmpegError:
            raise LostCount from None

    def _decode(self, group: Group, wanted: Collection[int]) -> Iterator[av.VideoFrame]:
        chosen, keyframe = set(wanted), group.packets[0].pts
        last = max(place for place, packet in enumerate(group.packets) if packet.pts in chosen)
        due = sorted(chosen | {keyframe} & set(group.stamps), reverse=True)  # type: ignore[type-var]
        for packet in [*group.packets[: last + 1], None]:
            if self._can_skip:
                spare = packet and self._skips_unreferenced and packet.pts not in chosen
                self._codec.skip_frame = "NONREF" if spare else "DEFAULT"
            for frame in self._stream.decode(packet):
                # An interlaced frame may take two packets, which would spoil the count.
                is_false_start = frame.pts == keyframe and not frame.key_frame
                if frame.is_corrupt or frame.interlaced_frame or is_false_start:
                    raise LostCount
                if due and frame.pts == due[-1]:
                    if due.pop() in chosen:
                        yield frame
                elif frame.pts in chosen:
                    raise LostCount
        self._codec.flush_buffers()
        if due:
            raise LostCount
