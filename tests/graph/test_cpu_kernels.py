"""The CPU's kernels and their planner against plain PyTorch, at each width of vector."""

import math
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet.backends.cpu import chains, lowering, program
from fastdet.backends.cpu.weights import Method
from fastdet.graph import nodes
from fastdet.graph.fusing import fused
from fastdet.graph.program import IMAGE
from fastdet_kernels.cpu.codegen.vectors import WIDTH
from fastdet_kernels.cpu.network.bands import Kind
from fastdet_kernels.cpu.network.tile import PANEL, aligned_bytes
from fastdet_kernels.cpu.network.winograd import SCHEMES
from tests.graph.builders import conv, graph_of, noise, pool
from tests.paths import ROOT

ACTIVATIONS = ["linear", "leaky", "relie", "relu", "relu6", "logistic", "swish", "mish"]
CHANNELS = st.sampled_from([1, 3, 8, 13, 16, 17, 32, 50, 70, 135])
SIZES = st.tuples(st.integers(1, 22), st.integers(1, 22))


@pytest.fixture(autouse=True)
def run(monkeypatch):
    """Memory starts as NaN, so that a value which is read before it is written shows."""

    def spoiled(count, *_):
        memory = aligned_bytes(count)
        memory[:] = 0xFF
        return memory

    def run(graph, batch, threads=1, conf=0):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        return program.CpuProgram(graph)(batch, conf)

    monkeypatch.setattr(program, "aligned_bytes", spoiled)
    return run


def convolution(inputs, filters, size=3, *more, activation="linear", **named):
    return conv(inputs, filters, size, *more, activation=activation, **named)


def assert_close(found, expected):
    for head, right in zip(found, expected, strict=True):
        torch.testing.assert_close(
            head, right, rtol=0, atol=2e-5 * max(1, float(right.abs().max()))
        )


def with_shortcut(unit, inputs):
    """The convolution, added to a twin of itself."""
    return graph_of(inputs, (unit, (IMAGE,)), (unit, (IMAGE,)), (nodes.Add("linear"), (1, 0)))


@settings(max_examples=40)
@given(
    st.sampled_from([*SCHEMES]), CHANNELS, CHANNELS, SIZES,
    st.integers(0, 2), st.sampled_from(ACTIVATIONS), st.sampled_from([PANEL, WIDTH]),
)  # fmt: skip
def test_winograd(run, monkeypatch, scheme, inputs, filters, size, padding, activation, panel):
    monkeypatch.setattr(lowering, "method_for", lambda *_: Method(scheme, panel))
    unit = convolution(inputs, filters, 3, SCHEMES[scheme].stride, padding, activation=activation)
    graph, x = with_shortcut(unit, inputs), noise(2, inputs, size[0] + 2, size[1] + 2)
    assert_close(run(graph, x), graph(x))


@settings(max_examples=40)
@given(
    CHANNELS, CHANNELS, SIZES, st.sampled_from([1, 3, 5]), st.integers(1, 3), st.integers(1, 3),
    st.sampled_from(ACTIVATIONS),
)  # fmt: skip
def test_direct(run, monkeypatch, inputs, filters, size, taps, stride, dilation, activation):
    monkeypatch.setattr(lowering, "method_for", lambda *_: Method(Kind.DIRECT, PANEL))
    unit = convolution(inputs, filters, taps, stride, dilation=dilation, activation=activation)
    graph, x = with_shortcut(unit, inputs), noise(2, inputs, *size)
    assert_close(run(graph, x), graph(x))


@settings(max_examples=40)
@given(
    CHANNELS, SIZES, st.sampled_from([3, 3, 5, 5, 1, 2, 7]), st.integers(1, 2), st.integers(0, 2),
    st.sampled_from(ACTIVATIONS),
)  # fmt: skip
def test_depthwise(run, channels, size, taps, stride, padding, activation):
    unit = convolution(
        channels, channels, taps, stride, padding, 1, channels, activation=activation
    )
    side = max(0, taps - 2 * padding - 1)
    graph, x = with_shortcut(unit, channels), noise(2, channels, size[0] + side, size[1] + side)
    assert_close(run(graph, x), graph(x))


@settings(max_examples=40)
@given(CHANNELS, SIZES, st.integers(1, 13), st.tuples(*[st.integers(1, 3)] * 2), st.integers(0, 3))
def test_max_pool(run, channels, size, taps, stride, spare):
    graph = graph_of(channels, (pool(taps, stride, min(taps - 1 + spare, 2 * taps - 2)), (IMAGE,)))
    x = noise(2, channels, *size) - 3
    x[0, 0, 0, 0] = torch.nan
    torch.testing.assert_close(run(graph, x), graph(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_whole_range(run, activation):
    unit = nodes.Convolution(torch.ones(1, 1, 1, 1), torch.zeros(1), nodes.Window(), 1, activation)
    graph = graph_of(1, (unit, (IMAGE,)))
    x = torch.cat([torch.linspace(-120, 120, 9999), torch.tensor([1e20, 3e38])]).view(1, 1, 1, -1)
    torch.testing.assert_close(run(graph, x), graph(x), rtol=1e-6, atol=1e-20)
    [spoiled] = run(graph, torch.tensor([torch.nan, torch.inf, -torch.inf]).view(1, 1, 1, 3))
    assert not spoiled.isfinite().any()


def random_graph(seed):
    """Mostly straight runs of layers, which become chains, with joins and shortcuts between."""
    rng, steps = np.random.default_rng(seed), []
    shapes = {IMAGE: nodes.Shape(*map(int, [rng.choice([3, 16]), *rng.integers(9, 40, 2)]))}

    def pick(*options):
        return options[rng.integers(len(options))]

    for index in range(14):
        last, channels = index - 1, shapes[index - 1].channels
        alike = [x for x, shape in shapes.items() if shape[1:] == shapes[last][1:]]
        twins = [x for x in alike if shapes[x] == shapes[last]]
        filters, stride, activation = pick(5, 16, 32, 80), pick(1, 1, 1, 2), pick(*ACTIVATIONS)
        dense = convolution(channels, filters, pick(1, 3, 3), stride, activation=activation)
        step = pick(
            *[(dense, (last,))] * 6,
            (
                convolution(channels, channels, pick(1, 2, 3, 5, 7), stride, groups=channels),
                (last,),
            ),
            (pool(2, (stride,) * 2, 1), (last,)),
            (pool(3, (1, 1), 2, average=pick(True, False)), (last,)),
            (nodes.Upsample(2 if shapes[last].height < 20 else 1, pick(1, 0.5)), (last,)),
            (nodes.Add(pick("linear", activation)), (last, pick(*twins, *twins, alike[0]))),
            (nodes.Join(), (pick(*alike), last)),
            (nodes.Join(), (last, pick(*alike), pick(*alike))),
            (nodes.Slice(*pick((0, -(-channels // 2)), (channels // 2, channels))), (last,)),
            (nodes.Add(activation), pick((last,), (last, last, pick(*twins)))),
            (nodes.Rescale(3, noise(channels)), (last,)),
            (nodes.Normalise(noise(channels)), (last,)),
        )
        shapes[index] = step[0].shape(*(shapes[x] for x in step[1]))
        steps.append(step)
    return graph_of(shapes[IMAGE], *steps, heads=[pick(*range(13)), 13], fuse=False), shapes[IMAGE]


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.sampled_from([1024, 8192]), st.integers(2, 12))
def test_any_graph_gives_one_result_however_it_is_cut(run, monkeypatch, seed, cached, threads):
    plain, shape = random_graph(seed)
    graph, x = fused(plain), noise(3, *shape)
    monkeypatch.setattr(chains, "_CACHED_BYTES", 1 << 30)
    whole = run(graph, x)
    assert_close(whole, plain(x))
    monkeypatch.setattr(chains, "_CACHED_BYTES", cached)
    for batch, count in (slice(None), threads), (slice(2, 3), threads), (slice(1, 3), 1):
        found = run(graph, x[batch], count)
        assert_close(found, expected := [head[batch] for head in whole])
        # PyTorch's own layers round differently in another batch.
        assert not program.CpuProgram(graph).compiled or all(map(torch.equal, found, expected))


@settings(max_examples=25)
@given(st.integers(1, 3), st.sampled_from([4, 32, 36]), st.sampled_from([5, 64, 72]), SIZES)
def test_attention(run, groups, keys, values, size):
    channels = groups * (2 * keys + values)
    graph, x = (
        graph_of(channels, (nodes.Attention(groups, keys, math.gcd(4, math.prod(size))), (IMAGE,))),
        noise(2, channels, *size),
    )
    [found] = run(graph, 3 * x)
    assert_close([found], graph(3 * x))
    assert torch.equal(run(graph, 3 * x[1:], threads=3)[0], found[1:])


@settings(max_examples=40)
@given(st.data(), st.tuples(st.integers(1, 30), st.integers(1, 30)), st.integers(1, 5))
def test_a_gated_head_has_the_same_bits_wherever_a_score_passes(run, data, size, threads):
    width, classes = data.draw(st.sampled_from([16, 40, 160])), data.draw(CHANNELS)
    forms = st.sampled_from([(1, 1), (3, 1), (3, 1), (3, width), (5, 1), (7, width)])
    branch = [
        (convolution(width, width, taps, groups=groups, activation="swish"), (index,))
        for index, (taps, groups) in enumerate(data.draw(st.lists(forms, min_size=1, max_size=3)))
    ]
    logits, head = (convolution(3, classes, 1), (IMAGE,)), len(branch)
    steps = (convolution(3, width, 1), (IMAGE,)), *branch, logits
    graph = graph_of(3, *steps, heads=[head, head + 1], gates={head: head + 1})
    x = noise(2, 3, *size)
    whole, scores = run(graph, x)
    assert_close([whole, scores], graph(x))
    best = scores.amax(1).sigmoid()
    conf = float(best.flatten().quantile(data.draw(st.sampled_from([0.5, 0.99]))))
    spared, passes = run(graph, x, threads, conf)[0], best >= conf
    assert torch.equal(spared.movedim(1, 3)[passes], whole.movedim(1, 3)[passes])


def test_a_gated_head_is_left_alone_where_no_score_passes(run):
    logits = nodes.Convolution(torch.eye(16)[:1, :, None, None], torch.zeros(1), nodes.Window())
    steps = (convolution(16, 16), (IMAGE,)), (convolution(16, 16, 1), (0,)), (logits, (IMAGE,))
    x = torch.full((1, 16, 20, 20), -5.0)
    x[0, 0, 7, 11] = 5
    boxes, _ = run(graph_of(16, *steps, heads=[1, 2], gates={1: 2}), x, conf=0.25)
    assert boxes[0, 0].isfinite().nonzero().tolist() == [[7, 11]]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_reaches_the_heads(run, value):
    units = [
        convolution(32, 32, size, stride, groups=groups, activation="relu")
        for size, stride, groups in [(3, 1, 1), (3, 2, 1), (3, 1, 32), (1, 1, 1)]
    ]
    for unit in units:
        graph, x = (
            graph_of(32, (unit, (IMAGE,)), (units[3], (0,)), (pool(2, (2, 2), 1), (1,))),
            noise(2, 32, 24, 24),
        )
        x[0, 5, 23, 7] = value
        [head] = run(graph, x)
        assert head.isfinite().flatten(1).all(1).tolist() == [False, True]


@pytest.mark.parametrize(("width", "features"), [(8, "+avx,+avx2,+fma"), (4, "")])
def test_the_same_on_narrower_vectors(width, features):
    if width >= WIDTH or platform.machine().lower() not in ("x86_64", "amd64"):
        pytest.skip("needs an x86 CPU with wider vectors")
    program = f"""
import pytest, sys
from fastdet_kernels.cpu.codegen.vectors import WIDTH
assert WIDTH == {width}
sys.exit(pytest.main([{__file__!r}, "-qx", "-k", "not narrower", "-p", "no:cacheprovider"]))
"""
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env=os.environ | target,
        capture_output=True, text=True, check=False,
    )  # fmt: skip
    assert result.returncode == 0, result.stdout + result.stderr
