"""Small videos whose every frame says which one it is."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from fastdet.media.choice import FrameChoice
from fastdet.media.video.frames import DecodedFrame
from fastdet.media.video.reader import read_video
from tests.models.builders import squares

CELLS = 24
_QUIET = {"libx265": {"x265-params": "log-level=none"}}


def box_of(index):
    """Where frame `index` has its red square."""
    y, x = divmod(index % CELLS, 6)
    return [16 * x, 16 * y, 16 * x + 16, 16 * y + 16]


def moving_square(count):
    return (squares(red=[box_of(index)[:2]]) for index in range(count))


def texture(count, height=96, width=128):
    """Frames that take enough bytes to be damaged one at a time."""
    wall = np.random.default_rng(0).integers(0, 256, (height // 4, 500, 3), np.uint8)
    wall = wall.repeat(4, 0).repeat(4, 1)
    return (wall[:, 3 * index : 3 * index + width] for index in range(count))


def write_clip(
    path, frames=30, codec="libx264", times=None, layout="yuv420p", options=None, prepare=None,
    first=0,
):  # fmt: skip
    """At 10 frames a second, unless there are `times`. `frames` are BGR arrays, or a count.

    The clock begins at frame number `first`.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    muxing = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    tick = Fraction(1, 10 if times is None else 1000)
    with av.open(f"file:{path}", "w", container_options=muxing) as container:
        settings = {"g": "10", "bf": "2", "sc_threshold": "0"} | _QUIET.get(codec, {})
        stream = container.add_stream(codec, 10, settings | (options or {}))
        encoder = stream.codec_context
        for index, pixels in enumerate(
            moving_square(frames) if isinstance(frames, int) else frames
        ):
            if not index:
                (encoder.height, encoder.width), encoder.pix_fmt = pixels.shape[:2], layout
                encoder.time_base = tick
                if prepare:
                    prepare(stream)
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "bgr24")
            frame.pts = first + index if times is None else round(times[index] * 1000)
            frame.time_base = tick
            frame = frame.reformat(
                format=layout,
                dst_colorspace={1: "itu709"}.get(encoder.colorspace),
                dst_color_range=encoder.color_range,
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def played(path):
    """The time and the BGR pixels of each frame, by PyAV alone."""
    with av.open(f"file:{path}") as container:
        return [(x.time, x.to_ndarray(format="bgr24")) for x in container.decode(video=0)]


def read(path, threads=2, after=None, **choice):
    damage = []
    items = read_video(Path(path), FrameChoice(**choice), threads, damage.append, after)
    return [item for item in items if isinstance(item, DecodedFrame)], damage


def described(frames):
    return [(frame.index, frame.time, hash(frame.bgr().tobytes())) for frame in frames]


def cut(path, share=0.8):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * share)])
    return path


def blank(path, share=1 / 12, at=0.5):
    content = bytearray(path.read_bytes())
    start, length = int(len(content) * at), int(len(content) * share)
    content[start : start + length] = bytes(length)
    path.write_bytes(content)
    return path


def hdr_signal(bgr, transfer):
    """BT.2020 RGB from 0 to 1 in PQ (16) or HLG (18), with white at 203 nits, as BT.2408 has it."""
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    nits = 203 * (bgr[..., ::-1] / 255) ** 2.4 @ np.transpose(to_bt2020)
    if transfer == 16:
        power = (nits / 10000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    luminance = np.maximum(nits @ [0.2627, 0.678, 0.0593] / 1000, 1e-12)[..., None]
    scene = nits / 1000 * luminance ** (-1 / 6)
    highlights = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-12)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), highlights)


def with_false_keyframes(source, path, every=7):
    """A copy whose container also calls every so many of the other frames keyframes."""
    with av.open(source) as original, av.open(path, "w") as copy:
        stream = copy.add_stream_from_template(original.streams[0])
        for number, packet in enumerate(x for x in original.demux() if x.size):
            packet.stream, packet.is_keyframe = stream, packet.is_keyframe or number % every == 0
            copy.mux(packet)
    return path
