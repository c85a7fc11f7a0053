import math

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastdet
from fastdet import FastdetError
from tests.models.builders import SMALL, squares, write_model, write_square_finder


@pytest.fixture
def load(tmp_path, backend, device):
    def load(precision="fp32", size=None, **model):
        cfg = write_square_finder(tmp_path, **model)
        return fastdet.load(cfg, device=device, backend=backend, precision=precision, size=size)

    return load


def boxes(found):
    return found.boxes.round(2).tolist()


def test_a_cell_off_the_diagonal_of_a_non_square_network(load):
    found = load()(squares(128, 192, red=[(128, 32)], side=32))
    assert (boxes(found), found.labels) == ([[128, 32, 160, 64]], ["red"])
    assert found.scores[0] == pytest.approx(1 / (1 + math.exp(-4)) ** 2)
    assert found.image_size == (128, 192)


def test_a_list_gives_one_result_for_each_image(load):
    detector = load()
    detector.batch_size = 2
    results = detector(
        [squares(red=[(0, 0)]), squares(5, 7), squares(32, 48, blue=[(8, 8)], side=8)]
    )
    assert list(map(boxes, results)) == [[[0, 0, 16, 16]], [], [[8, 8, 16, 16]]]
    for found in results:
        assert (found.boxes.shape, found.boxes.dtype) == ((len(found), 4), np.float32)
        assert (found.scores.dtype, found.class_ids.dtype) == (np.float32, np.int64)
    assert detector([]) == []


@pytest.mark.parametrize("view", ["reversed", "planar", "both"])
def test_the_order_of_an_array_in_memory_changes_nothing(tmp_path, view):
    detector = fastdet.load(write_model(tmp_path), device="cpu")
    image = stored = np.random.default_rng(0).integers(0, 256, (131, 77, 3), np.uint8)
    stored = stored if view == "planar" else stored[..., ::-1].copy()
    stored = stored if view == "reversed" else np.moveaxis(np.moveaxis(stored, 2, 0).copy(), 0, 2)
    found = detector(stored if view == "planar" else stored[..., ::-1])
    assert len(found)
    assert found.to_json() == detector(image).to_json()


def test_letterboxing_is_undone(load):
    image = squares(64, 192, red=[(64, 32)], side=32)
    assert boxes(load(net="letter_box=1")(image)) == [[64, 32, 96, 64]]
    assert boxes(load()(image)) == [[64, 32, 96, 48], [64, 48, 96, 64]]


def test_an_odd_letterbox_gap_is_undone_as_darknet_does(load):
    assert boxes(load(net="letter_box=1")(squares(31, red=[(0, 0)]))) == [[0, 0, 16, 15.5]]


def test_boxes_in_the_padding_are_dropped_and_take_no_place_in_max_det(load):
    detector, image = load(net="letter_box=1"), squares(32, red=[(0, 0)])
    everything = detector(image, conf=0, classes="red")
    assert len(everything) == 12
    assert boxes(detector(image, conf=0, classes="red", max_det=5)) == boxes(everything[:5])


@pytest.mark.parametrize(
    ("head", "bias", "box"),
    [
        ("", (math.log(3), 0, 0, 0), [20, 16, 36, 32]),
        ("scale_x_y=2", (math.log(3), 0, 0, 0), [24, 16, 40, 32]),
        ("new_coords=1", (0.25, 0.5, 0.5, 0.25), [12, 22, 28, 26]),
        ("", (0, 0, 9, 0), [0, 16, 96, 32]),
    ],
    ids=["plain", "scale_x_y", "new_coords", "clipped"],
)
def test_the_cfg_sets_the_decode(load, head, bias, box):
    assert boxes(load(head=head, box_bias=bias)(squares(red=[(16, 16)]))) == [box]


@pytest.mark.parametrize(("head", "count"), [("", 1), ("nms_kind=greedynms", 2)])
def test_the_cfg_sets_the_nms(load, head, count):
    detector = load(head=head, box_bias=(0, 0, math.log(3), 0))  # Neighbours have IoU 0.5.
    assert len(detector(squares(red=[(32, 16), (48, 16)]))) == count


def test_classes_by_name_or_number(load):
    detector, image = load(), squares(red=[(0, 0)], blue=[(32, 32)])
    for classes in ("blue", ["blue"], 1, {1}, np.array([1]), torch.tensor([1])):
        assert detector(image, classes=classes).labels == ["blue"]
    assert detector(image, classes=[]).labels == []


def test_full_buffers_grow_until_everything_fits(load, monkeypatch):
    monkeypatch.setattr("fastdet.ops.unpadded.FIRST_SLOTS", 2)
    red = squares(red=[(0, 0)], side=96)
    assert len(load()(red)) == 24
    assert len(load()(red, max_det=7)) == 7


def test_there_is_no_hidden_limit(load, at_full_speed):
    found = load(size=(4096, 4160))(squares(red=[(0, 0)], side=96))
    assert len(found) == 256 * 260


def test_overflow_in_fp16_is_redone_in_fp32(load):
    detector, image = load("fp16", gain=1e4), squares(red=[(16, 16)])
    assert boxes(detector(image)) == [[16, 16, 32, 32]]
    assert detector.decode(torch.ones(1, 3, 64, 96)).isfinite().all()


def test_output_that_is_not_finite_in_fp32_raises(load):
    with pytest.raises(FastdetError, match="NaN or infinity, even in fp32"):
        load().decode(torch.full((1, 3, 64, 96), torch.nan))
    with pytest.raises(FastdetError, match="NaN or infinity, even in fp32"):
        load(box_bias=(0, 0, 200, 0))(squares(red=[(0, 0)]))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_lower_precisions(load, precision):
    assert boxes(load(precision)(squares(red=[(64, 16)]))) == [[64, 16, 80, 32]]


def test_decode_takes_other_sizes(load):
    rows = load().decode(torch.zeros(2, 3, 32, 48, dtype=torch.float64))
    assert rows.shape == (2, 6, 7)
    assert rows[1, 5, :4].tolist() == pytest.approx([40, 24, 16, 16])


def test_a_grayscale_network_sees_the_luma(tmp_path):
    cfg = write_model(tmp_path, SMALL.replace("channels=3", "channels=1"))
    detector = fastdet.load(cfg, precision="fp32")
    image = squares(red=[(5, 9)], blue=[(50, 30)], side=30)
    grey = (image @ [0.114, 0.587, 0.299]).round().astype(np.uint8)
    expected = detector(grey, conf=0.01)
    assert len(expected) > 0
    for found in detector(image, conf=0.01), detector(image[..., ::-1], conf=0.01, color="rgb"):
        np.testing.assert_array_equal(found.scores, expected.scores)


@pytest.fixture(scope="module")
def letterboxing(tmp_path_factory):
    cfg = SMALL.replace("channels=3", "channels=3\nletter_box=1")
    return fastdet.load(write_model(tmp_path_factory.mktemp("model"), cfg), precision="fp32")


@settings(max_examples=40)
@given(height=st.integers(1, 400), width=st.integers(1, 400), max_det=st.integers(1, 30))
def test_results_are_ordered_and_inside_any_image(letterboxing, height, width, max_det):
    image = np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)
    found = letterboxing(image, conf=0.05)
    assert (np.diff(found.scores) <= 0).all()
    assert (found.boxes[:, 2:] > found.boxes[:, :2]).all()
    assert ((found.boxes >= 0) & (found.boxes <= [width, height] * 2)).all()
    assert boxes(letterboxing(image, conf=0.05, max_det=max_det)) == boxes(found[:max_det])


@pytest.mark.parametrize(
    "arguments",
    [{"conf": 25}, {"iou": math.nan}, {"max_det": 0}, {"classes": [2]}, {"color": "yuv"}],
    ids=str,
)
def test_bad_settings_are_named(letterboxing, arguments):
    with pytest.raises(FastdetError, match=f"{next(iter(arguments))}: expected"):
        letterboxing(squares(), **arguments)


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_the_bytes_of_an_image_file(tmp_path, kind):
    detector = fastdet.load(write_square_finder(tmp_path))
    data = cv2.imencode(".png", squares(red=[(16, 16)]))[1].tobytes()
    found = detector(kind(data))
    assert boxes(found) == [[16, 16, 32, 32]]
    assert found.draw(kind(data)).shape == (64, 96, 3)
    with pytest.raises(FastdetError, match="image: "):
        detector(kind(data[:60]))
