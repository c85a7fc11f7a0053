"""A video's packets, and the damage that FFmpeg would step over in silence."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, TypeAlias

import av

from fastdet.files import naming
from fastdet.media.video.container import Opened, picture_tracks, several_tracks
from fastdet.media.video.joins import another_follows

Packet: TypeAlias = "av.Packet[Any]"
Damage = Callable[[str], None]

_MOST_FAILURES_IN_A_ROW = 100
_LONGEST_BLOCK_HEADER = 256
_PACKETS_AT_A_JOIN = 3  # FFmpeg flags a break up to two packets early.
_SLACK_SECONDS = 1.0
_LARGEST_TRAILER = 0.02  # Of the file: its index and tags.


def ignore(problem: str) -> None:
    """The `Damage` of a reading that takes no note of any."""


def read_packets(
    video: Opened,
    damage: Damage,
    reopen: Callable[[], AbstractContextManager[BinaryIO]] | None = None,
) -> Iterator[Packet]:
    """The video track's packets, to the end of the file and past what cannot be read.

    Args:
        reopen: Gives a pipe's bytes again, for the checks after the last packet.
    """
    packets = _all_packets(video, damage)
    if video.is_a("matroska") or video.is_a("flv"):
        packets = _noticing_gaps(video, packets, damage)
    if video.is_a("mpegts"):
        packets = _noticing_losses(video, packets, damage)
    tracks = picture_tracks(video.container)
    last_byte, last_second, ends_midway = 0, 0.0, False
    ticks = {stream.index: float(stream.time_base or 0) for stream in video.container.streams}
    trusted = not video.is_a("mpegts")
    for packet in packets:
        ends_midway = trusted and packet.is_corrupt
        last_byte = max(last_byte, (packet.pos or 0) + packet.size)
        end = (packet.pts or packet.dts or 0) + (packet.duration or 0)
        last_second = max(last_second, end * ticks[packet.stream_index])
        if packet.stream is video.stream:
            if ends_midway:
                damage("a frame's data is incomplete")
            yield packet
        elif video.track is None and packet.stream in tracks:
            raise several_tracks(video.path, tracks)
    with naming(video.path), reopen() if reopen else video.path.open("rb") as file:
        declared, size = _declared_size(video, file), file.seek(0, os.SEEK_END)
        is_joined = another_follows(video, file, last_byte)
    # A declared length can be wrong. It counts where bytes are left over too, and in the formats
    # that only write it when they are finished.
    early = last_second < (video.container.duration or 0) / av.time_base - _SLACK_SECONDS
    if size < video.size:
        damage("the file was cut short while it was read")
    elif is_joined:
        damage("another recording was joined to the file's end, and cannot be read")
    elif declared > size or ends_midway or (early and any(map(video.is_a, ("asf", "flv", "mxf")))):
        damage("the file is cut short")
    elif early and size - last_byte > _LARGEST_TRAILER * size + 1024:
        damage("the end of the file cannot be read")


def _all_packets(video: Opened, damage: Damage) -> Iterator[Packet]:
    failures = 0
    while failures < _MOST_FAILURES_IN_A_ROW:
        with naming(video.path):
            try:
                for packet in video.container.demux():
                    if packet.size:
                        failures = 0
                        yield packet
                return
            except IndexError:  # PyAV's, at the end of a file in which a track began late.
                return
            except av.FFmpegError:
                failures += 1
        damage("a part of the file cannot be read")


def _noticing_gaps(video: Opened, packets: Iterator[Packet], damage: Damage) -> Iterator[Packet]:
    """Over a broken stretch, both bytes and time jump."""
    end, latest, skipped = None, None, False
    for packet in packets:
        if packet.pos is not None:
            skipped |= end is not None and packet.pos - end > _LONGEST_BLOCK_HEADER
            end = max(end or 0, packet.pos) + packet.size
        if packet.has_sidedata("matroska_block_additional"):  # Its size is not in the packet's.
            end = None
        if packet.stream is video.stream and packet.pts is not None:
            if (
                skipped
                and latest is not None
                and packet.pts - latest > 1.5 * (packet.duration or 0)
            ):
                damage("a part of the file cannot be read")
            latest, skipped = max(packet.pts, latest or 0), False
        yield packet


def _noticing_losses(video: Opened, packets: Iterator[Packet], damage: Damage) -> Iterator[Packet]:
    """MPEG-TS flags a break in its count. At a join of two recordings, a keyframe follows."""
    since_break = None
    for packet in packets:
        if packet.stream is video.stream:
            if since_break is not None:
                since_break = None if packet.is_keyframe else since_break + 1
            if since_break == _PACKETS_AT_A_JOIN:
                damage("a part of the stream is missing")
                since_break = None
            if packet.is_corrupt and since_break is None:
                since_break = 0
        yield packet


def _declared_size(video: Opened, file: BinaryIO) -> int:
    """The bytes that the container says it has, or 0. Unlike a frame count, this can be trusted."""
    if video.is_a("mov"):
        indexes = (stream.index_entries for stream in video.container.streams)
        return max((x[-1].pos + x[-1].size for x in indexes if len(x)), default=0)
    head = file.read(256)
    if video.is_a("avi"):
        size = int.from_bytes(head[4:8], "little")
        return 0 if size == 2**32 - 1 else size
    if video.is_a("matroska") and (segment := head.partition(b"\x18\x53\x80\x67")[2]):
        # The first set bit gives the number's length. All ones after it mean "unknown".
        length = 9 - segment[0].bit_length()
        unknown = 2 ** (7 * length) - 1
        size = int.from_bytes(segment[:length], "big") & unknown
        return 0 if size == unknown else len(head) - len(segment) + length + size
    return 0
