"""YOLOv8's heads to detections."""

from functools import partial

import torch

from bench.peers.common import in_cuda_graph, suppress, with_nms


class Decoder(torch.nn.Module):
    """Vectorised decode of binned distances, with its grids built once."""

    def __init__(self, boxes, spec, size):
        super().__init__()
        self.levels, constants = len(boxes), []
        for head, stride in zip(boxes, spec.strides, strict=True):
            cells = torch.cartesian_prod(*map(torch.arange, head.shape[2:])).flip(1)
            step = stride / torch.tensor(size[::-1]).expand_as(cells)
            constants.append(torch.cat([(cells + 0.5) * step, step], 1))
        self.constants = torch.cat(constants).to(boxes[0].device)
        self.bins = torch.arange(spec.bins, dtype=torch.float32, device=boxes[0].device)

    def corners(self, raw, constants):
        """[..., 4 * bins, N] to [..., N, 4]."""
        raw, (centre, step) = raw.float(), constants.split(2, 1)
        if len(self.bins) > 1:
            raw = self.bins @ raw.unflatten(-2, (4, len(self.bins))).softmax(-2)
        return torch.cat([centre - raw.mT[..., :2] * step, centre + raw.mT[..., 2:] * step], -1)

    def forward(self, heads):
        boxes, logits = (
            torch.cat([head.flatten(2) for head in kind], 2)
            for kind in (heads[: self.levels], heads[self.levels :])
        )
        return self.corners(boxes, self.constants), logits.float().sigmoid().mT


def usual(decoder, heads, rules):
    """Eager dense decode, then everything else one image at a time."""
    results = []
    for boxes, scores in zip(*decoder(heads), strict=True):
        rows = (scores.amax(1) > rules.conf).nonzero()[:, 0]
        which, class_ids = (scores[rows] > rules.conf).nonzero(as_tuple=True)
        rows = rows[which]
        results.append(suppress(boxes[rows], scores[rows, class_ids], class_ids, rows, rules))
    return results


def _select_dense(decoder, heads, conf):
    boxes, scores = decoder(heads)
    images, rows, class_ids = (scores > conf).nonzero(as_tuple=True)
    return images, boxes[images, rows], scores[images, rows, class_ids], class_ids, rows


def _select_sparse(decoder, heads, conf):
    """Decode only the cells whose best score passes."""
    parts, first_row, cells = [], 0, [head.flatten(2).mT for head in heads]
    for boxes, logits in zip(cells[: decoder.levels], cells[decoder.levels :], strict=True):
        images, rows = (logits.amax(2).float().sigmoid() > conf).nonzero(as_tuple=True)
        parts.append((images, rows + first_row, boxes[images, rows], logits[images, rows]))
        first_row += boxes.shape[1]
    images, rows, raw, logits = map(torch.cat, zip(*parts, strict=True))
    boxes, scores = decoder.corners(raw.T, decoder.constants[rows]), logits.float().sigmoid()
    which, class_ids = (scores > conf).nonzero(as_tuple=True)
    order = images[which].argsort(stable=True)
    which, class_ids = which[order], class_ids[order]
    return images[which], boxes[which], scores[which, class_ids], class_ids, rows[which]


def pipeline(name, boxes, logits, spec, size, rules):
    decoder, heads = Decoder(boxes, spec, size), (*boxes, *logits)
    if name == "usual PyTorch":
        return partial(usual, decoder, heads, rules)
    select = partial(_select_sparse, decoder)
    if "compiled" in name:
        compiled = in_cuda_graph(decoder, (*heads, decoder.constants, decoder.bins))
        select = partial(_select_dense, compiled)
    return with_nms(name, select, spec.num_classes, heads, rules)
