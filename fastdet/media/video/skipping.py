"""Reaching a late frame without decoding those before it, and still knowing its number.

Seeking would not tell the number. Counting packets does, at the speed of the disk.
"""

import math
from collections.abc import Callable, Generator, Iterator
from itertools import chain, islice
from typing import NamedTuple, cast

from fastdet.media.video.clock import is_timed_by_dts
from fastdet.media.video.container import Opened, open_video
from fastdet.media.video.decoder import LONGEST_GROUP, configure, decode, read_headers
from fastdet.media.video.frames import orientation_of
from fastdet.media.video.packets import Packet, ignore, read_packets
from fastdet_kernels.yuv import Orientation

_PROBED_FRAMES = 16
_ZEROS = bytes(8)  # No compressed frame begins so.
_EMPTY_SECTOR = bytes(512)
# The byte of a track's header that says how long the length before each NAL unit is.
_NAL_LENGTH_FIELDS = {"h264": 4, "hevc": 21}


class LostCount(Exception):
    """Passing over packets did not lead to the frames that it should have."""


class Start(NamedTuple):
    """The timestamp and orientation of a video's first frame."""

    pts: int
    orientation: Orientation
    """It holds for all the frames, since later ones may not repeat it."""


class Landing(NamedTuple):
    packets: Iterator[Packet]
    frame_index: int = 0
    """The number of the first frame that these packets should give."""
    pts: int | None = None
    """That frame's timestamp, if anything was skipped."""
    orientation: Orientation | None = None
    """That of the video's first frame, if it was skipped."""


class CountGuard:
    """Sees a video's packets in order, and tells where they may stop giving one frame each."""

    def __init__(self, video: Opened) -> None:
        codec = video.stream.codec_context
        name, header = codec.codec.canonical_name, codec.extradata or b""
        place = _NAL_LENGTH_FIELDS.get(name)
        has_lengths = place and len(header) > place and header[0] == 1
        self._length_bytes = (header[place or 0] & 3) + 1 if has_lengths else 0
        self._may_have_edit_list, self._last_dts = video.is_a("mov"), -math.inf
        self._is_compressed = name != "rawvideo"
        self._drops_bad_frames = name == "av1"  # Other decoders conceal the damage.

    def doubts(self, packet: Packet) -> bool:
        """Whether counting packets may give wrong frame numbers from this packet on."""
        # Where an edit list's parts meet, packets overlap, and the decoder may drop good ones.
        steps_back = self._may_have_edit_list and (packet.dts or 0) < self._last_dts
        self._last_dts = packet.dts or 0
        is_odd = packet.pts is None or packet.is_corrupt or packet.has_sidedata("new_extradata")
        has_hole = self._drops_bad_frames and _EMPTY_SECTOR in bytes(packet)
        return steps_back or is_odd or has_hole or self._is_overwritten(memoryview(packet))

    def _is_overwritten(self, data: memoryview) -> bool:
        """Whether a packet begins with zeros, or its NAL units' lengths lead past its end."""
        start, size = 0, self._length_bytes
        while size and start + size < len(data):
            if not (length := int.from_bytes(data[start : start + size])):
                break  # Padding.
            start += size + length
        return start > len(data) or (self._is_compressed and data[: len(_ZEROS)] == _ZEROS)


def skip_groups(
    video: Opened, packets: Iterator[Packet], is_early: Callable[[Packet], bool]
) -> Iterator["Packet | list[Packet]"]:
    """Each packet to decode, and as a list each group of packets that is passed over.

    A group is passed over if all of it, and the keyframe after it, are early. A container may call
    any frame a keyframe, so the caller must check that the decoder then gives a true one.

    Args:
        video: Its decoder must be configured.
        is_early: Whether every wanted frame is this packet's or a later one.
    """
    held: list[Packet] = []
    has_skipped = False
    for packet in chain(packets, [None]):
        can_wait = packet and is_early(packet) and not packet.has_sidedata("new_extradata")
        if packet and can_wait and len(held) <= LONGEST_GROUP:
            if packet.is_keyframe and held:
                if held[0].is_keyframe:
                    read_headers(video, held[0])
                yield held
                held, has_skipped = [], True
            held.append(packet)
            continue
        if has_skipped:
            video.stream.codec_context.flush_buffers()
        yield from held
        held, has_skipped = [], False
        if packet:
            yield packet


def skip_to(
    video: Opened, packets: Iterator[Packet], pts: float, threads: int
) -> Generator[None, None, Landing]:
    """Drop the packets before the last keyframe at or before `pts`, or fewer if in doubt."""
    if (start := countable_start(video)) is None:
        return Landing(packets)
    configure(video, threads)
    guard, last_keyframe, has_landed = CountGuard(video), -math.inf, False

    def is_early(packet: Packet) -> bool:
        nonlocal last_keyframe
        if has_landed or guard.doubts(packet) or (stamp := packet.pts or 0) > pts:
            return False
        if not packet.is_keyframe:
            return True
        previous, last_keyframe = last_keyframe, stamp
        return stamp > previous

    def is_shown(packet: Packet) -> bool:
        return not packet.is_discard and (packet.pts or 0) >= start.pts

    count, has_skipped, items = 0, False, skip_groups(video, packets, is_early)
    while isinstance(item := next(items, None), list):
        count, has_skipped = count + sum(map(is_shown, item)), True
        yield
    has_landed, rest = True, cast("Iterator[Packet]", items)
    if item is None or not has_skipped:
        return Landing(chain([item] if item else [], rest))
    # In an open group some frames follow the keyframe, but are shown before it and need the last.
    while (later := next(rest, None)) and later.pts is not None and later.pts < (item.pts or 0):
        count += is_shown(later)
    return Landing(
        chain([item], [later] if later else [], rest), count, item.pts, start.orientation
    )


def countable_start(video: Opened) -> Start | None:
    """The video's start, if its first frames are its first packets, one for one."""
    stamps: list[int | None] = []

    def noted(packet: Packet) -> Packet:
        stamps.append(packet.pts)
        return packet

    if is_timed_by_dts(video):
        return None
    with open_video(video.path, video.track) as probe:
        frames = decode(probe, map(noted, read_packets(probe, ignore)), 1, ignore)
        if (first := next(frames, None)) is None or first.pts is None:
            return None
        shown = [first.pts, *(x.pts for x in islice(frames, _PROBED_FRAMES - 1))]
    expected = sorted(pts for pts in stamps if pts is not None and pts >= first.pts)
    return Start(first.pts, orientation_of(first)) if shown == expected[: len(shown)] else None
