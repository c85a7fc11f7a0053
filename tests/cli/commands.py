"""Running `fastdet detect` with the square finder, in the working folder."""

import csv
import json
import shlex
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import cv2
import PIL.Image
from typer.testing import CliRunner

from fastdet.cli import app
from fastdet.inference.predictor import Predictor
from fastdet.store.journal import Journal
from tests.media.clips import moving_square, played, write_clip
from tests.models.builders import squares

_WORDS = ["detect", "--model", "squares.cfg", "--precision", "fp32"]
COMMAND = [sys.executable, "-m", "fastdet", *_WORDS]


def save(name, **corners):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(cv2.imencode(".png", squares(**corners))[1])


def save_pages(name, count):
    """An image file whose page N has a red square at x = 16 * N."""
    first, *rest = (
        PIL.Image.fromarray(squares(red=[(16 * x, 0)])[..., ::-1]) for x in range(count)
    )
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    first.save(name, save_all=True, append_images=rest, lossless=True)


def save_clip(name, count):
    write_clip(name, (frame.repeat(2, 0).repeat(2, 1) for frame in moving_square(count)))


def run(arguments, status=0):
    result = CliRunner().invoke(app, [*_WORDS, *shlex.split(arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def records(arguments, status=0):
    return list(map(json.loads, run(f"{arguments} --format jsonl", status).stdout.splitlines()))


def saved(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def files(folder):
    """Those that a user sees."""
    names = (x.relative_to(folder).as_posix() for x in Path(folder).rglob("*") if x.is_file())
    return sorted(name for name in names if not name.startswith(".fastdet/"))


def contents(folder):
    return {name: Path(folder, name).read_bytes() for name in files(folder)}


def shown(folder):
    """The `contents`, with each video as the times and pixels that it plays."""
    return {
        name: [(time, pixels.tobytes()) for time, pixels in played(Path(folder, name))]
        if name.endswith(".mp4")
        else content
        for name, content in contents(folder).items()
    }


def table(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@contextmanager
def counting_frames():
    frames, stage = [], Predictor.stage
    with mock.patch.object(Predictor, "stage", lambda x, y: frames.append(None) or stage(x, y)):
        yield frames


def interrupted_at(frame):
    append = Journal.append

    def failing(journal, record):
        if record["frame"] >= frame:
            raise KeyboardInterrupt
        append(journal, record)

    return mock.patch.object(Journal, "append", failing)


def stopped_after(count):
    """Ctrl-C, once so many records are saved."""
    append, numbers = Journal.append, iter(range(count))

    def failing(journal, record):
        if next(numbers, None) is None:
            raise KeyboardInterrupt
        append(journal, record)

    return mock.patch.object(Journal, "append", failing)
