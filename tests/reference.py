"""Plain, slow PyTorch versions of the ops, simple enough to check by eye."""

import torch


def overlap(box, others, settings):
    extent = float(settings.plus_one)
    low, high = torch.maximum(box[:2], others[:, :2]), torch.minimum(box[2:], others[:, 2:])
    shared = (high - low + extent).clamp(min=0).prod(1)
    areas = (box[2:] - box[:2] + extent).prod() + (others[:, 2:] - others[:, :2] + extent).prod(1)
    iou = torch.where(shared > 0, shared / (areas - shared), 0)
    if settings.diou_exponent is None:
        return iou
    distance = ((box[:2] + box[2:]) / 2 - (others[:, :2] + others[:, 2:]) / 2).square().sum(1)
    outer = torch.maximum(box[2:], others[:, 2:]) - torch.minimum(box[:2], others[:, :2]) + extent
    apart = torch.where(distance > 0, distance / outer.square().sum(1), 0)
    return iou - apart**settings.diou_exponent


def greedy(boxes, scores, class_ids, settings):
    """Indices of the survivors among one image's candidates."""
    order = scores.argsort(descending=True, stable=True)
    if settings.top_k_per_class is not None:
        ranked = class_ids[order]
        ahead = torch.tril(ranked[:, None] == ranked[None, :], -1).sum(1)
        order = order[ahead < settings.top_k_per_class]
    kept = []
    while len(order) and len(kept) < settings.max_det:
        best, order = order[0], order[1:]
        kept.append(int(best))
        rivals = settings.agnostic | (class_ids[order] == class_ids[best])
        measure = overlap(boxes[best], boxes[order[rivals]], settings)
        close = measure >= settings.iou if settings.suppress_equal else measure > settings.iou
        order = order[~rivals.masked_scatter(rivals, close)]
    return torch.tensor(kept, dtype=torch.int64)


def detect(boxes, scores, settings, class_ids=None, objectness=None, class_mask=None):
    """One image's boxes, scores, class ids and rows, from boxes [N, 4] and scores [N, C]."""
    boxes, scores = boxes.float(), scores.float()
    passing = (boxes.isfinite().all(1) & scores.isfinite().all(1))[:, None].expand_as(scores)
    if settings.rank_by_objectness or not settings.multi_label:
        passing = passing & (torch.arange(scores.shape[1]) == scores.argmax(1, keepdim=True))
    if objectness is not None:
        objectness = objectness.float()[:, None]
        passing = passing & objectness.isfinite() & (objectness > settings.conf)
        scores = objectness * (torch.ones_like(scores) if settings.rank_by_objectness else scores)
    rows, columns = (passing & (scores > settings.conf)).nonzero(as_tuple=True)
    scores, labels = scores[rows, columns], columns if class_ids is None else class_ids[rows]
    if class_mask is not None:
        wanted = torch.isin(labels, class_mask.nonzero())
        rows, scores, labels = rows[wanted], scores[wanted], labels[wanted]
    if settings.clip is not None:
        height, width = settings.clip
        boxes = boxes.clamp(min=0).minimum(torch.tensor([width, height, width, height]))
    kept = greedy(boxes[rows], scores, labels, settings)
    return boxes[rows[kept]], scores[kept], labels[kept], rows[kept]


def yolo_decode(heads, spec, input_size):
    size = torch.tensor(input_size[::-1], dtype=torch.float64)
    decoded = []
    for raw, head in zip(heads, spec.heads, strict=True):
        batch, _, height, width = raw.shape
        raw = raw.double().permute(0, 2, 3, 1).reshape(batch, height, width, -1, spec.fields)
        certainty = 1
        if spec.kind == "gaussian":
            certainty = 1 - raw[..., 1:8:2].sigmoid().mean(-1, keepdim=True)
            raw = torch.cat([raw[..., 0:8:2], raw[..., 8:]], -1)
        squashed = raw if spec.kind == "new_coords" else raw.sigmoid()
        growth = 4 * raw[..., 2:4] ** 2 if spec.kind == "new_coords" else raw[..., 2:4].exp()
        classes = {"region": raw[..., 5:].softmax(-1), "region_linear": raw[..., 5:]}
        stride = size / torch.tensor([width, height])
        cells = torch.stack(
            torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy")
        )
        offset = squashed[..., :2] * head.scale_x_y - (head.scale_x_y - 1) / 2
        extent = growth * torch.tensor(head.anchors) * (stride if "region" in spec.kind else 1)
        centre = (cells.permute(1, 2, 0)[:, :, None] + offset) * stride + head.centre_shift * extent
        probabilities = classes.get(spec.kind, squashed[..., 5:]) * certainty
        rows = torch.cat([centre, extent, squashed[..., 4:5], probabilities], -1)
        decoded.append(rows.flatten(1, 3))
    return torch.cat(decoded, 1).float()


def yolo_detect(heads, spec, input_size, settings, content=None, class_mask=None):
    """One `detect` result per image."""
    results = []
    for image, rows in enumerate(yolo_decode(heads, spec, input_size)):
        area = torch.tensor([0.0, 0, 1, 1]) if content is None else content[image]
        size = torch.tensor(input_size[::-1])
        centre, extent = (rows[:, :2] / size - area[:2]) / area[2:], rows[:, 2:4] / size / area[2:]
        boxes = torch.cat([centre - extent / 2, centre + extent / 2], 1)
        results.append(detect(boxes, rows[:, 5:], settings, None, rows[:, 4], class_mask))
    return results


def ssd_decode(locations, logits, spec):
    def rows(heads):
        flat = torch.cat([head.double().permute(0, 2, 3, 1).flatten(1) for head in heads], 1)
        return flat.view(len(flat), len(spec.priors), -1)

    raw, priors = rows(locations), spec.priors.double()
    centre = priors[:, :2] + raw[..., :2] * spec.centre_variance * priors[:, 2:]
    size = priors[:, 2:] * (raw[..., 2:] * spec.size_variance).clamp(max=spec.max_exponent).exp()
    boxes = torch.cat([centre - size / 2, centre + size / 2], -1)
    return boxes.float(), rows(logits).softmax(-1).float()


def ssd_detect(locations, logits, spec, settings, class_mask=None):
    images = zip(*ssd_decode(locations, logits, spec), strict=True)
    return [
        detect(boxes, scores[:, 1:], settings, class_mask=class_mask) for boxes, scores in images
    ]


def anchor_free_decode(boxes, logits, spec, objectness=None):
    """Corners in pixels [B, N, 4], objectness [B, N] and class probabilities [B, N, C]."""

    def rows(heads):
        return torch.cat([head.double().flatten(2).mT for head in heads], 1)

    cells = [
        (x, y, stride)
        for head, stride in zip(boxes, spec.strides, strict=True)
        for y in range(head.shape[2])
        for x in range(head.shape[3])
    ]
    cell, stride = torch.tensor(cells).split(2, 1)
    raw = rows(boxes).unflatten(2, (4, spec.bins))
    values = raw[..., 0] if spec.bins == 1 else (raw.softmax(3) * torch.arange(spec.bins)).sum(3)
    if spec.coding == "yolox":
        centre, size = cell + values[..., :2], values[..., 2:].exp()
        corners = torch.cat([centre - size / 2, centre + size / 2], 2)
    else:
        corners = torch.cat([cell + 0.5 - values[..., :2], cell + 0.5 + values[..., 2:]], 2)
    classes = rows(logits).sigmoid()
    weights = rows(objectness).sigmoid() if objectness else torch.ones_like(classes)
    return (corners * stride).float(), weights[..., 0].float(), classes.float()


def anchor_free_detect(
    boxes, logits, spec, input_size, settings, objectness=None, content=None, class_mask=None
):
    """One `detect` result per image."""
    results, size = [], torch.tensor(input_size[::-1] * 2)
    images = zip(*anchor_free_decode(boxes, logits, spec, objectness), strict=True)
    for image, (corners, weights, classes) in enumerate(images):
        area = torch.tensor([0.0, 0, 1, 1]) if content is None else content[image]
        fractions = (corners / size - area[:2].repeat(2)) / area[2:].repeat(2)
        results.append(detect(fractions, classes, settings, None, weights, class_mask))
    return results
