"""Video whose pixels are not square."""

from fractions import Fraction

import av
import numpy as np
import pytest

import fastdet
from fastdet.inference.tiles import tiles_of
from fastdet.media.video.frames import DecodedFrame, aspect_follower
from fastdet.options import DetectOptions
from fastdet_kernels.cpu import nms
from fastdet_kernels.yuv import Orientation
from tests.media.clips import write_clip
from tests.models.builders import squares, write_square_finder


def write_shaped(path, aspect, frames=3, **settings):
    def declare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)

    return write_clip(path, frames, prepare=declare, **settings)


def aspects_in(path):
    with av.open(str(path)) as container:
        aspect = aspect_follower(container.streams.video[0])
        return [aspect() for _ in container.decode(video=0)]


@pytest.mark.parametrize("tile", [None, 64])
@pytest.mark.parametrize("layout", ["yuv420p", "bgr24"])
@pytest.mark.parametrize(
    ("rows", "columns", "turned"), [(1, 2, False), (2, 1, False), (1, 2, True)]
)
def test_the_network_sees_what_a_player_shows(
    tmp_path, backend, device, monkeypatch, rows, columns, turned, layout, tile
):
    monkeypatch.setattr("fastdet_kernels.cpu.nms", nms)  # Tiles are joined on the host.
    cfg = write_square_finder(tmp_path, net="letter_box=1")
    detector = fastdet.load(cfg, size=(64, 64), backend=backend, device=device, precision="fp32")
    predictor = detector.predictor(DetectOptions(tile=tile))

    def found_in(upright, aspect):
        stored = np.ascontiguousarray(upright.swapaxes(0, 1) if turned else upright)
        decoded = av.VideoFrame.from_ndarray(stored, "bgr24").reformat(format=layout)
        aspect = 1 / aspect if turned else aspect
        frame = DecodedFrame(0, 0, decoded, Orientation(turned), None, aspect)
        return predictor.predict([frame], DecodedFrame.pixels)[0]

    shown = squares(32, 96 if tile else 64, red=[(32, 16)], blue=[(0, 0)])
    stored = shown[::rows, ::columns]
    expected, found = found_in(shown, 1), found_in(stored, columns / rows)
    assert found.image_size == stored.shape[:2]
    assert sorted(found.labels) == sorted(expected.labels) != []
    stretched = found.boxes * [columns, rows, columns, rows]
    assert np.allclose(sorted(stretched.tolist()), sorted(expected.boxes.tolist()), atol=0.5)


def test_tiles_are_square_as_shown():
    assert tiles_of((1000, 500), 400, 2)[1] == (0, 0, 200, 400)
    assert tiles_of((500, 1000), 400, 0.5)[1] == (0, 0, 400, 200)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.ts", "libx265"), ("a.avi", "mjpeg")],
)
@pytest.mark.parametrize(("declared", "taken"), [(2, 2), ("3/4", 0.75), (1, 1), (100, 1)])
def test_the_declared_shape_is_read(tmp_path, name, codec, declared, taken):
    settings = {"layout": "yuvj420p", "options": {"bf": "0"}} if codec == "mjpeg" else {}
    path = write_shaped(tmp_path / name, declared, codec=codec, **settings)
    assert aspects_in(path) == [taken] * 3


def test_the_shape_in_a_container_overrides_the_codecs(tmp_path):
    path = write_shaped(tmp_path / "a.mp4", 2)
    before, box, after = path.read_bytes().partition(b"pasp")
    path.write_bytes(before + box + (3).to_bytes(4) + after[4:])
    assert aspects_in(path) == [3] * 3


def test_a_shape_that_changes_is_followed(tmp_path):
    parts = [write_shaped(tmp_path / "a.h264", x, options={"bf": "0"}).read_bytes() for x in (2, 1)]
    (tmp_path / "a.h264").write_bytes(b"".join(parts))
    assert aspects_in(tmp_path / "a.h264") == [2, 2, 2, 1, 1, 1]
