"""Nodes and activations against their definitions, for what no recorded network covers."""

import math
import weakref
from itertools import product

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from fastdet.graph import nodes
from fastdet.graph.activations import ACTIVATIONS
from fastdet.graph.convolving import convolve
from fastdet.graph.program import IMAGE
from fastdet.models.darknet import darknet_graph, read_architecture, read_weights
from fastdet.models.darknet.sections import Route
from tests.graph.builders import conv, graph_of, pool
from tests.models.builders import write_model
from tests.ops.inputs import seeded


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


DEFINITIONS = {
    "linear": lambda x: x,
    "leaky": lambda x: max(x, 0.1 * x),
    "revleaky": lambda x: max(x, 0.1 * x),
    "relie": lambda x: max(x, 0.01 * x),
    "mish": lambda x: x * math.tanh(math.log1p(math.exp(x))),
    "swish": lambda x: x * sigmoid(x),
    "logistic": sigmoid,
    "relu": lambda x: max(x, 0),
    "relu6": lambda x: min(max(x, 0), 6),
    "elu": lambda x: x if x > 0 else math.expm1(x),
    "selu": lambda x: 1.0507 * (x if x > 0 else 1.6732 * math.expm1(x)),
    "gelu": lambda x: x / 2 * (1 + math.tanh(0.797885 * x + 0.035677 * x**3)),
    "tanh": math.tanh,
    "hardtan": lambda x: min(max(x, -1), 1),
    "hard_mish": lambda x: x if x > 0 else x * x / 2 + x if x > -2 else 0,
    "loggy": lambda x: 2 * sigmoid(x) - 1,
    "ramp": lambda x: max(x, 0) + 0.1 * x,
    "lhtan": lambda x: 0.001 * x if x < 0 else 1 + 0.001 * (x - 1) if x > 1 else x,
    "plse": lambda x: 0.01 * (x + 4) if x < -4 else 1 + 0.01 * (x - 4) if x > 4 else x / 8 + 0.5,
    "stair": lambda x: x // 2 + (x % 1 if math.floor(x) % 2 else 0),
}
ACROSS_CHANNELS = {
    "normalize_channels": lambda x: max(x, 0),
    "normalize_channels_softmax": math.exp,
    "normalize_channels_softmax_maxval": lambda x: math.exp(x - 8),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    x = torch.arange(-8, 8.1, 0.25)
    expected = torch.tensor([float((DEFINITIONS | ACROSS_CHANNELS)[name](v)) for v in x.tolist()])
    if name in ACROSS_CHANNELS:
        expected /= expected.sum() + 0.0001
    torch.testing.assert_close(ACTIVATIONS[name](x.view(1, -1, 1, 1)).flatten(), expected)


def run(layer, *inputs):
    """Also checks the predicted shape, and that the inputs are left as they were."""
    copies = [x.clone() for x in inputs]
    output = layer.run(*inputs)
    assert output.shape[1:] == layer.shape(*(nodes.Shape(*x.shape[1:]) for x in inputs))
    assert all(map(torch.equal, inputs, copies))
    return output


def noise(*shape, seed=0):
    return torch.randn(2, *shape, generator=seeded(seed))


@given(
    size=st.integers(1, 5),
    stride=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    padding=st.integers(0, 8),
    sides=st.tuples(st.integers(5, 8), st.integers(5, 8)),
    average=st.booleans(),
)
def test_pools_cover_the_cells_that_darknet_does(size, stride, padding, sides, average):
    assume(padding <= 2 * (size - 1))
    x = noise(2, *sides)
    output = run(pool(size, stride, padding, average), x)
    for row, column in product(*map(range, output.shape[2:])):
        top, left = row * stride[0] - padding // 2, column * stride[1] - padding // 2
        cells = x[..., max(top, 0) : top + size, max(left, 0) : left + size].flatten(2)
        assert torch.allclose(
            output[..., row, column], cells.mean(2) if average else cells.amax(2), atol=1e-6
        )


def test_reorg3d_puts_each_offset_in_its_own_block_of_channels():
    x = noise(3, 4, 6).contiguous(memory_format=torch.channels_last)
    expected = torch.cat([x[..., dy::2, dx::2] for dy in range(2) for dx in range(2)], 1)
    assert torch.equal(run(nodes.Reorg(2, scrambled=False), x), expected)


def test_a_route_slices_each_input_before_joining():
    a, b = noise(4, 2, 3), noise(6, 2, 3, seed=1)
    halves = [run(Route(2, 1).slice_of(nodes.Shape(*x.shape[1:])), x) for x in (a, b)]
    assert torch.equal(run(nodes.Join(), *halves), torch.cat([a[:, 2:], b[:, 3:]], 1))


def test_a_shortcut_adds_over_the_common_channels_of_every_source():
    a, narrow, wide = noise(3, 2, 2), noise(1, 2, 2, seed=1), noise(5, 2, 2, seed=2)
    expected = torch.cat([a[:, :1] + narrow, a[:, 1:]], 1) + wide[:, :3]
    assert torch.equal(run(nodes.Add("relu"), a, narrow, wide), expected.relu())


def test_scaling_by_position_and_scaled_upsampling():
    weights, x = noise(1, 2, 3), noise(4, 2, 3, seed=1)
    assert torch.equal(run(nodes.Multiply(("channels",), "linear"), weights, x), x * weights)
    expected = x.repeat_interleave(3, 2).repeat_interleave(3, 3) / 2
    assert torch.equal(run(nodes.Upsample(3, 0.5), x), expected)


def test_the_convolution_for_gpus_takes_the_same_geometry(monkeypatch):
    arguments = noise(4, 9, 8), noise(2, 3, 3, seed=1), noise(seed=2), (1, 2), (3, 1), 2, 2
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    assert torch.equal(convolve(*arguments), torch.conv2d(*arguments))


def build(folder, body):
    cfg = write_model(folder, f"[net]\nwidth=12\nheight=8\nchannels=6\n{body}[yolo]\nclasses=1")
    architecture = read_architecture(cfg)
    return darknet_graph(architecture, read_weights(cfg.with_suffix(".weights"), architecture))


CONVOLUTION = "[convolutional]\nfilters=6\nsize=3\npad=1\nactivation=linear\n"


def test_a_shared_dilated_convolution_with_two_strides(tmp_path):
    network = build(tmp_path, CONVOLUTION * 2 + "share_index=0\ndilation=2\nstride_x=3\n")
    first, _ = next(iter(network.steps.values()))
    kernel, bias = first.kernel, first.bias
    x = noise(6, 8, 12)
    expected = torch.conv2d(torch.conv2d(x, kernel, bias, 1, 1), kernel, bias, (1, 3), 2, 2)
    torch.testing.assert_close(network(x), [expected])


def test_activations_are_freed_after_their_last_use(tmp_path, monkeypatch):
    network = build(tmp_path, CONVOLUTION * 4 + "[shortcut]\nfrom=0\n" + CONVOLUTION)
    outputs, alive, convolve = [], [], nodes.Convolution.run

    def watched(*arguments):
        alive.append([index for index, output in enumerate(outputs) if output() is not None])
        outputs.append(weakref.ref(result := convolve(*arguments)))
        return result

    monkeypatch.setattr(nodes.Convolution, "run", watched)
    network(noise(6, 8, 12))
    assert alive == [[], [0], [0, 1], [0, 2], [3]]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_shortcut_fuses_into_whichever_operand_is_newer(order):
    graph = graph_of(4, (conv(4, 4), (IMAGE,)), (newer := conv(4, 4), (0,)), (nodes.Add(), order))
    assert [*graph.steps.values()][1:] == [(newer, (0, 0))]


def test_a_batch_norm_and_an_activation_become_part_of_their_convolution():
    steps = [
        (conv(4, 6, 3, activation="linear"), (IMAGE,)),
        (conv(6, 6, groups=6, activation="linear"), (0,)),
        (nodes.Rescale(2, noise(3).flatten()), (1,)),
        (nodes.Add("swish"), (2,)),
    ]
    graph, x = graph_of(4, *steps), noise(4, 5, 5)
    assert len(graph.steps) == 1
    torch.testing.assert_close(graph(x), graph_of(4, *steps, fuse=False)(x))
