"""AlexeyAB's `darknet.py`, with its names, its order of arguments and its forms of result."""

import ctypes
import os
import random
from collections.abc import Iterable, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_float, c_int, pointer
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from fastdet.compat.darknet_boxes import (
    BOX,
    DETECTION,
    DETNUMPAIR,
    Candidates,
    Prediction,
    do_nms_obj,
    do_nms_sort,
    remove_negatives,
    remove_negatives_faster,
)
from fastdet.compat.darknet_images import (
    IMAGE,
    copy_image_from_bytes,
    fitted_size,
    letterbox_image,
    load_image,
    make_image,
    planes_of,
    resized,
    rgbgr_image,
)
from fastdet.detector import Detector
from fastdet.loading import load
from fastdet.models import data_files
from fastdet.models.names import read_names
from fastdet_kernels.errors import FastdetError

__all__ = [
    "BOX", "DETECTION", "DETNUMPAIR", "IMAGE", "METADATA", "POINTER", "bbox2points", "c_char_p",
    "c_float", "c_int", "class_colors", "copy_image_from_bytes", "decode_detection",
    "detect_image", "do_nms_obj", "do_nms_sort", "draw_boxes", "free_batch_detections",
    "free_detections", "free_image", "free_network_ptr", "get_network_boxes", "letterbox_image",
    "load_image", "load_meta", "load_net", "load_net_custom", "load_network", "make_image",
    "network_height", "network_predict_batch", "network_width", "pointer", "predict_image",
    "predict_image_letterbox", "print_detections", "remove_negatives", "remove_negatives_faster",
    "rgbgr_image", "set_gpu",
]  # fmt: skip

_File = str | bytes | os.PathLike[str]
_Colors = Mapping[str, tuple[int, int, int]]
_device: int | str = "auto"


@dataclass
class Network:
    detector: Detector
    rows: Tensor | None = None
    """What `Detector.decode` gave for the last image, which `get_network_boxes` reads."""


class METADATA(NamedTuple):
    classes: int
    names: list[bytes]


def set_gpu(index: int) -> None:
    """Choose the card of the networks that are loaded later. Without a GPU, this does nothing."""
    global _device
    _device = index if torch.cuda.is_available() else "auto"


def load_net_custom(cfg: _File, weights: _File, clear: int = 0, batch: int = 1) -> Network:
    """The last two arguments have no effect: a network takes batches of any size."""
    return Network(load(Path(os.fsdecode(cfg)), os.fsdecode(weights), device=_device))


load_net = load_net_custom


def load_meta(data_file: _File) -> METADATA:
    """The class names that a .data file points to."""
    path = Path(os.fsdecode(data_file))
    written = data_files.read_darknet_settings(path).get("classes")
    count = data_files.class_count(path, "classes=", written) if written else 0
    names = read_names(data_files.darknet_names_file(path), count)[: count or None]
    if len(names) < count:
        raise FastdetError(f"{path}: expected {count} names, as classes= says, got {len(names)}")
    return METADATA(len(names), [name.encode() for name in names])


def load_network(
    config_file: _File, data_file: _File, weights: _File, batch_size: int = 1
) -> tuple[Network, list[str], _Colors]:
    """The network, its class names, and a random colour for each."""
    names = [name.decode() for name in load_meta(data_file).names]
    return load_net_custom(config_file, weights), names, class_colors(names)


def network_width(net: Network) -> int:
    return net.detector.size[1]


def network_height(net: Network) -> int:
    return net.detector.size[0]


def _predict(net: Network, image: IMAGE) -> Tensor:
    net.rows = rows = net.detector.decode(resized(planes_of(image), net.detector.size))[0]
    return rows


def predict_image(net: Network, image: IMAGE) -> None:
    """Run the network on an image, which is stretched to fit."""
    _predict(net, image)


def predict_image_letterbox(net: Network, image: IMAGE) -> None:
    predict_image(net, letterbox_image(image, network_width(net), network_height(net)))


def _candidates(
    net: Network, decoded: Tensor, size: tuple[int, int], thresh: float, relative: int, letter: int
) -> Candidates:
    """The rows that pass on objectness, with boxes for a picture of this (height, width)."""
    rows = decoded[decoded[:, 4] > thresh].numpy(force=True)
    rows = rows[np.isfinite(rows).all(1)]
    rows[:, 5:] *= rows[:, 4:5]
    rows[:, 5:] *= rows[:, 5:] > thresh
    whole = net.detector.size
    content = np.array(fitted_size(size, whole) if letter else whole)[::-1]
    rows[:, :2] -= (whole[::-1] - content) / 2
    rows[:, :4] *= np.tile(np.divide(1 if relative else size[::-1], content), 2)
    return Candidates(rows)


def get_network_boxes(
    net: Network, w: int, h: int, thresh: float, hier: float, class_map: Any, relative: int,
    num: Any, letter: int = 0,
) -> Candidates:  # fmt: skip
    """The last prediction's boxes before NMS. `num` points to an int that gets their number."""
    if net.rows is None:
        raise FastdetError("get_network_boxes: call predict_image first")
    found = _candidates(net, net.rows, (h, w), thresh, relative, letter)
    if num:
        ctypes.cast(num, POINTER(c_int))[0] = len(found)
    return found


def network_predict_batch(
    net: Network, images: IMAGE, batch_size: int, w: int, h: int, thresh: float, hier: float,
    class_map: Any, relative: int, letter: int,
) -> list[DETNUMPAIR]:  # fmt: skip
    """Each picture's boxes before NMS. `images` holds them in a row, at the network's size."""
    if (images.h, images.w) != (size := net.detector.size):
        raise FastdetError(
            f"images: expected the network's {size[0]}x{size[1]}, got {images.h}x{images.w}"
        )
    decoded = net.detector.decode(planes_of(images, batch_size))
    each = (_candidates(net, rows, (h, w), thresh, relative, letter) for rows in decoded)
    return [DETNUMPAIR(len(found), found) for found in each]


def detect_image(
    network: Network,
    class_names: Sequence[str],
    image: IMAGE,
    thresh: float = 0.5,
    hier_thresh: float = 0.5,
    nms: float = 0.45,
) -> list[Prediction]:
    """Each object's name, its confidence as the text of a percentage, and its box in `image`.

    They are sorted by that text, as in the original, so the best usually comes last.
    """
    rows = _predict(network, image)  # Another thread may replace `network.rows` meanwhile.
    found = _candidates(network, rows, (image.h, image.w), thresh, False, False)
    if nms:
        do_nms_sort(found, len(found), len(class_names), nms)
    predictions = decode_detection(remove_negatives(found, class_names, len(found)))
    return sorted(predictions, key=lambda prediction: prediction[1])


def decode_detection(detections: Iterable[Prediction]) -> list[Prediction]:
    """With each confidence as the text of a percentage."""
    return [(str(name), str(round(100 * score, 2)), box) for name, score, box in detections]


def _free(*_: object) -> None:
    """Python frees what is no longer used."""


free_image = free_detections = free_batch_detections = free_network_ptr = _free


def class_colors(names: Iterable[str]) -> _Colors:
    """From Python's `random`, so that a script's `random.seed` gives the colours that it did."""
    return {
        name: (random.randrange(256), random.randrange(256), random.randrange(256))
        for name in names
    }


def bbox2points(bbox: Sequence[float]) -> tuple[int, int, int, int]:
    """cx, cy, w, h as left, top, right, bottom, in whole pixels."""
    x, y, width, height = map(float, bbox)
    return round(x - width / 2), round(y - height / 2), round(x + width / 2), round(y + height / 2)


def draw_boxes(detections: Iterable[Prediction], image: np.ndarray, colors: _Colors) -> np.ndarray:
    """Draws on `image` itself, and returns it."""
    for name, confidence, box in detections:
        (left, top, *far_corner), colour = bbox2points(box), colors[name]
        caption = f"{name} [{float(confidence):.2f}]"
        cv2.rectangle(image, (left, top), far_corner, colour)
        cv2.putText(image, caption, (left, top - 5), cv2.FONT_HERSHEY_SIMPLEX, 0.5, colour, 2)
    return image


def print_detections(detections: Iterable[Prediction], coordinates: bool = False) -> None:
    """In the original's format, which other programs parse. Its left_x and top_y are the centre."""
    print("\nObjects:")
    for name, confidence, (x, y, w, h) in detections:
        place = f"    (left_x: {x:.0f}   top_y:  {y:.0f}   width:   {w:.0f}   height:  {h:.0f})"
        print(f"{name}: {confidence}%{place if coordinates else ''}")
