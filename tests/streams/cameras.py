"""Real cameras on loopback: MediaMTX with a publisher for RTSP, and a small server for MJPEG."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction
from http.client import parse_headers
from http.server import ThreadingHTTPServer
from itertools import count
from pathlib import Path
from socketserver import StreamRequestHandler

import av
import cv2
import pytest

from fastdet import addresses
from tests.media.clips import texture, write_clip
from tests.models.builders import squares

MEDIAMTX = os.environ.get("FASTDET_MEDIAMTX") or shutil.which("mediamtx")
needs_mediamtx = pytest.mark.skipif(not MEDIAMTX, reason="needs mediamtx, or FASTDET_MEDIAMTX")
PASSWORD = "s3cret#@!x"


@pytest.fixture(autouse=True)
def own_camera_key(tmp_path, monkeypatch):
    """A test module that imports this leaves the user's key for cameras' names alone."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".state"))
    addresses._private_key.cache_clear()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


class RtspCamera:
    """It shows `picture`, which may be swapped, even for one of another size."""

    def __init__(self, folder, picture=None, fps=25, transport="tcp"):
        self.picture = squares(red=[(16, 16)]) if picture is None else picture
        self._place, self._fps = f"127.0.0.1:{free_port()}", fps
        self._transport = transport
        self.label = f"rtsp://{self._place}/yard"
        self.url = f"rtsp://admin:{PASSWORD}@{self._place}/yard"
        self._config, self._server = folder / "mediamtx.yml", None
        users = [
            {"user": "any", "permissions": [{"action": "publish"}]},
            {"user": "admin", "pass": PASSWORD, "permissions": [{"action": "read"}]},
        ]
        settings = {"rtspAddress": self._place, "rtspTransports": [transport], "logLevel": "error"}
        if transport == "udp":
            even = free_port() // 2 * 2
            settings |= {"rtpAddress": f"127.0.0.1:{even}", "rtcpAddress": f"127.0.0.1:{even + 1}"}
        settings |= dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False)
        settings |= {"authInternalUsers": users, "paths": {"yard": {}}}
        self._config.write_text(json.dumps(settings))

    def __enter__(self):
        self.start()
        self._stopping = threading.Event()
        self._publisher = threading.Thread(target=self._publish)
        self._publisher.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self.kill()
        self._publisher.join()

    def start(self):
        self._server = subprocess.Popen([MEDIAMTX, self._config], cwd=self._config.parent)

    def kill(self):
        self._server.kill()
        self._server.wait()

    def stall(self, stalled=True):
        self._server.send_signal(signal.SIGSTOP if stalled else signal.SIGCONT)

    def _publish(self):
        while not self._stopping.wait(0.05):
            options = {"rtsp_transport": self._transport}
            with (
                suppress(av.FFmpegError),
                av.open(self.label, "w", "rtsp", container_options=options) as out,
            ):
                self._send(out, self.picture.shape)

    def _send(self, out, shape):
        stream = out.add_stream(
            "libx264", self._fps, {"preset": "ultrafast", "tune": "zerolatency", "g": "5"}
        )
        (stream.height, stream.width), began = shape[:2], time.monotonic()
        for index in count():
            picture = self.picture
            if (
                self._stopping.wait(began + index / self._fps - time.monotonic())
                or picture.shape != shape
            ):
                return
            frame = av.VideoFrame.from_ndarray(picture, "bgr24")
            frame.pts, frame.time_base = index, Fraction(1, self._fps)
            out.mux(stream.encode(frame))


@contextmanager
def http_camera(answer):
    """The address of a server, and the list of the paths that it was asked for.

    `answer(number)` gives that request's status, its headers, and the blocks of its body. The
    server answers RTSP's requests too, though it sends no RTSP video.
    """
    asked = []

    class Handler(StreamRequestHandler):
        def handle(self):
            with suppress(OSError, ValueError):
                while True:
                    _, path, protocol = self.rfile.readline().decode().split()
                    sequence = parse_headers(self.rfile)["CSeq"]
                    asked.append(path)
                    status, headers, blocks = answer(len(asked) - 1)
                    headers = headers | ({"CSeq": sequence} if sequence else {})
                    lines = [f"{protocol} {status} -", *map(": ".join, headers.items()), "", ""]
                    self.wfile.write("\r\n".join(lines).encode())
                    for block in blocks:
                        self.wfile.write(block)
                    if not sequence:
                        return

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


def multipart(jpegs, fps=25):
    """An `http_camera`'s answer that streams these JPEG files."""

    def blocks():
        for jpeg in jpegs:
            head = b"--x\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
            yield head % len(jpeg) + jpeg + b"\r\n"
            time.sleep(1 / fps)

    return 200, {"Content-Type": "multipart/x-mixed-replace; boundary=x"}, blocks()


def as_jpeg(picture):
    return cv2.imencode(".jpg", picture)[1].tobytes()


def mjpeg_camera(pictures, fps=25, body=None):
    """An `http_camera` that sends `pictures(number)` for ever, or else `body`."""
    if body:
        return http_camera(lambda _: (200, {"Content-Type": "text/plain"}, [body]))
    return http_camera(lambda _: multipart((as_jpeg(pictures(x)) for x in count()), fps))


@contextmanager
def piping(content, path="pipe"):
    """A named pipe that gives `content` once."""

    def write():
        with suppress(BrokenPipeError):
            Path(path).write_bytes(content)

    os.mkfifo(path)
    threading.Thread(target=write, daemon=True).start()
    try:
        yield path
    finally:
        Path(path).unlink()


def without_a_slice(path, frame, params=""):
    """40 frames of H.264, of which every tenth is a keyframe and one lacks a slice."""
    write_clip(path, texture(40), options={"bf": "0", "x264-params": f"slices=3:{params}"})
    units = re.split(b"(?=\0\0\1)", path.read_bytes())
    slices = [place for place, x in enumerate(units) if len(x) > 3 and x[3] & 31 in (1, 5)]
    del units[slices[3 * frame + 1]]
    path.write_bytes(b"".join(units))
    return path
