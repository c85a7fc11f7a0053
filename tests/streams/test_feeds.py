import os
import queue
import threading
import time
from contextlib import closing
from itertools import islice

import cv2
import numpy as np
import pytest
import torch

import fastdet
from fastdet import FastdetError
from fastdet.addresses import PASSWORD_VARIABLE
from fastdet.inference.engine.engine import Engine
from fastdet.inference.predictor import Predictor
from fastdet.media.video import live
from tests.media.clips import box_of, moving_square, texture, write_clip
from tests.models.builders import squares, write_square_finder
from tests.streams.cameras import (
    PASSWORD,
    RtspCamera,
    free_port,
    mjpeg_camera,
    needs_mediamtx,
    own_camera_key,  # noqa: F401
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(Trying again|connected)")


@pytest.fixture
def detector(tmp_path, monkeypatch):
    monkeypatch.setattr(live, "FIRST_DELAY", 0.05)
    monkeypatch.setattr(live, "LONGEST_DELAY", 0.2)
    return fastdet.load(write_square_finder(tmp_path))


def boxes(frame):
    return frame.detections.boxes.round().tolist()


def assert_no_frame_comes(detector, url):
    with pytest.raises(FastdetError, match="no frame came"):
        next(detector.video(url, end=0.5))


def first(frames, wanted):
    return next(x for x in islice(frames, 2000) if wanted(x))


def test_every_image_of_an_iterable_is_detected_even_if_its_buffer_is_reused(detector):
    def capture(buffer):
        for image in moving_square(24):
            buffer[:] = image
            yield buffer

    frames = list(detector.video(capture(squares()), stride=2))
    assert [(x.index, boxes(x)) for x in frames] == [(x, [box_of(x)]) for x in range(0, 24, 2)]
    assert np.array_equal(frames[1].image, list(moving_square(3))[2])


def test_a_batch_never_waits_for_a_frame_and_leaving_never_waits_for_the_iterator(detector):
    inbox = queue.Queue()
    inbox.put(squares())
    with closing(detector.video((inbox.get() for _ in range(5)), batch_size=8)) as frames:
        for index, frame in enumerate(islice(frames, 4)):
            assert frame.index == index
            if index < 3:  # The next frame exists only once this one's result does.
                inbox.put(torch.zeros(3, 64, 96))
    inbox.put(squares())


def test_an_iterator_rests_while_a_cuda_graph_may_be_recorded(detector, monkeypatch):
    pulled, pulled_by_then, run = [], [], Predictor.run

    def slow_run(predictor, *arguments, **options):
        monkeypatch.undo()
        time.sleep(0.1)
        pulled_by_then.append(len(pulled))
        return run(predictor, *arguments, **options)

    monkeypatch.setattr(Engine, "has_graphs", True)
    monkeypatch.setattr(Predictor, "run", slow_run)
    frames = list(detector.video(pulled.append(x) or x for x in moving_square(6)))
    assert (len(frames), pulled_by_then) == (6, [1])


def test_still_frames_that_keep_their_pixels_do_not_pile_up(detector):
    pulled = []
    images = (pulled.append(None) or squares() for _ in range(2000))
    with closing(detector.video(images, skip_still=True, batch_size=2)) as frames:
        next(frames)
        time.sleep(0.3)
        assert len(pulled) < 30


def test_tensors_that_a_busy_stream_is_still_making_are_waited_for(tmp_path, backend, device):
    def images():
        for image in moving_square(12):
            if device == "cuda":
                torch.cuda._sleep(10**7)
                torch.cuda.synchronize()
                torch.cuda._sleep(10**7)
            yield torch.from_numpy(image).to(device).flip(2).permute(2, 0, 1) / 255

    detector = fastdet.load(write_square_finder(tmp_path), backend=backend, device=device)
    assert list(map(boxes, detector.video(images()))) == [[box_of(x)] for x in range(12)]


def test_an_iterators_exception_follows_its_frames(detector):
    def failing():
        yield squares(red=[(0, 0)])[..., ::-1]
        raise KeyError("mine")

    frames = detector.video(failing(), color="rgb", skip_still=True, tile=96)
    assert (frame := next(frames)).detections.labels == ["red"]
    assert frame.image[0, 0].tolist() == [0, 0, 255]
    with pytest.raises(KeyError, match="mine"):
        next(frames)
    with pytest.raises(FastdetError, match="iterable of images, got ndarray"):
        detector.video(squares())


@pytest.mark.parametrize("name", ["a.ts", "a.mkv", "a.mp4", "a.h264"])
def test_a_named_pipe_gives_what_the_file_gives(detector, tmp_path, name):
    clip = write_clip(tmp_path / name, 24)
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(clip.read_bytes(),)).start()
    piped, read = (
        [(x.index, x.time, boxes(x)) for x in detector.video(path)] for path in (pipe, clip)
    )
    assert piped == read


def test_the_newest_frame_wins_and_a_dead_camera_stalls_no_other(detector, monkeypatch):
    def slow(self, *arguments, real=Predictor.run, **options):
        sizes.append(len(arguments[0].sizes))
        time.sleep(0.1)
        return real(self, *arguments, **options)

    sizes, dead = [], f"rtsp://127.0.0.1:{free_port()}/none"
    monkeypatch.setattr(Predictor, "run", slow)
    with mjpeg_camera(lambda _: squares(red=[(16, 16)]), fps=100) as (url, _):
        began, cameras = time.time(), [f"{url}/a", f"{url}/b", f"{url}/c"]
        with pytest.warns(UserWarning, match="none: Connection refused"):
            frames = list(islice(detector.video([dead, *cameras]), 30))
    assert {x.source for x in frames} == set(cameras)
    assert all(boxes(x) == [[16, 16, 32, 32]] and began < x.time < time.time() for x in frames)
    numbers = [x.index for x in frames if x.source == cameras[0]]
    assert numbers == sorted(set(numbers))
    assert numbers[-1] > 2 * len(numbers)
    assert max(sizes) > 1


def test_a_snapshot_is_fetched_again_and_again_and_a_damaged_one_is_left_out(detector):
    jpeg = cv2.imencode(".jpg", next(texture(1)))[1].tobytes()
    with mjpeg_camera(None, body=jpeg) as (url, asked):
        assert len(list(islice(detector.video(f"{url}/a.jpg", end=30), 3))) == 3 <= len(asked)
    with mjpeg_camera(None, body=jpeg[: len(jpeg) // 2] + jpeg[-2:]) as (url, _):
        assert_no_frame_comes(detector, f"{url}/a.jpg")


def test_a_playlist_from_a_camera_opens_nothing(detector):
    with mjpeg_camera(lambda _: squares()) as (other, asked_of_other):
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{other}/a.ts\n".encode()
        with mjpeg_camera(None, body=playlist) as (url, asked):
            assert_no_frame_comes(detector, f"{url}/a.m3u8")
    assert asked
    assert not asked_of_other


@needs_mediamtx
def test_a_camera_survives_a_restart_a_stall_and_a_new_size(detector, tmp_path, monkeypatch):
    monkeypatch.setattr(live, "SECONDS_TO_READ", 0.5)
    monkeypatch.setattr(live, "SECONDS_TO_OPEN", 1.0)
    with RtspCamera(tmp_path) as camera, closing(detector.video(camera.url, end=60)) as frames:
        seen = [next(frames)]
        assert (seen[0].source, boxes(seen[0])) == (camera.label, [[16, 16, 32, 32]])

        camera.kill()
        camera.picture, restarted = squares(blue=[(16, 16)]), time.time()
        camera.start()
        seen.append(first(frames, lambda x: x.time > restarted + 0.1))
        assert seen[-1].detections.labels == ["blue"]

        camera.stall()
        threading.Timer(1.2, camera.stall, [False]).start()
        stalled = time.time()
        with pytest.warns(UserWarning, match="no answer|timed out"):
            seen.append(first(frames, lambda x: x.time > stalled + 1.2))

        camera.picture = squares(128, 192, red=[(32, 32)], side=32)
        seen.append(first(frames, lambda x: x.detections.image_size == (128, 192)))
        assert boxes(seen[-1]) == [[32, 32, 64, 64]]
    assert [x.index for x in seen] == sorted({x.index for x in seen})


@needs_mediamtx
def test_a_wrong_password_is_final_and_is_not_shown(detector, tmp_path, monkeypatch):
    with RtspCamera(tmp_path) as camera:
        monkeypatch.setenv(PASSWORD_VARIABLE, PASSWORD)
        assert next(detector.video(camera.url.replace(f":{PASSWORD}", ""), end=60))
        with pytest.raises(FastdetError, match="yard: the camera refuses") as refusal:
            next(detector.video(camera.url.replace(PASSWORD, "guess"), end=60))
    assert "guess" not in str(refusal.value)
    assert refusal.value.__context__ is None
