"""The host's side of the Triton ops, on CUDA tensors that have no memory behind them."""

from contextlib import contextmanager

import pytest
import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastdet import ops
from fastdet.ops import NmsSettings
from fastdet_kernels import gpu
from tests.kernels.launches import (
    anchor_free,
    fixed_shape_calls,
    recorded_launches,
    scored_boxes,
    ssd,
    yolo,
)

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")


class HostWait(Exception):
    pass


class NoTransfers(TorchDispatchMode):
    """Fake tensors refuse to be read, but would let a copy to or from the host through."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        try:
            result = function(*args, **(kwargs or {}))
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise HostWait(function) from error
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        uploads = function is torch.ops.aten.lift_fresh.default
        if uploads or any(tensor.fake_device.type != "cuda" for tensor in tensors):
            raise HostWait(function)
        return result


@contextmanager
def without_host_waits():
    with FakeTensorMode(), NoTransfers(), recorded_launches() as launches:
        yield launches


@pytest.fixture(autouse=True)
def no_probe(monkeypatch):
    for module in ("anchor_free", "yolo", "ssd", "suppression"):
        monkeypatch.setattr(f"fastdet.ops.{module}.kernels_for", lambda *_: gpu)


def test_no_launcher_waits_for_the_device():
    with without_host_waits() as launches:
        for launcher, arguments in fixed_shape_calls("cuda"):
            launches.clear()
            launcher(*arguments)
            assert launches


def test_the_argument_checks_add_no_wait():
    with without_host_waits() as launches:
        rules, mask = NmsSettings(max_det=9), torch.empty(3, dtype=torch.bool, device="cuda")
        content = torch.empty(2, 4, dtype=torch.float16, device="cuda")
        model = yolo("cuda", "yolo", 2, 3, (4, 8))
        ops.yolo_decode(*model)
        ops.yolo_detect(*model, rules, content=content, class_mask=mask)
        ops.padded_nms(*scored_boxes("cuda", 2, 50, 3), rules, class_mask=mask)
        ops.ssd_decode(*ssd("cuda", 2, 3, [(4, 6), (1, 4)]))
        ops.ssd_detect(*ssd("cuda", 2, 3, [(4, 6), (1, 4)]), rules, class_mask=mask)
        boxes, logits, objectness, *model = anchor_free("cuda", 2, 3, (8, 4), objectness=True)
        ops.anchor_free_detect(
            boxes, logits, *model, rules, objectness=objectness, content=content, class_mask=mask
        )
    assert len(launches) == 1 + 6 + 6 + 1 + 6 + 6


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: x.nonzero(),
        lambda x: x.masked_select(x > 0),
        lambda x: x.cpu(),
        lambda x: torch.tensor([1.0], device="cuda"),
    ],
    ids=["item", "nonzero", "mask", "download", "upload"],
)
def test_a_planted_wait_is_caught(fault):
    with without_host_waits(), pytest.raises(HostWait):
        fault(torch.empty(3, device="cuda"))


@pytest.mark.parametrize("multi_label", [True, False])
@pytest.mark.parametrize("max_det", [100, 5000])
@pytest.mark.parametrize("grids", [(2,), (19, 38, 76)], ids=str)
def test_launches_do_not_grow_with_batch_or_classes(grids, max_det, multi_label):
    rules, counts = NmsSettings(max_det=max_det, multi_label=multi_label), set()
    for batch, classes in [(3, 1), (64, 1), (3, 80), (64, 601)]:
        with without_host_waits() as launches:
            ops.yolo_detect(*yolo("cuda", "yolo", batch, classes, grids), rules)
            ops.padded_nms(*scored_boxes("cuda", batch, 3 * grids[-1] ** 2, classes), rules)
            ops.ssd_detect(*ssd("cuda", batch, classes, [(side, 4) for side in grids]), rules)
            boxes, logits, _, *model = anchor_free("cuda", batch, classes, grids)
            ops.anchor_free_detect(boxes, logits, *model, rules)
        counts.add(len(launches))
    assert len(counts) == 1


def test_small_nms_is_one_launch():
    with recorded_launches() as launches:
        gpu.nms(torch.ones(256, 4), torch.ones(256), None, 0.5)
    assert len(launches) == 1


@pytest.mark.parametrize("classes", [1, 80])
def test_scratch_memory_does_not_grow_with_the_scores(classes):
    with without_host_waits() as launches:
        ops.yolo_detect(*yolo("cuda", "yolo", 32, classes, (19, 38, 76)), NmsSettings(max_det=1000))
    assert sum(x.nbytes for x in launches[0].args[0] if x is not None) < 100e6
