"""The GPU code in the PTX emulator: counts of its work, and the host's time, never a GPU's."""

import ctypes
from functools import partial

import pytest
import torch

from bench.inputs import SIZE, nms_input, ssd_heads, yolo_heads
from fastdet import ops

emulator = pytest.importorskip("ptx_emulator")
detection = pytest.importorskip("fastdet_kernels.gpu.detection")
plans = pytest.importorskip("fastdet_kernels.gpu.plans")

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's names for two of `mallopt`'s settings.
CALLS = [(op, batch) for op in ("yolo_detect", "ssd_detect", "yolo_decode") for batch in (1, 8)]
CALLS += [("nms", count) for count in (100, 1000, 100_000)]
RULES = partial(ops.NmsSettings, max_det=1000)
SCENES = [(x, conf) for x in ("typical", "trained") for conf in (0.25, 0.001)] + [("crowded", 0.25)]


def counted(call):
    """The result of a Triton op, and the counts of each of its launches."""
    emulator.LOG.clear()
    result = call(backend="triton")
    return result, [counts for name, _, counts in emulator.LOG if "probe" not in name]


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize(("scene", "conf"), SCENES)
def test_the_panels_reach_every_candidate_that_matters(note, scene, conf, batch):
    heads, spec = yolo_heads(scene, batch)
    rules, rows = RULES(conf=conf), ops.yolo_decode(heads, spec, SIZE)
    found, scores = ops.yolo_detect(heads, spec, SIZE, rules), rows[..., 4:5] * rows[..., 5:]
    # A full output needs no candidate below its last score.
    lowest = found.scores[:, -1].clamp(min=conf)
    needed = (scores >= lowest[:, None, None]).sum((1, 2))
    reached = sum(detection.panels_for(batch, rules.max_det, scores[0].numel())[-1])
    alone = (needed > reached) | ((scores > conf).sum((1, 2)) > detection.FEWEST_KEYS)
    entry = "suppression, in candidates and images", f"{scene}, batch {batch}, conf {conf}"
    note(*entry, "most candidates needed", needed.max())
    note(*entry, "candidates in the panels", reached)
    note(*entry, "images finished by one program", alone.sum())
    assert not alone.any()


@pytest.mark.parametrize("case", ["nms, 100", "nms, 1000", "nms, 10000", "typical", "crowded"])
def test_work_in_series(note, case):
    if case.startswith("nms"):
        call = partial(ops.nms, *nms_input(int(case.split()[1]), "dense")[:2], 0.45)
    else:
        heads, spec = yolo_heads(case, 1)
        conf = 0.001 if case == "typical" else 0.25
        call = partial(ops.yolo_detect, [x.half() for x in heads], spec, SIZE, RULES(conf=conf))
        case = f"yolo_detect, {case}, conf {conf}"
    _, launches = counted(call)
    entry = "one image, in counts along each launch's longest warp", case
    note(*entry, "launches", len(launches))
    note(*entry, "instructions", sum(x["longest_warp"] for x in launches))
    note(*entry, "barriers", sum(x["most_barriers"] for x in launches))


@pytest.fixture
def idle_driver(monkeypatch):
    """It runs no kernel. Like a GPU's allocator, it neither fills new memory nor gives any back."""
    monkeypatch.setattr(torch, "empty", emulator.empty)
    ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2**30)
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**25)
    monkeypatch.setattr(emulator.nv.CudaLauncher, "__call__", emulator.call)
    plans.forget_plans()  # A plan keeps the launcher that it first ran with.
    emulator.lib.emu_mode(0, 0)
    yield
    emulator.lib.emu_mode(1, 1)
    plans.forget_plans()


@pytest.mark.parametrize(("op", "size"), CALLS)
def test_host_time(race, idle_driver, op, size):
    if op == "nms":
        given = *nms_input(size, "dense")[:2], 0.45
    elif op == "ssd_detect":
        given = *ssd_heads("SSD300 VOC", 200, size), RULES(max_det=200, conf=0.01)
    else:
        given = *yolo_heads("typical", size), SIZE, *[RULES()] * (op == "yolo_detect")
    case = f"nms, {size:,} boxes" if op == "nms" else f"{op}, batch {size}"
    call = partial(getattr(ops, op), *given, backend="triton")
    race("host time of a Triton op", case, "fastdet", call)
