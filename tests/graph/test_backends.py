"""Each device's form of a graph, against its layers taken one at a time."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from fastdet import catalogue
from fastdet.backends import prepare
from fastdet.graph import nodes
from fastdet.graph.activations import ACTIVATIONS
from fastdet.graph.program import IMAGE
from fastdet.models.darknet import darknet_graph, read_architecture
from fastdet.models.darknet.heads import Head
from fastdet.models.darknet.sections import Route, StoredConvolution
from fastdet.models.darknet.weights import read_weights, stored_convolutions
from fastdet.models.ssd.architecture import Architecture
from fastdet.models.ssd.network import ssd_graph
from fastdet_kernels.cpu.codegen.vectors import INSTRUCTION_SET
from tests.graph.builders import conv, graph_of, noise, pool
from tests.models.builders import write_model

FUSED = ["linear", "leaky", "relu", "logistic", "swish", "mish"]
ROUNDING = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture
def optimised(backend, device):
    """Runs a graph as its device would: through Triton's passes, the CPU's kernels or PyTorch."""

    def optimised(graph, batch, dtype=torch.float32):
        if backend == "triton":
            from fastdet.backends.gpu import gpu_forward

            forward = gpu_forward(graph, torch.device(device), dtype)
        else:
            forward = prepare(graph, torch.device(device), dtype, False)
        heads = forward.run(batch.to(device, dtype))
        assert {head.dtype for head in heads} == {dtype}
        return [head.float().cpu() for head in heads]

    return optimised


def random_cfg(seed):
    rng, sections, channels = np.random.default_rng(seed), [], []

    def add(section, count):
        sections.append(section)
        channels.append(count)

    def convolution(filters):
        activation = rng.choice([*FUSED, "elu"])
        add(
            f"[conv]\nfilters={filters}\nsize={rng.choice([1, 3])}\npad=1\nactivation={activation}",
            filters,
        )

    convolution(8)
    for _ in range(12):
        earlier = rng.integers(len(sections), size=rng.integers(1, 4)).tolist()
        match rng.choice(["conv", "conv", "residual", "shortcut", "route", "dropout", "pool"]):
            case "conv":
                convolution(rng.choice([3, 8, 16]))
            case "residual" | "shortcut" as name:
                if name == "residual":
                    convolution(channels[earlier[0]])
                activation = rng.choice(["linear", "linear", "leaky"])
                add(f"[shortcut]\nfrom={earlier[0]}\nactivation={activation}", channels[-1])
            case "route" if all(channels[x] % 2 == 0 for x in earlier) and rng.random() < 0.5:
                half = f"groups=2\ngroup_id={rng.integers(2)}"
                total = sum(channels[x] for x in earlier)
                add(f"[route]\nlayers={str(earlier)[1:-1]}\n{half}", total // 2)
            case "route":
                add(f"[route]\nlayers={str(earlier)[1:-1]}", sum(channels[x] for x in earlier))
            case "pool":
                add(f"[maxpool]\nsize={rng.choice([2, 3, 5])}\nstride=1", channels[-1])
            case "dropout":
                add("[dropout]", channels[-1])
    convolution(6)
    return "\n".join(["[net]\nwidth=5\nheight=4\nchannels=3", *sections, "[yolo]\nclasses=1"])


def layer_by_layer(architecture, weights, batch):
    outputs = {-1: batch}
    for index, layer in enumerate(architecture.layers):
        inputs = [outputs[source] for source in layer.sources]
        match layer.operation:
            case StoredConvolution(_, window, _, activation, owner=owner):
                raw = torch.conv2d(inputs[0], *weights[owner], window.stride, window.padding[0])
                outputs[index] = ACTIVATIONS[activation](raw)
            case Route(groups, group):
                outputs[index] = torch.cat([x.chunk(groups, 1)[group] for x in inputs], 1)
            case Head():
                return inputs
            case node:
                outputs[index] = node.run(*inputs)


@settings(max_examples=30)
@given(seed=st.integers(0, 10**6))
def test_any_graph_of_layers(tmp_path, optimised, seed):
    cfg = write_model(tmp_path, random_cfg(seed))
    architecture = read_architecture(cfg)
    weights = read_weights(cfg.with_suffix(".weights"), architecture)
    batch, plain = noise(2, 3, 4, 5), darknet_graph(architecture, weights)
    [expected] = layer_by_layer(architecture, weights, batch)
    close = {"rtol": 0, "atol": 1e-4 * max(1, float(expected.abs().max()))}
    torch.testing.assert_close(plain(batch), [expected], **close)
    torch.testing.assert_close(optimised(plain, batch), [expected], **close)


def built_in_graph(name):
    """Its weights take no memory."""
    blank = torch.zeros(()).expand
    if name.startswith("ssd"):
        per_cell = (4, 6, 6, 6, 4, 4) if name == "ssd300" else (4, 6, 6, 6, 6, 4, 4)
        architecture = Architecture(per_cell, 21)
        weights = {key: blank(shape) for key, shape in architecture.shapes().items()}
        return ssd_graph(architecture, weights, int(name[3:]), (0, 0, 0))
    architecture = read_architecture(catalogue.FOLDER / f"{name}.cfg")
    shapes = {index: x.kernel_shape for index, x in stored_convolutions(architecture).items()}
    return darknet_graph(architecture, {i: (blank(x), blank(x[0])) for i, x in shapes.items()})


class SeenOps(TorchDispatchMode):
    """Counts PyTorch's operations that compute or copy values."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if not (op.is_view or "empty" in name):
            self.counts[name] += 1
        return op(*args, **(kwargs or {}))


@pytest.mark.skipif(not INSTRUCTION_SET, reason="needs AVX2, AVX-512 or NEON")
@pytest.mark.parametrize(
    "name", [*(x.stem for x in sorted(catalogue.FOLDER.glob("*.cfg"))), "ssd300", "ssd512"]
)
def test_each_built_in_network_runs_wholly_on_the_cpu_kernels(name):
    graph = built_in_graph(name)
    forward, side = prepare(graph, torch.device("cpu"), torch.float32, False), graph.input.width
    x = torch.zeros(1, *[side if "ssd" in name else 64] * 2, graph.input.channels).movedim(3, 1)
    forward.run(x)  # This packs the weights.
    with SeenOps() as seen:
        forward.run(x)
    assert (forward.compiled, seen.counts) == (True, {})


def gpu_ops(graph):
    """PyTorch's operations in the GPU's form of a graph, and the convolutions' kernels."""
    gpu = pytest.importorskip("fastdet.backends.gpu")
    forward = gpu.gpu_forward(graph, torch.device("meta"), torch.float16)
    x = torch.empty(1, 64, 64, forward.padded_channels, device="meta").half().movedim(3, 1)

    def as_cudnn_lays_it_out(*arguments):
        batch, channels, *size = torch.conv2d(*arguments).shape
        return x.new_empty(batch, *size, channels).movedim(3, 1)

    with (
        mock.patch.object(gpu.kernels, "_launch"),
        mock.patch.object(nodes, "convolve", side_effect=as_cudnn_lays_it_out) as convolve,
        SeenOps() as seen,
    ):
        forward.run(x)
    del seen.counts["convolution"]
    return seen.counts, [call.args[1] for call in convolve.call_args_list]


@pytest.mark.parametrize(("name", "upsamples"), [("yolov4", 2), ("yolov3-tiny", 1)])
def test_on_a_gpu_no_shortcut_or_pool_takes_a_pytorch_op(name, upsamples):
    ops, kernels = gpu_ops(built_in_graph(name))
    assert ops == {"upsample_nearest2d": upsamples, "copy_": upsamples}
    assert all(length % 8 == 0 for kernel in kernels for length in kernel.shape[:2])


def split_block(width):
    """YOLOv8's C2f: two halves of a convolution, and a bottleneck on the second, all joined."""
    return graph_of(
        3,
        (conv(3, 2 * width, activation="swish"), (IMAGE,)),
        (nodes.Slice(0, width), (0,)),
        (nodes.Slice(width, 2 * width), (0,)),
        (conv(width, width, 3, activation="swish"), (2,)),
        (nodes.Add(), (2, 3)),
        (nodes.Join(), (1, 2, 4)),
        (conv(3 * width, 8), (5,)),
    )


@pytest.mark.parametrize("width", [16, 24, 5])
def test_a_split_block_is_right_and_copies_nothing_on_a_gpu(optimised, width):
    graph, x = split_block(width), noise(2, 3, 7, 9)
    torch.testing.assert_close(optimised(graph, x), graph(x), rtol=0, atol=2e-5)
    assert gpu_ops(graph)[0] == {}


def test_a_layer_without_a_kernel_leaves_the_others_on_theirs():
    graph = graph_of(
        16,
        (conv(16, 32, 3), (IMAGE,)),
        (conv(32, 32, 3, groups=4), (0,)),
        (conv(32, 32, activation="elu"), (1,)),
        (nodes.Add(), (2, 0)),
    )
    forward, x = prepare(graph, torch.device("cpu"), torch.float32, False), noise(2, 16, 9, 9)
    expected = graph(x)
    with SeenOps() as seen:
        torch.testing.assert_close(forward.run(x), expected, rtol=0, atol=2e-5)
    assert seen.counts["convolution"] == (1 if INSTRUCTION_SET else 3)


def test_a_layer_that_nobody_handles_is_an_error():
    with pytest.raises(TypeError, match="expected a node, got Route"):
        graph_of(3, (Route(1, 0), (IMAGE,)))


@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
@pytest.mark.parametrize("activation", FUSED)
def test_activations_and_precisions(optimised, activation, dtype):
    x, kernel, bias = (
        values.to(dtype).float() for values in (noise(3, 24, 9, 7), noise(24, 2, 3, 3), noise(24))
    )
    grouped = nodes.Convolution(kernel, bias, nodes.Window(3, (1, 1), (2,) * 4, 2), 12, activation)
    graph = graph_of(24, (grouped, (IMAGE,)), (nodes.Add(), (0, IMAGE)))
    close = {"rtol": ROUNDING[dtype], "atol": ROUNDING[dtype]}
    expected = graph(x)
    torch.testing.assert_close(optimised(graph, x, dtype), expected, **close)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("size", "stride", "padding"),
    [(2, (2, 2), 1), (2, (2, 2), 0), (3, (2, 1), 2), (15, (1, 1), 14)],
)
def test_the_layers_of_ssd_with_padded_channels(optimised, size, stride, padding, dtype):
    graph = graph_of(
        3,
        (nodes.Rescale(3, noise(3)), (IMAGE,)),
        (conv(3, 16, 3, activation="mish"), (0,)),
        (pool(size, stride, padding), (1,)),
        (conv(16, 24, activation="relu"), (2,)),
        (nodes.Normalise(noise(24)), (3,)),
        (pool(size, stride, padding), (3,)),
        (conv(24, 12, activation="linear"), (4,)),
        (conv(24, 21, activation="linear"), (5,)),
        heads=[6, 7],
    )
    x = noise(2, 3, 11, 9).to(dtype).float()
    expected = graph(x)
    close = {"rtol": 0, "atol": ROUNDING[dtype] * max(float(y.abs().max()) for y in expected)}
    torch.testing.assert_close(optimised(graph, x, dtype), expected, **close)


def test_padding_may_differ_on_every_side(optimised):
    uneven = nodes.Pool(nodes.Window(3, (1, 2), (2, 0, 1, 1)))
    graph = graph_of(3, (conv(3, 8, 3, 2, (0, 1, 2, 0)), (IMAGE,)), (uneven, (0,)))
    x = noise(2, 3, 11, 14)
    torch.testing.assert_close(optimised(graph, x), graph(x), rtol=0, atol=2e-5)


@pytest.mark.parametrize("backend", [pytest.param("triton", marks=pytest.mark.gpu)], indirect=True)
class TestTritonPasses:
    @pytest.mark.parametrize("activation", FUSED)
    @pytest.mark.parametrize("widths", [(8, 16), (3, 8), (1, 1)], ids=str)
    def test_a_pass_keeps_nan_and_stays_in_its_slot(self, optimised, activation, widths):
        graph = graph_of(
            2,
            (conv(2, widths[0], activation=activation), (IMAGE,)),
            (conv(2, widths[1], activation=activation), (IMAGE,)),
            (pool(2, (1, 1), 1), (1,)),
            (nodes.Join(), (0, 2, 0)),
        )
        x = noise(2, 2, 23, 5)
        x[0, 0, 0, :3] = torch.tensor([torch.nan, 500, -500])
        expected = graph(x)
        torch.testing.assert_close(
            optimised(graph, x), expected, rtol=1e-5, atol=1e-5, equal_nan=True
        )

    @pytest.mark.parametrize("activation", ACTIVATIONS)
    def test_no_activation_hides_an_overflow_in_fp16(self, optimised, activation):
        node = replace(conv(1, 1, activation=activation), kernel=torch.ones(1, 1, 1, 1))
        x = torch.full((1, 1, 1, 1), torch.inf, dtype=torch.float16)
        assert not node.to(x.device, x.dtype).run(x).isfinite()
        assert not optimised(graph_of(1, (node, (IMAGE,))), x, torch.float16)[0].isfinite()
