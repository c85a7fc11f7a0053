"""The CPU's kernels and their planner against plain PyTorch, at each width of vector."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet.models.graph import cpu, cpu_chains, cpu_passes, layers
from fastdet.models.graph.cpu_weights import Method
from fastdet.models.graph.plan import IMAGE
from fastdet.models.graph.units import Affine, Conv, Geometry, L2Norm
from fastdet_kernels.cpu.codegen.vectors import WIDTH
from fastdet_kernels.cpu.network.bands import Kind
from fastdet_kernels.cpu.network.tile import PANEL, aligned_floats
from fastdet_kernels.cpu.network.winograd import SCHEMES
from tests.models.test_graph import graph_of, noise
from tests.paths import ROOT

ACTIVATIONS = ["linear", "leaky", "relie", "relu", "relu6", "logistic", "swish", "mish"]
CHANNELS = st.sampled_from([1, 3, 8, 13, 16, 17, 32, 50, 70, 135])
SIZES = st.tuples(st.integers(1, 22), st.integers(1, 22))


@pytest.fixture(autouse=True)
def run(monkeypatch):
    """Memory starts as NaN, so that a value which is read before it is written shows."""

    def spoiled(count, *_):
        memory = aligned_floats(count)
        memory[:] = np.nan
        return memory

    def run(graph, batch, threads=1):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        return cpu.CpuProgram(graph)(batch)

    monkeypatch.setattr(cpu, "aligned_floats", spoiled)
    return run


def convolution(inputs, filters, size=3, stride=1, padding=None, dilation=1, groups=1, **more):
    kernel = noise(filters, inputs // groups, size, size, seed=filters)
    padding = size // 2 * dilation if padding is None else padding
    geometry = Geometry((stride, stride), padding, dilation, groups)
    scaled = kernel / kernel[0].numel() ** 0.5
    return Conv(scaled, noise(filters, seed=1), geometry, more.get("activation", "linear"))


def assert_close(found, expected):
    for head, right in zip(found, expected, strict=True):
        torch.testing.assert_close(
            head, right, rtol=0, atol=2e-5 * max(1, float(right.abs().max()))
        )


def with_shortcut(unit, inputs):
    """The convolution, added to a twin of itself."""
    return graph_of(inputs, (unit, (IMAGE,)), (unit, (IMAGE,)), (layers.Shortcut("linear"), (1, 0)))


@settings(max_examples=40)
@given(
    st.sampled_from([*SCHEMES]), CHANNELS, CHANNELS, SIZES,
    st.integers(0, 2), st.sampled_from(ACTIVATIONS), st.sampled_from([PANEL, WIDTH]),
)  # fmt: skip
def test_winograd(run, monkeypatch, scheme, inputs, filters, size, padding, activation, panel):
    monkeypatch.setattr(cpu_passes, "best_method", lambda *_: Method(scheme, panel))
    unit = convolution(inputs, filters, 3, SCHEMES[scheme].stride, padding, activation=activation)
    graph, x = with_shortcut(unit, inputs), noise(2, inputs, size[0] + 2, size[1] + 2)
    assert_close(run(graph, x), graph(x))


@settings(max_examples=40)
@given(
    CHANNELS, CHANNELS, SIZES, st.sampled_from([1, 3, 5]), st.integers(1, 3), st.integers(1, 3),
    st.sampled_from(ACTIVATIONS),
)  # fmt: skip
def test_direct(run, monkeypatch, inputs, filters, size, taps, stride, dilation, activation):
    monkeypatch.setattr(cpu_passes, "best_method", lambda *_: Method(Kind.DIRECT, PANEL))
    unit = convolution(inputs, filters, taps, stride, dilation=dilation, activation=activation)
    graph, x = with_shortcut(unit, inputs), noise(2, inputs, *size)
    assert_close(run(graph, x), graph(x))


@settings(max_examples=40)
@given(
    CHANNELS, SIZES, st.sampled_from([3, 5]), st.integers(1, 2), st.integers(0, 2),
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
    pool = layers.Pool(layers.Window(taps, stride, taps - 1 + spare), average=False)
    graph, x = graph_of(channels, (pool, (IMAGE,))), noise(2, channels, *size) - 3
    x[0, 0, 0, 0] = torch.nan
    torch.testing.assert_close(run(graph, x), graph(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_whole_range(run, activation):
    unit = Conv(torch.ones(1, 1, 1, 1), torch.zeros(1), Geometry((1, 1), 0), activation)
    graph = graph_of(1, (unit, (IMAGE,)))
    x = torch.cat([torch.linspace(-120, 120, 9999), torch.tensor([1e20, 3e38])]).view(1, 1, 1, -1)
    torch.testing.assert_close(run(graph, x), graph(x), rtol=1e-6, atol=1e-20)
    [spoiled] = run(graph, torch.tensor([torch.nan, torch.inf, -torch.inf]).view(1, 1, 1, 3))
    assert not spoiled.isfinite().any()


def random_graph(seed):
    """Mostly straight runs of layers, which become chains, with routes and shortcuts between."""
    rng, steps = np.random.default_rng(seed), []
    shapes = {IMAGE: layers.Shape(*map(int, [rng.choice([3, 16]), *rng.integers(9, 40, 2)]))}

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
            (convolution(channels, channels, pick(3, 5), stride, groups=channels), (last,)),
            (layers.Pool(layers.Window(2, (stride,) * 2, 1), average=False), (last,)),
            (layers.Pool(layers.Window(3, (1, 1), 2), average=pick(True, False)), (last,)),
            (layers.Upsample(2 if shapes[last].height < 20 else 1, pick(1, 0.5)), (last,)),
            (layers.Shortcut(pick("linear", activation)), (last, pick(*twins, *twins, alike[0]))),
            (layers.Route(1, 0), (pick(*alike), last)),
            (layers.Route(1, 0), (last, pick(*alike), pick(*alike))),
            (layers.Route(2 - channels % 2, pick(0, 1 - channels % 2)), (last,)),
            (layers.Rescale(3), (last,), Affine(noise(channels), 3)),
            (layers.Normalise(), (last,), L2Norm(noise(channels))),
        )
        layer, sources = step[:2]
        if isinstance(layer, Conv):
            sides = (-(-x // layer.geometry.stride[0]) for x in shapes[last][1:])
            shapes[index] = layers.Shape(len(layer.bias), *sides)
        else:
            shapes[index] = layer.shape([shapes[x] for x in sources])
        steps.append(step)
    return graph_of(shapes[IMAGE].channels, *steps, heads=[pick(*range(13)), 13]), shapes[IMAGE]


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.sampled_from([256, 2048]), st.integers(2, 12))
def test_any_graph_gives_one_result_however_it_is_cut(run, monkeypatch, seed, cached, threads):
    graph, shape = random_graph(seed)
    x = noise(3, *shape)
    monkeypatch.setattr(cpu_chains, "_CACHED_FLOATS", 1 << 30)
    whole = run(graph, x)
    assert_close(whole, graph(x))
    monkeypatch.setattr(cpu_chains, "_CACHED_FLOATS", cached)
    for batch, count in (slice(None), threads), (slice(2, 3), threads), (slice(1, 3), 1):
        found = run(graph, x[batch], count)
        assert_close(found, expected := [head[batch] for head in whole])
        # PyTorch's own layers round differently in another batch.
        assert not cpu.CpuProgram(graph).compiled or all(map(torch.equal, found, expected))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_reaches_the_heads(run, value):
    units = [
        convolution(32, 32, size, stride, groups=groups, activation="relu")
        for size, stride, groups in [(3, 1, 1), (3, 2, 1), (3, 1, 32), (1, 1, 1)]
    ]
    for unit in units:
        pool = layers.Pool(layers.Window(2, (2, 2), 1), average=False)
        graph, x = (
            graph_of(32, (unit, (IMAGE,)), (units[3], (0,)), (pool, (1,))),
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
