"""`precision="int16"` as users meet it. Its arithmetic is tested with the other CPU kernels."""

import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
from torch import nn

import fastdet
from fastdet import FastdetError
from fastdet.backends import int16_problem
from fastdet.jobs.tally import Tally
from fastdet_kernels.cpu.codegen import vectors
from tests.models.yolo_builders import IMAGES, SIZE, assert_same, c2f, export, tiny_yolo
from tests.report.results import fastdet as command

pytestmark = pytest.mark.skipif(not vectors.MULTIPLIES_INT16, reason="needs AVX2 or AVX-512")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export(tiny_yolo(c2f, width=64), tmp_path_factory.mktemp("int16") / "wide.onnx")


def load(model, precision="int16", **more):
    return fastdet.load(model, device="cpu", precision=precision, **more)


def test_detections_are_near_those_of_fp32_and_the_same_in_any_batch(model):
    detector, exact = load(model), load(model, "fp32")(IMAGES)
    found = detector(IMAGES)
    assert ", int16 on cpu" in repr(detector)
    assert_same(found, exact, 0.25, pixels=0.2, score=0.002)
    assert any(not np.array_equal(x.scores, y.scores) for x, y in zip(found, exact, strict=True))
    for image, in_batch in zip(IMAGES, found, strict=True):
        assert detector(image).to_json() == in_batch.to_json()


def test_values_too_large_to_square_are_redone_in_fp32(model):
    batch = torch.full((1, 3, *SIZE), 1e21)
    found, exact = (load(model, x).on_heads(batch, list) for x in ("int16", "fp32"))
    assert all(map(torch.equal, found, exact))
    with pytest.raises(FastdetError, match="NaN or infinity, even in fp32"):
        load(model).decode(batch * torch.nan)


def test_where_it_cannot_run_the_error_says_what_to_use(model, tmp_path, monkeypatch):
    unknown = tiny_yolo(lambda _: nn.Hardswish())
    with pytest.raises(FastdetError, match=r"fastdet's own kernels\. For this one, use auto"):
        load(unknown, size=SIZE)
    with pytest.raises(FastdetError, match=r"fixes it at fp32, got int16\. Use auto"):
        load(export(unknown, tmp_path / "unknown.onnx"))
    assert "use fp16" in int16_problem(load(model).model.network, torch.device("cuda:0"))
    monkeypatch.setattr(vectors, "MULTIPLIES_INT16", False)
    with pytest.raises(FastdetError, match=r"AVX2 or AVX-512\. On this one, use fp32"):
        load(model)


@pytest.mark.parametrize(
    ("limit", "precision", "is_named"),
    [("the model", "auto", True), ("decoding", "auto", False), ("the model", "int16", False)],
)
def test_the_summary_names_the_flag(model, tmp_path, monkeypatch, limit, precision, is_named):
    monkeypatch.setattr(Tally, "limit", limit)
    cv2.imwrite(photo := str(tmp_path / "a.png"), IMAGES[0])
    result = command(f"detect {photo} --model {model} --device cpu --precision {precision}")
    assert ("--precision int16" in result.stderr) == is_named


def test_fp32_compiles_none_of_it():
    program = """
import numba, numpy, fastdet
from fastdet_kernels.cpu.network import schedule
fastdet.load("markers", device="cpu")(numpy.zeros((9, 9, 3), "B"))
assert [x[-1] for x in schedule._work.signatures] == [numba.none]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_trained_model_keeps_its_ap(shared):
    model, data = shared / "data/models/yolo-fastest-1.1-xl.cfg", shared / "data/coco"
    rounded, exact = (fastdet.evaluate(load(model, x), data).metrics for x in ("int16", "fp32"))
    assert rounded["ap"] >= exact["ap"] - 0.001
