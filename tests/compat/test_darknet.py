"""Scripts in the manner of those that come with AlexeyAB's darknet.py."""

import ctypes
import json
import random

import cv2
import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

from fastdet import FastdetError
from fastdet.compat import darknet
from tests.models.builders import squares, write_square_finder

SCENE = squares(red=[(16, 16)], blue=[(64, 32)])
BOXES = {"red": (24, 24, 16, 16), "blue": (72, 40, 16, 16)}


def loaded(folder, cfg, classes=2):
    data = folder / "obj.data"
    data.write_text(f"classes = {classes}\nnames = {cfg.with_suffix('.names')}\n")
    return darknet.load_network(str(cfg), str(data), str(cfg.with_suffix(".weights")), batch_size=1)


@pytest.fixture
def model(tmp_path):
    return loaded(tmp_path, write_square_finder(tmp_path))


def image_of(bgr):
    image = darknet.make_image(bgr.shape[1], bgr.shape[0], 3)
    darknet.copy_image_from_bytes(image, bgr[..., ::-1].tobytes())
    return image


def assert_boxes(found, expected, scale=1):
    assert sorted(name for name, *_ in found) == sorted(expected)
    for name, _, box in found:
        assert box == pytest.approx(np.multiply(expected[name], scale), abs=1e-3)


@pytest.mark.parametrize("name", ["yolo-fastest-1.1", "yolo-fastest-1.1-xl"])
def test_a_script_gives_the_recorded_detections(shared, tmp_path, name):
    network, names, _ = loaded(tmp_path, shared / f"data/models/{name}.cfg", 80)
    size = darknet.network_width(network), darknet.network_height(network)
    for file, rows in json.loads((shared / f"oracle/detections/{name}.json").read_text()).items():
        picture = cv2.imread(shared / "data/images" / file)
        found = darknet.detect_image(network, names, image_of(cv2.resize(picture, size)), 0.25)
        scale, actual = np.divide(picture.shape[1::-1], size), []
        for label, confidence, box in found:
            centre, half = box[:2] * scale, box[2:] * scale / 2
            actual.append(
                [*centre - half, *centre + half, float(confidence) / 100, names.index(label)]
            )
        # The recordings follow the cfg's nms_kind. darknet.py ignores it, and so drops a few more.
        table = torch.tensor(rows).view(-1, 6)
        recorded = table[batched_nms(table[:, :4], table[:, 4], table[:, 5], 0.45)].numpy()
        close = (abs(np.reshape(actual, (-1, 1, 6)) - recorded) <= [0.5] * 4 + [0.002, 0]).all(2)
        assert (close.sum(1) == 1).all()
        assert (close.sum(0) == 1).all()


def test_results_have_the_originals_forms(model, capsys):
    network, names, colours = model
    assert (darknet.network_width(network), darknet.network_height(network)) == (96, 64)
    faint = squares(red=[(16, 16)]) + squares(blue=[(64, 32)]) // 255 * 215
    found = darknet.detect_image(network, names, image := image_of(faint), thresh=0.25)
    darknet.free_image(image)
    assert_boxes(found, BOXES)
    assert [x[:2] for x in found] == [("blue", "49.45"), ("red", "96.44")]
    assert {type(x) for x in found[0][2]} == {float}
    assert [x[0] for x in darknet.detect_image(network, names, image)] == ["red"]
    darknet.print_detections(found[1:], True)
    darknet.print_detections(found[1:])
    assert capsys.readouterr().out == (
        "\nObjects:\nred: 96.44%    (left_x: 24   top_y:  24   width:   16   height:  16)\n"
        "\nObjects:\nred: 96.44%\n"
    )
    assert darknet.draw_boxes(found, faint, colours) is faint
    assert darknet.bbox2points(found[0][2]) == (64, 32, 80, 48)
    assert tuple(faint[48, 80]) == colours["blue"]


def test_colours_follow_the_scripts_seed():
    random.seed(3)
    expected = {name: tuple(random.randint(0, 255) for _ in "bgr") for name in "ab"}
    random.seed(3)
    assert darknet.class_colors("ab") == expected


def test_a_batch_through_a_pointer_to_a_temporary_array(model):
    def batch_of(pictures):
        floats = np.float32([x[..., ::-1].transpose(2, 0, 1) for x in pictures]).ravel() / 255
        return darknet.IMAGE(96, 64, 3, floats.ctypes.data_as(darknet.POINTER(darknet.c_float)))

    network, names, _ = model
    batch, rest = batch_of([squares(), SCENE]), (192, 128, 0.25, 0.5, None, 0, 0)
    empty, pair = results = darknet.network_predict_batch(network, batch, 2, *rest)
    darknet.do_nms_obj(empty.dets, empty.num, 2, 0.45)
    darknet.do_nms_obj(pair.dets, pair.num, 2, 0.45)
    assert darknet.remove_negatives(empty.dets, names, empty.num) == []
    assert_boxes(found := darknet.remove_negatives(pair.dets, names, pair.num), BOXES, 2)
    assert found[0][1] == pytest.approx(0.9644, abs=1e-4)
    darknet.free_batch_detections(results, 2)
    with pytest.raises(FastdetError, match="got only 36,864"):
        darknet.network_predict_batch(network, batch, 3, *rest)


@pytest.mark.parametrize(("nms", "left"), [("do_nms_sort", 2), ("do_nms_obj", 1)])
def test_nms_within_and_across_classes(tmp_path, nms, left):
    network, names, _ = loaded(tmp_path, write_square_finder(tmp_path, box_bias=(0, 0, 2, 2)))
    image, count = image_of(squares(red=[(0, 0), (16, 0)], blue=[(16, 16)])), ctypes.c_int()
    darknet.predict_image(network, image)
    dets = darknet.get_network_boxes(network, 96, 64, 0.5, 0.5, None, 0, darknet.pointer(count), 0)
    assert count.value == len(darknet.detect_image(network, names, image, nms=0)) == 3
    assert (dets[2].best_class_idx, dets[2].bbox.x, dets[2].prob[0]) == (1, 24, 0)
    getattr(darknet, nms)(dets, 3, 2, 0.45)
    assert sum(dets[row].prob[x] > 0 for row in range(3) for x in (0, 1)) == left
    assert len(darknet.remove_negatives_faster(dets, names, 3)) == left


def test_files_of_other_sizes_are_stretched_or_letterboxed(model, tmp_path):
    network, names, _ = model
    cv2.imwrite(tmp_path / "large.png", SCENE.repeat(3, 0).repeat(3, 1))
    image = darknet.load_image(bytes(tmp_path / "large.png"), 0, 0)
    assert_boxes(darknet.detect_image(network, names, image), BOXES, 3)
    darknet.rgbgr_image(image)
    swapped = dict(zip(BOXES, reversed(BOXES.values()), strict=True))
    assert_boxes(darknet.detect_image(network, names, image), swapped, 3)
    darknet.predict_image_letterbox(network, image_of(SCENE[16:48]))
    dets = darknet.get_network_boxes(network, 96, 32, 0.5, 0.5, None, 1, None, 1)
    relative = {"red": (1 / 4, 1 / 4, 1 / 6, 1 / 2), "blue": (3 / 4, 3 / 4, 1 / 6, 1 / 2)}
    assert_boxes(darknet.remove_negatives(dets, names, len(dets)), relative)


def test_mistakes_that_would_crash_the_original_are_errors(model, tmp_path):
    image = darknet.make_image(96, 64, 3)
    darknet.copy_image_from_bytes(image, SCENE.ctypes.data_as(darknet.c_char_p))
    assert image.data[2 * 96 * 64 + 16 * 96 + 16] == 1
    with pytest.raises(FastdetError, match="expected the 18,432 bytes"):
        darknet.copy_image_from_bytes(image, SCENE[1:].tobytes())
    with pytest.raises(FastdetError, match="call predict_image first"):
        darknet.get_network_boxes(model[0], 96, 64, 0.5, 0.5, None, 0, None, 0)
    with pytest.raises(FastdetError, match="expected 3 names"):
        loaded(tmp_path, tmp_path / "squares.cfg", 3)
