"""The demo, the doctor, and machines that lack something."""

import os
import subprocess
import sys
from errno import ENOSPC
from pathlib import Path
from unittest import mock

import numba
import pytest
import torch
from numba.core.caching import IndexDataCacheFile
from typer.testing import CliRunner

from fastdet import catalogue
from fastdet.cli import app
from fastdet_kernels.cpu.codegen.jit import compiled
from tests.cli.commands import files, run, save, saved
from tests.media.clips import played
from training import markers

pytestmark = pytest.mark.usefixtures("workplace")


def fastdet_after(preamble, *words):
    program = f"import sys\n{preamble}\nfrom fastdet.cli import main; main()"
    environment = {key: x for key, x in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", program, *words]
    return subprocess.run(command, capture_output=True, text=True, check=False, env=environment)


def test_the_demo_finds_its_markers_without_triton_and_again():
    result = fastdet_after("sys.modules['triton'] = None", "demo")
    assert result.returncode == 0, result.stderr
    assert "frames/s" in result.stdout
    assert "with Numba kernels" in result.stdout
    again = CliRunner().invoke(app, ["demo"])
    assert (again.exit_code, "in 180 frames" in again.stderr) == (0, True)
    assert files("fastdet-demo")[:3] == [
        "markers.mp4",
        "markers.mp4.drawn.mp4",
        "markers.mp4.jsonl",
    ]
    assert again.stdout.endswith("report/index.html\n")
    found = [
        sorted(x["name"] for x in y["detections"]) for y in saved("fastdet-demo/markers.mp4.jsonl")
    ]
    assert found.count(["aruco"] * 3 + ["qr"] * 2) >= 0.9 * 180
    assert len(played("fastdet-demo/markers.mp4.drawn.mp4")) == len(found) == 180


def test_the_bundled_model_is_small_and_good_on_unseen_scenes():
    assert (catalogue.FOLDER / "markers.weights").stat().st_size < 10**6
    assert markers.score(count=150).metrics["ap50"] >= 0.9


@pytest.mark.gpu
def test_the_doctor_compares_every_kernel_and_notices_a_fault(few_programs, monkeypatch):
    result = CliRunner().invoke(app, ["doctor"])
    assert (result.exit_code, result.stdout.count(": the same")) == (0, 11)
    assert f"torch {torch.__version__.partition('+')[0]}" in result.stdout
    monkeypatch.setattr("fastdet_kernels.gpu.nms", lambda boxes, *_: boxes.new_zeros(1).long())
    result = CliRunner().invoke(app, ["doctor"])
    assert (result.exit_code, result.stdout.count("DIFFERENT")) == (1, 1)


def test_the_doctor_without_triton_says_why():
    result = fastdet_after("sys.modules['triton'] = None", "doctor")
    assert (result.returncode, result.stdout.count("portable ")) == (0, 12)
    assert "Kernels: Numba" in result.stdout


def test_a_server_without_libgl_is_told_the_swap():
    Path("cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    result = fastdet_after("", "demo")
    assert "opencv-python-headless" in result.stderr
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("package", "flags"), [("pyarrow", "--format parquet"), ("ray", "--ray local")]
)
def test_a_missing_extra_names_its_command(monkeypatch, package, flags):
    save("a.png")
    monkeypatch.setitem(sys.modules, package, None)
    assert f"Run: pip install {package}" in run(f"a.png --out out {flags}", status=2).stderr


def test_even_a_bug_is_one_line():
    result = fastdet_after("import fastdet.catalogue as c; c.models = lambda: 1 / 0", "models")
    assert result.returncode == 1
    assert result.stderr.startswith("error: unexpected ZeroDivisionError")
    assert result.stderr.count("\n") == 1


def test_kernels_run_uncached_on_a_full_disk(tmp_path, monkeypatch):
    def double(x):
        return 2 * x

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    with mock.patch.object(IndexDataCacheFile, "_save_data", side_effect=OSError(ENOSPC, "Full")):
        assert compiled(double)(21) == 42
    assert not list(tmp_path.glob("cache/*/*"))
    compiled(double)(1)
    again = compiled(double)
    assert (again(4), sum(again.stats.cache_hits.values())) == (8, 1)
    monkeypatch.setattr(
        "fastdet_kernels.cpu.codegen.jit._digest_of_sources", lambda: "after an edit"
    )
    edited = compiled(double)
    assert (edited(4), sum(edited.stats.cache_hits.values())) == (8, 0)
