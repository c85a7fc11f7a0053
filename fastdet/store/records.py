"""The record of an image or frame, as JSON Lines stores it. Other formats are made from it."""

import json
import math
from collections.abc import Generator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NotRequired, TypedDict

import numpy as np

from fastdet.files import naming
from fastdet.interrupts import stop_if_interrupted
from fastdet.plain_data import Detection, not_empty, plain_detections
from fastdet_kernels.errors import FastdetError

if TYPE_CHECKING:
    from fastdet.detections import Detections


_encode = json.JSONEncoder(check_circular=False).encode
_decode = json.JSONDecoder().decode  # `json.loads` would guess each line's encoding anew.
_MOST_CLASSES = 2**20


class Record(TypedDict):
    source: str
    frame: int
    time: float | None
    width: int
    height: int
    detections: list[Detection]
    still: NotRequired[bool]
    """True, and the last key, where `--skip-still` repeated an earlier frame's detections."""


def make_records(frames: Sequence[tuple[str, int, float | None, "Detections"]]) -> list[Record]:
    """A record for each (source, frame number, time, detections), converted all at once."""
    if not frames:
        return []
    found = [frame[3] for frame in frames]
    columns = zip(*((x.boxes, x.scores, x.class_ids) for x in found), strict=True)
    boxes, scores, class_ids = map(np.concatenate, columns)
    detections = plain_detections(boxes, scores, class_ids, found[0].names)
    spans = pairwise(accumulate(map(len, found), initial=0))
    return [
        {
            "source": source, "frame": frame, "time": time,
            "width": x.image_size[1], "height": x.image_size[0],
            "detections": detections[start:end],
        }
        for (source, frame, time, x), (start, end) in zip(frames, spans, strict=True)
    ]  # fmt: skip


def still_record(earlier: Record, frame: int, time: float | None) -> Record:
    """The record of a frame that looks like the one that `earlier` describes."""
    return earlier | {"frame": frame, "time": time, "still": True}


def json_line(record: Record) -> str:
    return _encode(record) + "\n"


def is_whole_line(line: bytes) -> bool:
    """Whether a journal's line is whole. A kill can cut it short, and a power cut can zero it."""
    return line.endswith(b"\n") and b"\0" not in line


def parse_record(path: Path, number: int, line: bytes) -> Record:
    try:
        record: Record = _decode(line.decode("utf-8", "surrogatepass").removeprefix("\ufeff"))
        if _is_sound(record):
            return record
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        pass
    raise FastdetError(
        f"{path}, line {number}: this is not a record. Expected finite numbers, and a name for the "
        "source and each class. Correct the line, or detect again with another --out"
    )


def _is_sound(record: Record) -> bool:
    """Whether each field has its type and is finite. A field that is no number may raise."""
    time, found = record["time"], record["detections"]
    # One NaN or infinity spoils the sum, which is faster than testing each value.
    total = record["width"] + record["height"] + (0.0 if time is None else time)
    for detection in found:
        x1, y1, x2, y2 = box = detection["box"]
        total += x1 + y1 + x2 + y2 + detection["score"]
        class_id = detection["class_id"]
        is_class = type(class_id) is int and 0 <= class_id < _MOST_CLASSES
        if not is_class or type(detection["name"]) is not str:
            return False
        if x1 == x2 or y1 == y2:  # Format version 1 has empty boxes.
            not_empty(box)
    has_types = (type(record["source"]), type(record["frame"]), type(found)) == (str, int, list)
    return has_types and math.isfinite(total) and record["width"] > 0 < record["height"]


def read_records(path: Path, may_be_torn: bool = False) -> Generator[Record, None, None]:
    """The records in a JSON Lines file. A job's Ctrl-C may raise between any two of them.

    Args:
        may_be_torn: Leave out a last line that was cut short.
    """
    with naming(path), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            stop_if_interrupted()
            if line.isspace():
                continue
            try:
                record = parse_record(path, number, line)
            except FastdetError:
                if may_be_torn and not line.endswith(b"\n"):
                    return
                raise
            yield record
