"""Which timestamps to trust, and making them go on where a recording's clock jumps back."""

from collections import deque
from collections.abc import Iterator

from fastdet.media.video.container import Opened
from fastdet.media.video.packets import Packet

_REORDERED_PACKETS = 18  # A frame is never shown before all of so many that precede it.
# To FFmpeg, a long jump back in MPEG's 33-bit clock is a wrap, and so a jump of a day ahead.
_HALF_A_WRAP = 2**32
# MPEG-PS stamps a frame only this often, and FFmpeg's guesses in between can run ahead.
_UNSTAMPED_SECONDS = 0.7


def is_timed_by_dts(video: Opened) -> bool:
    """Whether the format stores few or no display times, which FFmpeg then guesses badly.

    Such a video's frames are shown at their decoding times, after a fixed delay.
    """
    has_b_frames = video.stream.codec_context.has_b_frames
    return video.is_a("mpeg") or (video.is_a("avi") and has_b_frames)


def steadied(video: Opened, packets: Iterator[Packet], period: int) -> Iterator[Packet]:
    """`packets`, with each part after a jump moved to follow the one before.

    Args:
        period: The length of a frame, in the track's ticks.
    """
    # These count up by design. Only an edit list's parts overlap, or FFmpeg's guesses err.
    if video.is_a("mov") or video.is_a("avi"):
        yield from packets
        return
    is_sparse = video.is_a("mpeg")
    wraps = is_sparse or video.is_a("mpegts")
    stores_dts = wraps or video.is_a("flv")
    slack = _UNSTAMPED_SECONDS / video.time_base if is_sparse else period / 2
    recent: deque[int] = deque(maxlen=_REORDERED_PACKETS)
    offset, last_shown = 0, -(2**63)
    for packet in packets:
        stamp = packet.dts if stores_dts else packet.pts
        if stamp is not None and recent:
            if stores_dts:
                ahead = stamp + offset - recent[-1]
            elif packet.is_keyframe and not _fills_a_hole(stamp + offset, recent, slack):
                ahead = stamp + offset - last_shown
            else:
                ahead = stamp + offset - min(recent) if len(recent) == recent.maxlen else 0
            if ahead < -slack or (wraps and ahead > _HALF_A_WRAP):
                # Display times join best, since the parts may delay their frames differently.
                is_shown_first = not stores_dts or (packet.is_keyframe and not is_sparse)
                if is_shown_first and packet.pts is not None:
                    offset = last_shown + period - packet.pts
                else:
                    offset = recent[-1] + period - stamp
                recent.clear()
        if stamp is not None:
            recent.append(stamp + offset)
        if packet.dts is not None:
            packet.dts += offset
        if packet.pts is not None:
            packet.pts += offset
            last_shown = max(last_shown, packet.pts)
        yield packet


def _fills_a_hole(stamp: int, recent: deque[int], slack: float) -> bool:
    """Whether a frame is shown between recent ones. It is no keyframe, whatever its flag says."""
    return stamp > min(recent) and all(abs(stamp - other) > slack for other in recent)
