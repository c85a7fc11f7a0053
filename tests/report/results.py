"""Making saved results, and running the commands that read them."""

import csv
import json
import shlex
from pathlib import Path

from typer.testing import CliRunner

from fastdet.cli import app
from tests.media.clips import write_clip
from tests.models.builders import squares


def fastdet(words, status=0):
    result = CliRunner().invoke(app, shlex.split(words), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def events(folder="out"):
    return [
        (x["source"], x["name"], *(float(x[key]) for key in ("start", "end") if x[key]))
        for x in rows(f"{folder}/report/events.csv")
    ]


def box(x, y, name="red", score=0.9, side=16):
    corners, class_id = [x, y, x + side, y + side], int(name != "red")
    return {"box": corners, "score": score, "class_id": class_id, "name": name}


def write_records(path, frames, rate=10, source=None, size=(640, 480), stride=1, times=None):
    """`frames` holds each frame's detections. Without a `rate`, they are an image's pages.

    `times` replace those that the rate gives.
    """
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("a") as file:
        for number, found in enumerate(frames):
            record = {
                "source": source or Path(path).stem, "frame": number * stride,
                "time": round(float(times[number]), 6) if times else rate and number / rate,
                "width": size[0], "height": size[1], "detections": found,
            }  # fmt: skip
            print(json.dumps(record), file=file)


def write_visits(path):
    """Eight seconds: red from 1 to 2.9 s, hidden for 0.3 s, and from 6 s on; blue from 2 to 3.9."""
    red = {*range(10, 22), *range(25, 30), *range(60, 80)}
    frames = (
        squares(red=[(16, 16)] * (x in red), blue=[(64, 32)] * (20 <= x < 40)) for x in range(80)
    )
    write_clip(path, frames)
