"""Labelled pictures of many megapixels, made from the COCO photos."""

import json

import cv2
import numpy as np

from bench.inputs import photos

HEIGHT, WIDTH = 3464, 4618
_CELL, _ROWS, _COLUMNS = 860, 4, 5


def _coco():
    folder = photos(1)[0].parent
    return folder, json.loads((folder.parent / "annotations/instances_val2017.json").read_text())


def write_enlarged(path, times=8):
    """The photos at `times` their size, with a sensor's noise, beside their annotations."""
    (folder, source), rng = _coco(), np.random.default_rng(0)
    grain = rng.normal(0, 4, (640 * times, 640 * times, 1)).round().astype(np.int16)
    for photo in source["images"]:
        height, width = photo["height"] * times, photo["width"] * times
        photo.update(height=height, width=width)
        pixels = cv2.imread(folder / photo["file_name"])
        pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_CUBIC)
        noisy = (pixels + grain[:height, :width]).clip(0, 255).astype(np.uint8)
        cv2.imwrite(path.with_name(photo["file_name"]), noisy, [cv2.IMWRITE_JPEG_QUALITY, 90])
    for label in source["annotations"]:
        label["bbox"], label["area"] = [x * times for x in label["bbox"]], label["area"] * times**2
    path.write_text(json.dumps(source))


def write_mosaics(path, seed):
    """The photos at uneven offsets in pictures of 16 megapixels, beside their annotations."""
    (folder, source), rng = _coco(), np.random.default_rng(seed)
    images, annotations, per_mosaic = [], [], _ROWS * _COLUMNS
    for number, first in enumerate(range(0, len(source["images"]), per_mosaic)):
        canvas = np.full((HEIGHT, WIDTH, 3), 114, np.uint8)
        for cell, photo in enumerate(source["images"][first : first + per_mosaic]):
            pixels = cv2.imread(folder / photo["file_name"])
            height, width = pixels.shape[:2]
            top = cell // _COLUMNS * _CELL + int(rng.integers(_CELL - height))
            left = cell % _COLUMNS * _CELL + int(rng.integers(_CELL - width))
            canvas[top : top + height, left : left + width] = pixels
            for label in (x for x in source["annotations"] if x["image_id"] == photo["id"]):
                x, y, *size = label["bbox"]
                annotations.append(label | {"image_id": number, "bbox": [x + left, y + top, *size]})
        name = f"{number}.jpg"
        images.append({"id": number, "file_name": name, "height": HEIGHT, "width": WIDTH})
        cv2.imwrite(path.with_name(name), canvas, [cv2.IMWRITE_JPEG_QUALITY, 95])
    path.write_text(json.dumps(source | {"images": images, "annotations": annotations}))
