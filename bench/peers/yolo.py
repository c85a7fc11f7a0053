"""YOLO heads to detections."""

from functools import lru_cache, partial

import pytest
import torch

from bench.peers.common import in_cuda_graph, suppress, with_nms


class Decoder(torch.nn.Module):
    """Vectorised [yolo] decode, with its grids built once."""

    def __init__(self, heads, spec, size):
        super().__init__()
        if spec.kind not in ("yolo", "new_coords"):
            pytest.skip(f"the PyTorch peers do not read {spec.kind} heads")
        self.fields, self.activated, constants = spec.fields, spec.format.activated, []
        for raw, head in zip(heads, spec.heads, strict=True):
            height, width = raw.shape[2:]
            y, x, anchor = torch.cartesian_prod(
                *map(torch.arange, (height, width, len(head.anchors)))
            ).T
            cells = torch.tensor([width, height])
            origin = (torch.stack([x, y], 1) - (head.scale_x_y - 1) / 2) / cells
            half_size = torch.tensor(head.anchors)[anchor] / torch.tensor(size[::-1]) / 2
            constants.append(
                torch.cat([origin, (head.scale_x_y / cells).expand_as(origin), half_size], 1)
            )
        self.constants = torch.cat(constants).to(heads[0].device)

    def rows(self, head):
        return head.permute(0, 2, 3, 1).reshape(len(head), -1, self.fields)

    def squash(self, raw):
        return raw if self.activated else raw.sigmoid()

    def decode(self, raw, constants):
        raw = raw.float()
        squashed = self.squash(raw)
        centre = constants[:, :2] + squashed[..., :2] * constants[:, 2:4]
        growth = (2 * raw[..., 2:4]) ** 2 if self.activated else raw[..., 2:4].exp()
        half = growth * constants[:, 4:]
        return torch.cat([centre - half, centre + half], -1), squashed[..., 4], squashed[..., 5:]

    def forward(self, heads):
        return self.decode(torch.cat([self.rows(head) for head in heads], 1), self.constants)


def _candidates(objectness, classes, conf):
    scores = classes * objectness[:, None]
    which, class_ids = (scores > conf).nonzero(as_tuple=True)
    return which, class_ids, scores[which, class_ids]


def usual(decoder, heads, rules):
    """Eager dense decode, then everything else one image at a time."""
    results = []
    for boxes, objectness, classes in zip(*decoder(heads), strict=True):
        rows = (objectness > rules.conf).nonzero()[:, 0]
        which, class_ids, scores = _candidates(objectness[rows], classes[rows], rules.conf)
        rows = rows[which]
        results.append(suppress(boxes[rows], scores, class_ids, rows, rules))
    return results


def select_dense(decoder, heads, conf):
    boxes, objectness, classes = decoder(heads)
    images, rows = (objectness > conf).nonzero(as_tuple=True)
    which, class_ids, scores = _candidates(objectness[images, rows], classes[images, rows], conf)
    images, rows = images[which], rows[which]
    return images, boxes[images, rows], scores, class_ids, rows


def _select_sparse(decoder, heads, conf):
    """Decode only the rows that pass on objectness."""
    parts, first_row = [], 0
    for raw in map(decoder.rows, heads):
        images, rows = (decoder.squash(raw[..., 4].float()) > conf).nonzero(as_tuple=True)
        parts.append((images, rows + first_row, raw[images, rows]))
        first_row += raw.shape[1]
    images, rows, raw = map(torch.cat, zip(*parts, strict=True))
    boxes, objectness, classes = decoder.decode(raw, decoder.constants[rows])
    which, class_ids, scores = _candidates(objectness, classes, conf)
    order = images[which].argsort(stable=True)
    which = which[order]
    return images[which], boxes[which], scores[order], class_ids[order], rows[which]


@lru_cache(maxsize=1)
def _compiled_decoder(heads, spec, size):
    decoder = Decoder(heads, spec, size)
    return in_cuda_graph(decoder, (*heads, decoder.constants))


def pipeline(name, heads, spec, size, rules):
    decoder = Decoder(heads, spec, size)
    if name == "usual PyTorch":
        return partial(usual, decoder, heads, rules)
    select = partial(_select_sparse, decoder)
    if "compiled" in name:
        select = partial(select_dense, _compiled_decoder(tuple(heads), spec, size))
    return with_nms(name, select, spec.num_classes, heads, rules)
