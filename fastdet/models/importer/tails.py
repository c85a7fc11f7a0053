"""Telling which decoder a network's tail is, from the table that it makes of made-up heads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, permutations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdet import ops
from fastdet.graph.nodes import Add
from fastdet.models.anchor_free import AnchorFreeDecoder
from fastdet.models.darknet.decoder import DarknetDecoder
from fastdet.models.decoder import HeadDecoder, rows_of
from fastdet.models.importer.probing import NotLowered, Probed, Prober
from fastdet.options import Backend, Layout
from fastdet_kernels.anchor_free_spec import MOST_BINS

_BEST_CLASS = {"multi_label": False}
_PIXELS = 50  # The scale of a box's values, for their tolerance.


class Tail(NamedTuple):
    """What stands in for a network's last operators."""

    layout: Layout
    decoder: HeadDecoder
    heads: list[int]
    """The steps whose outputs the decoder takes."""
    gates: dict[int, int]
    """As in a `Graph`."""


@dataclass(frozen=True)
class EndToEndDecoder(AnchorFreeDecoder):
    """For networks that keep their best scores, and need no NMS."""

    most_detections: int = 300

    def detect(
        self,
        heads: Sequence[Tensor],
        size: tuple[int, int],
        settings: ops.NmsSettings,
        content: Tensor | None,
        class_mask: Tensor | None,
        backend: Backend,
    ) -> ops.PaddedDetections:
        # This layout may have more names than classes.
        mask = None if class_mask is None else class_mask[: self.spec.num_classes]
        return super().detect(heads, size, settings, content, mask, backend)


def recognise_tail(prober: Prober, table: Probed, size: tuple[int, int]) -> Tail:
    shapes = prober.builder.shapes
    leaves = sorted({leaf for step in table.steps for leaf in prober.leaves(step)})
    leaves.sort(key=lambda x: -shapes[x].height)
    levels = [[*level] for _, level in groupby(leaves, lambda x: shapes[x][1:])]
    strides = tuple(size[0] // shapes[level[0]].height for level in levels)
    are_grids = all(
        (stride * shapes[x].height, stride * shapes[x].width) == size
        for stride, (x, *_) in zip(strides, levels, strict=True)
    )
    if are_grids and len({len(level) for level in levels}) == 1 and len(levels[0]) <= 3:
        values = torch.from_numpy(table.values)
        candidates = _with_anchors if len(levels[0]) == 1 else _anchor_free
        for tail in candidates(prober, values, levels, strides, size):
            return tail
    raise NotLowered("its last operators are no decode that fastdet knows")


def _made_up(prober: Prober, steps: Sequence[int]) -> list[Tensor]:
    return [torch.from_numpy(prober.made_up(x)) for x in steps]


def _same_rows(prober: Prober, found: Tensor, expected: Tensor) -> bool:
    """Whether two tables [B, rows, columns] agree, whose first four columns are a box."""
    boxes_agree = prober.agree(found[..., :4], expected[..., :4], _PIXELS)
    return boxes_agree and prober.agree(found[..., 4:], expected[..., 4:], 0.01)


def _with_anchors(
    prober: Prober,
    table: Tensor,
    levels: list[list[int]],
    strides: tuple[int, ...],
    size: tuple[int, int],
) -> Iterator[Tail]:
    """YOLOv5's and YOLOv7's decode is Darknet's `new_coords`. The probe shows the anchors."""
    steps, fields = [x for [x] in levels], table.shape[2]
    heads = [x.sigmoid() for x in _made_up(prober, steps)]
    lengths = [x[0].numel() // fields for x in heads]
    if fields < 6 or any(x.shape[1] % fields for x in heads) or sum(lengths) != table.shape[1]:
        return
    specs, rows = [], []
    for head, own in zip(heads, table.split(lengths, 1), strict=True):
        # The table goes by anchor and then by cell, and our rows the other way round.
        by_cell = own.unflatten(1, (head.shape[1] // fields, -1)).transpose(1, 2)
        growth = rows_of([head], fields)[0, :, 2:4].view(*by_cell.shape[1:3], 2)
        anchors = (by_cell[0, ..., 2:4] / (2 * growth) ** 2).median(0).values
        if not (anchors.isfinite() & (anchors > 0)).all():
            return
        specs.append(ops.YoloHead(tuple(map(tuple, anchors.tolist())), scale_x_y=2))
        rows.append(by_cell.flatten(1, 2))
    decoder = DarknetDecoder(ops.YoloSpec(tuple(specs), fields - 5, "new_coords"), _BEST_CLASS)
    if _same_rows(prober, torch.cat(rows, 1), decoder.plain_decode(heads, size)(heads)):
        yield Tail("yolov5", decoder, [prober.builder.add(Add("logistic"), x) for x in steps], {})


def _anchor_free(
    prober: Prober,
    table: Tensor,
    levels: list[list[int]],
    strides: tuple[int, ...],
    size: tuple[int, int],
) -> Iterator[Tail]:
    """Tries each head of a level as its boxes, its logits and any objectness.

    A third head that is wider holds masks or keypoints. Their columns come last, and are not read.
    """
    for boxes, logits, *objectness in permutations(zip(*levels, strict=True)):
        extra = prober.builder.shapes[objectness[0][0]].channels if objectness else 0
        objectness, extra = (objectness, 0) if extra == 1 else ([], extra)
        steps = [x for kind in (boxes, logits, *objectness) for x in kind]
        widths = [
            {prober.builder.shapes[x].channels for x in kind}
            for kind in (boxes, logits, *objectness)
        ]
        (bins, rest), classes = divmod(min(widths[0]), 4), min(widths[1])
        if rest or bins > MOST_BINS or max(map(len, widths)) > 1:
            continue
        if objectness and (bins, widths[2]) != (1, {1}):
            continue
        spec = ops.AnchorFreeSpec(strides, classes, bins, "yolox" if objectness else "distances")
        decoder, heads = (
            AnchorFreeDecoder(spec, _BEST_CLASS, bool(objectness)),
            _made_up(prober, steps),
        )
        rows = decoder.decode(heads, size, "torch")
        if objectness:
            raw = torch.cat([rows_of(heads[: len(levels)], 4), rows[..., 4:]], 2)
            if _same_rows(prober, table, raw) or _same_rows(prober, table, rows):
                yield Tail("yolox", decoder, steps, dict(zip(logits, objectness[0], strict=True)))
            continue
        gates = dict(zip(boxes, logits, strict=True))
        plain = torch.cat([rows[..., :4], rows[..., 5:]], 2)
        if any(_same_rows(prober, x[..., : -extra or None], plain) for x in (table.mT, table)):
            yield Tail("yolov8", decoder, steps, gates)
        for multi_label in (True, False) if table.shape[2] == 6 + extra else ():
            if _holds_the_best(prober, table[..., :6], rows, multi_label):
                # No overlap is above 2, so nothing is suppressed, whatever the caller's `iou`.
                rules = {"iou": 2.0, "multi_label": multi_label}
                yield Tail(
                    "end2end", EndToEndDecoder(spec, rules, False, table.shape[1]), steps, gates
                )


def _holds_the_best(prober: Prober, table: Tensor, rows: Tensor, multi_label: bool) -> bool:
    """Whether `table` is the best of `rows`, as x1, y1, x2, y2, score, class. Ties may swap."""
    count = table.shape[1]
    for found, own in zip(table.numpy(), rows, strict=True):
        scores = own[:, 5:]
        if not multi_label:
            scores = scores * (scores == scores.amax(1, keepdim=True))
        best, places = scores.flatten().topk(min(count + 16, scores.numel()))
        centres, sizes = own[places // scores.shape[1], :4].split(2, 1)
        corners = [centres - sizes / 2, centres + sizes / 2]
        expected = torch.column_stack([*corners, best, places % scores.shape[1]]).numpy()
        bounds = prober.tolerance * np.array([10 * _PIXELS] * 4 + [0.01, 0.01])
        is_close = (abs(found[:, None] - expected) <= bounds).all(2)
        if not (is_close.any(1).all() and is_close.any(0)[: max(0, count - 16)].all()):
            return False
    return True
