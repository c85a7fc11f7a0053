"""A user's module with its 3x3 convolutions on the CPU's kernels."""

import copy
import pickle

import pytest
import torch
from torch import nn

from fastdet.backends.cpu.program import CpuProgram
from fastdet.models.graph.fast_modules import with_fast_convolutions
from fastdet_kernels.cpu.codegen.vectors import INSTRUCTION_SET
from tests.graph.builders import noise

pytestmark = pytest.mark.skipif(not INSTRUCTION_SET, reason="needs AVX2, AVX-512 or NEON")
CLOSE = {"rtol": 0, "atol": 2e-5}


@pytest.fixture
def module():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Conv2d(3, 50, 3, padding=1),
            nn.Conv2d(50, 70, 3, padding=1),
            nn.Conv2d(70, 70, 3, padding=1, padding_mode="reflect"),
            nn.Conv2d(70, 128, 3, stride=2, bias=False),
            nn.Conv2d(128, 128, 3, padding="same", groups=2),
        ).eval()


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, real = [], CpuProgram.__call__
    monkeypatch.setattr(CpuProgram, "__call__", lambda *x: (calls.append(1), real(*x))[1])
    return calls


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_copy_gives_the_same_values_in_the_same_layout(module, kernel_calls, layout):
    x, fast = noise(2, 3, 41, 37).contiguous(memory_format=layout), with_fast_convolutions(module)
    with torch.inference_mode():
        for length in 2, 5:
            found, expected = fast[:length](x), module[:length](x)
            torch.testing.assert_close(found, expected, **CLOSE, check_stride=True)
    assert len(kernel_calls) == 3
    assert {type(x) for x in module} == {nn.Conv2d}
    assert fast.state_dict().keys() == module.state_dict().keys()


def test_new_weights_are_followed_in_each_copy(module):
    x, fast = noise(1, 3, 41, 37), with_fast_convolutions(module)
    with torch.no_grad():
        before = fast(x)
        twins = copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))
        module[1].weight.neg_()
        fast.load_state_dict(module.state_dict())
        torch.testing.assert_close(fast(x), module(x), **CLOSE)
        assert all(torch.equal(twin(x), before) for twin in twins)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_gradients_other_precisions_and_tracing_stay_with_pytorch(module, kernel_calls):
    x, fast = noise(1, 3, 41, 37), with_fast_convolutions(module)
    fast(x).sum().backward()
    assert fast[1].weight.grad.abs().sum() > 0
    with torch.no_grad():
        with torch.autocast("cpu"):
            assert fast(x).dtype is torch.bfloat16
        assert torch.equal(fast(x[0]), module(x[0]))
        assert torch.equal(torch.jit.trace(fast, x, check_trace=False)(-x), module(-x))
        assert torch.equal(fast.double()(x.double()), module.double()(x.double()))
    assert not kernel_calls
