"""The names of result files. A `base` is the output folder joined with a source's name."""

import hashlib
import os
import re
from datetime import datetime
from pathlib import Path

from fastdet.options import Format

TABLE_SUFFIXES: dict[Format, str] = {
    "csv": ".csv",
    "parquet": ".parquet",
    "coco": ".coco.json",
    "darknet": ".darknet.json",
}
"""The formats that hold many images or frames in one file."""
DRAWING = re.compile(r".*\.drawn((\.\d+)?\.jpg|(\.\d+\.partial)?\.mp4)", re.DOTALL)
FEED_FOLDER = ".live"
"""How the name of the folder with a camera's or a pipe's results ends."""
KEPT_PICTURES = "pictures"
"""The folder, in a camera's own, for the frames that its job keeps."""
FEED_MARK = ".fastdet-feed"
"""This file marks a feed's folder. It holds the class names' digest, unless they are mixed."""
OWN_FILES = ".fastdet-report"
"""This file lists what was made in its folder from saved records, one JSON string a line."""

_ENDINGS = {name: (suffix,) * 2 for name, suffix in TABLE_SUFFIXES.items()} | {
    "drawn": (".drawn.jpg", ".drawn.mp4"),
    "yolo": (".txt", ".labels"),
    "jsonl": (".jsonl",) * 2,
}
"""For each kind of output, how its name ends for an image and for a video."""
_MOST_NAME_BYTES = 255


def with_ending(base: Path, ending: str) -> Path:
    """`base` with `ending` added. A name too long for a file system is cut, and kept unique."""
    name = os.fsencode(base.name)
    if len(name) + len(ending) <= _MOST_NAME_BYTES:
        return base.with_name(base.name + ending)
    ending = f"~{hashlib.sha256(name).hexdigest()[:16]}{ending}"
    return base.with_name(name[: _MOST_NAME_BYTES - len(ending)].decode(errors="ignore") + ending)


def stamp_of(utc: datetime) -> str:
    """A time as the name of a feed's file."""
    return f"{utc:%Y%m%dT%H%M%S}.{utc.microsecond // 1000:03}Z"


def output_path(base: Path, kind: str, is_video: bool) -> Path:
    if kind == "short-yolo":
        return with_ending(base.with_suffix(""), ".txt")
    return with_ending(base, _ENDINGS[kind][is_video])


def images_table(folder: Path, kind: Format) -> Path:
    """The file that gathers the records of all of an output folder's images."""
    return folder / f"images{TABLE_SUFFIXES[kind]}"


def unfinished(records: Path) -> Path:
    return with_ending(records, ".partial")


def damage_note(records: Path) -> Path:
    """The file that says what was wrong with one run of a pipe, if anything was."""
    return records.with_name(f".{records.name.partition('.jsonl')[0]}.damage")


def labels_folder(base: Path) -> Path:
    """Where each frame of a video, or each page of an image that has several, gets YOLO labels."""
    return output_path(base, "yolo", is_video=True)


def page_drawing(base: Path, page: int) -> Path:
    return with_ending(base, f".drawn.{page}.jpg") if page else output_path(base, "drawn", False)


def piece_path(base: Path, start: int) -> Path:
    """The piece of an unfinished drawn video that comes after `start` frames."""
    return with_ending(base, f".drawn.{start}.partial.mp4")
