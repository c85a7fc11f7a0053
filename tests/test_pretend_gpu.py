"""Runs tests/gpu on the reference data's pretend GPU. That is no run on a card."""

import os
import subprocess
import sys

import pytest
import torch

from tests.paths import ROOT

FILES = sorted(x.name for x in (ROOT / "tests/gpu").glob("test_*.py"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs on the real GPU")
@pytest.mark.parametrize("file", FILES)
def test_on_the_pretend_gpu(shared, tmp_path, file):
    environment = {key: x for key, x in os.environ.items() if key != "TRITON_INTERPRET"}
    environment |= {"PRETEND_CUDA": "1", "SM": os.environ.get("SM", "86")}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    command = [shared / "tools/ptx/run", sys.executable, "-m", "pytest", f"tests/gpu/{file}"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout
