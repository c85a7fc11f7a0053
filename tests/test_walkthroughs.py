"""The commands of docs/walkthroughs.md run as written, and do what the page says."""

import json
import re
import shlex
from pathlib import Path

import cv2
import pytest
from typer.testing import CliRunner

from fastdet.cli import app
from fastdet.store.records import read_records
from tests.compat.real_ultralytics import ABSENT, offline_ultralytics
from tests.evaluation.datasets import write_darknet
from tests.media.clips import write_clip
from tests.models.builders import squares, write_square_finder
from tests.paths import ROOT
from tests.report.results import rows

PAGE = (ROOT / "docs/walkthroughs.md").read_text("utf-8")


def section(title):
    return PAGE.split(f"## {title}\n")[1].split("\n## ")[0]


def run(command):
    result = CliRunner().invoke(app, shlex.split(command))
    assert result.exit_code == 0, result.output
    return result.output


def walk(title):
    return [
        run(command)
        for command in re.findall("^fastdet ((?:detect|eval) .*)", section(title), re.M)
    ]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cfg = write_square_finder(tmp_path)
    cfg.with_suffix(".weights").rename("yolo-obj_best.weights")
    cfg.rename("yolo-obj.cfg")
    write_darknet(tmp_path)
    write_clip("street.mp4", 3)
    cv2.imwrite("street.jpg", squares(red=[(16, 16)]))


def test_an_archive_tells_when_a_car_came_and_how_many_in_each_hour():
    Path("yolo-obj_best.weights").rename("cars.weights")
    Path("yolo-obj.cfg").rename("cars.cfg")
    Path("cars.names").write_text("car\nperson\n")
    frames = [squares(red=[(0, 0)] + [(64, 32)] * (x >= 40)) for x in range(120)]
    write_clip("archive/gate_20270102_095954.mp4", frames[:60])
    write_clip("archive/gate_20270102_100000.mp4", frames[60:])
    page = (ROOT / "docs/report.md").read_text("utf-8")
    for command in re.findall("^fastdet (.*)", page, re.M)[:2]:
        run(command)
    assert [x["clock"] for x in rows("results/report/arrivals.csv")] == ["2027-01-02T09:59:58.000"]
    hours = [(x["clock"][11:], x["count"]) for x in rows("results/report/counts.csv")]
    assert hours == [("09:00:00", "1"), ("10:00:00", "0")]


def test_my_darknet_model():
    printed, scored, _ = walk("My Darknet model")
    assert "1 object in 1 image" in printed
    assert Path("fastdet-out/street.jpg.drawn.jpg").exists()
    assert json.loads(Path("scores/metrics.json").read_text())["ap50"] > 0
    assert "F1" in scored
    assert [len(x["detections"]) for x in read_records(Path("results/street.mp4.jsonl"))] == [1] * 3
    assert Path("results/street.mp4.drawn.mp4").exists()


@pytest.mark.parametrize(
    "row", re.findall(r"\| `((?:detect|eval) [^`]*)`", section("My Darknet model"))
)
def test_the_table_of_darknet_commands(row):
    Path("list.txt").write_text("street.jpg\n")
    Path("yolo-obj_best.weights").rename("yolo-obj.weights")
    model, command = "--model a.cfg --data obj.data", row.split(" > ")[0]
    command = command.replace("detect …", "detect dog.jpg …").replace("…", model)
    real = {
        "a.cfg": "yolo-obj.cfg",
        "obj.data": "data/obj.data",
        "dog.jpg": "street.jpg",
        "in.mp4": "street.mp4",
    }
    output = run(" ".join(real.get(word, word) for word in command.split()))
    assert re.search(r"[13] objects? in|mAP at IoU 0.5: [1-9]", output)


@pytest.mark.filterwarnings("ignore")
def test_my_yolo11_model():
    words = re.search("^yolo export (.*)", section("My YOLO11 model"), re.M)[1].split()
    arguments = {key: value == "True" or value for key, value in (x.split("=") for x in words)}
    with offline_ultralytics() as ultralytics:
        if not ultralytics:
            pytest.skip(ABSENT)
        ultralytics.YOLO("yolo11n.yaml", verbose=False).save("best.pt")
        ultralytics.YOLO(arguments.pop("model")).export(**arguments, imgsz=64, simplify=False)
    Path("images").mkdir()
    Path("labels").mkdir()
    Path("street.jpg").rename("images/a.jpg")
    Path("labels/a.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    Path("data.yaml").write_text("val: images\nnc: 80\n")
    detected, scored = walk("My YOLO11 model")
    assert "in 3 frames of 1 video" in detected
    assert "AP" in scored


def test_large_photos():
    Path("survey").mkdir()
    photo = squares(1920, 1920)
    photo[:160, :106, 2] = 255  # One cell of the model's grid, in the first tile.
    cv2.imwrite("survey/a.jpg", photo)
    tiled, quick = walk("Large photos")
    assert "--tile" not in tiled
    assert "--tile" in quick
    (found,), (missed,) = (read_records(Path(x, "a.jpg.jsonl")) for x in ("tiled", "quick"))
    assert [x["box"] for x in found["detections"]] == [pytest.approx([0, 0, 107, 160], abs=1)]
    assert (missed["width"], missed["detections"]) == (1920, [])
