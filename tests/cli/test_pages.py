"""Image files of several pages."""

import json
from pathlib import Path

import cv2
import pytest
from pyarrow import parquet

from fastdet import FastdetError
from fastdet.media.images import read_pictures
from tests.cli.commands import (
    contents,
    counting_frames,
    files,
    records,
    run,
    save_pages,
    saved,
    table,
)

pytestmark = pytest.mark.usefixtures("workplace")


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.webp", "a.png"])
def test_each_page_gets_a_record_and_a_drawing(name):
    save_pages(name, 3)
    pages = [
        (x["frame"], x["time"], x["detections"][0]["box"][0]) for x in records(f"{name} --draw")
    ]
    assert pages == [(0, None, 0), (1, None, 16), (2, None, 32)]
    assert files("fastdet-out") == [f"{name}.drawn{page}.jpg" for page in (".1", ".2", "")]
    assert cv2.imread(f"fastdet-out/{name}.drawn.2.jpg")[8, 40].max() > 100


def test_every_format_has_every_page():
    save_pages("in/a.tif", 3)
    printed = run("in")
    assert "a.tif (96x64), frame 2: 1 found" in printed.stdout
    assert printed.stderr.startswith("3 objects in 1 image (3 pages)")
    with counting_frames() as frames:
        for kind in "csv", "parquet", "coco", "darknet", "yolo":
            run(f"in --out out --format {kind}")
    assert len(frames) == 3
    assert saved("out/a.tif.jsonl") == records("in")
    assert [row[1] for row in table("out/images.csv")[1:]] == ["0", "1", "2"]
    assert parquet.read_table("out/images.parquet")["frame"].to_pylist() == [0, 1, 2]
    images = json.loads(Path("out/images.coco.json").read_text())["images"]
    assert [(x["file_name"], x.get("source"), x.get("frame")) for x in images] == [
        ("a.tif", None, None),
        ("a.tif/frame_000001.jpg", "a.tif", 1),
        ("a.tif/frame_000002.jpg", "a.tif", 2),
    ]
    assert len(json.loads(Path("out/images.darknet.json").read_text())) == 3
    labels = [x for name, x in contents("out").items() if name.startswith("a.tif.labels/")]
    assert (len(set(labels)), Path("out/a.txt").read_bytes()) == (3, labels[0])


def test_the_files_of_pages_belong_to_their_source():
    save_pages("in/a.tif", 3)
    Path("in/a.tif.drawn.2.jpg").write_text("mine")
    assert "this exists" in run("in --out in --draw --format yolo", status=1).stderr
    assert Path("in/a.tif.drawn.2.jpg").read_text() == "mine"
    run("in --out in --draw --format yolo --overwrite")
    whole = contents("in")
    Path("in/a.tif.drawn.1.jpg").unlink()
    run("in --out in --draw")
    assert contents("in") == whole
    save_pages("in/a.tif", 1)
    run("in --out in --draw --format yolo --overwrite")
    assert files("in") == ["a.tif", "a.tif.drawn.jpg", "a.tif.jsonl", "a.txt"]


def test_the_pages_before_a_bad_one_are_kept_and_the_rest_is_tried_again(monkeypatch):
    def two_pages(*arguments):
        yield from list(read_pictures(*arguments))[:2]
        raise FastdetError("a.tif: damaged")

    save_pages("a.tif", 3)
    with monkeypatch.context() as patch:
        patch.setattr("fastdet.streams.files.read_pictures", two_pages)
        for _ in range(2):
            assert "a.tif: damaged" in run("a.tif --out out --format yolo", status=1).stderr
            assert len(saved("out/a.tif.jsonl")) == 2
    run("a.tif --out out --format yolo")
    run("a.tif --out whole --format yolo")
    assert contents("out") == contents("whole")
