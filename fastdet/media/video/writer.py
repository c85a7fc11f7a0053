"""H.264 in MP4, written in pieces that stay playable however they end, and then joined.

There are no B-frames, so the first packets of a piece are exactly its first frames.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import av
import cv2
import numpy as np
from av.container import OutputContainer

from fastdet.files import naming, replacing
from fastdet.media.video.container import open_video
from fastdet.media.video.packets import ignore, read_packets
from fastdet.threads.cores import usable_cores
from fastdet_kernels.errors import FastdetError
from fastdet_kernels.sampling import covered

_TICKS = 90000
_BT601, _BT709, _LIMITED_RANGE = 6, 1, 1


class _Clock:
    """Seconds to ticks that always rise, even where a recording's own clock jumps back."""

    def __init__(self, rate: Fraction) -> None:
        self.step, self._last, self._offset = max(1, round(_TICKS / rate)), -1, 0

    def tick(self, seconds: float) -> int:
        ticks = round(seconds * _TICKS) + self._offset
        if self._last < 0:
            self._offset, ticks = -ticks, 0
        elif ticks > self._last:
            self.step = ticks - self._last
        else:
            back = ticks < self._last
            self._offset += back * (self._last + self.step - ticks)
            ticks = self._last + (self.step if back else 1)
        self._last = ticks
        return ticks


class Piece:
    """A fragmented MP4 file. Its size is (height, width), which is rounded up to even."""

    def __init__(
        self,
        path: Path,
        size: tuple[int, int],
        rate: Fraction,
        pixel_aspect: Fraction,
        live: bool = False,
    ) -> None:
        """A `live` one holds no frames back, so that a kill loses under a second of them."""
        self._path, self._clock, self._has_failed = path, _Clock(rate), False
        self._size = size[0] + size[0] % 2, size[1] + size[1] % 2
        fragments = {"movflags": "empty_moov+default_base_moof"}
        fragments["frag_duration"] = "400000" if live else "1000000"
        with _writing(path):
            self._container = _create(path, fragments | {"flush_packets": "1"})
            options = {"preset": "veryfast", "crf": "23", "bf": "0", "g": "120"}
            options["x264-params"] = "cpu-independent=1"  # Or narrow frames vary between runs.
            options |= {"tune": "zerolatency"} if live else {}
            self._stream = self._container.add_stream(
                "libx264", rate.limit_denominator(1001) or 1, options
            )
            codec = self._stream.codec_context
            (codec.height, codec.width), codec.pix_fmt = self._size, "yuv420p"
            codec.time_base = self._stream.time_base = Fraction(1, _TICKS)
            codec.sample_aspect_ratio = pixel_aspect
            codec.thread_type = "SLICE" if live else "AUTO"  # Each frame thread holds a frame back.
            # This is x264's own rule, but x264 would count cores beyond a container's quota.
            codec.thread_count = min(usable_cores() * 3 // 2, (codec.height + 15) // 32 or 1)
            # What OpenCV's conversion gives.
            codec.colorspace, codec.color_range = _BT601, _LIMITED_RANGE
            codec.color_primaries = codec.color_trc = _BT709

    def write(self, bgr: np.ndarray, seconds: float) -> None:
        planes = cv2.cvtColor(_fitted(bgr, self._size), cv2.COLOR_BGR2YUV_I420)
        frame = av.VideoFrame.from_ndarray(np.asarray(planes, np.uint8), "yuv420p")
        frame.pts, frame.time_base = self._clock.tick(seconds), Fraction(1, _TICKS)
        try:
            with _writing(self._path):
                self._container.mux(self._stream.encode(frame))
        except FastdetError:
            self._has_failed = True
            raise

    def close(self) -> None:
        with _writing(self._path), self._container:
            if not self._has_failed:  # Muxing after a failure can crash FFmpeg.
                self._container.mux(self._stream.encode())


def measure_piece(path: Path) -> tuple[int, tuple[int, int] | None]:
    """How many frames are whole, and their size."""
    try:
        with open_video(path) as video:
            count = sum(not packet.is_corrupt for packet in read_packets(video, ignore))
            return count, (video.stream.codec_context.height, video.stream.codec_context.width)
    except FastdetError:
        return 0, None


def join_pieces(pieces: list[Path], times: Iterable[float], rate: Fraction, path: Path) -> None:
    """Copy the frames of the pieces into a file that a browser can stream."""
    timing = _timing(times, rate)
    with (
        replacing(path, durable=True) as partial,
        _writing(path),
        _create(partial, {"movflags": "faststart"}) as joined,
    ):
        for piece in pieces:
            with open_video(piece) as video:
                if not joined.streams:
                    joined.add_stream_from_template(video.stream).time_base = video.time_base
                packets = read_packets(video, ignore)
                for packet, (ticks, duration) in zip(packets, timing, strict=False):
                    packet.pts, packet.dts, packet.duration = ticks, ticks, duration
                    packet.stream = joined.streams[0]
                    joined.mux(packet)
        if next(timing, None):
            raise FastdetError(f"{pieces[0]}: frames are missing from the drawn video's pieces")


def _timing(times: Iterable[float], rate: Fraction) -> Iterator[tuple[int, int]]:
    clock = _Clock(rate)

    def ticks() -> Iterator[int]:
        last = 0
        for seconds in times:
            yield (last := clock.tick(seconds))
        yield last + clock.step

    return ((start, end - start) for start, end in pairwise(ticks()))


def _create(path: Path, options: dict[str, str]) -> OutputContainer:
    return av.open(f"file:{path.absolute()}", "w", "mp4", container_options=options)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        with naming(path):
            yield
    except av.FFmpegError as error:
        raise FastdetError(f"{path}: FFmpeg cannot write this video: {error.strerror}") from error


def _fitted(bgr: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Padded to `size`, after scaling if the stream's own size has changed."""
    spare = size[0] - bgr.shape[0], size[1] - bgr.shape[1]
    if spare == (0, 0):
        return bgr
    if set(spare) <= {0, 1}:
        return cv2.copyMakeBorder(bgr, 0, spare[0], 0, spare[1], cv2.BORDER_REPLICATE)
    rows, columns = covered((bgr.shape[0], bgr.shape[1]), size, letterbox=True)
    canvas, top, left = (
        np.zeros((*size, 3), np.uint8),
        (size[0] - rows) // 2,
        (size[1] - columns) // 2,
    )
    canvas[top : top + rows, left : left + columns] = cv2.resize(bgr, (columns, rows))
    return canvas
