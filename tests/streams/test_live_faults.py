"""Damaged streams, and cameras that refuse or redirect."""

import threading
from fractions import Fraction
from itertools import islice, repeat

import av
import numpy as np
import pytest

from fastdet import FastdetError
from fastdet.addresses import parse_address
from fastdet.media.choice import FrameChoice
from fastdet.media.video import live, pipes
from tests.media.clips import cut, moving_square, played, read, texture, write_clip
from tests.models.builders import squares
from tests.streams.cameras import (
    RtspCamera,
    as_jpeg,
    http_camera,
    multipart,
    needs_mediamtx,
    piping,
    without_a_slice,
)  # fmt: skip


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr(live, "FIRST_DELAY", 0.01)


def watch(url, say=lambda _: None, stopping=None):
    return live.camera_frames(parse_address(url), FrameChoice(), stopping or threading.Event(), say)


def from_a_camera(content):
    """The pictures of a camera that sends `content` once."""
    stopping = threading.Event()
    with http_camera(lambda _: (200, {}, [content])) as (url, _):
        return [x.bgr() for x in watch(url, lambda _: stopping.set(), stopping)]


def places(pictures, clean):
    """Where each picture is among the clean ones, or None if it is smeared."""
    numbers = {pixels.tobytes(): number for number, (_, pixels) in enumerate(played(clean))}
    return [numbers.get(x.tobytes()) for x in pictures]


def spoilt(folder, name):
    path = folder / name
    if name == "slice.h264":
        return without_a_slice(path, 10)
    codec, layout = ("mjpeg", "yuvj420p") if name == "frame.avi" else ("libx264", "yuv420p")
    content = write_clip(path, texture(40), codec, layout=layout, options={"bf": "0"}).read_bytes()
    middle = len(content) // 2 // 188 * 188
    if name.startswith("cut"):
        cut(path)
    elif name.startswith("joined"):
        path.write_bytes(content * 2)
    elif name == "gap.ts":
        path.write_bytes(
            content[: middle // 2 // 188 * 188] + content[middle // 2 // 188 * 188 + 376 :]
        )
    else:
        scan = content.index(b"\xff\xda", middle) + 500
        path.write_bytes(content[:scan] + b"\xff\xd9" * 8 + content[scan + 16 :])
    return path


@pytest.mark.parametrize(
    "name", ["slice.h264", "cut.mkv", "cut.mp4", "joined.mp4", "gap.ts", "frame.avi"]
)
def test_a_pipe_has_the_frames_and_the_damage_of_its_file(tmp_path, monkeypatch, name):
    path, damage = spoilt(tmp_path, name), []
    frames, expected = read(path)
    with piping(path.read_bytes(), tmp_path / "pipe") as pipe:
        piped = list(pipes.pipe_frames(pipe, FrameChoice(), damage.append))
    assert len(piped) == len(frames)
    assert damage[0].split(",")[0] == expected[0].split(",")[0]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.flv", "a.ts"])
def test_a_whole_pipe_that_is_longer_than_what_is_kept_has_no_damage(tmp_path, monkeypatch, name):
    monkeypatch.setattr(pipes, "_KEPT_BYTES", 2000)
    content, damage = write_clip(tmp_path / name, texture(40)).read_bytes(), []
    with piping(content, tmp_path / "pipe") as pipe:
        frames = list(pipes.pipe_frames(pipe, FrameChoice(), damage.append))
    assert (len(frames), damage, len(content) > 4000) == (40, [], True)


@pytest.mark.parametrize(
    ("frame", "params", "lost"),
    [(10, "", (10, 20)), (13, "", (13, 20)), (13, "intra-refresh=1", None)],
)
def test_a_camera_drops_frames_until_the_next_clean_picture(tmp_path, frame, params, lost):
    options = {"bf": "0", "x264-params": f"slices=3:{params}"}
    clean = write_clip(tmp_path / "clean.h264", texture(40), options=options)
    kept = places(
        from_a_camera(without_a_slice(tmp_path / "a.h264", frame, params).read_bytes()), clean
    )
    back = lost[1] if lost else kept[frame]
    assert kept == [*range(frame), *range(back, 40)]


@pytest.mark.parametrize("refreshes", [True, False])
def test_hevc_without_keyframes_is_read_once_its_picture_is_whole(tmp_path, refreshes):
    params = "log-level=none:bframes=0:scenecut=0:"
    params += "intra-refresh=1" if refreshes else "keyint=99"
    path = write_clip(tmp_path / "a.mkv", 60, "libx265", options={"x265-params": params})
    with av.open(path) as whole, av.open(tmp_path / "late.mkv", "w") as late:
        stream = late.add_stream_from_template(whole.streams.video[0])
        for packet in islice(whole.demux(), 3, 60):
            packet.stream, packet.is_keyframe = stream, True
            late.mux(packet)
    pictures = from_a_camera((tmp_path / "late.mkv").read_bytes())
    assert len(pictures) >= 30 if refreshes else not pictures
    for picture, truth in zip(reversed(pictures), list(moving_square(60))[::-1], strict=False):
        assert np.abs(picture.astype(int) - truth).mean() < 3


def test_frames_of_pipes_and_cameras_carry_the_shape_of_their_pixels(tmp_path):
    def declare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    content = write_clip(tmp_path / "a.ts", prepare=declare).read_bytes()
    with piping(content, tmp_path / "pipe") as pipe:
        frames = list(pipes.pipe_frames(pipe, FrameChoice(), pytest.fail))
    with http_camera(lambda _: (200, {}, [content])) as (url, _):
        frames += islice(watch(url), 3)
    assert {x.stored_aspect for x in frames} == {2}


def test_a_camera_that_sends_only_damaged_frames_is_warned_of(monkeypatch):
    monkeypatch.setattr(live, "SECONDS_TO_READ", 0.5)
    jpeg, stopping, said = as_jpeg(next(texture(1))), threading.Event(), []
    torn = jpeg[: len(jpeg) // 2] + jpeg[-2:]
    with http_camera(lambda _: multipart(repeat(torn), 100)) as (url, _):
        assert not list(watch(url, lambda x: said.append(x) or stopping.set(), stopping))
    assert said == [f"{url}: no undamaged frame comes. Waiting for one"]


@pytest.mark.parametrize("statuses", [[403] * 4, [401, 401], [404, 500]])
def test_a_refusal_after_good_frames_is_tried_again(statuses):
    def answer(number):
        if 0 < number <= len(statuses):
            return statuses[number - 1], {}, []
        return multipart([as_jpeg(squares())] * 3, 100)

    with http_camera(answer) as (url, asked):
        assert len(list(islice(watch(url), 6))) == 6
    assert len(asked) == len(statuses) + 2


def test_a_password_that_is_refused_again_and_again_after_good_frames_is_final():
    def answer(number):
        return (401, {}, []) if number else multipart([as_jpeg(squares())] * 3, 100)

    with http_camera(answer) as (url, _), pytest.raises(FastdetError, match="refuses the user"):
        list(watch(url))


SHA_256 = 401, {"WWW-Authenticate": 'Digest realm="c", nonce="1", algorithm=SHA-256, qop="auth"'}


@pytest.mark.parametrize(
    ("scheme", "answer", "cause"),
    [
        ("http", SHA_256, "a SHA-256 digest login"),
        ("rtsp", SHA_256, "a SHA-256 digest login"),
        ("http", (302, {"Location": "https://127.0.0.1:1/"}), "redirects to an encrypted"),
    ],
)
def test_what_a_camera_demands_in_vain_is_named(scheme, answer, cause):
    with http_camera(lambda _: (*answer, [])) as (url, _), pytest.raises(FastdetError, match=cause):
        next(watch(url.replace("http://", f"{scheme}://me:hush@") + "/a", pytest.fail))


@needs_mediamtx
def test_a_camera_with_udp_alone_is_read(tmp_path):
    stopping = threading.Event()
    (limit := threading.Timer(60, stopping.set)).start()
    with RtspCamera(tmp_path, transport="udp") as camera:
        frames = list(islice(watch(camera.url, stopping=stopping), 3))
    limit.cancel()
    assert [x.bgr().shape for x in frames] == [camera.picture.shape] * 3
