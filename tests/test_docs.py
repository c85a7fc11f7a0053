"""The manual's examples run as written."""

import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import cv2
import pytest
from typer.testing import CliRunner

from fastdet import loading
from fastdet.cli import app
from fastdet.compat import ssd as lufficc
from tests.evaluation.datasets import write_darknet, write_voc
from tests.media.clips import write_clip
from tests.models.builders import squares, write_square_finder
from tests.models.row_builders import SquareFinder, write_onnx
from tests.models.ssd_builders import save, ssd_state
from tests.paths import ROOT
from tests.report.results import fastdet, rows

TEXT = "\n".join(
    path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
)
PROGRAMS = re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)
# A migration's "after" is its lines that are kept or added.
PROGRAMS += [
    "\n".join(line[1:] for line in diff.splitlines() if not line.startswith("-"))
    for diff in re.findall(r"```diff\n(.*?)```", TEXT, re.DOTALL)
]
COMMANDS = re.findall(r"^fastdet (\w+ .*cars\.cfg[^>#\n]*)", TEXT, re.MULTILINE)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_square_finder(tmp_path)
    for path in list(tmp_path.iterdir()):
        path.rename(path.with_stem("cars"))
    write_darknet(tmp_path)
    for name in ("street.mp4", "archive/a.mp4"):
        write_clip(name, 1)
    (tmp_path / "photos").mkdir()
    for name in ("street.jpg", "photos/a.jpg"):
        cv2.imwrite(name, squares(red=[(16, 16)]))


def build_model():
    return SquareFinder("yolov8")


@pytest.mark.parametrize("program", PROGRAMS, ids=range(len(PROGRAMS)))
def test_python_examples(program, tmp_path, monkeypatch):
    if "fastdet-demo" in program:
        assert CliRunner().invoke(app, ["demo"]).exit_code == 0
    if 'fastdet.read("results")' in program:
        fastdet("detect archive --model cars.cfg --out results")
    if '"ssd300.pth"' in program:
        save(ssd_state(), "ssd300.pth")
        write_voc(tmp_path, "VOC2007", "test", names=["cat", "dog"]).rename("datasets")
        monkeypatch.setattr(lufficc, "cfg", lufficc.cfg.clone())
    if "best.onnx" in program:
        write_onnx("best.onnx", SquareFinder("yolov8"), names=["red", "blue"])
    monkeypatch.setitem(sys.modules, "my_project", SimpleNamespace(build_model=build_model))
    monkeypatch.setattr(loading, "FAMILIES", list(loading.FAMILIES))
    for name in ("readNet", "readNetFromDarknet", "DetectionModel"):  # To be put back afterwards.
        monkeypatch.setattr(cv2.dnn, name, None, raising=False)
    variables = {}
    exec(program, variables)
    assert any(len(variables.get(name, ())) for name in ("found", "keep", "batch", "features"))


@pytest.mark.parametrize("command", COMMANDS)
def test_commands(command):
    result = CliRunner().invoke(app, shlex.split(command))
    assert result.exit_code == 0
    assert re.search(
        "1 object in 1 (image|frame)|mAP at IoU 0.5: [1-9]|Saved cars.onnx", result.output
    )


def test_searching_a_video_archive():
    pytest.importorskip("trackers")
    Path("cars.names").write_text("person\ncar\n")
    write_clip("archive/a.mp4", (squares(red=[(16 * (x // 3), 16)]) for x in range(18)))
    for command in re.findall("^fastdet (.*)", (ROOT / "docs/report.md").read_text("utf-8"), re.M):
        fastdet(command)
    assert [(x["start"], x["end"]) for x in rows("results/report/events.csv")] == [("0.0", "0.5")]
    assert len(list(Path("results/report/clips/a.mp4").iterdir())) == 1
    assert [x["direction"] for x in rows("dense/report/crossings.csv")] == ["right"]
    assert len(rows("to-label/origins.csv")) == 2
    assert len(rows("people/detections.csv")) == 4
