from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet import FastdetError, ops
from fastdet.models.anchor_free import AnchorFreeDecoder
from fastdet.ops import AnchorFreeSpec, NmsSettings
from fastdet_kernels.settings import LiveSettings
from tests import reference
from tests.ops.inputs import ANCHOR_FREE, anchor_free_model, assert_padded_equal, relayout

HEADS = "boxes", "logits", "objectness"
RULES = NmsSettings(max_det=200, conf=0.3)


def changed(model, change):
    return model | {kind: list(map(change, model[kind])) for kind in HEADS if model[kind]}


def in_one_buffer(model):
    """Each level's heads as channel slices of one channels-last tensor."""
    kinds = [kind for kind in HEADS if model[kind]]
    levels = [
        relayout(torch.cat(heads, 1), "padded channels").split([x.shape[1] for x in heads], 1)
        for heads in zip(*(model[kind] for kind in kinds), strict=True)
    ]
    return model | dict(zip(kinds, zip(*levels, strict=True), strict=True))


@pytest.fixture
def run(backend, device):
    def run(model, rules=RULES, layout="one buffer", **tensors):
        model = changed(model, lambda head: relayout(head.to(device), layout))
        model = in_one_buffer(model) if layout == "one buffer" else model
        tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        return ops.anchor_free_detect(**model, settings=rules, backend=backend, **tensors)

    return run


@pytest.fixture
def check(run):
    def check(model, layout="one buffer", rules=(), **tensors):
        rules = replace(RULES, **dict(rules))
        found = run(model, rules, layout, **tensors)
        expected = reference.anchor_free_detect(**model, settings=rules, **tensors)
        assert_padded_equal(found, expected, 1e-5)
        assert not (found.non_finite | found.overflowed).any()
        return int(found.counts.sum())

    return check


@pytest.mark.parametrize("multi_label", [True, False])
@pytest.mark.parametrize("family", ANCHOR_FREE)
def test_each_family_equals_the_reference(check, family, multi_label):
    content = torch.tensor([[0, 0.4, 1, 0.2], [0.25, 0, 0.5, 1]])
    assert check(anchor_free_model(family), rules={"multi_label": multi_label}, content=content)


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        *((torch.float32, layout) for layout in ("nchw", "channels_last", "sliced")),
        (torch.float16, "one buffer"),
        (torch.bfloat16, "nchw"),
        (torch.float64, "one buffer"),
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["yolov8", "yolox"])
def test_dtypes_and_layouts(check, family, dtype, layout):
    model = anchor_free_model(family, num_classes=20, seed=3)
    assert check(changed(model, lambda head: head.to(dtype)), layout, {"conf": 0.8})


@pytest.mark.parametrize(
    ("grids", "num_classes", "conf"),
    [([(1, 1)], 1, 0), ([(9, 19), (1, 1), (16, 8)], 80, 0.95), ([(2, 3), (5, 1)], 131, 0.8)],
)
def test_awkward_sizes(check, grids, num_classes, conf):
    assert check(anchor_free_model("yolov8", grids, num_classes, batch=1), rules={"conf": conf})


@settings(max_examples=12)
@given(
    family=st.sampled_from(list(ANCHOR_FREE)),
    grids=st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=2, max_size=2),
    num_classes=st.sampled_from([2, 16, 33]),
    layout=st.sampled_from(["one buffer", "nchw"]),
    conf=st.floats(0.4, 0.9),
    iou=st.floats(0.1, 0.9),
    seed=st.integers(0, 99),
)
def test_any_heads_equal_the_reference(check, family, grids, num_classes, layout, conf, iou, seed):
    model = anchor_free_model(family, grids, num_classes, batch=1, seed=seed)
    check(model, layout, {"conf": conf, "iou": iou})


@pytest.mark.parametrize("rules", [{"agnostic": True, "clip": (1, 1)}, {"multi_label": False}])
def test_settings_and_the_class_mask_reach_the_kernels(check, rules):
    assert check(anchor_free_model(), rules=rules, class_mask=torch.tensor([True, False, True]))


def test_without_suppression_the_best_scores_are_returned(check):
    model = anchor_free_model("yolo26", num_classes=8, batch=1)
    assert check(model, rules={"iou": 2.0, "max_det": 300, "conf": 0.05}) == 300


@pytest.mark.parametrize("family", ["yolo26", "yolox"])
def test_more_candidates_than_the_buffer_holds(check, small_buffers, family):
    model = anchor_free_model(family, [(15, 20), (9, 11)], num_classes=2, batch=1)
    assert check(model, rules={"conf": 0.001, "max_det": 120, "iou": 0.6}) == 120


@pytest.mark.parametrize("family", ["yolov8", "yolox"])
def test_a_full_size_model(check, at_full_speed, family):
    model = anchor_free_model(family, [(80, 80), (40, 40), (20, 20)], num_classes=80, batch=1)
    assert check(model, rules={"max_det": 100, "conf": 0.6}) == 100


@pytest.mark.parametrize("layout", ["one buffer", "nchw"])
@pytest.mark.parametrize("family", ANCHOR_FREE)
def test_what_a_failing_cell_holds_has_no_effect(run, family, layout):
    model = anchor_free_model(family, num_classes=16, batch=1)
    rules = replace(RULES, conf=0.7)
    expected = run(model, rules, layout)
    for level, (boxes, logits) in enumerate(zip(model["boxes"], model["logits"], strict=True)):
        best = logits.amax(1, keepdim=True).sigmoid()
        if model["objectness"]:
            weights = model["objectness"][level].sigmoid()
            best *= weights
            logits.masked_fill_(weights <= rules.conf, torch.nan)
        boxes.masked_fill_(best <= rules.conf, torch.nan)
        assert boxes.isnan().any()
    found = run(model, rules, layout)
    assert all(map(torch.equal, found, expected))
    assert (bool(found.counts), bool(found.non_finite)) == (True, False)


@pytest.mark.parametrize("family", ["yolov8", "yolox"])
def test_a_cell_that_scores_exactly_the_threshold_fails(run, family):
    model = changed(anchor_free_model(family, batch=1), lambda head: head * torch.nan)
    for head in model["objectness"] or model["logits"]:
        head.zero_()
    found = run(model, replace(RULES, conf=0.5))
    assert (found.counts.tolist(), found.non_finite.tolist()) == ([0], [False])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("family", ["yolov8", "yolox"])
def test_a_non_finite_value_drops_its_cell_and_flags_its_image(run, family, bad):
    model = anchor_free_model(family, [(1, 2)], num_classes=17, batch=6)
    model = changed(model, lambda head: torch.full_like(head, 2.0))
    (boxes,), (logits,) = model["boxes"], model["logits"]
    logits[:, 1:] = -9
    boxes[0, 0, 0, 0] = boxes[1, -1, 0, 0] = logits[2, -1, 0, 0] = bad
    logits[3, :, 0, 0] = -9  # A broken logit counts even where no score passes.
    logits[3, 0, 0, 0] = (model["objectness"] or [logits])[0][4, 0, 0, 0] = bad
    found = run(model, replace(RULES, max_det=2, iou=2.0))
    assert found.non_finite.tolist() == [True] * 5 + [False]
    assert found.rows.tolist() == [[1, -1]] * 5 + [[0, 1]]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("family", ["yolov8", "yolox"])
def test_live_thresholds_are_read_from_the_device(run, device, family):
    model, thresholds = anchor_free_model(family, batch=1), torch.empty(2, device=device)
    for conf, iou in (0.3, 0.45), (0.6, 2.0):
        thresholds.copy_(torch.tensor([conf, iou]))
        expected = reference.anchor_free_detect(
            **model, settings=replace(RULES, conf=conf, iou=iou)
        )
        assert_padded_equal(run(model, LiveSettings.of(RULES, thresholds)), expected, 1e-5)


def test_an_empty_batch(run):
    assert run(anchor_free_model(batch=0), layout="nchw").boxes.shape == (0, 200, 4)


@pytest.mark.parametrize("family", ANCHOR_FREE)
def test_the_decoder_equals_the_reference(family):
    model = changed(anchor_free_model(family), torch.Tensor.half)
    boxes, logits, objectness, spec, size = model.values()
    decoder = AnchorFreeDecoder(spec, {}, has_objectness=bool(objectness))
    heads = [*boxes, *logits, *(objectness or ())]
    corners, weights, classes = reference.anchor_free_decode(boxes, logits, spec, objectness)
    low, high = corners.split(2, 2)
    rows = torch.cat([(low + high) / 2, high - low, weights[..., None], classes], 2)
    torch.testing.assert_close(decoder.decode(heads, size, "auto"), rows, rtol=1e-5, atol=1e-4)
    found = decoder.detect(heads, size, RULES, None, None, "auto")
    assert_padded_equal(found, reference.anchor_free_detect(**model, settings=RULES), 1e-5)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("boxes", lambda x: x[0], "boxes: expected a list of 2 tensors, got one bare tensor"),
        ("objectness", lambda x: [], "objectness: expected a list of 2 tensors, got 0"),
        ("boxes", lambda x: [x[0], x[1][:, :3]], r"boxes\[1\]: expected shape \[2, 4, H, W\]"),
        ("boxes", lambda x: [x[0][:, :, :0], x[1]], "at least one cell"),
        ("logits", lambda x: x[::-1], r"logits\[0\]: expected shape \[2, 3, 6, 10\]"),
        ("objectness", lambda x: [x[0], x[1][:1]], r"objectness\[1\]: expected shape"),
        ("logits", lambda x: [x[0], x[1].half()], r"logits\[1\]: expected torch.float32"),
        ("input_size", lambda x: (0, 9), "input_size"),
        ("settings", lambda x: replace(x, conf=-1), "conf"),
        ("settings", lambda x: replace(x, plus_one=True), "plus_one"),
        ("settings", lambda x: replace(x, rank_by_objectness=True), "rank_by_objectness"),
    ],
)
def test_wrong_arguments_are_refused(name, change, message):
    arguments = anchor_free_model("yolox") | {"settings": RULES}
    with pytest.raises(FastdetError, match=message):
        ops.anchor_free_detect(**arguments | {name: change(arguments[name])})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"strides": ()}, "strides"),
        ({"strides": (8, 0)}, "strides"),
        ({"strides": (8.5,)}, "expected integers"),
        ({"num_classes": 0}, "num_classes"),
        ({"bins": 65}, "bins"),
        ({"coding": "yolox"}, "expected 1 for the yolox coding"),
        ({"coding": "corners"}, "coding"),
    ],
)
def test_a_wrong_spec_is_refused(fields, message):
    with pytest.raises(FastdetError, match=message):
        AnchorFreeSpec(**{"strides": (8,), "num_classes": 2} | fields)
