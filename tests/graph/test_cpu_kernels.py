"""The CPU's kernels and their planner against plain PyTorch, at each width of vector."""

import math
import os
import platform
import subprocess
import sys
from dataclasses import replace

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
from fastdet_kernels.cpu.codegen.vectors import MULTIPLIES_INT16, WIDTH
from fastdet_kernels.cpu.network.bands import Kind
from fastdet_kernels.cpu.network.rounding import channel_gains
from fastdet_kernels.cpu.network.tile import PANEL, aligned_bytes
from fastdet_kernels.cpu.network.winograd import SCHEMES
from tests.graph.builders import conv, graph_of, noise, pool
from tests.paths import ROOT

ACTIVATIONS = ["linear", "leaky", "relie", "relu", "relu6", "logistic", "swish", "mish"]
CHANNELS = st.sampled_from([1, 3, 8, 13, 16, 17, 32, 50, 70, 135])
SIZES = st.tuples(st.integers(1, 22), st.integers(1, 22))
NUMBER_TYPES = st.sampled_from(sorted({False, MULTIPLIES_INT16}))
EXACT, ROUNDED = 2e-5, 2e-3  # The errors of fp32 and of int16, as shares of the largest output.
needs_int16 = pytest.mark.skipif(not MULTIPLIES_INT16, reason="needs AVX2 or AVX-512")


@pytest.fixture(autouse=True)
def run(monkeypatch):
    """Memory starts as NaN, so that a value which is read before it is written shows."""

    def spoiled(count, *_):
        memory = aligned_bytes(count)
        memory[:] = 0xFF
        return memory

    def run(graph, batch, threads=1, conf=0, int16=False):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        return program.CpuProgram(graph, int16)(batch, conf)

    monkeypatch.setattr(program, "aligned_bytes", spoiled)
    return run


def convolution(inputs, filters, size=3, *more, activation="linear", **named):
    return conv(inputs, filters, size, *more, activation=activation, **named)


def assert_close(found, expected, error=EXACT):
    for head, right in zip(found, expected, strict=True):
        torch.testing.assert_close(
            head, right, rtol=0, atol=error * max(1, float(right.abs().max()))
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
    CHANNELS, CHANNELS, SIZES, st.sampled_from([1, 3, 5, 6]), st.integers(1, 3), st.integers(1, 3),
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
            # With a tiny epsilon, a cell near zero would magnify any rounding error.
            (nodes.Normalise(noise(channels), 0.5), (last,)),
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


@pytest.mark.parametrize("kind", [Kind.DIRECT, *SCHEMES])
@pytest.mark.parametrize("int16", sorted({False, MULTIPLIES_INT16}))
def test_one_thread_takes_several_groups_of_filters_on_one_input(run, monkeypatch, kind, int16):
    monkeypatch.setattr(lowering, "method_for", lambda *_: Method(kind, PANEL, int16))
    monkeypatch.setattr(chains, "_CACHED_BYTES", 32 << 10)
    monkeypatch.setattr(program.openmp, "with_helpers", lambda work, _: work(0))
    unit = convolution(64, 2 * PANEL + 1, 3, SCHEMES[kind].stride if kind in SCHEMES else 1)
    graph, x = graph_of(64, (unit, (IMAGE,))), noise(1, 64, 8, 8)
    assert torch.equal(*(run(graph, x, threads, int16=int16)[0] for threads in (1, 2)))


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


@settings(max_examples=25)
@given(st.data(), SIZES, st.sampled_from([*ACTIVATIONS, "tanh"]), NUMBER_TYPES)
def test_a_join_with_an_upsampled_part(run, data, size, activation, int16):
    coarse, fine, filters = (data.draw(CHANNELS) for _ in range(3))
    parts = data.draw(st.permutations([1, 2, *data.draw(st.sampled_from([(), (2,)]))]))
    channels = coarse + fine * (len(parts) - 1)
    graph = graph_of(
        3,
        (convolution(3, coarse, 3, 2), (IMAGE,)), (nodes.Upsample(2), (0,)),
        (convolution(3, fine, 1), (IMAGE,)), (nodes.Join(), parts),
        (convolution(channels, filters, 1, activation=activation), (3,)),
        (convolution(channels, 16, 1), (3,)),
        heads=[4, 5],
    )  # fmt: skip
    x = noise(2, 3, 2 * size[0], 2 * size[1])
    assert_close(run(graph, x, 3, int16=int16), graph(x), ROUNDED if int16 else EXACT)


@pytest.mark.parametrize(("activation", "nothing"), [("linear", -100), ("logistic", 0)])
def test_a_head_with_anchors_is_computed_only_where_objectness_passes(run, activation, nothing):
    head, x = convolution(32, 255, 1, activation=activation), noise(2, 32, 19, 13)
    graph = replace(graph_of(32, (head, (IMAGE,))), objectness=(4, 85))
    [whole], [spared] = (run(graph, x, 2, conf) for conf in (0, 0.9))
    assert_close([whole], graph(x))
    best = head.products(x, head.bias)[:, 4::85].amax(1).sigmoid()
    whole, spared = whole.movedim(1, 3), spared.movedim(1, 3)
    assert 0 < (best > 0.9).sum() < (best < 0.88).sum()
    assert torch.equal(spared[best > 0.9], whole[best > 0.9])
    assert (spared[best < 0.88][:, 4::85] == nothing).all()
    x[1, 5, 7, 7] = torch.nan
    assert run(graph, x, 2, 0.9)[0][1, 4::85, 7, 7].isnan().all()


@needs_int16
@settings(max_examples=40)
@given(
    st.sampled_from([Kind.DIRECT, *SCHEMES]), st.sampled_from([16, 48, 272]), CHANNELS, SIZES,
    st.sampled_from(ACTIVATIONS), st.integers(2, 9),
)  # fmt: skip
def test_each_method_in_int16(run, monkeypatch, kind, inputs, filters, size, activation, threads):
    monkeypatch.setattr(lowering, "method_for", lambda *_: Method(kind, PANEL, rounds=True))
    monkeypatch.setattr(chains, "_CACHED_BYTES", 8192)
    stride = SCHEMES[kind].stride if kind in SCHEMES else 1 + threads % 2
    unit = convolution(inputs, filters, 3, stride, activation=activation)
    graph, x = with_shortcut(unit, inputs), noise(2, inputs, *size)
    [found] = run(graph, x, int16=True)
    assert_close([found], graph(x), ROUNDED)
    assert torch.equal(run(graph, x[1:], threads, int16=True)[0], found[1:])


@needs_int16
@pytest.mark.parametrize(("channels", "size"), [(16, 1), (4096, 1), (4096, 3)])
@pytest.mark.parametrize("weight_scale", [1e-20, 1, 1e15])
def test_no_sum_overflows_in_int16_and_its_error_is_bounded(
    run, monkeypatch, channels, size, weight_scale
):
    """Each input meets a filter that is parallel to it, which gives the largest possible sum."""
    monkeypatch.setattr(lowering, "method_for", lambda *_: Method(Kind.DIRECT, PANEL, rounds=True))
    ones = torch.ones(depth := channels * size**2)
    spike = torch.zeros(depth).index_fill(0, torch.tensor(5), 1)
    rows = torch.stack([0 * ones, ones, -ones, spike, *noise(2, depth).sign(), *noise(5, depth)])
    kernel = weight_scale * rows.view(-1, channels, size, size)
    unit = nodes.Convolution(kernel, torch.zeros(len(rows)), nodes.Window(size))
    x = torch.cat([scale * rows for scale in (1e-9, 1, 1e15)]).view(-1, channels, size, size)
    [found] = run(graph_of(channels, (unit, (IMAGE,))), x, int16=True)
    gains = torch.from_numpy(channel_gains(rows.view(len(rows), channels, -1).mT.numpy()))
    gains = gains.double().view(-1, 1, 1)
    left, right = (x * gains).flatten(1), (kernel / gains).flatten(1)
    # Each side's values are off by at most half of a step, and its length is 32,760 steps or more.
    bound = left.norm(dim=1)[:, None] * right.norm(dim=1) * depth**0.5 / 32_000
    assert ((found.flatten(1) - left @ right.T).abs() <= bound).all()


@needs_int16
def test_a_large_channel_with_small_weights_costs_the_others_no_precision(run):
    unit, x = convolution(128, 128, 1), noise(1, 128, 9, 9)
    unit.kernel[:, 7] /= 1000
    x[:, 7] *= 1000
    graph = graph_of(128, (unit, (IMAGE,)))
    [found] = run(graph, x, int16=True)
    assert_close([found], graph(x), ROUNDED)
    assert not torch.equal(found, run(graph, x)[0])


@pytest.mark.parametrize("int16", sorted({False, MULTIPLIES_INT16}))
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_reaches_the_heads(run, value, int16):
    units = [
        convolution(64, 64, size, stride, groups=groups, activation="relu")
        for size, stride, groups in [(3, 1, 1), (3, 2, 1), (3, 1, 64), (1, 1, 1)]
    ]
    for unit in units:
        graph, x = (
            graph_of(64, (unit, (IMAGE,)), (units[3], (0,)), (pool(2, (2, 2), 1), (1,))),
            noise(2, 64, 24, 24),
        )
        x[0, 5, 23, 7] = value
        [head] = run(graph, x, int16=int16)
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
