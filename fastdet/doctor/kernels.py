"""Each Triton kernel beside its portable twin, on small seeded inputs."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastdet import ops
from fastdet.options import Backend


def kernel_checks(device: torch.device, triton: bool) -> Iterator[tuple[str, str, bool]]:
    """Each kernel's name, its times or its error, and whether it passed.

    Without `triton`, the portable kernels are only run and timed.
    """
    for name, call in _calls(device).items():
        try:
            expected, seconds = _timed(partial(call, backend="torch"), device)
            line, same = f"portable {1000 * seconds:.3f} ms", True
            if triton:
                found, seconds = _timed(partial(call, backend="triton"), device)
                same = all(map(_agree, found, expected))
                speed = f"{1000 * seconds:.3f} ms" if device.type == "cuda" else "interpreted"
                line += f", Triton {speed}: {'the same' if same else 'DIFFERENT'}"
        except Exception as error:  # Showing these is the point.
            line, same = f"FAILED: {error!r:.300}", False
        yield name, line, same


def _timed(call: Callable[[], Any], device: torch.device) -> tuple[list[Tensor], float]:
    for _ in range(2):  # The first compiles.
        started, result = time.perf_counter(), call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return [result] if isinstance(result, Tensor) else list(result), time.perf_counter() - started


def _agree(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found, expected, 1e-4, 1e-4)


def _calls(device: torch.device) -> dict[str, Callable[..., Any]]:
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    rules, corners = ops.NmsSettings(max_det=50, conf=0.6), 50 * noise(2, 100, 2)
    boxes, scores = torch.cat([corners, corners + 40], 2), noise(2, 100, 3).sigmoid()
    yolo = [noise(2, 16, 7, 5)], ops.YoloSpec((ops.YoloHead(((30, 60), (60, 40))),), 3), (224, 160)
    ssd = [noise(2, 8, 6, 6)], [2 * noise(2, 8, 6, 6)], ops.SsdSpec(noise(72, 4).sigmoid())
    y, u, v = ((255 * noise(*x).sigmoid()).byte() for x in ((36, 64), (18, 32), (18, 32)))
    x, bias = noise(2, 16, 9, 9).contiguous(memory_format=torch.channels_last), noise(16)
    # As a network leaves them on a GPU, where they are read 16 bytes at a time.
    bins, logits = (noise(2, 7, 5, n).half().permute(0, 3, 1, 2) for n in (64, 16))
    anchor_free = [bins], [logits], ops.AnchorFreeSpec((32,), 16), yolo[2]

    def epilogue(backend: Backend, pooled: bool) -> Any:
        expected = functional.mish(x + bias[:, None, None])
        expected = torch.max_pool2d(expected, 2) if pooled else expected
        if backend == "torch":
            return expected
        from fastdet_kernels.gpu import epilogue as kernels

        out = torch.zeros_like(expected, memory_format=torch.channels_last)
        if pooled:
            kernels.pooled_epilogue(x, bias, "mish", 2, (2, 2), (0, 0), kernels.Targets(out))
        else:
            kernels.epilogue(x, bias, "mish", None, kernels.Targets(out))
        return out

    def joining(backend: Backend) -> Any:
        """A C2f block's pass: all of it goes into a join, and half of it to the next layer."""
        expected = functional.silu(x + bias[:, None, None]) + x
        if backend == "torch":
            return functional.pad(expected, (0, 0, 0, 0, 8, 0)), expected[:, 8:]
        from fastdet_kernels.gpu import epilogue as kernels

        join, half = (x.new_zeros(2, 9, 9, n).permute(0, 3, 1, 2) for n in (24, 8))
        kernels.epilogue(x, bias, "swish", x, kernels.Targets(half, join[:, 8:], 8))
        return join, half

    return {
        "preprocess": partial(ops.preprocess, [ops.YuvImage(y, u, v)], (24, 40), letterbox=True),
        "epilogue": partial(epilogue, pooled=False),
        "pooling": partial(epilogue, pooled=True),
        "joining": joining,
        "yolo_decode": partial(ops.yolo_decode, *yolo),
        "yolo_detect": partial(ops.yolo_detect, *yolo, rules),
        "anchor_free_detect": partial(ops.anchor_free_detect, *anchor_free, rules),
        "ssd_decode": partial(ops.ssd_decode, *ssd),
        "ssd_detect": partial(ops.ssd_detect, *ssd, rules),
        "padded_nms": partial(ops.padded_nms, boxes, scores, rules),
        "nms": partial(ops.nms, boxes[0], scores[0, :, 0], 0.45),
    }
