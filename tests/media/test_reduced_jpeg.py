import io

import cv2
import numpy as np
import PIL.Image
import pytest

import fastdet
from fastdet import FastdetError
from fastdet.media.images import read_image, read_picture
from tests.models.builders import squares, write_square_finder


def encoded(bgr, orientation=1, mode="RGB", kind="JPEG", **options):
    exif, file = PIL.Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    PIL.Image.fromarray(bgr[..., ::-1]).convert(mode).save(file, kind, exif=exif, **options)
    return file.getvalue()


LARGE = squares(512, 768, red=[(128, 256)], side=128)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("mode", "progressive"), [("RGB", False), ("RGB", True), ("L", False)])
def test_a_reduced_picture_is_the_upright_one_made_smaller(orientation, mode, progressive):
    data = encoded(LARGE, orientation, mode, progressive=progressive)
    picture, full = read_picture(data, least_side=100), read_image(data)
    assert picture.size == full.shape[:2]
    smaller = cv2.resize(full, None, fx=1 / 4, fy=1 / 4, interpolation=cv2.INTER_AREA)
    assert np.abs(picture.pixels.astype(int) - smaller).mean() < 1


def test_other_files_are_read_in_full():
    assert read_picture(encoded(LARGE), None, 257).full_size is None
    assert read_picture(encoded(LARGE, kind="PNG"), None, 64).full_size is None
    assert read_picture(encoded(LARGE, mode="CMYK"), None, 64).full_size is None


def test_boxes_are_in_the_pixels_of_the_full_picture_and_damage_is_still_noticed(tmp_path):
    detector, data = fastdet.load(write_square_finder(tmp_path)), encoded(LARGE)
    (path := tmp_path / "a.jpg").write_bytes(data)
    for found in detector([path, data], reduce_jpeg=True):
        assert found.image_size == (512, 768)
        assert found.boxes.round().tolist() == [[128, 256, 256, 384]]
    with pytest.raises(FastdetError, match="damaged"):
        detector(data[: len(data) // 2], reduce_jpeg=True)
