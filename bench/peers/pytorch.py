"""Whole PyTorch pipelines, from BGR frames on the host to each frame's detections on the host.

They run fastdet's graph in plain PyTorch, whose batch norm is already folded.
"""

from dataclasses import replace
from functools import lru_cache, partial

import cv2
import numpy as np
import torch

from bench.peers import ssd, yolo
from bench.peers.common import in_cuda_graph, recorded, with_nms
from fastdet.graph.graph import Step
from fastdet.graph.nodes import Convolution
from fastdet.ops import NmsSettings, YoloSpec

RULES = NmsSettings(max_det=1000, conf=0.25, iou=0.45)


class _UsersConv(Convolution):
    """Plain `conv2d`, in which cuDNN rounds fp32 to TF32 by default. fastdet's own refuses TF32."""

    def products(self, x, bias=None):
        _, stride, padding, dilation = self.window
        return torch.conv2d(x, self.kernel, bias, stride, padding[:2], dilation, self.groups)


def users_network(model, device, dtype=torch.float32):
    """The model's network as a user of PyTorch would run it."""
    graph = model.network.to(device, dtype)
    steps = {
        index: Step(_UsersConv(**vars(node)) if isinstance(node, Convolution) else node, sources)
        for index, (node, sources) in graph.steps.items()
    }
    graph = replace(graph, steps=steps)
    graph(torch.zeros(1, *graph.input, device=device, dtype=dtype))  # Not under `torch.compile`.
    return graph


def _on_host(results):
    """Each image's rows of box, score and class, with one copy."""
    boxes, scores, class_ids, _ = map(torch.cat, zip(*results, strict=True))
    rows = torch.column_stack([boxes, scores, class_ids]).cpu()
    return rows.split([len(result[0]) for result in results])


def _decoder(model, network, device):
    if not isinstance(model.spec, YoloSpec):
        return partial(ssd.decode, model.spec.priors)
    heads = network(torch.zeros(1, 3, *model.input.size, device=device))
    return yolo.Decoder(heads, model.spec, model.input.size)


def usual(model, device):
    """Eager fp32 under PyTorch's default settings, and one image at a time after the network."""
    network, size = users_network(model, device), model.input.size
    if isinstance(model.spec, YoloSpec):
        decoder = _decoder(model, network, device)
        finish = lambda heads, rules: yolo.usual(decoder, decoder(heads), rules)  # noqa: E731
    else:
        finish = partial(ssd.usual, model.spec.priors)

    @torch.inference_mode()
    def detect(frames):
        resized = [cv2.cvtColor(cv2.resize(x, size[::-1]), cv2.COLOR_BGR2RGB) for x in frames]
        batch = torch.from_numpy(np.stack(resized)).to(device).permute(0, 3, 1, 2) / 255
        return _on_host(finish(network(batch), RULES))

    return detect


@lru_cache(maxsize=1)
def _tuned(detector, count, compiled):
    """A function from frames to every row's box and scores on the device, and its decoder."""
    model, device, size = detector.model, detector.device, detector.size
    on_gpu, network = device.type == "cuda", users_network(model, device)
    decoder, dtype = _decoder(model, network, device), torch.float16 if on_gpu else torch.float32
    network = users_network(model, device, dtype)
    staging = torch.empty(count, *size, 3, dtype=torch.uint8, pin_memory=on_gpu)
    pixels = torch.zeros_like(staging, device=device)
    autotuning = partial(torch.backends.cudnn.flags, enabled=True, benchmark=True)

    def dense(pixels):
        return decoder(network((pixels.flip(3).permute(0, 3, 1, 2) / 255).to(dtype)))

    forward = partial(in_cuda_graph(dense, [pixels], fullgraph=True) if compiled else dense, pixels)
    if on_gpu and not compiled:
        with autotuning():
            forward = recorded(forward)

    def run(frames):
        for slot, frame in zip(staging.numpy(), frames, strict=True):
            cv2.resize(frame, size[::-1], slot)
        pixels.copy_(staging, non_blocking=True)
        with autotuning():
            return forward()

    return run, decoder


def best(detector, count, variant):
    """Pinned uploads; then normalising, an autotuned fp16 network and decode in a CUDA graph."""
    run, decoder = _tuned(detector, count, "compiled" in variant)
    is_yolo = isinstance(decoder, yolo.Decoder)
    select = partial(yolo.select_dense, decoder) if is_yolo else ssd.select_dense

    @torch.no_grad()
    def detect(frames):
        return _on_host(with_nms(variant, select, len(detector.names), run(frames), RULES)())

    return detect
