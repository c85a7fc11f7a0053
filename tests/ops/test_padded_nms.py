import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet import FastdetError, ops
from fastdet.ops import NmsSettings
from tests import reference
from tests.ops.inputs import (
    assert_padded_equal,
    clustered_boxes,
    disjoint_boxes,
    seeded,
    tied_scores,
)

RULES = {
    "multi-label": {},
    "best class": {"multi_label": False},
    "agnostic": {"agnostic": True},
    "diou": {"diou_exponent": 0.6, "iou": 0.3},
    "clip": {"clip": (200, 300.5)},
    "top k": {"top_k_per_class": 70},
    "top k, agnostic": {"top_k_per_class": 5, "agnostic": True},
    "plus one": {"plus_one": True, "suppress_equal": True},
    "everything overlaps": {"iou": 0, "suppress_equal": True},
    "by objectness": {"rank_by_objectness": True},
    "max_det": {"max_det": 7},
    "past the panels": {"max_det": 60, "iou": 0.05, "top_k_per_class": 90},
}


@pytest.fixture
def run(backend, device):
    def run(boxes, scores, rules, **tensors):
        tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        return ops.padded_nms(
            boxes.to(device), scores.to(device), rules, backend=backend, **tensors
        )

    return run


@pytest.fixture
def check(run):
    def check(boxes, scores, rules, **tensors):
        found = run(boxes, scores, rules, **tensors)
        scores = scores if scores.ndim == 3 else scores[..., None]
        expected = [
            reference.detect(
                boxes[image],
                scores[image],
                rules,
                **{name: x if name == "class_mask" else x[image] for name, x in tensors.items()},
            )
            for image in range(len(boxes))
        ]
        assert_padded_equal(found, expected)
        return found

    return check


@pytest.mark.parametrize("name", RULES)
def test_each_setting_equals_the_reference(check, small_panels, name):
    rules = NmsSettings(**{"max_det": 400, "conf": 0.125, **RULES[name]})
    boxes, scores = clustered_boxes(2, 140).round(), tied_scores(2, 140, 3)
    found = check(boxes, scores, rules, objectness=tied_scores(2, 140, seed=5).sqrt())
    assert found.counts.min() > 0
    assert not (found.non_finite | found.overflowed).any()


@pytest.mark.parametrize("name", ["multi-label", "top k", "top k, agnostic", "max_det"])
def test_more_candidates_than_the_buffer_holds(check, small_buffers, name):
    rules = NmsSettings(**{"max_det": 900, "conf": 0.05, **RULES[name]})
    scores = tied_scores(2, 420, 3)
    scores[0, 30:] = 0  # This image fits, and takes the usual way.
    found = check(clustered_boxes(2, 420), scores, rules)
    assert not found.overflowed.any()


@settings(max_examples=25)
@given(
    seed=st.integers(0, 999),
    arrangement=st.sampled_from(["random", "rising", "falling", "equal", "negative"]),
    rules=st.builds(
        NmsSettings,
        max_det=st.integers(1, 700),
        conf=st.just(-math.inf),
        iou=st.sampled_from([0, 0.3, 0.7]),
        agnostic=st.booleans(),
        top_k_per_class=st.none() | st.integers(1, 400),
    ),
)
def test_rounds_are_exact_in_any_order_of_scores(
    check, at_full_speed, small_buffers, seed, arrangement, rules
):
    random = torch.rand(1800, generator=seeded(seed))
    rising = random.sort().values
    scores = {"random": random, "rising": rising, "falling": rising.flip(0), "equal": random * 0}
    scores = scores.get(arrangement, random - 0.9).view(1, 600, 3)
    check(clustered_boxes(1, 600, seed=seed), scores, rules)


@pytest.mark.parametrize("name", RULES)
def test_each_setting_on_a_crowd(check, at_full_speed, name):
    rules = NmsSettings(**{"max_det": 3000, "conf": 0.125, **RULES[name]})
    objectness = tied_scores(1, 3000, seed=5).sqrt()
    check(clustered_boxes(1, 3000), tied_scores(1, 3000, 3), rules, objectness=objectness)


@pytest.mark.parametrize("multi_label", [True, False])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 257, 1), (1, 17, 80), (2, 5, 131)], ids=str)
def test_awkward_sizes_and_a_class_mask(check, shape, multi_label):
    rules = NmsSettings(max_det=50, conf=0.8, multi_label=multi_label)
    mask = torch.arange(shape[2]) % 3 != 1
    check(clustered_boxes(*shape[:2]), tied_scores(*shape) + 0.125, rules, class_mask=mask)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtypes_in_a_transposed_layout(check, dtype):
    boxes, scores = clustered_boxes(2, 40).to(dtype), tied_scores(2, 40, 3).to(dtype)
    check(boxes.mT.contiguous().mT, scores.mT.contiguous().mT, NmsSettings(max_det=99))


@pytest.mark.parametrize("masked", [False, True])
def test_given_class_ids(check, small_panels, masked):
    class_ids = torch.randint(-1, 5, (2, 300), generator=seeded(0))
    mask = {"class_mask": torch.tensor([True, False, True])} if masked else {}
    rules = NmsSettings(max_det=64, conf=-math.inf, iou=0.01, top_k_per_class=45)
    check(clustered_boxes(2, 300), tied_scores(2, 300), rules, class_ids=class_ids, **mask)


@settings(max_examples=20)
@given(
    seed=st.integers(0, 999),
    count=st.integers(1, 70),
    rules=st.builds(
        NmsSettings,
        max_det=st.integers(1, 80),
        conf=st.sampled_from([-1, 0, 0.5]),
        iou=st.sampled_from([0, 0.25, 0.5]),
        agnostic=st.booleans(),
        top_k_per_class=st.none() | st.integers(1, 20),
        plus_one=st.booleans(),
        suppress_equal=st.booleans(),
    ),
)
def test_settings_combine(check, seed, count, rules):
    boxes = (clustered_boxes(1, count, seed=seed) / 16).round()
    check(boxes, tied_scores(1, count, 2, seed=seed), rules)


def test_equal_overlap_suppresses_only_on_request(run):
    boxes, scores = torch.tensor([[[0.0, 0, 20, 1], [0, 0, 9, 1]]]), torch.tensor([[0.9, 0.8]])
    rules = NmsSettings(max_det=2, iou=0.45)
    assert run(boxes, scores, rules).counts.tolist() == [2]
    assert run(boxes, scores, replace(rules, suppress_equal=True)).counts.tolist() == [1]


def test_ties_across_the_cuts_go_to_the_lowest_index(run):
    boxes, scores = disjoint_boxes(100)[None], torch.ones(1, 100)
    assert run(boxes, scores, NmsSettings(max_det=3)).rows.tolist() == [[0, 1, 2]]
    found = run(boxes, scores, NmsSettings(max_det=3, top_k_per_class=2))
    assert found.rows.tolist() == [[0, 1, -1]]


def test_a_blank_image_between_two_others(check):
    scores = tied_scores(3, 20, 2)
    scores[1] = 0
    found = check(clustered_boxes(3, 20), scores, NmsSettings(max_det=40))
    assert (found.counts > 0).tolist() == [True, False, True]


@pytest.mark.parametrize("shape", [(0, 5, 2), (2, 0, 2), (2, 5, 0)], ids=str)
def test_empty_input_gives_the_usual_types(run, shape):
    rules = NmsSettings(max_det=3)
    found = run(torch.ones(*shape[:2], 4), torch.ones(shape), rules)
    blank = run(torch.ones(2, 1, 4), torch.zeros(2, 1, 2), rules)
    torch.testing.assert_close(tuple(found), tuple(field[: shape[0]] for field in blank))


def test_non_finite_rows_are_dropped_and_flagged(check):
    boxes, scores, objectness = clustered_boxes(4, 9), tied_scores(4, 9, 2), torch.ones(4, 9)
    boxes[0, 3, 2], scores[1, 4, 1], objectness[2, 5] = torch.inf, torch.nan, torch.nan
    found = check(boxes, scores, NmsSettings(max_det=20, clip=(99, 99)), objectness=objectness)
    assert found.non_finite.tolist() == [True, True, True, False]


@pytest.mark.parametrize("conf", [0.5, -0.25])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_scores_of_any_sign_that_are_stored_by_class(check, dtype, conf):
    scores = (tied_scores(5, 11, 40) * 2 - 1.4).to(dtype).mT
    for image, value in enumerate([torch.inf, -torch.inf, torch.nan, -torch.nan]):
        scores[image, 7] = -1
        scores[image, 7, 10] = value
    found = check(clustered_boxes(5, 40), scores, NmsSettings(max_det=99, conf=conf))
    assert found.non_finite.tolist() == [True] * 4 + [False]


def test_a_full_candidate_buffer_is_flagged_and_spares_its_neighbours(run):
    scores = torch.ones(3, 11)
    scores[0, 0] = scores[2, 5:] = 0
    rules = NmsSettings(max_det=11, max_candidates=10)
    found = run(disjoint_boxes(11).expand(3, -1, -1), scores, rules)
    assert found.overflowed.tolist() == [False, True, False]
    assert found.counts.tolist() == [10, 0, 5]


def test_a_separate_box_survives_below_5000_duplicates(run):
    boxes = torch.tensor([[0.0, 0, 10, 10]] * 5000 + [[50, 50, 60, 60]])
    found = run(boxes[None], torch.linspace(1, 0.5, 5001)[None], NmsSettings(max_det=3))
    assert found.rows.tolist() == [[0, 5000, -1]]


def test_8000_objects_are_all_returned(run, at_full_speed):
    found = run(disjoint_boxes(8000)[None], torch.ones(1, 8000), NmsSettings(max_det=10_000))
    assert found.rows.tolist() == [[*range(8000), *[-1] * 2000]]


def test_every_image_of_a_dense_batch_is_finished(run, at_full_speed):
    boxes, scores = clustered_boxes(1, 1500), torch.rand(1, 1500, 20, generator=seeded(0))
    rules = NmsSettings(max_det=300, conf=0.001)
    found = run(boxes.expand(16, -1, -1), scores.expand(16, -1, -1), rules)
    assert_padded_equal(found, [reference.detect(boxes[0], scores[0], rules)] * 16)


@pytest.mark.parametrize(
    "fields",
    [
        {"max_det": 0},
        {"max_det": None},
        {"conf": math.nan},
        {"iou": -0.1},
        {"diou_exponent": 0},
        {"clip": (0, 5)},
        {"top_k_per_class": 1.5},
    ],
    ids=str,
)
def test_bad_settings_are_named(fields):
    with pytest.raises(FastdetError, match=f"{next(iter(fields))}: expected"):
        NmsSettings(**{"max_det": 1, **fields})


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("objectness", torch.ones(2, 4)),
        ("class_mask", torch.ones(2, dtype=torch.bool)),
        ("class_mask", torch.ones(3)),
    ],
)
def test_mismatched_tensors_are_named(name, tensor):
    with pytest.raises(FastdetError, match=f"{name}: expected"):
        ops.padded_nms(
            torch.ones(2, 5, 4), torch.ones(2, 5, 3), NmsSettings(max_det=1), **{name: tensor}
        )


def test_too_many_scores_are_refused_before_any_allocation():
    boxes, scores = torch.ones(1).expand(1, 2**20, 4), torch.ones(1).expand(1, 2**20, 2**11)
    with pytest.raises(FastdetError, match="at most 1,073,741,824 scores"):
        ops.padded_nms(boxes, scores, NmsSettings(max_det=1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("letterbox", [False, True])
def test_yolox_grids_are_decoded_into_fractions_of_the_image(backend, device, dtype, letterbox):
    (height, width), strides = (40, 64), (8, 16, 32)
    cells = torch.tensor(
        [
            (x, y, s)
            for s in strides
            for y in range(math.ceil(height / s))
            for x in range(width // s)
        ]
    )
    table = torch.rand(2, len(cells), 8, generator=seeded(0)).to(dtype)
    content = torch.tensor([[0, 0, 1, 1], [0.25, 0.125, 0.5, 0.75] if letterbox else [0, 0, 1, 1]])
    rules, on_device = NmsSettings(max_det=60, centred=True, multi_label=False), table.to(device)
    found = ops.padded_nms(
        on_device[..., :4], on_device[..., 5:], rules, objectness=on_device[..., 4],
        input_size=(height, width), strides=strides, backend=backend,
        content=content.to(device) if letterbox else None,
    )  # fmt: skip
    expected = []
    for rows, area in zip(table.float(), content * torch.tensor([width, height] * 2), strict=True):
        centres = ((rows[:, :2] + cells[:, :2]) * cells[:, 2:] - area[:2]) / area[2:]
        halves = rows[:, 2:4].exp() * cells[:, 2:] / area[2:] / 2
        boxes = torch.cat([centres - halves, centres + halves], 1)
        expected.append(reference.detect(boxes, rows[:, 5:], rules, objectness=rows[:, 4]))
    assert 10 < len(expected[0][0]) < (table[0, :, 4] > 0.25).sum()
    assert_padded_equal(found, expected, 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strides": [8]}, "input_size: expected"),
        ({"strides": [8], "input_size": (8, 24)}, "expected 3 rows, one for each cell, got 2"),
        ({"strides": [0], "input_size": (8, 16)}, "strides: expected positive"),
        ({"content": torch.ones(3, 4), "input_size": (8, 16)}, "content: expected shape"),
    ],
)
def test_a_grid_that_does_not_fit(options, message):
    rules = NmsSettings(max_det=1, centred=True)
    with pytest.raises(FastdetError, match=message):
        ops.padded_nms(torch.ones(1, 2, 4), torch.ones(1, 2), rules, **options)
