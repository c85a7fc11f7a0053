import subprocess
import sys

import pytest
import torch

from fastdet import FastdetError, ops
from fastdet.ops.backends import kernels_for
from fastdet_kernels import cpu

uncached = kernels_for.__wrapped__


@pytest.fixture
def broken_triton(monkeypatch):
    pytest.importorskip("triton")

    def probe(device):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("fastdet_kernels.gpu.launch.probe", probe)


def test_auto_says_why_it_falls_back(broken_triton):
    with pytest.warns(UserWarning, match="Failed to find C compiler"):
        assert uncached("auto", torch.device("cuda")) is cpu


def test_triton_does_not_fall_back(broken_triton):
    with pytest.raises(FastdetError, match="Failed to find C compiler"):
        uncached("triton", torch.device("cuda"))


def test_an_unknown_backend_is_refused():
    with pytest.raises(FastdetError, match="backend: expected one of auto, triton, torch"):
        ops.nms(torch.ones(1, 4), torch.ones(1), 0.5, backend="cuda")


def test_the_cpu_needs_no_triton_and_the_package_alone_needs_no_torch():
    script = """
import sys
sys.modules["triton"] = None
import fastdet
assert "torch" not in sys.modules
import torch
print(fastdet.ops.nms(torch.tensor([[0.0, 0, 1, 1]] * 2), torch.ones(2), 0.5).tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[0]"
