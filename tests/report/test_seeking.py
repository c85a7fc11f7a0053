"""Scattered frames are the ones that a full reading gives, for a small part of its decoding."""

from unittest import mock

import numpy as np
import pytest

from fastdet import FastdetError
from fastdet.media.choice import FrameChoice, Position
from fastdet.media.video import seeking
from fastdet.media.video.frames import DecodedFrame
from fastdet.media.video.packets import ignore
from fastdet.media.video.reader import read_video
from fastdet.media.video.seeking import Seeker
from tests.media.clips import described, read, texture, with_false_keyframes, write_clip

COUNT = 400
KINDS = {
    "a.mp4": {},
    "a.mkv": {"first": 50},
    "a.ts": {},
    "a.flv": {},
    "a.avi": {},
    "a.h264": {},
    "a.hevc": {"codec": "libx265"},
    "a.mpg": {"codec": "mpeg2video"},
    "open.mp4": {"options": {"x264-params": "open-gop=1"}},
    "hevc.mp4": {"codec": "libx265"},
    "uneven.mp4": {"times": [x * 0.1 + (x % 3) * 0.03 + (x > 200) * 9 for x in range(COUNT)]},
}


def numbered(count):
    wall = np.random.default_rng(0).integers(0, 256, (4, count + 8, 3), np.uint8)
    return (wall[:, x : x + 8].repeat(8, 0).repeat(8, 1) for x in range(count))


def every_frame(path):
    return [x for x in read_video(path, FrameChoice(), 1, ignore) if isinstance(x, DecodedFrame)]


def check(path, frames):
    found = list(Seeker(path, FrameChoice(), False).at(Position(x.index, x.time) for x in frames))
    assert [x.index for x in found] == [x.index for x in frames]
    for got, expected in zip(found, frames, strict=True):
        assert np.array_equal(got.bgr(), expected.bgr())


@pytest.mark.parametrize("name", KINDS)
def test_scattered_frames_are_right_and_cheap(tmp_path, name):
    write_clip(path := tmp_path / name, numbered(COUNT), **KINDS[name])
    frames, rng = every_frame(path), np.random.default_rng(1)
    for count in 1, 5, 30, len(frames):
        check(path, [frames[x] for x in sorted(rng.choice(len(frames), count, replace=False))])
    decoded, decode = [], seeking.decode

    def counting(*arguments):
        return (decoded.append(None) or frame for frame in decode(*arguments))

    with (
        mock.patch.object(seeking, "decode", counting),
        mock.patch.object(Seeker, "_every_frame", None),
    ):
        check(path, [frames[x] for x in (0, 209, -1)])
        spans = [(frames[x].time, frames[x + 5].time) for x in (100, 300)]
        found = described(Seeker(path, FrameChoice(), False).within(spans))
    assert [x[1:] for x in found] == [x[1:] for x in described(frames[100:106] + frames[300:306])]
    assert len(decoded) < COUNT / 2


def test_joined_and_damaged_recordings(tmp_path):
    write_clip(path := tmp_path / "a.ts", numbered(60))
    data = path.read_bytes()
    path.write_bytes(data[: 188 * 40] + data[188 * 50 :] + data)
    check(path, every_frame(path)[3::17])


def test_a_time_that_misleads_falls_back_on_the_number(tmp_path):
    write_clip(path := tmp_path / "a.mp4", numbered(30))
    seeker = Seeker(path, FrameChoice(), False)
    (found,) = seeker.at([Position(17, 0.123)])
    assert np.array_equal(found.bgr(), every_frame(path)[17].bgr())
    with pytest.raises(FastdetError, match="no frame 30"):
        list(seeker.at([Position(30, 3.0)]))


REFRESH = {"options": {"x264-params": "intra-refresh=1:keyint=20", "bf": "0"}}
SELDOM = {"options": {"g": "50", "bf": "0"}}
MISLEADING = {
    "refresh.mp4": REFRESH,
    "refresh.ts": REFRESH,
    "refresh.h264": REFRESH,
    "false h264.mp4": SELDOM,
    "false hevc.mp4": SELDOM | {"codec": "libx265"},
    "false hevc.mkv": {"codec": "libx265", "options": {"g": "50"}},
    "false mpeg4.avi": SELDOM | {"codec": "mpeg4"},
}


@pytest.mark.parametrize("name", MISLEADING)
def test_every_seek_is_right_where_decoding_cannot_begin_at_a_keyframe(tmp_path, name):
    path = write_clip(tmp_path / name, texture(90), **MISLEADING[name])
    if name.startswith("false"):
        path = with_false_keyframes(path, tmp_path / f"copy {name}")
    frames, seeker = every_frame(path), Seeker(path, FrameChoice(), False)
    whole = described(frames)
    assert [x.time for x in frames] == [x / 10 for x in range(90)]
    for spans in [(0.2, 0.5), (4.4, 5.3)], [(2.2, 3.1), (2.9, 3.3), (7.0, 7.2)], [(8.5, 9.9)]:
        expected = [x[1:] for x in whole if any(a <= x[1] <= b for a, b in spans)]
        assert [x[1:] for x in described(seeker.within(spans))] == expected
    for index in 28, 45, 72:
        check(path, [frames[3], frames[index]])
        assert described(read(path, start=index / 10)[0]) == whole[index:]
        assert described(read(path, after=Position(*whole[index][:2]))[0]) == whole[index + 1 :]
    assert described(read(path, stride=29)[0]) == whole[::29]
