from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet import FastdetError, ops
from fastdet.ops import NmsSettings, SsdSpec
from tests import reference
from tests.ops.inputs import assert_padded_equal, relayout, ssd_model


@pytest.fixture
def place(device):
    def place(locations, logits, spec, layout="nchw"):
        heads = ([relayout(head.to(device), layout) for head in x] for x in (locations, logits))
        return *heads, replace(spec, priors=spec.priors.to(device))

    return place


@pytest.fixture
def check(backend, device, place):
    def check(model, layout="nchw", class_mask=None, **rules):
        placed, rules = place(*model, layout), NmsSettings(**{"max_det": 200, "conf": 0.3, **rules})
        decoded = [x.cpu() for x in ops.ssd_decode(*placed, backend=backend)]
        torch.testing.assert_close(decoded, reference.ssd_decode(*model), rtol=1e-5, atol=1e-6)
        mask = None if class_mask is None else class_mask.to(device)
        found = ops.ssd_detect(*placed, rules, class_mask=mask, backend=backend)
        assert_padded_equal(found, reference.ssd_detect(*model, rules, class_mask), 1e-5)
        assert not (found.non_finite | found.overflowed).any()
        return int(found.counts.sum())

    return check


@pytest.mark.parametrize("layout", ["nchw", "channels_last", "sliced"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_dtypes_and_layouts(check, dtype, layout):
    locations, logits, spec = ssd_model()
    assert check(([x.to(dtype) for x in locations], [x.to(dtype) for x in logits], spec), layout)


@pytest.mark.parametrize(
    ("levels", "num_classes", "batch", "conf"),
    [
        ([(1, 1, 1)], 1, 1, 0),
        ([(8, 8, 1), (13, 5, 1), (1, 3, 6)], 32, 3, 0.5),
        ([(2, 3, 4)], 200, 1, 0.05),
        ([(1, 257, 1)], 1, 2, 0.9),
    ],
)
def test_awkward_sizes(check, levels, num_classes, batch, conf):
    assert check(ssd_model(levels, num_classes, batch), conf=conf)


@pytest.mark.parametrize(
    "rules",
    [
        {"multi_label": False, "conf": 0.05},
        {"clip": (1, 1), "top_k_per_class": 20},
        {"agnostic": True},
        {"class_mask": torch.tensor([False, True, True])},
    ],
    ids=["best class", "torchvision", "agnostic", "mask"],
)
def test_settings_reach_the_kernels(check, rules):
    assert check(ssd_model(), **rules)


@pytest.mark.parametrize("num_classes", [2, 15, 20])
def test_extreme_values_change_only_their_own_rows(backend, place, num_classes):
    locations, logits, spec = ssd_model([(1, 300, 1)], num_classes, batch=1)
    for cell, value in (3, 60), (70, 500), (140, -500), (200, -torch.inf), (299, torch.nan):
        logits[0][0, 1, 0, cell] = value
    locations[0][0, 2, 0, 5] = -1000
    expected = reference.ssd_decode(locations, logits, spec)
    decoded = ops.ssd_decode(*place(locations, logits, spec, "channels_last"), backend=backend)
    torch.testing.assert_close([x.cpu()[:, :299] for x in decoded], [x[:, :299] for x in expected])
    assert decoded[1][0, 299].isnan().any()


def test_more_candidates_than_the_buffer_holds(check, small_buffers):
    model = ssd_model([(9, 11, 4), (5, 5, 6)], batch=1)
    assert check(model, conf=0.001, top_k_per_class=70) > 100


@settings(max_examples=15)
@given(
    seed=st.integers(0, 999),
    conf=st.sampled_from([0, 0.01, 0.5, 0.99]),
    offset=st.sampled_from([0, -300, 5000]),
)
def test_the_shortcut_past_the_softmax_loses_no_candidate(check, seed, conf, offset):
    locations, logits, spec = ssd_model([(3, 4, 2)], num_classes=2, batch=1, seed=seed)
    check((locations, [logits[0] + offset], spec), conf=conf, iou=1)


def test_a_full_size_model(check, at_full_speed):
    levels = [(38, 38, 4), (19, 19, 6), (10, 10, 6), (5, 5, 6), (3, 3, 4), (1, 1, 4)]
    assert check(ssd_model(levels, num_classes=20), conf=0.01, max_det=20) == 40


def test_flat_heads_of_a_trained_face_detector(shared, backend, device):
    with np.load(shared / "oracle/ssd/ultraface.npz") as data:
        recorded = {name: torch.from_numpy(array).to(device) for name, array in data.items()}
    spec, rules = SsdSpec(recorded["priors"]), NmsSettings(max_det=100, conf=0.7, iou=0.3)
    heads = recorded["locations"][None], recorded["scores"].log()[None]
    boxes, scores = ops.ssd_decode(*heads, spec, backend=backend)
    torch.testing.assert_close((boxes[0], scores[0]), (recorded["boxes"], recorded["scores"]))
    rows = reference.detect(recorded["boxes"].cpu(), recorded["scores"][:, 1:].cpu(), rules)[3]
    found = ops.ssd_detect(*heads, spec, rules, backend=backend)
    assert len(rows) > 10
    assert sorted(found.rows[0, : found.counts[0]].tolist()) == sorted(rows.tolist())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_value_drops_its_row_and_flags_its_image(backend, place, bad):
    spec, values = ssd_model([(1, 2, 1)])[2], torch.zeros(8, 7, 1, 2)
    for channel in range(7):
        values[channel, channel, 0, 0] = bad
    placed = place([values[:, :4]], [values[:, 4:]], spec)
    found = ops.ssd_detect(*placed, NmsSettings(max_det=4, iou=1), backend=backend)
    assert found.non_finite.tolist() == [True] * 7 + [False]
    assert found.rows.tolist() == [[1, 1, -1, -1]] * 7 + [[0, 0, 1, 1]]


@pytest.mark.parametrize("num_classes", [15, 16, 17, 20, 32, 33])
@pytest.mark.parametrize("value", [20, torch.nan, torch.inf, -torch.inf])
def test_every_column_of_a_long_row_is_read(backend, place, num_classes, value):
    count = 1 + num_classes
    locations, _, spec = ssd_model([(1, 2, 1)], num_classes, batch=count)
    logits = torch.zeros(count, count, 1, 2)
    logits[:, 0] = 10
    logits[range(count), range(count), 0, 0] = value
    placed = place(locations, [logits], spec, "channels_last")
    found = ops.ssd_detect(*placed, NmsSettings(max_det=1), backend=backend)
    assert found.non_finite.tolist() == [value != 20] * count
    assert found.class_ids[:, 0].tolist() == (
        [*range(-1, num_classes)] if value == 20 else [-1] * count
    )


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_spoils_all_of_its_rows_scores(backend, place, bad):
    locations, logits, spec = ssd_model([(1, 2, 1)], batch=1)
    logits[0][0, 2, 0, 0] = bad
    scores = ops.ssd_decode(*place(locations, logits, spec), backend=backend)[1]
    assert scores[0].isnan().tolist() == [[True] * 4, [False] * 4]


def test_an_empty_batch(backend, place):
    placed = place(*ssd_model(batch=0))
    assert [x.shape for x in ops.ssd_decode(*placed, backend=backend)] == [(0, 177, 4)] * 2
    assert ops.ssd_detect(*placed, NmsSettings(max_det=5), backend=backend).rows.shape == (0, 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b, spec: (a[0].numpy(), b, spec), "locations: expected a tensor"),
        (lambda a, b, spec: (a, b[:2], spec), "got 3 and 2"),
        (lambda a, b, spec: (a, b[::-1], spec), r"logits\[0\]: expected shape"),
        (lambda a, b, spec: ([x[:, 1:] for x in a], b, spec), "4 channels a prior"),
        (lambda a, b, spec: (a[:2], b[:2], spec), r"priors: expected shape \[176, 4\]"),
        (lambda a, b, spec: ([a[0].half(), *a[1:]], b, spec), "dtypes of level 0"),
        (lambda a, b, spec: (a, b, replace(spec, size_variance=0)), "size_variance"),
    ],
)
def test_heads_that_do_not_fit_are_refused(change, message):
    with pytest.raises(FastdetError, match=message):
        ops.ssd_decode(*change(*ssd_model()))
