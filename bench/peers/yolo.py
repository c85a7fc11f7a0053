"""YOLO heads to detections, with anchors or without.

A decoder gives every row's corners, a gate that none of its scores exceeds, and its class values.
"""

from functools import lru_cache, partial

import pytest
import torch

from bench.peers.common import in_cuda_graph, suppress, with_nms
from fastdet.ops import YoloSpec


class Decoder(torch.nn.Module):
    """Vectorised [yolo] decode, with its grids built once."""

    def __init__(self, heads, spec, size):
        super().__init__()
        if spec.kind not in ("yolo", "new_coords"):
            pytest.skip(f"the PyTorch peers do not read {spec.kind} heads")
        self.fields, self.activated, constants = spec.fields, spec.format.activated, []
        for raw, head in zip(heads, spec.heads, strict=True):
            places = map(torch.arange, (*raw.shape[2:], len(head.anchors)))
            (y, x, anchor), cells = torch.cartesian_prod(*places).T, torch.tensor(raw.shape[:1:-1])
            origin = (torch.stack([x, y], 1) - (head.scale_x_y - 1) / 2) / cells
            step = (head.scale_x_y / cells).expand_as(origin)
            half_size = torch.tensor(head.anchors)[anchor] / torch.tensor(size[::-1]) / 2
            constants.append(torch.cat([origin, step, half_size], 1))
        self.constants = torch.cat(constants).to(heads[0].device)

    def levels(self, heads):
        """For each level, its tensors as [B, rows, values]."""
        return [[x.permute(0, 2, 3, 1).reshape(len(x), -1, self.fields)] for x in heads]

    def gate(self, raw):
        return raw[..., 4].float() if self.activated else raw[..., 4].float().sigmoid()

    def decode(self, constants, raw):
        raw = raw.float()
        squashed = raw if self.activated else raw.sigmoid()
        centre = constants[:, :2] + squashed[..., :2] * constants[:, 2:4]
        growth = (2 * raw[..., 2:4]) ** 2 if self.activated else raw[..., 2:4].exp()
        half = growth * constants[:, 4:]
        return torch.cat([centre - half, centre + half], -1), squashed[..., 4], squashed[..., 5:]

    def scores(self, gate, classes):
        return classes * gate[:, None]

    def forward(self, heads):
        joined = (torch.cat(parts, 1) for parts in zip(*self.levels(heads), strict=True))
        return self.decode(self.constants, *joined)


class AnchorFreeDecoder(Decoder):
    """Likewise for distances from each cell. The heads are the levels' boxes, then their logits."""

    def __init__(self, heads, spec, size):
        torch.nn.Module.__init__(self)
        self.bins, constants = spec.bins, []
        for head, stride in zip(heads, spec.strides, strict=False):
            cells = torch.cartesian_prod(*map(torch.arange, head.shape[2:])).flip(1)
            step = stride / torch.tensor(size[::-1]).expand_as(cells)
            constants.append(torch.cat([(cells + 0.5) * step, step], 1))
        self.constants = torch.cat(constants).to(heads[0].device)

    def levels(self, heads):
        cells = [head.flatten(2).mT for head in heads]
        return list(zip(cells[: len(cells) // 2], cells[len(cells) // 2 :], strict=True))

    def gate(self, boxes, logits):
        return logits.amax(2).float().sigmoid()

    def decode(self, constants, boxes, logits):
        boxes, scores = boxes.float(), logits.float().sigmoid()
        centre, step = constants.split(2, 1)
        if self.bins > 1:  # PyTorch's softmax is slow along a short last axis.
            weights = boxes.mT.unflatten(-2, (4, self.bins)).softmax(-2)
            boxes = (torch.arange(self.bins, device=boxes.device).float() @ weights).mT
        corners = torch.cat([centre - boxes[..., :2] * step, centre + boxes[..., 2:] * step], -1)
        return corners, scores.amax(-1), scores

    def scores(self, gate, classes):
        return classes


def _candidates(decoder, gate, classes, conf):
    scores = decoder.scores(gate, classes)
    which, class_ids = (scores > conf).nonzero(as_tuple=True)
    return which, class_ids, scores[which, class_ids]


def usual(decoder, decoded, rules):
    """After a dense decode, everything else one image at a time."""
    results = []
    for boxes, gate, classes in zip(*decoded, strict=True):
        rows = (gate > rules.conf).nonzero()[:, 0]
        which, class_ids, scores = _candidates(decoder, gate[rows], classes[rows], rules.conf)
        rows = rows[which]
        results.append(suppress(boxes[rows], scores, class_ids, rows, rules))
    return results


def select_dense(decoder, decoded, conf):
    boxes, gate, classes = decoded
    images, rows = (gate > conf).nonzero(as_tuple=True)
    which, class_ids, scores = _candidates(decoder, gate[images, rows], classes[images, rows], conf)
    images, rows = images[which], rows[which]
    return images, boxes[images, rows], scores, class_ids, rows


def _select_sparse(decoder, heads, conf):
    """Decode only the rows whose gate passes."""
    parts, first_row = [], 0
    for level in decoder.levels(heads):
        images, rows = (decoder.gate(*level) > conf).nonzero(as_tuple=True)
        parts.append((images, rows + first_row, *(x[images, rows] for x in level)))
        first_row += level[0].shape[1]
    images, rows, *raw = map(torch.cat, zip(*parts, strict=True))
    boxes, gate, classes = decoder.decode(decoder.constants[rows], *raw)
    which, class_ids, scores = _candidates(decoder, gate, classes, conf)
    order = images[which].argsort(stable=True)
    which = which[order]
    return images[which], boxes[which], scores[order], class_ids[order], rows[which]


@lru_cache(maxsize=1)
def _decoders(heads, spec, size, compiled):
    decoder = (Decoder if isinstance(spec, YoloSpec) else AnchorFreeDecoder)(heads, spec, size)
    return decoder, compiled and in_cuda_graph(decoder, (*heads, decoder.constants))


def pipeline(name, heads, spec, size, rules):
    decoder, compiled = _decoders(tuple(heads), spec, size, "compiled" in name)
    if name == "usual PyTorch":
        return lambda: usual(decoder, decoder(heads), rules)
    select = partial(_select_sparse, decoder)
    if compiled:
        select = lambda heads, conf: select_dense(decoder, compiled(heads), conf)  # noqa: E731
    return with_nms(name, select, spec.num_classes, heads, rules)
