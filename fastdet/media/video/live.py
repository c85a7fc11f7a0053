"""A camera's clean frames, over as many connections as it takes."""

import threading
import time
from collections.abc import Callable, Iterator
from itertools import count, cycle
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from fastdet.addresses import PASSWORD_VARIABLE, Address
from fastdet.media.choice import FrameChoice
from fastdet.media.depth import to_bytes
from fastdet.media.video.container import ANY_TAGS, FORMATS, MAX_PIXELS, picture_track
from fastdet.media.video.decoder import MOST_THREADS
from fastdet.media.video.frames import DecodedFrame, aspect_follower, orientation_of, raw_values
from fastdet.media.video.refusals import unsupported_demand
from fastdet.threads.cores import usable_cores
from fastdet_kernels.errors import FastdetError

SECONDS_TO_OPEN, SECONDS_TO_READ = 5.0, 5.0
FIRST_DELAY, LONGEST_DELAY = 0.5, 15.0

# By default FFmpeg studies five seconds of a stream before it gives a frame.
QUICK_START = {"analyzeduration": "100000", "fpsprobesize": "0"}
# No playlist or session description is among the formats: it could name other addresses.
_CAMERA_OPTIONS = {
    "rtsp": {
        "rtsp_transport": "tcp+udp",
        "rtsp_flags": "prefer_tcp",
        "allowed_media_types": "video",
    },
    "http": {"format_whitelist": f"mpjpeg,{FORMATS}", "protocol_whitelist": "http,tcp"},
    "v4l2": {},
}
# These are tried in turn. jpeg_pipe finds the pictures of a camera that bends the multipart syntax.
_CAMERA_FORMATS: dict[str, list[str | None]] = {
    "rtsp": ["rtsp"],
    "http": [None, "jpeg_pipe"],
    "v4l2": ["v4l2"],
}
_DECODER_OPTIONS = {
    "mjpeg": {"err_detect": "explode"},  # It tells of lost data only by refusing the frame.
    "hevc": {"flags": "+output_corrupt"},
}
_REFUSALS = av.HTTPUnauthorizedError, av.HTTPForbiddenError
# A camera that restarts may refuse the right password for a moment. More tries could lock it.
_MOST_REFUSED_LOGINS = 3
_FRAMES_TO_REFRESH = 20
_MOST_UNFILLED = 0.005  # The share of a picture that may be flat grey by chance.


def camera_frames(
    address: Address, choice: FrameChoice, stopping: threading.Event, say: Callable[[str], None]
) -> Iterator[DecodedFrame]:
    """A camera's frames with their Unix times. `say` is told when they stop or return."""
    numbers, delay, is_lost, has_worked, refused_logins = count(), FIRST_DELAY, False, False, 0
    formats = cycle(_CAMERA_FORMATS[address.kind])
    form = next(formats)
    while not stopping.is_set():
        frames, cause, failure = 0, "the stream ended", Exception
        try:
            with _connect(address, form) as container:
                stream, latest = picture_track(address.label, container, choice.track), time.time()
                configure_live(stream)
                aspect = aspect_follower(stream)
                for frame in _clean_frames(container, stream):
                    if frame is not None:
                        if is_lost:
                            say(f"{address.label}: connected")
                        frames, delay, is_lost, has_worked = frames + 1, FIRST_DELAY, False, True
                        refused_logins, latest = 0, time.time()
                        yield upright(address.label, choice, next(numbers), latest, frame, aspect())
                    elif stopping.is_set():
                        return
                    elif not is_lost and time.time() > latest + SECONDS_TO_READ:
                        is_lost = True
                        say(f"{address.label}: no undamaged frame comes. Waiting for one")
        # FFmpeg's errors hold the address with its password, so none is passed on.
        except av.FFmpegError as error:
            failure = type(error)
            cause = "no answer" if failure is av.ExitError else str(error.strerror)
        except FastdetError as error:
            if not has_worked:
                raise
            cause = str(error).removeprefix(f"{address.label}: ")
        refused_logins += failure is av.HTTPUnauthorizedError
        if not has_worked or refused_logins == _MOST_REFUSED_LOGINS:
            _raise_if_hopeless(address, failure)
        if not frames and not issubclass(failure, (OSError, av.HTTPError)):
            form = next(formats)
        is_snapshot = frames == 1 and address.kind == "http"
        if not (is_lost or is_snapshot or stopping.is_set()):
            is_lost = True
            say(f"{address.label}: {cause}. Trying again until it answers")
        stopping.wait(delay)
        delay = min(2 * delay, LONGEST_DELAY)


def _raise_if_hopeless(address: Address, failure: type[Exception]) -> None:
    is_vague = failure in (*_REFUSALS, av.ArgumentError, av.ProtocolNotFoundError)
    if is_vague and address.kind != "v4l2" and (demand := unsupported_demand(address)):
        raise FastdetError(f"{address.label}: {demand}")
    if failure in _REFUSALS:
        raise FastdetError(
            f"{address.label}: the camera refuses the user name or the password. "
            f"Write USER:PASSWORD@ before the host, or USER@ and set {PASSWORD_VARIABLE}"
        )


def _connect(address: Address, form: str | None) -> InputContainer:
    options = QUICK_START | _CAMERA_OPTIONS[address.kind]
    limits = SECONDS_TO_OPEN, SECONDS_TO_READ
    container: InputContainer = av.open(
        address.url, "r", form, container_options=options, timeout=limits, **ANY_TAGS
    )
    return container


def configure_live(stream: av.VideoStream) -> None:
    """Set up a decoder that holds back no frame, as a thread for each frame would."""
    if (codec := stream.codec_context) is None:
        raise av.DecoderNotFoundError(0, "FFmpeg has no decoder for this codec")
    # With a thread for each slice, the H.264 decoder does not notice damage.
    codec.thread_count = 1 if codec.name == "h264" else min(usable_cores(), MOST_THREADS)
    codec.thread_type, codec.options = "SLICE", {"max_pixels": str(MAX_PIXELS)}


def _clean_frames(
    container: InputContainer, stream: av.VideoStream
) -> Iterator[av.VideoFrame | None]:
    """The frames that owe nothing to damaged or missing data, and None after each packet."""
    codec = stream.codec_context
    codec.options = {**codec.options, **_DECODER_OPTIONS.get(codec.name, {})}
    # These decoders know which frames are clean, even in a stream that has no keyframes.
    needs_keyframes = codec.name not in ("h264", "hevc")
    is_waiting, keyframes, unclean = needs_keyframes, 0, 0
    for packet in container.demux():
        yield None
        if packet.stream is not stream or (is_waiting and not packet.is_keyframe):
            continue
        is_waiting, is_damaged = False, packet.is_corrupt
        try:
            frames = [] if is_damaged else stream.decode(packet)
        except av.FFmpegError:
            frames, is_damaged = [], True
        for frame in frames:
            keyframes, unclean = keyframes + frame.key_frame, (unclean + 1) * frame.is_corrupt
            if frame.is_corrupt and codec.name != "hevc":
                is_damaged = True
                break
            # HEVC that is refreshed in stripes has no second keyframe, and stays marked for good.
            may_be_refreshed = keyframes < 2 and unclean > _FRAMES_TO_REFRESH
            if not frame.is_corrupt or (may_be_refreshed and _is_filled(frame)):
                yield frame
        if is_damaged:  # The decoder forgets its pictures, so no later one is built on them.
            codec.flush_buffers()
            is_waiting = needs_keyframes


def _is_filled(frame: av.VideoFrame) -> bool:
    """Whether the flat grey that a decoder puts in place of a missing picture is gone."""
    bits, plane = frame.format.components[0].bits, frame.planes[0]
    rows = np.frombuffer(memoryview(plane), "u1" if bits <= 8 else "<u2").reshape(plane.height, -1)
    is_grey = rows[: plane.height // 8 * 8, : plane.width // 8 * 8] == 1 << bits - 1
    blocks = is_grey.reshape(plane.height // 8, 8, -1).all(1).reshape(-1, 8).all(1)
    return bool(blocks.mean() <= _MOST_UNFILLED)


def upright(
    label: str, choice: FrameChoice, index: int, seconds: float, frame: av.VideoFrame, aspect: float
) -> DecodedFrame:
    def depth_rule(frame: av.VideoFrame) -> Any:
        bits = frame.format.components[0].bits
        return to_bytes(raw_values(frame), label, choice.value_range, bits)

    return DecodedFrame(index, round(seconds, 6), frame, orientation_of(frame), depth_rule, aspect)
