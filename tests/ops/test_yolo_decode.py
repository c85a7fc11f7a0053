import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet import FastdetError, ops
from fastdet.ops import YoloHead, YoloSpec
from tests import reference
from tests.ops.inputs import KINDS, relayout, yolo_model


@pytest.fixture
def check(backend, device):
    def check(heads, spec, size, layout="nchw"):
        placed = [relayout(head.to(device), layout) for head in heads]
        decoded = ops.yolo_decode(placed, spec, size, backend=backend)
        assert decoded.device.type == device
        expected = reference.yolo_decode(heads, spec, size)
        torch.testing.assert_close(decoded[..., 4:].cpu(), expected[..., 4:], rtol=1e-5, atol=1e-6)
        torch.testing.assert_close(decoded[..., :4].cpu(), expected[..., :4], rtol=1e-5, atol=1e-4)

    return check


@pytest.mark.parametrize("layout", ["nchw", "channels_last"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_equals_the_reference(check, kind, layout):
    check(*yolo_model(kind), layout)


@settings(max_examples=8)
@given(
    grids=st.lists(st.tuples(st.integers(2, 15), st.integers(2, 15)), min_size=2, max_size=2),
    num_classes=st.sampled_from([3, 80]),
    layout=st.sampled_from(["channels_last", "padded channels"]),
)
def test_channels_last_heads_of_any_size(check, grids, num_classes, layout):
    check(*yolo_model("yolo", grids, num_classes), layout)


@pytest.mark.parametrize("layout", ["nchw", "channels_last", "sliced"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_dtypes_and_layouts(check, dtype, layout):
    heads, spec, size = yolo_model()
    check([head.to(dtype) for head in heads], spec, size, layout)


@pytest.mark.parametrize(
    ("kind", "grids", "num_classes", "batch"),
    [("yolo", [(1, 1)], 1, 1), ("yolo", [(33, 1), (1, 31)], 80, 3), ("region", [(2, 3)], 131, 1)],
)
def test_awkward_sizes(check, kind, grids, num_classes, batch):
    check(*yolo_model(kind, grids, num_classes, batch))


@pytest.mark.parametrize("layout", ["nchw", "channels_last"])
def test_a_long_line_of_cells_with_an_extreme_size(check, layout):
    heads, spec, size = yolo_model("yolo", [(1, 130)], batch=1)
    heads[0][0, 2, 0, 70] = -200
    check(heads, spec, size, layout)


def test_one_hot_cell_on_a_non_square_grid(backend, device):
    head = torch.zeros(1, 6, 2, 6, device=device)
    head[0, :, 1, 4] = torch.tensor([0, 0, math.log(2), 0, 30, 30])
    spec = YoloSpec([YoloHead([(10, 14)])], num_classes=1)
    decoded = ops.yolo_decode([head], spec, (64, 96), backend=backend)
    assert decoded[0, 10].tolist() == pytest.approx([72, 48, 20, 14, 1, 1])


def test_an_empty_batch(backend, device):
    heads, spec, size = yolo_model(batch=0)
    decoded = ops.yolo_decode([head.to(device) for head in heads], spec, size, backend=backend)
    assert (decoded.shape, decoded.dtype) == ((0, 165, 8), torch.float32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b: [a], "expected a list of 2 tensors, got 1"),
        (lambda a, b: a, "got one bare tensor"),
        (lambda a, b: [b, a], r"heads\[0\]: expected shape \[2, 24, H, W\], got \[2, 16, 6, 10\]"),
        (lambda a, b: [a, b[:1]], r"heads\[1\]: expected shape \[2, 16"),
        (lambda a, b: [a, b.half()], "expected torch.float32"),
        (lambda a, b: [a, b[:, :, :0]], "at least one cell"),
    ],
)
def test_heads_that_do_not_fit_the_spec_are_refused(change, message):
    heads, spec, size = yolo_model()
    with pytest.raises(FastdetError, match=message):
        ops.yolo_decode(change(*heads), spec, size)
