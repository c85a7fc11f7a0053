"""The trial before a GPU's first use, with planted faults."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import fastdet
from fastdet import FastdetError
from fastdet.cli import app
from fastdet.inference import verdicts
from tests.gpu import faults
from tests.gpu.squares import IMAGES, RIGHT, boxes
from tests.media.clips import write_clip

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("workplace")]


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Plants a fault in the children of a process that has no verdict yet."""

    def plant(fault):
        (folder := tmp_path / "planted").mkdir()
        (folder / "sitecustomize.py").write_text(
            "import os\nif os.environ.get('PRETEND_CUDA'): import pretend_cuda\n"
            f"from tests.gpu import faults\nfaults.{fault.__name__}(setattr)"
        )
        monkeypatch.syspath_prepend(folder)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(verdicts, "_THIS_PROCESS", {})
    return plant


@pytest.mark.parametrize(
    ("fault", "way", "cause"),
    [
        (faults.epilogue_without_bias, "without Triton", "the CPU's"),
        (faults.compiler_error, "without Triton", "PTX codegen error"),
        (faults.crash_in_a_replay, "without CUDA graphs", "crashed"),
        (faults.hang_in_the_first_kernel, "on the CPU", "hung"),
        (faults.no_code_for_the_card, "on the CPU", "no kernel image"),
    ],
)
def test_a_fault_costs_one_line_and_no_detection(plant, monkeypatch, fault, way, cause):
    plant(fault)
    if fault is faults.hang_in_the_first_kernel:
        monkeypatch.setattr(verdicts, "MOST_SECONDS_FOR_A_STEP", 5)
    else:
        fault(monkeypatch.setattr)
    write_clip(Path("a.mp4"), 6)
    words = "detect a.mp4 --model squares.cfg --batch-size 2 --format jsonl"
    result = CliRunner().invoke(app, words)
    found = [json.loads(line)["detections"] for line in result.stdout.splitlines()]
    assert [[list(map(round, x["box"])) for x in each] for each in found] == RIGHT[:6]
    line, _summary = result.stderr.splitlines()
    assert line.startswith(f"warning: Running {way}.")
    assert cause in line

    verdicts._THIS_PROCESS.clear()
    monkeypatch.setattr(subprocess, "Popen", None)  # The verdict is kept.
    with pytest.raises(FastdetError, match=f"failed on cuda:0: .*{cause}.*To run {way}, pass"):
        fastdet.load("squares.cfg", device="cuda")


def test_a_full_card_is_tried_again_next_time(plant):
    plant(faults.full_card)
    with pytest.warns(UserWarning, match="Running on the CPU.*out of memory"):
        assert boxes(fastdet.load("squares.cfg")(IMAGES)) == RIGHT
    assert not list(Path("cache").rglob("*.json"))


def test_the_doctor_checks_afresh_and_its_verdict_is_kept(plant, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(verdicts, "_run_trial", lambda _: verdicts.Verdict(problem="no compiler"))
        result = CliRunner().invoke(app, "doctor")
    assert (result.exit_code, "failed on cuda:0: no compiler" in result.stdout) == (1, True)
    result = CliRunner().invoke(app, "doctor")
    assert (result.exit_code, result.stdout.count(": the same")) == (0, 11)
    assert all(x in result.stdout for x in ("driver", "sm_", "triton", "in CUDA graphs"))
    verdicts._THIS_PROCESS.clear()
    monkeypatch.setattr(subprocess, "Popen", None)
    assert fastdet.load("squares.cfg", device="cuda").cuda_graphs


def test_a_late_compiler_error_says_what_to_do(monkeypatch):
    detector = fastdet.load("squares.cfg")
    faults.compiler_error(monkeypatch.setattr)
    with pytest.raises(FastdetError, match=r"PTX codegen error.*--backend torch"):
        detector(IMAGES[0])


def test_an_onnx_file_takes_the_cpu_where_onnx_runtime_has_no_gpu(monkeypatch):
    from fastdet.models.onnx.runtime import onnx_runtime
    from tests.models import row_builders as rows

    monkeypatch.setattr(onnx_runtime(), "get_available_providers", lambda: ["CPUExecutionProvider"])
    with torch.device("cpu"):
        example = torch.zeros(1, 3, *rows.SIZE)
        torch.onnx.export(rows.SquareFinder("yolov8"), example, "rows.onnx", dynamo=False)
    with pytest.warns(UserWarning, match="Running on the CPU.*onnxruntime-gpu"):
        detector = fastdet.load("rows.onnx", names=rows.NAMES)
    assert rows.described(detector(rows.IMAGES)) == rows.RIGHT
    with pytest.raises(FastdetError, match="cannot use cuda:0"):
        fastdet.load("rows.onnx", names=rows.NAMES, device="cuda")
