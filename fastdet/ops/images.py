"""Images to a network's input."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastdet.ops.arguments import check_tensor
from fastdet.ops.tracing import kernels_for
from fastdet.options import Backend, Color, check_choice, checked_size
from fastdet_kernels.errors import FastdetError
from fastdet_kernels.sampling import DARKNET_STYLE, ByteImage, InputStyle, Placement
from fastdet_kernels.yuv import Matrix, YuvImage


def preprocess(
    images: Sequence[ByteImage] | Tensor,
    size: tuple[int, int],
    *,
    color: Color = "rgb",
    letterbox: bool = False,
    channels: int = 3,
    style: InputStyle = DARKNET_STYLE,
    device: str | torch.device | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Resize as OpenCV does, into float32 [B, channels, *size]: by default RGB, from 0 to 1.

    Args:
        images: uint8 [H, W, 1 or 3] tensors or `YuvImage`s, of any sizes.
        color: The channel order of the tensors.
        letterbox: Keep each image's shape, by default centred on a fill of 0.5.
        style: Another family's placement, fill, scale, channel order and memory layout.
        device: Of the result. By default, the first image's.
    """
    size, listed = checked_size("size", size), list(images)
    check_choice("color", color, Color)
    if channels not in (1, 3):
        raise FastdetError(f"channels: expected 1 or 3, got {channels!r}")
    if style is not DARKNET_STYLE:
        style = _checked_style(style)
    devices = [_checked_device(f"images[{index}]", image) for index, image in enumerate(listed)]
    target = torch.device(device or (devices[0] if devices else "cpu"))
    kernels = kernels_for(backend, target)
    if not listed:
        return torch.empty(0, channels, *size, dtype=torch.float32, device=target)
    return kernels.preprocess(listed, size, int(channels), letterbox, color == "bgr", style, target)


def _checked_style(style: InputStyle) -> InputStyle:
    """`style` with the plain types that kernels take."""
    if not isinstance(style, InputStyle):
        raise FastdetError(f"style: expected an InputStyle, got {type(style).__name__}")
    placement, fill, white, bgr, planar = style
    check_choice("style.placement", placement, Placement)
    if not (0 <= fill <= 255 and white > 0):
        raise FastdetError(f"style: expected a fill from 0 to 255 and white above 0, got {style}")
    return InputStyle(placement, float(fill), float(white), bool(bgr), bool(planar))


def _checked_device(name: str, image: ByteImage) -> torch.device:
    if not isinstance(image, YuvImage):
        check_tensor(name, image, ("H", "W", "C"), "uint8")
        if not image.numel() or image.shape[2] not in (1, 3):
            raise FastdetError(f"{name}: expected shape [H, W, 1 or 3], got {list(image.shape)}")
        return image.device
    check_tensor(f"{name}.y", image.y, ("H", "W"), "uint8")
    if not image.y.numel():
        raise FastdetError(f"{name}.y: expected some pixels, got shape {list(image.y.shape)}")
    halved = tuple((length + 1) // 2 for length in image.y.shape)
    check_tensor(f"{name}.u", image.u, halved, "uint8")
    check_tensor(f"{name}.v", image.v, halved, "uint8")
    check_choice(f"{name}.matrix", image.matrix, Matrix)
    if not 0 < image.pixel_aspect < math.inf:
        raise FastdetError(
            f"{name}.pixel_aspect: expected a positive number, got {image.pixel_aspect}"
        )
    return image.y.device
