"""The stages that every family's pipelines share.

A `select` takes the heads and a threshold, and gives the candidates of the whole batch in order of
image: images, boxes, scores, class ids and rows.
"""

from functools import partial

import pytest
import torch
from torchvision.ops import batched_nms


def suppress(boxes, scores, class_ids, rows, rules):
    keep = batched_nms(boxes, scores, class_ids, rules.iou)[: rules.max_det]
    return boxes[keep], scores[keep], class_ids[keep], rows[keep]


def _per_image(select, heads, rules):
    images, *fields = select(heads, rules.conf)
    counts = images.bincount(minlength=len(heads[0])).tolist()
    parts = zip(*(field.split(counts) for field in fields), strict=True)
    return [suppress(*part, rules) for part in parts]


def _once_per_batch(select, num_classes, heads, rules):
    images, boxes, scores, class_ids, rows = select(heads, rules.conf)
    keep = batched_nms(boxes, scores, images * num_classes + class_ids, rules.iou)
    keep = keep[images[keep].argsort(stable=True)]
    counts = images[keep].bincount(minlength=len(heads[0])).tolist()
    fields = (field[keep].split(counts) for field in (boxes, scores, class_ids, rows))
    return [[x[: rules.max_det] for x in image] for image in zip(*fields, strict=True)]


def names(eager_variant, device):
    """The usual pipeline, and the tuned ones with NMS by image or by batch. The fastest counts."""
    contenders = ["usual PyTorch"]
    for way in (eager_variant, "compiled") if device.type == "cuda" else (eager_variant,):
        marks = [pytest.mark.compiles] * (way == "compiled")
        for nms in ("by image", "by batch"):
            contenders.append(pytest.param(f"best PyTorch: {way}, {nms}", marks=marks))
    return contenders


def with_nms(name, select, num_classes, heads, rules):
    if "by batch" in name:
        return partial(_once_per_batch, select, num_classes, heads, rules)
    return partial(_per_image, select, heads, rules)


def in_cuda_graph(function, inputs, **options):
    torch.compiler.reset()  # Drops the graphs of earlier cases, and their recompile count.
    for tensor in inputs:
        torch._dynamo.mark_static_address(tensor)  # Or the graph would copy its input.
    return torch.compile(function, mode="reduce-overhead", **options)


def recorded(function):
    """`function` as a CUDA graph. Each call fills the same outputs."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):  # A recording may not compile or tune.
            function()
    with torch.cuda.graph(graph, stream=stream):
        outputs = function()

    def replay(keep_alive=function):  # The graph reads tensors that only `function` may hold.
        graph.replay()
        return outputs

    return replay
