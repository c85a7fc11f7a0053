"""A sparse choice of frames gives what decoding every frame gives, for much less work."""

import struct
from functools import cache
from itertools import accumulate

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet.media.choice import FrameChoice, Position
from fastdet.media.video import reader, sampling
from fastdet.media.video.reader import frame_positions
from fastdet.media.video.seeking import Seeker
from tests.media.clips import blank, cut, described, read, texture, write_clip

COUNT = 90
UNEVEN = list(accumulate(np.random.default_rng(0).choice([0.04, 0.1, 0.5], COUNT - 1), initial=0))
OPEN_H264 = {"x264-params": "open-gop=1:keyint=12:min-keyint=12:bframes=3:b-adapt=0"}
OPEN_HEVC = "log-level=none:open-gop=1:keyint=12:min-keyint=12:bframes=3:b-adapt=0"
CLIPS = {
    "h264.mp4": {},
    "h264.ts": {},
    "open h264.mkv": {"options": OPEN_H264},
    "uneven h264.mp4": {"times": UNEVEN, "options": OPEN_H264},
    "open hevc.mp4": {"codec": "libx265", "options": {"x265-params": OPEN_HEVC}},
    "layered hevc.mkv": {
        "codec": "libx265",
        "options": {"x265-params": f"{OPEN_HEVC}:temporal-layers=3"},
    },
    "uneven hevc.ts": {"codec": "libx265", "times": UNEVEN},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"auto-alt-ref": "1", "cpu-used": "8"}},
    "av1.mkv": {"codec": "libsvtav1", "options": {"preset": "12"}},
    "mjpeg.avi": {"codec": "mjpeg", "layout": "yuvj420p", "options": {"bf": "0"}},
    "mpeg2.ts": {"codec": "mpeg2video", "options": {"sc_threshold": "1000000000"}},
}
UNFIT = {
    "h264 with b-frames.avi": {},
    "mpeg4.mp4": {"codec": "mpeg4"},
    "gradual refresh.mp4": {"options": {"x264-params": "intra-refresh=1:keyint=10", "bf": "0"}},
    "interlaced.mp4": {"options": {"x264-params": "interlaced=1"}},
}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampling")

    @cache
    def clip(name):
        path = write_clip(folder / name, texture(COUNT), **(CLIPS | UNFIT)[name])
        return path, described(read(path)[0])

    return clip


def expected_of(every, **choice):
    rule, times = FrameChoice(**choice), [None, *(time for _, time, _ in every)]
    end = choice.get("end") or np.inf
    pairs = zip(every, times, strict=False)
    return [x for x, previous in pairs if x[1] < end and rule.wants(x[0], x[1], previous)]


@pytest.mark.parametrize("name", CLIPS)
@settings(max_examples=8)
@given(
    how=st.sampled_from(
        [{"stride": x} for x in (3, 11, 40)] + [{"fps": x} for x in (0.2, 0.7, 1.3)]
    ),
    start=st.sampled_from([0, 0, 1.05, 2.3]),
    end=st.sampled_from([None, None, 6.15]),
    threads=st.integers(1, 3),
    resumed=st.booleans(),
)
def test_sampling_equals_a_whole_decoding(
    clip, monkeypatch, name, how, start, end, threads, resumed
):
    path, every = clip(name)
    expected = expected_of(every, start=start, end=end, **how)
    after = Position(*expected.pop(0)[:2]) if resumed else None
    with monkeypatch.context() as patch:
        patch.setattr(reader, "_numbered", None)  # Decoding every frame would fail.
        frames, damage = read(path, threads, after, start=start, end=end, **how)
    assert (described(frames), damage) == (expected, [])


@pytest.mark.parametrize("name", UNFIT)
def test_a_file_that_does_not_allow_it_is_decoded_in_full(clip, name):
    path, every = clip(name)
    frames, damage = read(path, stride=13)
    assert (described(frames), damage) == (every[::13], [])


@pytest.mark.parametrize(("name", "keyframe"), [("h264.mp4", 40), ("open hevc.mp4", 36)])
def test_unneeded_groups_and_unreferenced_frames_are_not_decoded(clip, monkeypatch, name, keyframe):
    decoded, start = [], sampling.GroupDecoder.__init__

    class Counting:
        def __init__(self, stream):
            self._stream = stream

        def decode(self, packet):
            decoded.extend(frames := self._stream.decode(packet))
            return frames

    def counting(decoder, video, threads):
        start(decoder, video, threads)
        decoder._stream = Counting(video.stream)

    monkeypatch.setattr(sampling.GroupDecoder, "__init__", counting)
    assert [frame.index for frame in read(clip(name)[0], stride=47)[0]] == [0, 47]
    assert len(decoded) < len([0, *range(keyframe, 48)])


@pytest.mark.parametrize("harm", [cut, blank])
@pytest.mark.parametrize("name", ["h264.mp4", "open h264.mkv"])
def test_damage_that_sampling_meets_is_treated_as_in_a_whole_decoding(clip, tmp_path, name, harm):
    path = tmp_path / name
    path.write_bytes(clip(name)[0].read_bytes())
    frames, damage = read(harm(path), threads=1, stride=3)
    assert damage
    assert [x[:2] for x in described(frames)] == [x[:2] for x in described(read(path, 1)[0])[::3]]


@pytest.mark.parametrize("filler", [0, 0xAB], ids=["zeros", "other bytes"])
@pytest.mark.parametrize("name", ["h264.mp4", "open hevc.mp4"])
def test_lost_packets_that_are_passed_over_shift_the_numbers_as_in_a_whole_decoding(
    clip, tmp_path, name, filler
):
    content = bytearray(clip(name)[0].read_bytes())
    with av.open(clip(name)[0]) as source:
        for packet in list(source.demux())[26:29]:
            content[packet.pos : packet.pos + packet.size] = bytes([filler]) * packet.size
    (path := tmp_path / name).write_bytes(content)
    every = [x[:2] for x in described(read(path, 1)[0])]
    assert len(every) < COUNT
    frames, damage = read(path, 1, stride=70)
    assert damage
    assert [x[:2] for x in described(frames)] == every[::70]
    assert described(read(path, 1, start=every[70][1])[0])[0][:2] == every[70]


def test_a_lost_sector_inside_an_av1_frame_is_noticed_without_decoding_it(clip, tmp_path):
    content = bytearray(clip("av1.mkv")[0].read_bytes())
    with av.open(clip("av1.mkv")[0]) as source:
        keyframe = [x for x in source.demux() if x.is_keyframe][2]
    middle = keyframe.pos + keyframe.size // 2
    content[middle : middle + 512] = bytes(512)
    (path := tmp_path / "a.mkv").write_bytes(content)
    every, damage = read(path)
    assert damage
    assert described(read(path, stride=70)[0]) == described(every[::70])


def test_black_in_uncompressed_video_is_not_taken_for_damage(tmp_path):
    black = [np.zeros((16, 16, 3), np.uint8)] * 5
    path = write_clip(tmp_path / "a.avi", black, "rawvideo", layout="gray", options={"bf": "0"})
    assert [position.frame for position, _ in frame_positions(path, None)] == list(range(5))


def test_an_edit_list_of_several_parts_is_counted_as_in_a_whole_decoding(clip, tmp_path):
    content = clip("open hevc.mp4")[0].read_bytes()
    with av.open(clip("open hevc.mp4")[0]) as source:
        tick = source.streams[0].time_base
    parts = [(5, 2), (1.3, 2.4), (3.7, 1.1)]  # Starts and lengths, in seconds.
    entries = b"".join(struct.pack(">3I", int(1000 * y), int(x / tick), 1 << 16) for x, y in parts)
    (path := tmp_path / "edited.mp4").write_bytes(with_edit_list(content, entries))
    every = described(read(path)[0])
    for stride in 3, 7, 20:
        assert described(read(path, stride=stride)[0]) == every[::stride]
    assert described(read(path, start=every[-3][1])[0]) == every[-3:]


def with_edit_list(content, entries):
    """An MP4 file with other entries in its edit list. A copy of its index goes to the end."""
    start = content.index(b"moov") - 4
    index = bytearray(content[start : start + int.from_bytes(content[start : start + 4])])
    place = index.index(b"elst") + 8
    index[place : place + 16] = struct.pack(">I", len(entries) // 12) + entries
    for box in b"moov", b"trak", b"edts", b"elst":
        size = slice(index.index(box) - 4, index.index(box))
        index[size] = (int.from_bytes(index[size]) + len(entries) - 12).to_bytes(4)
    return content.replace(b"moov", b"free", 1) + index


def test_a_turn_that_only_keyframes_state_holds_wherever_reading_begins(clip, tmp_path):
    path = tmp_path / "turned.mp4"
    with av.open(clip("h264.mp4")[0]) as source, av.open(path, "w") as turned:
        stream = turned.add_stream_from_template(source.streams[0])
        marking = "h264_metadata=display_orientation=insert:rotate=90"
        marker = av.bitstream.BitStreamFilterContext(marking, source.streams[0], stream)
        for packet in (y for x in source.demux() if x.size for y in marker.filter(x)):
            packet.stream = stream
            turned.mux(packet)
    for how in {}, {"stride": 7, "start": 1.2}, {"start": 4.5}:
        assert {frame.bgr().shape for frame in read(path, **how)[0]} == {(128, 96, 3)}


def test_headers_that_change_in_a_group_that_is_passed_over(tmp_path):
    """The second part's headers stand only before its first keyframe."""
    parts = [
        write_clip(tmp_path / f"{x}.mp4", texture(30, *size), options={"bf": "0"})
        for x, size in enumerate([(96, 128), (64, 96)])
    ]
    path = tmp_path / "joined.mp4"
    with av.open(path, "w") as joined:
        for number, part in enumerate(parts):
            with av.open(part) as source:
                video = source.streams[0]
                stream = joined.streams[0] if number else joined.add_stream_from_template(video)
                header = video.codec_context.extradata
                for index, packet in enumerate(x for x in source.demux() if x.size):
                    copy = av.Packet(parameter_sets(header) * (not index) + bytes(packet))
                    copy.pts = copy.dts = packet.pts + number * video.duration
                    copy.time_base, copy.is_keyframe = packet.time_base, packet.is_keyframe
                    copy.stream, copy.duration = stream, packet.duration
                    joined.mux(copy)
    every = described(read(path)[0])
    assert (len(every), described(read(path, stride=55)[0])) == (60, every[::55])
    for threads in 1, 3:
        for how in {"start": 5.45}, {"after": Position(*every[54][:2])}:
            frames, damage = read(path, threads, **how)
            assert (described(frames), damage) == (every[55:], [])
    assert described(Seeker(path, FrameChoice(), False).at([Position(*every[55][:2])])) == [
        every[55]
    ]


def parameter_sets(header):
    """The SPS and the PPS of an avcC box, each with four bytes of length."""
    sps_end = 8 + int.from_bytes(header[6:8])
    pps_end = sps_end + 3 + int.from_bytes(header[sps_end + 1 : sps_end + 3])
    return b"\0\0" + header[6:sps_end] + b"\0\0" + header[sps_end + 1 : pps_end]
