from unittest import mock

import numpy as np
import pytest
import torch

import fastdet
from fastdet import Detections, FastdetError
from fastdet.inference.tiles import OVERLAP, cropped, joined, tiles_of
from fastdet.options import DetectOptions
from fastdet_kernels.cpu import nms
from fastdet_kernels.yuv import Orientation, YuvImage
from tests.media.clips import write_clip
from tests.models.builders import squares, write_square_finder

# Tiles of 64 start at multiples of 32 in this picture, so its squares lie on the model's cells.
SIZE, CORNERS = (96, 96), [(0, 0), (32, 48), (80, 80)]
PICTURE = squares(*SIZE, red=CORNERS)
RIGHT = [[x, y, x + 16, y + 16] for x, y in CORNERS]


@pytest.fixture
def detector(tmp_path, backend, device, monkeypatch):
    monkeypatch.setattr("fastdet_kernels.cpu.nms", nms)  # Tiles are joined on the host.
    cfg = write_square_finder(tmp_path)
    return fastdet.load(cfg, size=(64, 64), backend=backend, device=device, precision="fp32")


def corners(found):
    """The boxes of the squares' own size. The shrunken whole picture gives larger ones."""
    return sorted(x for x in found.boxes.round().tolist() if x[2] - x[0] == 16)


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_the_picture_and_overlap(seed):
    rng = np.random.default_rng(seed)
    size, tile = tuple(rng.integers(1, 900, 2).tolist()), int(rng.integers(32, 500))
    whole, *tiles = rects = tiles_of(size, tile)
    assert whole == (0, 0, *size[::-1])
    assert len(set(rects)) == len(rects)
    for axis, length in enumerate(size[::-1]):
        starts, ends = np.array(sorted({(x[axis], x[axis + 2]) for x in tiles or rects})).T
        assert (starts[0], ends[-1]) == (0, length)
        assert (ends - starts <= tile).all()
        assert (ends[:-1] - starts[1:] >= OVERLAP * tile - 3).all()


def seen_in(rect, boxes, size):
    """What a faultless model finds in a tile: the part of each object that lies in it."""
    parts = boxes.clip(rect[:2] * 2, rect[2:] * 2) - rect[:2] * 2
    parts = parts[(parts[:, 2:] > parts[:, :2]).all(1)].astype(np.float32)
    return Detections(
        parts, np.full(len(parts), 0.9, np.float32), np.zeros(len(parts), int), ("a",), size
    )


@pytest.mark.parametrize("seed", range(30))
def test_an_object_that_tiles_cut_is_reported_once_and_whole(seed):
    rng, size = np.random.default_rng(seed), (1000, 1500)
    cells = np.array([(x, y) for x in (0, 500, 1000) for y in (0, 500)])
    sides = rng.integers(20, 450, (6, 2))
    starts = cells + rng.integers(0, 480 - sides)
    boxes, rects = np.hstack([starts, starts + sides]), tiles_of(size, 300)
    parts = [seen_in(x, boxes[: 0 if x is rects[0] else None], size) for x in rects]
    found = joined(parts, rects, DetectOptions())
    assert sorted(found.boxes.tolist()) == sorted(boxes.tolist())


def found_in(size, tile, box, scores, conf=0.25):
    """The join of one object, to which the tiles that hold it whole give `scores` in turn."""
    rects, left, box = tiles_of(size, tile), list(scores), np.array([box])
    parts = []
    for rect in rects:
        holds_it = rect is not rects[0] and (box.clip(rect[:2] * 2, rect[2:] * 2) == box).all()
        part = seen_in(rect, box[: int(holds_it)], size)
        part.scores[:] = left.pop(0) if holds_it else 0
        parts.append(part[part.scores > 0])
    assert not left
    return joined(parts, rects, DetectOptions(conf))


def test_tiles_vote_on_a_score():
    def score(*votes):
        return found_in((1000, 1000), 600, (490, 490, 510, 510), votes, 0).scores.item()

    assert score(0.9, 0.9, 0.9, 0.9) == pytest.approx(0.9, abs=0.01)
    assert score(0.9, 0.9, 0.9, 0.9) > score(0.9, 0.5, 0.9, 0.5) > score(0.9, 0, 0.9, 0)
    assert score(0.9, 0, 0.9, 0) > score(0, 0, 0.9, 0) > 0.25
    assert found_in((1000, 1000), 600, (10, 10, 30, 30), [0.3]).scores == pytest.approx(0.3, 0.01)


def test_an_object_larger_than_the_tiles_keeps_its_score_from_the_whole_picture():
    rects, box = tiles_of((3000, 3000), 300), np.array([[200, 300, 2500, 2800]])
    parts = [seen_in(x, box[: x is rects[0]], (3000, 3000)) for x in rects]
    found = joined(parts, rects, DetectOptions())
    assert (found.boxes.tolist(), found.scores) == (box.tolist(), pytest.approx(0.9, abs=0.03))


def test_limbs_that_tiles_outline_do_not_shrink_a_large_object():
    size, box = (3000, 3000), np.array([[500, 500, 2500, 2500]])
    whole, *tiles = rects = tiles_of(size, 640)
    parts = [seen_in(whole, box, size)]
    for tile in tiles:
        is_inside = min(tile) >= 500 and max(tile) <= 2500
        parts.append(seen_in(tile, np.add([tile], [40, 40, -40, -40])[:is_inside], size))
    assert sum(map(len, parts)) == 10
    assert joined(parts, rects, DetectOptions()).boxes == pytest.approx(box, abs=20)


@pytest.mark.parametrize("seed", range(10))
def test_any_boxes_join_into_valid_ones_within_the_limits(seed):
    rng, size = np.random.default_rng(seed), (300, 400)
    rects, parts = tiles_of(size, 128), []
    for rect in rects:
        starts = rng.uniform(-20, 400, (200, 2))
        part = seen_in(rect, np.hstack([starts, starts + rng.uniform(1, 150, (200, 2))]), size)
        part.scores[:] = np.sort(rng.uniform(0.01, 1, len(part)))[::-1]
        parts.append(part)
    found = joined(parts, rects, DetectOptions(0.1))
    assert len(found) > 20
    assert (found.boxes[:, 2:] > found.boxes[:, :2]).all()
    assert (found.boxes == found.boxes.clip(0, size[::-1] * 2)).all()
    assert 0.1 < found.scores.min() <= found.scores.max() <= 1
    fewer = joined(parts, rects, DetectOptions(0.3, max_det=5))
    assert fewer.to_json() == found[found.scores > 0.3][:5].to_json()


@pytest.mark.parametrize("turn", range(8))
def test_a_tile_of_a_turned_frame_is_that_part_of_the_upright_one(turn):
    def upright(plane):
        plane = plane.T if turn & 1 else plane
        return plane.flip([axis for axis in (0, 1) if turn & 2 << axis])

    y, u = torch.arange(240).view(12, 20), torch.arange(60).view(6, 10)
    image = YuvImage(y, u, u, orientation=Orientation(*(bool(turn & x) for x in (1, 2, 4))))
    tile = cropped(image, (2, 4, 10, 10))
    assert upright(tile.y).equal(upright(y)[4:10, 2:10])
    assert upright(tile.u).equal(upright(u)[2:5, 1:5])


@pytest.mark.parametrize("kind", ["bgr", "floats", "tensor", "reversed"])
def test_tiles_find_each_square_once(detector, device, kind):
    image = {
        "bgr": PICTURE,
        "floats": torch.from_numpy(PICTURE).flip(2).permute(2, 0, 1).to(device) / 255,
        "tensor": torch.from_numpy(PICTURE).flip(2).permute(2, 0, 1).to(device),
        "reversed": PICTURE[::-1].copy()[::-1],
    }[kind]
    found = detector(image, tile=64)
    assert corners(found) == RIGHT
    assert (found.image_size, set(found.labels)) == (SIZE, {"red"})


def test_a_list_mixes_large_and_small_pictures(detector):
    detector.batch_size, small = 2, squares(64, 64, blue=[(16, 16)])
    results = detector([PICTURE, small, PICTURE, small], tile=64)
    assert list(map(corners, results)) == [RIGHT, [[16, 16, 32, 32]]] * 2


@pytest.mark.parametrize("most", [1, 2])
def test_max_det_keeps_the_best_of_the_whole_picture(detector, most):
    every = detector(PICTURE, tile=64).to_json()
    assert detector(PICTURE, tile=64, max_det=most).to_json() == every[:most]


def test_too_many_boxes_are_refused_before_the_other_tiles_run(tmp_path, monkeypatch):
    detector = fastdet.load(write_square_finder(tmp_path), size=(64, 64), device="cpu")
    boxes = len(detector(PICTURE[:64, :64], conf=0))
    monkeypatch.setattr("fastdet.inference.tiles._FEWEST_SLOTS", 1)
    monkeypatch.setattr("fastdet.inference.tiles._MOST_EXTRA_BOXES", 10 * boxes)
    assert all(detector([PICTURE] * 4, conf=0, tile=64))  # Each picture has the limit to itself.
    large = np.tile(PICTURE, (12, 12, 1))
    assert len(detector(large, conf=0, tile=64, max_det=1)) == 1
    with (
        mock.patch("fastdet.inference.tiled.cropped", wraps=cropped) as cut,
        pytest.raises(FastdetError, match=r"at most [\d,]+ boxes .* Raise --conf"),
    ):
        detector(large, conf=0, tile=64)
    assert 0 < cut.call_count < len(tiles_of(large.shape[:2], 64)) / 2


def test_a_picture_that_fits_one_tile_is_detected_as_without_tiles(detector):
    picture = squares(65, 65, red=[(16, 16), (48, 0)])
    assert detector(picture, 0.1, tile=65).to_json() == detector(picture, 0.1).to_json() != []


def test_video_frames_are_tiled(detector, tmp_path):
    clip = write_clip(tmp_path / "a.mp4", [PICTURE] * 3, options={"qp": "0", "bf": "0"})
    assert [corners(x.detections) for x in detector.video(clip, tile=64, batch_size=2)] == [
        RIGHT
    ] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile": 31}, "pixels from 32"),
        ({"tile": 64.0}, "pixels from 32"),
        ({"tile": 32}, "at most 10,000 tiles"),
        ({"tile": 640, "reduce_jpeg": True}, "every pixel"),
    ],
)
def test_wrong_tiles_are_refused(tmp_path, options, message):
    detector = fastdet.load(write_square_finder(tmp_path))
    with pytest.raises(FastdetError, match=message):
        detector(np.zeros((3000, 3000, 1), np.uint8), **options)
