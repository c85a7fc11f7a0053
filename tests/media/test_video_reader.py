import socket
import struct
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet import FastdetError
from fastdet.media.choice import Position
from fastdet.media.video import decoder
from tests.media.clips import blank, cut, described, played, read, texture, write_clip

OPEN_GROUPS = {"x264-params": "open-gop=1:b-adapt=0"}
KINDS = {
    "h264.mp4": {},
    "open.mp4": {"options": OPEN_GROUPS | {"g": "12"}},
    "refresh.mkv": {"options": {"x264-params": "intra-refresh=1"}},
    "h264.mkv": {},
    "h264.ts": {},
    "h264.avi": {},
    "h264.flv": {},
    "bare.h264": {},
    "hevc.mp4": {"codec": "libx265"},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"cpu-used": "8"}},
    "av1.mkv": {"codec": "libsvtav1", "options": {"preset": "12"}},
    "mpeg4.avi": {"codec": "mpeg4"},
    "mpeg2.mpg": {"codec": "mpeg2video"},
    "mjpeg.avi": {"codec": "mjpeg", "layout": "yuvj420p", "options": {"bf": "0"}},
}
DAMAGEABLE = ["h264.mp4", "h264.mkv", "h264.avi", "h264.flv", "hevc.mp4", "vp9.webm", "av1.mkv"]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    return cache(lambda name: write_clip(folder / name, texture(60), **KINDS[name]))


@pytest.mark.parametrize("name", KINDS)
def test_every_frame_comes_with_its_number_and_time(clip, name):
    frames, damage = read(clip(name))
    assert [(x.index, x.time) for x in frames] == [(index, index / 10) for index in range(60)]
    for frame, (_, pixels) in zip(frames, played(clip(name)), strict=True):
        assert (frame.bgr() == pixels).all()
    assert damage == []


@pytest.mark.parametrize("name", KINDS)
@settings(max_examples=12)
@given(last=st.integers(0, 59))
def test_starting_late_or_resuming_gives_the_frames_of_a_whole_reading(clip, name, last):
    whole = described(read(clip(name))[0])
    late, damage = read(clip(name), start=last / 10)
    resumed, more_damage = read(clip(name), after=Position(last, last / 10))
    assert (described(late), described(resumed)) == (whole[last:], whole[last + 1 :])
    assert damage == more_damage == []


@pytest.mark.parametrize("name", ["h264.mp4", "open.mp4", "h264.mkv", "h264.ts", "mjpeg.avi"])
def test_skipped_frames_are_not_decoded(clip, name, monkeypatch):
    decoded, frames = [], decoder._frames
    monkeypatch.setattr(decoder, "_frames", lambda *x: (decoded.append(f) or f for f in frames(*x)))
    assert len(read(clip(name), after=Position(54, 5.4))[0]) == 5
    assert len(decoded) <= 16 + 12


@settings(max_examples=25)
@given(
    rate=st.one_of(
        st.fixed_dictionaries({"stride": st.integers(1, 9)}),
        st.fixed_dictionaries({"fps": st.floats(0.4, 20)}),
    ),
    start=st.floats(0, 2),
    length=st.floats(1, 6),
    share=st.floats(0, 0.99),
)
def test_resuming_keeps_the_choice_of_frames(clip, rate, start, length, share):
    choice = rate | {"start": start, "end": start + length}
    whole = described(read(clip("open.mp4"), **choice)[0])
    done = int(share * len(whole))
    rest = read(clip("open.mp4"), after=Position(*whole[done][:2]), **choice)[0]
    assert described(rest) == whole[done + 1 :]
    assert all(start <= time < start + length for _, time, _ in whole)


@pytest.mark.parametrize(
    ("choice", "indices"),
    [
        ({"stride": 25}, [0, 25, 50]),
        ({"fps": 0.5}, [0, 20, 40]),
        ({"fps": 4, "start": 1, "end": 2}, [10, 13, 15, 18]),
        ({"fps": 100, "end": 0.3}, [0, 1, 2]),
    ],
    ids=str,
)
def test_choosing_frames(clip, choice, indices):
    assert [frame.index for frame in read(clip("h264.mkv"), **choice)[0]] == indices


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_a_variable_frame_rate(tmp_path, suffix):
    times = [0, 0.04, 0.05, 1.5, 1.533, 1.7, 9]
    frames, damage = read(write_clip(tmp_path / f"a{suffix}", 7, times=times))
    assert ([frame.time for frame in frames], damage) == (times, [])


def test_recordings_that_were_joined_resume_in_the_right_one(tmp_path, clip):
    path = tmp_path / "joined.ts"
    path.write_bytes(clip("h264.ts").read_bytes() * 2)
    whole = described(read(path)[0])
    assert (len(whole), read(path)[1]) == (120, [])
    for last in (35, 95):
        assert described(read(path, after=Position(*whole[last][:2]))[0]) == whole[last + 1 :]


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_the_display_matrix_is_applied_as_ffmpeg_does(tmp_path, degrees, mirror):
    path = write_clip(
        tmp_path / "a.mp4", texture(3), prepare=lambda x: x.set_display_rotation(degrees, mirror)
    )
    upright = np.rot90(played(path)[2][1], degrees // 90)
    assert (read(path)[0][2].bgr() == (upright[:, ::-1] if mirror else upright)).all()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("choice", [{}, {"stride": 7}, {"start": 2.1}], ids=str)
def test_frames_carry_the_shape_of_their_pixels(tmp_path, choice, threads):
    def declare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    frames, _ = read(write_clip(tmp_path / "a.mp4", prepare=declare), threads, **choice)
    assert {frame.stored_aspect for frame in frames} == {2}


@pytest.mark.parametrize("count", [0, 7, 10**6])
def test_the_declared_count_is_not_believed(tmp_path, clip, count):
    content = bytearray(clip("mpeg4.avi").read_bytes())
    for header, offset in (b"avih", 24), (b"strh", 40):
        struct.pack_into("<I", content, content.index(header) + offset, count)
    (tmp_path / "a.avi").write_bytes(content)
    frames, damage = read(tmp_path / "a.avi")
    assert (len(frames), damage) == (60, [])


@pytest.mark.parametrize("harm", [cut, blank])
@pytest.mark.parametrize("name", DAMAGEABLE)
def test_damage_is_noticed_and_what_decodes_is_kept(tmp_path, clip, name, harm):
    (path := tmp_path / name).write_bytes(clip(name).read_bytes())
    alone, damage = read(harm(path), threads=1)
    assert damage
    assert len(alone) >= 30
    assert harm is cut or (alone[-1].bgr() == played(clip(name))[-1][1]).all()
    for threads in (2, 8):
        frames, damage = read(path, threads)
        assert [frame.time for frame in frames] == [frame.time for frame in alone]
        assert damage
    last = alone[-4]
    rest = read(path, after=Position(last.index, last.time))[0]
    assert [(x.index, x.time) for x in rest] == [(x.index, x.time) for x in alone[-3:]]


def test_tags_need_not_be_utf_8(tmp_path, clip):
    (tmp_path / "a.mkv").write_bytes(clip("h264.mkv").read_bytes().replace(b"Lavf", b"L\xe4vf"))
    assert len(read(tmp_path / "a.mkv")[0]) == 60


def test_a_tail_of_zeros_is_noticed(tmp_path, clip):
    (path := tmp_path / "a.webm").write_bytes(clip("vp9.webm").read_bytes())
    frames, damage = read(blank(path, share=0.4, at=0.6))
    assert len(frames) < 50
    assert damage


def test_a_track_that_begins_late_is_no_damage(tmp_path):
    path = write_clip(tmp_path / "a.mpg", texture(100), codec="mpeg2video")
    late_sound = b"\0\0\1\xc0\0\x09\x0f" + bytes(8)
    path.write_bytes(path.read_bytes() + late_sound)
    frames, damage = read(path)
    assert (len(frames), damage) == (100, [])


def test_a_cut_between_two_frames_is_noticed(tmp_path, clip):
    with av.open(clip("h264.mp4")) as container:
        end = [packet.pos for packet in container.demux()][40]
    (tmp_path / "a.mp4").write_bytes(clip("h264.mp4").read_bytes()[:end])
    frames, damage = read(tmp_path / "a.mp4")
    assert (len(frames), len(damage)) == (40, 1)


def test_no_frames_is_a_failure(tmp_path, clip):
    content = clip("h264.mp4").read_bytes()
    header = content[: content.index(b"mdat") + 4]
    for broken, message in [
        (b"", "empty"),
        (b"not a video" * 99, "not a video"),
        (header.ljust(len(content), b"\0"), "no frame of this h264 video decodes"),
        (header.replace(b"avc1", b"abcd").ljust(len(content), b"\0"), "no decoder"),
    ]:
        (tmp_path / "a.mp4").write_bytes(broken)
        with pytest.raises(FastdetError, match=f"a.mp4: .*{message}"):
            read(tmp_path / "a.mp4")
    with pytest.raises(FastdetError, match="no frame lies in the chosen range"):
        read(clip("h264.mp4"), start=7)


def test_a_playlist_opens_nothing_else(tmp_path):
    write_clip(tmp_path / "other.ts")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        for name, text in {
            "a.mp4": "ffconcat version 1.0\nfile other.ts\n",
            "a.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{address}\n#EXT-X-ENDLIST\n",
        }.items():
            (tmp_path / name).write_text(text)
            with pytest.raises(FastdetError, match="not a video"):
                read(tmp_path / name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
