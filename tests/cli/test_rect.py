"""`--rect`, the summary's words on what ran the model, and jobs that resume as they began."""

import json
from pathlib import Path

import cv2
import pytest
from torch import nn

from fastdet.store.ledger import stored_settings
from tests.cli.commands import contents
from tests.models.yolo_builders import IMAGES, export, tiny_yolo
from tests.report.results import fastdet


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(tiny_yolo(), "static.onnx")
    export(tiny_yolo(), "dynamic.onnx", dynamic=True)
    Path("in").mkdir()
    cv2.imwrite("in/a.png", IMAGES[0])


def detect(words, status=0):
    return fastdet(f"detect in --device cpu --model {words}", status)


def test_rect_is_the_default_of_a_dynamic_file_and_a_choice_for_any():
    def found(words):
        return json.loads(detect(f"{words} --format jsonl").stdout)["detections"]

    full, less = found("static.onnx"), found("dynamic.onnx")
    assert found("dynamic.onnx --no-rect") == full != less == found("static.onnx --rect")


def test_the_summary_says_what_ran_the_model_and_why():
    assert (
        ", because fastdet knows its layers and its yolov8 decode" in detect("static.onnx").stderr
    )
    export(tiny_yolo(lambda _: nn.Hardswish()), "other.onnx")
    words = "the model ran in ONNX Runtime, because fastdet has no node for its HardSwish"
    assert words in detect("other.onnx").stderr
    assert "rect needs a model that runs on" in detect("other.onnx --rect", 2).stderr


@pytest.mark.parametrize(
    ("model", "begun_with", "against"),
    [
        ("dynamic.onnx", "--no-rect", "--rect"),
        ("static.onnx", "--rect", "--no-rect"),
        ("static.onnx", "--precision bf16", "--precision fp32"),
    ],
)
def test_a_job_resumes_with_its_own_padding_and_precision(model, begun_with, against):
    detect(f"{model} --out resumed {begun_with}")
    cv2.imwrite("in/b.png", IMAGES[1])
    assert "--overwrite" in detect(f"{model} --out resumed {against}", 2).stderr
    assert "1 file already done" in detect(f"{model} --out resumed").stderr
    detect(f"{model} --out whole {begun_with}")
    assert contents("resumed") == contents("whole")
    # Starting over goes back to the defaults.
    detect(f"{model} --out resumed --overwrite")
    detect(f"{model} --out plain")
    assert contents("resumed") == contents("plain") != contents("whole")


def test_full_padding_is_stored_as_before_there_was_a_choice():
    detect("dynamic.onnx --out out --no-rect")
    assert "rect" not in stored_settings(Path("out"))
