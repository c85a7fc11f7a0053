"""Seeded inputs for the ops, and comparison of padded results."""

import torch

from fastdet.ops import AnchorFreeSpec, SsdSpec, YoloHead, YoloSpec

KINDS = ["yolo", "new_coords", "region", "region_linear", "gaussian"]
# Each one's bins, its coding, and whether it has objectness.
ANCHOR_FREE = {
    "yolov8": (16, "distances", False),
    "yolo26": (1, "distances", False),
    "yolox": (1, "yolox", True),
    "odd bins with objectness": (17, "distances", True),
}


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def clustered_boxes(*shape, seed=0, spread=1):
    """Boxes around one object for every eight of them, some at negative coordinates."""
    generator, count = seeded(seed), shape[-1]
    objects = torch.rand(count // 8 + 1, 4, generator=generator) * torch.tensor(
        [600 * spread, 400 * spread, 90, 90]
    )
    boxes = objects[torch.randint(len(objects), shape, generator=generator)]
    boxes = boxes + torch.randn(*shape, 4, generator=generator) * 6
    centre, size = boxes[..., :2] - 50, boxes[..., 2:].abs() + 8
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def tied_scores(*shape, seed=0):
    return torch.randint(64, shape, generator=seeded(seed + 1)) / 64


def disjoint_boxes(count):
    corner = torch.stack([torch.arange(count) % 500, torch.arange(count) // 500], 1) * 10.0
    return torch.cat([corner, corner + 8], 1)


def yolo_model(kind="yolo", grids=((3, 5), (6, 10)), num_classes=3, batch=2, seed=0):
    """Heads, their spec and the input size. The heads differ in every constant."""
    unit = 1 / 16 if "region" in kind else 1
    anchors = [(30, 41), (52, 23), (17, 19), (70, 60)]
    heads = [
        YoloHead(
            [((w + index) * unit, (h - index) * unit) for w, h in anchors[: 3 - index % 2]],
            scale_x_y=1 + index / 10,
            centre_shift=[0.5, 0, -0.5][index % 3] if kind == "gaussian" else 0,
        )
        for index in range(len(grids))
    ]
    spec, generator = YoloSpec(heads, num_classes, kind), seeded(seed)
    raw = [
        torch.randn(batch, len(head.anchors) * spec.fields, *grid, generator=generator)
        for head, grid in zip(heads, grids, strict=True)
    ]
    return [head.sigmoid() for head in raw] if kind == "new_coords" else raw, spec, (96, 160)


def ssd_model(levels=((5, 7, 4), (3, 2, 6), (1, 1, 1)), num_classes=3, batch=2, seed=0):
    """Locations, logits and their spec. A level is (height, width, priors per cell)."""
    generator = seeded(seed)
    locations, logits = (
        [2 * torch.randn(batch, n * values, h, w, generator=generator) for h, w, n in levels]
        for values in (4, 1 + num_classes)
    )
    priors = torch.rand(sum(h * w * n for h, w, n in levels), 4, generator=generator)
    return (
        locations,
        logits,
        SsdSpec(priors * torch.tensor([1, 1, 0.4, 0.4]) + 0.05, 0.12, 0.2, 0.5),
    )


def anchor_free_model(family="yolov8", grids=((6, 10), (3, 5)), num_classes=3, batch=2, seed=0):
    """The arguments of `anchor_free_detect` that describe a network's output, by name."""
    (bins, coding, has_objectness), generator = ANCHOR_FREE[family], seeded(seed)

    def heads(channels, mean, spread):
        noise = (torch.randn(batch, channels, *grid, generator=generator) for grid in grids)
        return [mean + spread * head for head in noise]

    strides = tuple(16 << level for level in range(len(grids)))
    return {
        "boxes": heads(4 * bins, 1, 3 if bins > 1 else 0.6),
        "logits": heads(num_classes, -1.5, 1.5),
        "objectness": heads(1, 0.5, 2) if has_objectness else None,
        "spec": AnchorFreeSpec(strides, num_classes, bins, coding),
        "input_size": (96, 160),
    }


def relayout(head, layout):
    """The same values in other memory."""
    if layout == "channels_last":
        return head.contiguous(memory_format=torch.channels_last)
    if layout == "padded channels":
        padded = torch.nn.functional.pad(head, (0, 0, 0, 0, 0, 3), value=torch.nan)
        return relayout(padded, "channels_last")[:, :-3]
    if layout == "sliced":
        return torch.nn.functional.pad(head, (1, 2, 0, 1, 3, 0), value=torch.nan)[:, 3:, :-1, 1:-2]
    return head


def assert_padded_equal(found, expected, tolerance=0.0):
    """`expected` has (boxes, scores, class ids, rows) per image. Also checks the padding."""
    assert found.counts.tolist() == [len(rows) for *_, rows in expected]
    for image, fields in enumerate(expected):
        for actual, want, padding in zip(
            found[::-1][3:], fields[::-1], (-1, -1, 0, 0), strict=True
        ):
            actual = actual[image].cpu()
            allowed = tolerance if want.is_floating_point() else 0
            torch.testing.assert_close(actual[: len(want)], want, rtol=allowed, atol=allowed)
            assert (actual[len(want) :] == padding).all()
