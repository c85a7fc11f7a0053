"""NMS across classes, and a threshold for each class, from Python and from the commands."""

import json
import re
import shlex
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import typer
from torch import nn
from typer.testing import CliRunner

import fastdet
from fastdet import FastdetError
from fastdet.cli import app
from fastdet.cli.flags import parse_conf
from tests.cli.commands import saved
from tests.models.row_builders import SIZE, write_onnx

NAMES = ["car", "pickup truck", "dog"]
# One object that is seen as two classes, and two that stand alone.
ROWS = [
    [10, 10, 40, 40, 0.6, 0],
    [11, 10, 41, 40, 0.5, 1],
    [60, 10, 90, 40, 0.3, 0],
    [50, 44, 70, 60, 0.2, 2],
]
BLANK = np.zeros((*SIZE, 3), np.uint8)


class Constant(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.register_buffer("rows", torch.tensor(rows, dtype=torch.float32))

    def forward(self, images):
        return self.rows + 0 * images[:, :1, :1, 0]


def load(rows=ROWS, layout="end2end", **more):
    # Unsorted, and one for each cell, the rows are those of a model that still needs NMS.
    rows = [[0] * 6] * (126 - len(rows)) * (layout == "deepstream") + rows
    return fastdet.load(Constant(rows), names=NAMES, size=SIZE, layout=layout, **more)


def scores(found):
    return [round(x, 2) for x in found.scores.tolist()]


CASES = [
    ({}, [0.6, 0.5, 0.3]),
    ({"agnostic": True}, [0.6, 0.3]),
    ({"agnostic": True, "iou": 0.99}, [0.6, 0.5, 0.3]),
    ({"conf": {"car": 0.4}}, [0.6, 0.5]),
    ({"conf": {0: 0.6, "Pickup_Truck": 0.4, "*": 0.1}}, [0.5, 0.2]),
    ({"conf": {"car": 0.7, "*": 0.1}, "max_det": 2}, [0.5, 0.2]),
    ({"conf": {"car": 0.7}, "agnostic": True}, [0.5]),
    ({"conf": {"dog": 0.1}, "agnostic": True}, [0.6, 0.3, 0.2]),
    ({"conf": {"dog": 0.1}, "classes": ["dog"]}, [0.2]),
]


@pytest.mark.parametrize("layout", ["end2end", "deepstream"])
def test_images_tiles_and_video(layout):
    detector = load(layout=layout)
    for options, expected in CASES:
        assert scores(detector(BLANK, **options)) == expected, options
        assert scores(detector(BLANK, tile=128, **options)) == expected, options
        assert [scores(x.detections) for x in detector.video([BLANK], **options)] == [expected]


@pytest.mark.gpu
def test_calls_of_both_kinds_in_turn(backend, device):
    """On a GPU, each needs a CUDA graph of its own."""
    detector = load(layout="deepstream", backend=backend, device=device)
    for options, expected in CASES[:2] * (1 if device == "cpu" else 3):
        assert scores(detector(BLANK, **options)) == expected


def test_tiles_are_joined_across_classes():
    detector, large = load(), np.zeros((128, 192, 3), np.uint8)
    assert set(detector(large, conf=0.1, tile=96).labels) >= {"car", "pickup truck"}
    boxes = torch.from_numpy(detector(large, conf=0.1, tile=96, agnostic=True).boxes)
    assert len(fastdet.ops.nms(boxes, boxes[:, 0], 0.45)) == len(boxes) > 0
    assert "car" not in detector(large, conf={"car": 0.9, "*": 0.1}, tile=96).labels


def test_dropped_boxes_leave_room_for_the_rest():
    rows = [[10, 10, 40, 40, 0.6, 0]] * 1500 + ROWS[3:]
    assert load(rows)(BLANK, conf={"car": 0.9, "*": 0.1}, max_det=1).labels == ["dog"]


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        ({"cars": 0.5}, "conf: expected a name .* Did you mean 'car'"),
        ({"car": 50}, "from 0 to 1, got 50"),
        ({"*": "high"}, "from 0 to 1, got 'high'"),
        ({"car": 0.5, 0: 0.4}, "'car' has two thresholds"),
    ],
)
def test_wrong_thresholds(conf, message):
    with pytest.raises(FastdetError, match=message):
        load()(BLANK, conf=conf)


def test_the_flags_text():
    assert parse_conf("1e-3") == 0.001
    assert parse_conf(".2, a b=0.5,7=1") == {"*": 0.2, "a b": 0.5, "7": 1}
    assert parse_conf("bus, red=0.5,a=b=0.1") == {"bus, red": 0.5, "a=b": 0.1}
    for wrong in "", "car", "car=", "1.5", "-0.1", "0.1,0.2", "0.1,", "car=0.1,car=0.2", "1.2.3":
        with pytest.raises(typer.BadParameter):
            parse_conf(wrong)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """In a folder with a model, and a picture whose labels are the pickup truck and the dog."""
    monkeypatch.chdir(tmp_path)
    write_onnx("a.onnx", Constant(ROWS), names=NAMES)
    Path("data").mkdir()
    cv2.imwrite("data/a.png", BLANK)
    Path("data/classes.txt").write_text("car\npickup_truck\ndog\n")
    lines = [
        f"{k} {(x1 + x2) / 192} {(y1 + y2) / 128} {(x2 - x1) / 96} {(y2 - y1) / 64}\n"
        for x1, y1, x2, y2, _, k in (ROWS[0], ROWS[1], ROWS[3])
    ]
    Path("data/a.txt").write_text("".join(lines))

    def run(words, status=0):
        arguments = [*shlex.split(words), "--model", "a.onnx", "--device", "cpu"]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run


def test_a_job_stores_them_only_when_they_are_used(run):
    run("detect data/a.png --out plain")
    run("detect data/a.png --out plain --conf car=0.25")
    for flags, key in ("--agnostic", "agnostic"), ("--conf car=0.5", "class-conf"):
        assert key not in Path("plain/.fastdet/folder.json").read_text()
        assert key in run(f"detect data/a.png --out plain {flags}", 2)
    run("detect data/a.png --out own --agnostic --conf 0=0.7,0.1")
    assert [x["score"] for x in saved("own/a.png.jsonl")[0]["detections"]] == [0.5, 0.2]


def test_eval_prints_the_flag_that_detect_takes(run):
    flag = re.search(r"Each class's best F1 is at (--conf .*)", run("eval --data data"))[1]
    found = json.loads(run(f"detect data/a.png --format jsonl {flag}").splitlines()[0])
    assert [x["score"] for x in found["detections"]] == [0.6, 0.5, 0.2]
    assert "or a class's own threshold" in run(f"eval --data data {flag}")


def test_eval_scores_what_detect_would_keep(run):
    def found(flags):
        run(f"eval --data data --out scores {flags}")
        return [
            round(x["score"], 2) for x in json.loads(Path("scores/detections.json").read_text())
        ]

    assert found("--conf car=0.4") == [0.6, 0.5, 0.2]
    assert found("--agnostic") == [0.6, 0.3, 0.2]
    Path("data/classes.txt").write_text("pickup truck\ndog\n")
    Path("data/a.txt").write_text("1 0.5 0.5 0.2 0.2\n")
    assert found("--agnostic") == [0.2]  # The car, which is not scored, still hides the truck.


def test_eighty_classes_without_names(run):
    table = torch.zeros(84, 126)
    table[:4] = 48
    write_onnx("a.onnx", Constant(table.tolist()))
    assert "add --names coco" in run("detect data/a.png")
    assert "--names coco" not in run("detect data/a.png --names coco")
    assert "--names coco" in run("eval --data data", 1)


def test_help_leaves_out_the_flags_for_lufficcs_scripts():
    shown = CliRunner().invoke(app, ["eval", "--help"]).output
    assert "agnostic" in shown
    assert not re.search("config.file|output.dir|local.rank", shown)
