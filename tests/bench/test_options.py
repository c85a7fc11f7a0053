"""The user's own shapes, through pytest-benchmark and through the stages."""

import json
import subprocess
import sys

import cv2
import pytest

from bench import __main__ as command
from bench.cases import OPTIONS, Case, with_options
from tests.models.builders import squares, write_square_finder
from tests.paths import ROOT

NONE_GIVEN = dict.fromkeys(OPTIONS)


def test_options_replace_only_what_an_op_takes():
    cases = [Case(scene, batch=batch) for scene in ("typical", "trained") for batch in (1, 32)]

    def names(**given):
        return list(
            map(str, with_options(cases, ["batch", "classes", "model"], NONE_GIVEN | given))
        )

    assert names(batch=4, boxes=9) == ["typical, batch 4", "trained, batch 4"]
    assert names(batch=4, classes=3) == ["typical, batch 4, 3 classes"]
    assert names(batch=4, model="a/b.cfg", size=(64, 96)) == ["b.cfg, batch 4, 64x96"]


def test_the_stages_pass_the_options_on():
    options = command.parse_arguments(["--op", "nms", "--size", "64x96", "--op", "ssd_decode"])
    assert options.stages == ["kernels"]
    assert options.shapes == ["--op=nms", "--op=ssd_decode", "--size=64x96"]
    for words in ["video", "--batch", "2"], ["--boxes", "0"], ["--conf", "2"], ["--op", "sort"]:
        with pytest.raises(SystemExit):
            command.parse_arguments(words)


def test_pytest_benchmark_saves_and_compares_an_op_on_ones_own_model(tmp_path, monkeypatch):
    pytest.importorskip("pytest_benchmark")
    cv2.imwrite(tmp_path / "a.png", squares(red=[(16, 16)]))
    row = "bench/bench_ops.py::test_nms[squares.cfg, a.png-fastdet]"
    stats = dict.fromkeys(("min", "max", "mean", "stddev", "median", "iqr", "ops", "rounds"), 1)
    earlier = {"fullname": row, "stats": stats | {"outliers": "0;0", "iterations": 1}}
    (tmp_path / "0001_a.json").write_text(json.dumps({"machine_info": {}, "benchmarks": [earlier]}))
    words = [
        "bench", "--op=nms", f"--model={write_square_finder(tmp_path)}",
        f"--pictures={tmp_path}/a.png", "--benchmark-max-time=0.001", "-pno:cacheprovider",
        f"--benchmark-json={tmp_path}/out", f"--benchmark-compare={tmp_path}/0001_a.json",
    ]  # fmt: skip
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # With it, nothing is timed.
    done = subprocess.run([sys.executable, "-m", "pytest", *words], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stdout
    assert b"fastdet] (NOW)" in done.stdout
    saved = json.loads((tmp_path / "out").read_text())["benchmarks"]
    assert [x["extra_info"]["contender"] for x in saved] == ["fastdet", "torchvision"]
    assert {x["group"] for x in saved} == {"nms: squares.cfg, a.png"}
    assert all({"bytes_per_second", "share_of_copy"} <= x["extra_info"].keys() for x in saved)
