"""SSD heads to detections. `heads` are the locations, then the logits."""

from functools import lru_cache, partial
from types import SimpleNamespace

import torch
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.ssd import SSD

from bench.peers.common import in_cuda_graph, suppress, with_nms


def flatten(heads, num_rows):
    halves = heads[: len(heads) // 2], heads[len(heads) // 2 :]
    joined = (torch.cat([x.permute(0, 2, 3, 1).flatten(1) for x in half], 1) for half in halves)
    return [x.view(len(x), num_rows, -1).float() for x in joined]


def _corners(raw, priors):
    centre = priors[:, :2] + raw[..., :2] * 0.1 * priors[:, 2:]
    half = priors[:, 2:] * (raw[..., 2:] * 0.2).exp() / 2
    return torch.cat([centre - half, centre + half], -1)


def decode(priors, heads):
    locations, logits = flatten(heads, len(priors))
    return _corners(locations, priors), logits.softmax(2)


def usual(priors, heads, rules):
    results = []
    for boxes, scores in zip(*decode(priors, heads), strict=True):
        rows, class_ids = (scores[:, 1:] > rules.conf).nonzero(as_tuple=True)
        results.append(suppress(boxes[rows], scores[rows, class_ids + 1], class_ids, rows, rules))
    return results


def _candidates(scores, conf):
    """Thresholding on the background first spares most rows the comparison of every class."""
    images, rows = (scores[..., 0] < 1 - conf).nonzero(as_tuple=True)
    classes = scores[images, rows, 1:]
    which, class_ids = (classes > conf).nonzero(as_tuple=True)
    return images[which], classes[which, class_ids], class_ids, rows[which]


def select_dense(decoded, conf):
    boxes, scores = decoded
    images, scores, class_ids, rows = _candidates(scores, conf)
    return images, boxes[images, rows], scores, class_ids, rows


def _select_sparse(priors, heads, conf):
    """Decode only the boxes of the candidates."""
    locations, logits = flatten(heads, len(priors))
    images, scores, class_ids, rows = _candidates(logits.softmax(2), conf)
    return images, _corners(locations[images, rows], priors[rows]), scores, class_ids, rows


@lru_cache(maxsize=1)
def _compiled_decoder(priors, heads):
    return in_cuda_graph(lambda heads: decode(priors, heads), (*heads, priors))


def pipeline(name, heads, priors, rules):
    if name == "torchvision's SSD":
        return _torchvision_pipeline(heads, priors, rules)
    if name == "usual PyTorch":
        return partial(usual, priors, heads, rules)
    select = partial(_select_sparse, priors)
    if "compiled" in name:
        decoder = _compiled_decoder(priors, tuple(heads))
        select = lambda heads, conf: select_dense(decoder(heads), conf)  # noqa: E731
    num_classes = 4 * heads[-1].shape[1] // heads[len(heads) // 2 - 1].shape[1]
    return with_nms(name, select, num_classes, heads, rules)


def _torchvision_pipeline(heads, priors, rules):
    """Its SSD's own method, which clips, keeps each class's best 400, and returns dicts."""
    model = SimpleNamespace(
        box_coder=BoxCoder(weights=(10.0, 10.0, 5.0, 5.0)),
        score_thresh=rules.conf,
        nms_thresh=rules.iou,
        topk_candidates=400,
        detections_per_img=rules.max_det,
    )
    anchors, batch = _corners(torch.zeros_like(priors), priors), len(heads[0])

    def run():
        locations, logits = flatten(heads, len(priors))
        outputs = {"bbox_regression": locations, "cls_logits": logits}
        return SSD.postprocess_detections(model, outputs, [anchors] * batch, [(1, 1)] * batch)

    return run
