"""Short programs that between them launch every kernel at a real size, for compute-sanitizer.

Run one with `python -m bench.workloads NAME FOLDER`. The folder keeps the seeded models.
"""

import sys
from functools import partial
from pathlib import Path

import torch

import fastdet
from bench import inputs
from bench.inputs import DEVICE, SIZE, STREET, TRAINED
from fastdet import ops
from fastdet.ops.backends import uses_triton


def yolo(_):
    for scene, conf in ("typical", 0.25), ("typical", 0.001), ("crowded", 0.25):
        (heads, spec), max_det = inputs.yolo_heads(scene, 2), 300 if conf < 0.25 else 1000
        ops.yolo_detect(heads, spec, SIZE, ops.NmsSettings(max_det=max_det, conf=conf))
    for layout in torch.channels_last, torch.contiguous_format:
        rows = ops.yolo_decode([x.contiguous(memory_format=layout) for x in heads], spec, SIZE)
    ops.non_max_suppression_v5(rows)


def ssd(_):
    heads = inputs.ssd_heads("SSD300 VOC", 5000, 2)
    boxes, scores = ops.ssd_decode(*heads)
    for top_k in None, 20:
        rules = ops.NmsSettings(max_det=200, conf=0.01, top_k_per_class=top_k)
        ops.ssd_detect(*heads, rules)
        ops.padded_nms(boxes, scores[..., 1:], rules)


def anchor_free(_):
    boxes, logits, spec = inputs.anchor_free_heads(2)
    yolox = ops.AnchorFreeSpec(spec.strides, spec.num_classes, 1, "yolox")
    raw, objectness = [x[:, 4:8] for x in boxes], [x.amax(1, keepdim=True) for x in logits]
    for conf in 0.25, 0.001:
        rules = ops.NmsSettings(max_det=300, conf=conf, multi_label=conf < 0.25)
        ops.anchor_free_detect(boxes, logits, spec, (640, 640), rules)
        ops.anchor_free_detect(raw, logits, yolox, (640, 640), rules, objectness=objectness)


def nms(_):
    for count, scene in (1, "dense"), (100, "dense"), (1000, "dense"), (10_001, "wide"):
        boxes, scores, class_ids = inputs.nms_input(count, scene)
        ops.nms(boxes, scores, 0.45)
        ops.batched_nms(boxes, scores, class_ids, 0.45)


# No CUDA graph can be recorded while PyTorch's caching of memory is off.
def detector(name, folder):
    from bench.models import frames, model_file

    fastdet.load(model_file(name, folder), cuda_graphs=False)(frames(2))


def video(_):
    list(fastdet.load(TRAINED, cuda_graphs=False).video(STREET, end=0.5, batch_size=3))


WORKLOADS = {"yolo": yolo, "ssd": ssd, "anchor-free": anchor_free, "nms": nms, "video": video}
WORKLOADS |= {name: partial(detector, name) for name in ("yolov4-tiny", "ssd300")}

if __name__ == "__main__":
    assert uses_triton("auto", DEVICE) == (DEVICE.type == "cuda")
    WORKLOADS[sys.argv[1]](Path(sys.argv[2]))
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
