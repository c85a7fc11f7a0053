"""A decoded frame as upright pixels."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import av
import cv2
import numpy as np
from av.video.plane import VideoPlane
from av.video.reformatter import VideoReformatter

from fastdet.media.images import AnamorphicPicture, Picture
from fastdet.media.planes import YuvLayout, YuvPlanes
from fastdet.media.tones import HDR_TRANSFERS, tone_mapped
from fastdet_kernels.yuv import Matrix, Orientation

# By FFmpeg's number. Like FFmpeg, take a stream that does not say (2) as BT.601.
_MATRICES: dict[int, Matrix] = {1: "bt709", 2: "bt601", 5: "bt601", 6: "bt601", 9: "bt2020"}
_FULL_RANGE = 2
_MOST_STRETCH = 8  # A header that declares more is wrong. H.264's own table ends below 3.


class _Converter(threading.local):
    def __init__(self) -> None:
        self.reformatter = VideoReformatter()  # Setting one up costs more than using it.


_converter = _Converter()


@dataclass(slots=True)
class DecodedFrame:
    index: int
    time: float
    decoded: av.VideoFrame
    orientation: Orientation
    to_bytes: Callable[[av.VideoFrame], np.ndarray] | None = None
    """Turns a frame into grey or BGR bytes, for a video whose values need `depth`'s rule."""
    stored_aspect: float = 1.0
    """The width of a pixel over its height, before the frame is turned."""

    @property
    def nbytes(self) -> int:
        return sum(plane.buffer_size for plane in self.decoded.planes)

    def pixels(self) -> YuvPlanes | Picture:
        """The decoder's own planes, where the kernels can read them."""
        frame = self.decoded
        name, height, width, planes = frame.format.name, frame.height, frame.width, frame.planes
        matrix = _MATRICES.get(frame.colorspace) if name in ("yuv420p", "yuvj420p") else None
        aspect = 1 / self.stored_aspect if self.orientation.transpose else self.stored_aspect
        # At an odd size FFmpeg interpolates the chroma. Some decoders store rows bottom up.
        unusual = width % 2 or height % 2 or planes[0].line_size < 0
        if not matrix or unusual or frame.color_trc in HDR_TRANSFERS:
            return AnamorphicPicture.of(Picture(self.bgr(), "bgr"), aspect)
        y, u, v = buffers = [np.frombuffer(plane, np.uint8) for plane in planes]  # type: ignore[call-overload]
        full_range = name == "yuvj420p" or frame.color_range == _FULL_RANGE
        lengths = len(y), len(u), len(v)
        return YuvPlanes(
            buffers, YuvLayout(height, width, lengths, matrix, full_range, self.orientation, aspect)
        )

    def bgr(self) -> np.ndarray:
        frame = self.decoded
        if self.to_bytes and has_raw_values(frame):
            pixels = self.to_bytes(frame)
            pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR) if pixels.ndim == 2 else pixels
        elif frame.color_trc in HDR_TRANSFERS:
            green, blue, red = map(_values, _converted(frame, "gbrp10le").planes)
            pixels = tone_mapped((red, green, blue), 10, frame.color_trc, frame.color_primaries)
        else:
            pixels = _converted(frame, "bgr24").to_ndarray()
        transpose, flip_y, flip_x = self.orientation
        pixels = pixels.swapaxes(0, 1) if transpose else pixels
        return np.ascontiguousarray(pixels[:: -1 if flip_y else 1, :: -1 if flip_x else 1])


def has_raw_values(frame: av.VideoFrame) -> bool:
    """Whether it is deep grey or 16-bit RGB, in which cameras store what their sensor counted."""
    layout, bits = frame.format, frame.format.components[0].bits
    is_deep = bits >= 16 if layout.is_rgb else bits > 8 and layout.name.startswith("gray")
    return is_deep and frame.color_trc not in HDR_TRANSFERS


def raw_values(frame: av.VideoFrame) -> np.ndarray:
    """Grey [H, W], or BGR, of a frame that `has_raw_values`."""
    layout = frame.format
    if layout.is_rgb:
        return _converted(frame, "bgr48le").to_ndarray()
    order, kind = ">" if layout.is_big_endian else "<", "f" if "grayf" in layout.name else "u"
    values = _values(frame.planes[0], f"{order}{kind}{-(-layout.components[0].bits // 8)}")
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _converted(frame: av.VideoFrame, layout: str) -> av.VideoFrame:
    return _converter.reformatter.reformat(frame, format=layout, threads=1)


def _values(plane: VideoPlane, dtype: str = "<u2") -> np.ndarray:
    rows = np.frombuffer(memoryview(plane), dtype).reshape(plane.height, -1)
    return rows[:, : plane.width]


def aspect_follower(stream: av.VideoStream) -> Callable[[], float]:
    """A function that gives the `stored_aspect` of the frame last decoded. Make it before decoding.

    As in a player, a shape that the container declares overrides the codec's, which may change.
    """
    declared, codec = stream.sample_aspect_ratio, stream.codec_context
    override = declared if declared != codec.sample_aspect_ratio else None

    def current() -> float:
        aspect = float(override or codec.sample_aspect_ratio or 1)
        return aspect if 1 / _MOST_STRETCH <= aspect <= _MOST_STRETCH else 1.0

    return current


def orientation_of(frame: av.VideoFrame) -> Orientation:
    """The frame's display matrix, to the nearest quarter turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    # A stored (x, y) is shown at (a * x + c * y, b * x + d * y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return Orientation(True, b < 0, c < 0) if abs(b) > abs(a) else Orientation(False, d < 0, a < 0)
