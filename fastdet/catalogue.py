"""The models and class names that the package knows by name."""

import tomllib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fastdet.options import Scaling

# The configs are inside an installed package, and beside the package in a checkout.
_INSTALLED = Path(__file__).parent / "configs"
FOLDER = _INSTALLED if (_INSTALLED / "coco.names").exists() else _INSTALLED.parents[1] / "configs"

DEFAULT_MODEL = "yolov4-tiny"
NAME_LISTS = ("coco", "voc")

# The built-in SSD configs, by input size and the number of classes, counting the background.
SSD_CONFIGS = {
    (300, 21): "ssd300_voc0712",
    (512, 21): "ssd512_voc0712",
    (300, 81): "ssd300_coco_trainval35k",
    (512, 81): "ssd512_coco_trainval35k",
}

# COCO's own spelling of the classes that Darknet and the built-in lists spell as PASCAL VOC does.
COCO_SPELLINGS = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}
UNUSED_COCO_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)


class Download(NamedTuple):
    """One published file of a named model. `hash` is written as "algorithm:digest"."""

    url: str
    size: int
    hash: str | None = None
    mirrors: Sequence[str] = ()
    """Other addresses of the same file, to try in turn if `url` fails."""

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


class Entry(NamedTuple):
    """A named model, as catalogue.toml describes it. `input` is the input's side in pixels."""

    input: int
    licence: str
    downloads: tuple[Download, ...]
    ap50: float | None = None
    names: str = "coco"
    normalise: Scaling | None = None
    """For an ONNX file. Stating it spares the trial that would find it."""


@cache
def models() -> dict[str, Entry]:
    entries = {}
    for name, fields in tomllib.loads((FOLDER / "catalogue.toml").read_text("utf-8")).items():
        downloads = tuple(Download(**download) for download in fields.pop("downloads", ()))
        entries[name] = Entry(**fields, downloads=downloads)
    return entries
