"""Output folders of format version 2, as commit 9c287bd wrote them, resume and read whole.

The fixture has a stopped job on the files of `version-1`, three cameras, and two runs of a pipe.
The camera `stream1` was watched a second time by a model whose class 0 is "green".
"""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

import fastdet
from fastdet.media.video import live
from tests.cli.commands import contents, counting_frames, run, saved, stopped_after
from tests.models.builders import squares
from tests.paths import ROOT
from tests.report.results import fastdet as command
from tests.streams.cameras import mjpeg_camera, own_camera_key  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:clip.mp4. unfinished")
HOST = "http://127.0.0.1:34751"
CAMERAS = "/stream1", "/orangery", "/video?user=me&pwd=hush&channel=2"


@pytest.fixture(autouse=True)
def old_folder(tmp_path, monkeypatch):
    sources = ROOT / "tests/cli/version-1"
    monkeypatch.chdir(shutil.copytree(sources, tmp_path / "old", ignore=lambda *_: ["out"]))
    shutil.copytree(ROOT / "tests/cli/version-2/out", "out")


def as_read():
    return Counter((str(x.source), x.index, *x.detections.labels) for x in fastdet.read("out"))


def as_stored():
    records = (x for file in Path("out").rglob("*.jsonl*") for x in saved(file))
    return Counter(
        (x["source"], x["frame"], *(y["name"] for y in x["detections"])) for x in records
    )


def test_every_record_is_read_under_its_own_name():
    assert (as_read(), as_read().total()) == (as_stored(), 47)
    command("convert out --format coco --out coco")
    coco = json.loads(Path("coco/detections.coco.json").read_text())
    names = {x["id"]: x["name"] for x in coco["categories"]}
    assert names == {1: "red", 2: "blue", 3: "green"}
    assert Counter(names[x["category_id"]] for x in coco["annotations"])["green"] == 8


def test_the_torn_line_that_a_full_disk_left_in_a_finished_file_is_left_out():
    whole = as_read()
    with min(Path("out").glob("*stream1*/*.jsonl")).open("a") as file:
        file.write('{"source": "http://127.0')
    assert as_read() == whole


def test_files_and_cameras_go_on(monkeypatch):
    before, connect = contents("out"), live._connect
    with counting_frames() as frames:
        assert "1 file already done" in run("in --out out").stderr
    assert len(frames) == 24
    assert contents("out")["clip.mp4.jsonl"].startswith(before.pop("clip.mp4.jsonl.partial"))

    with mjpeg_camera(lambda _: squares(red=[(16, 16)]), fps=100) as (url, _):
        monkeypatch.setattr(live, "_connect", lambda x, form: connect(replace(x, url=url), form))
        for path in CAMERAS:
            with stopped_after(2):
                run(f"'{HOST}{path}' --out out", status=130)
    assert before.items() <= contents("out").items()
    assert (as_read().total(), len(list(Path("out").glob("*.live")))) == (47 + 24 + 6, 4)
    for folder in Path("out").glob("127*.live"):
        numbers = [x.index for x in fastdet.read(folder)]
        assert numbers == sorted(set(numbers))
