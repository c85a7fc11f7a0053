"""Opening a video file."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
from av.container import InputContainer
from av.stream import Disposition

from fastdet.files import naming
from fastdet_kernels.errors import FastdetError

MAX_PIXELS = 2**27
_MULTIPART = re.compile(rb"[\t\r\n -~]{0,1000}?content-type: *image/jpe?g", re.IGNORECASE)
_CONTAINER = re.compile(rb"RIFF|....(ftyp|moov|mdat|wide)|\x1a\x45\xdf\xa3", re.DOTALL)
_COVERS = Disposition.attached_pic | Disposition.timed_thumbnails
# Before version 19, PyAV refuses a file whose tags are not UTF-8 unless it is told otherwise.
ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}
# No playlist is among them: whatever its name, one would make FFmpeg open other files or addresses.
FORMATS = (
    "apng,asf,avi,dhav,dv,flv,gif,h264,hevc,ivf,jpeg_pipe,m4v,matroska,mjpeg,mov,mpeg,mpegts,"
    "mpegvideo,mxf,nut,obu,ogg,rm,wtv,yuv4mpegpipe"
)


class Opened(NamedTuple):
    path: Path
    container: InputContainer
    stream: av.VideoStream
    time_base: Fraction
    track: int | None
    """The number of the picture track, if one was asked for."""
    size: int
    """The file's bytes when it was opened, or 0 for a pipe."""

    def is_a(self, format_name: str) -> bool:
        return format_name in self.container.format.name.split(",")


def as_fraction(ratio: Any) -> Fraction:
    """One of PyAV's ratios, or 0 if it is unset. From 19.2 on, they lack Fraction's methods."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(0)


@contextmanager
def open_video(path: Path, track: int | None = None) -> Iterator[Opened]:
    with ExitStack() as stack:
        with naming(path):
            if not (size := path.stat().st_size) or not path.is_file():
                raise FastdetError(
                    f"{path}: expected a video file, and this is empty or not a file"
                )
            # Through Python, a failing disk raises OSError, and is not mistaken for damage.
            file = stack.enter_context(path.open("rb"))
            # Cameras bend the multipart syntax, so the pictures are found by their own markers.
            kind = "mjpeg" if _is_multipart(path, file.peek(1024)) else None
            try:
                container = av.open(
                    file, "r", kind, container_options={"format_whitelist": FORMATS},
                    buffer_size=2**18, **ANY_TAGS,
                )  # fmt: skip
            except av.FFmpegError as error:
                raise FastdetError(
                    f"{path}: this is not a video, or its header is damaged or was never written"
                ) from error
        stack.enter_context(container)
        stream = picture_track(path, container, track)
        if stream.codec_context is None or not stream.time_base:
            raise FastdetError(f"{path}: FFmpeg has no decoder for this video's codec")
        if (codec := stream.codec_context).width * codec.height > MAX_PIXELS:
            raise FastdetError(
                f"{path}: expected frames of at most {MAX_PIXELS:,} pixels, got "
                f"{codec.width}x{codec.height}"
            )
        yield Opened(path, container, stream, as_fraction(stream.time_base), track, size)


def _is_multipart(path: Path, start: bytes) -> bool:
    """A capture that began within a picture has only its name to tell by."""
    is_named = path.suffix.lower() in (".mjpg", ".mjpeg") and not _CONTAINER.match(start)
    return is_named or bool(_MULTIPART.match(start))


def picture_tracks(container: InputContainer) -> list[av.VideoStream]:
    """The video tracks, without cover art and thumbnails."""
    tracks = [x for x in container.streams.video if not x.disposition & _COVERS]
    return [x for x in tracks if x.frames != 1] or tracks


def several_tracks(path: Path | str, tracks: list[av.VideoStream]) -> FastdetError:
    listing = ", ".join(f"{number} is {_describe(x)}" for number, x in enumerate(tracks))
    return FastdetError(
        f"{path}: there are {len(tracks)} picture tracks: {listing}. "
        "Pick one with --track (in Python, track)"
    )


def picture_track(path: Path | str, container: InputContainer, track: int | None) -> av.VideoStream:
    tracks = picture_tracks(container)
    if not tracks:
        raise FastdetError(f"{path}: there is no video track")
    if track is not None:
        if track >= len(tracks):
            raise FastdetError(f"{path}: track: expected at most {len(tracks) - 1}, got {track}")
        return tracks[track]
    # A broadcast may announce a track and never send it. `read_packets` notices if it does.
    begun = [x for x in tracks if x.codec_context is None or x.codec_context.width] or tracks
    if len(begun) > 1:
        raise several_tracks(path, tracks)
    return begun[0]


def _describe(stream: av.VideoStream) -> str:
    codec = stream.codec_context
    return f"{codec.width}x{codec.height} {codec.codec.canonical_name}" if codec else "unknown"
