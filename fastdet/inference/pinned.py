"""Staging for Triton: the thread that decodes a picture also copies it into pinned memory.

A batch then costs a few copies to the device that the host does not wait for, and a table whose
rows differ from picture to picture only in their addresses.
"""

import threading
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdet.inference.preprocess import Batch, Pixels, Staged, Stager
from fastdet.media.images import Picture
from fastdet.media.planes import YuvLayout, YuvPlanes
from fastdet.models.model import InputFormat
from fastdet.options import Backend
from fastdet_kernels.gpu.preprocess import ADDRESSES, render, table_row
from fastdet_kernels.sampling import ByteImage, sampling_of
from fastdet_kernels.yuv import YuvImage

# One thread's pictures lie side by side in a block, so that one copy takes several.
_PICTURES_IN_A_BLOCK, _LARGEST_BLOCK = 32, 32 << 20


class _Slot(NamedTuple):
    block: Tensor
    start: int
    end: int
    layout: YuvLayout | tuple[int, ...]
    """For an RGB or grey picture, its shape."""


def _host_memory(shape: tuple[int, ...], dtype: torch.dtype, target: torch.device) -> Tensor:
    """PyTorch keeps freed pinned memory, and reuses it only after its copies have finished."""
    if target.type != "cuda":
        return torch.empty(shape, dtype=dtype, device="cpu")
    with torch.cuda.device(target):  # Or pinning could start a context on another GPU.
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


class _Blocks(threading.local):
    def __init__(self, device: torch.device) -> None:
        self._device, self._used, self._bytes = device, 0, np.empty(0, np.uint8)

    def fill(self, buffers: Sequence[np.ndarray], layout: YuvLayout | tuple[int, ...]) -> _Slot:
        length = sum(map(len, buffers))
        if self._used + length > len(self._bytes):
            size = max(length, min(_PICTURES_IN_A_BLOCK * length, _LARGEST_BLOCK))
            self._block = _host_memory((size,), torch.uint8, self._device)
            self._bytes, self._used = self._block.numpy(), 0
        start = self._used
        self._used = end = start + length
        np.concatenate(buffers, out=self._bytes[start:end])  # This lets other threads run.
        return _Slot(self._block, start, end, layout)


class PinnedStager(Stager):
    """Makes batches whose source is the table of Triton's preprocessing kernel."""

    def __init__(self, form: InputFormat, device: torch.device, backend: Backend) -> None:
        super().__init__(form, device, backend)
        self._blocks = _Blocks(device)

    def whole(self, picture: Pixels) -> Picture | YuvImage:
        """The picture goes to the device once, however much its tiles overlap."""
        if isinstance(picture, YuvPlanes):
            memory = torch.from_numpy(np.concatenate(picture.buffers)).to(self._device)
            return picture.layout.image(*memory.split(picture.layout.lengths))
        if isinstance(picture.pixels, Tensor):
            return Picture(picture.pixels.to(self._device), picture.color)
        pixels = torch.from_numpy(np.require(picture.pixels, requirements=["C", "W"])).to(
            self._device
        )
        return Picture(pixels.flip(2) if picture.color == "bgr" else pixels, "rgb")

    def batch(self, staged: Sequence[Staged]) -> Batch:
        if any(picture.floats is not None for picture in staged):
            return super().batch([x._replace(image=_as_image(x.image)) for x in staged])
        form, sizes = self.form_for(staged[0].shown_size), [picture.size for picture in staged]
        uploads, addresses = self._upload([x.image for x in staged if isinstance(x.image, _Slot)])
        rows, offsets, address_of_next = [], [], iter(addresses).__next__
        for image, *_ in staged:
            if isinstance(image, _Slot):
                rows.append(_row_at_address_zero(image.layout, form))
                offsets.append([address_of_next()])
            elif isinstance(image, YuvImage):  # A tile of `whole`, whose planes share a storage.
                rows.append(_row(image, form))
                offsets.append([image.y.untyped_storage().data_ptr()])
            else:
                uploads.append(image := image.to(self._device))
                rows.append(_row(image, form))
                offsets.append([image.untyped_storage().data_ptr()])
        table = _host_memory((len(rows), len(rows[0])), torch.int64, self._device)
        table.numpy()[:] = rows
        table.numpy()[:, ADDRESSES] += offsets
        source = table.to(self._device, non_blocking=True)
        rendered = partial(render, form.size, form.channels, style=form.style)
        return Batch(source, rendered, sizes, form.size, self._content(staged, form), uploads)

    def _upload(self, slots: Sequence[_Slot]) -> tuple[list[Tensor], list[int]]:
        """Tensors on the device that hold the slots, and the address of each slot there."""
        by_block: dict[int, list[_Slot]] = {}
        for slot in slots:
            by_block.setdefault(id(slot.block), []).append(slot)
        uploads, origins = [], {}
        for key, own in by_block.items():
            start, end = min(slot.start for slot in own), max(slot.end for slot in own)
            uploads.append(own[0].block[start:end].to(self._device, non_blocking=True))
            origins[key] = uploads[-1].data_ptr() - start
        return uploads, [origins[id(slot.block)] + slot.start for slot in slots]

    def _keep_planes(self, planes: YuvPlanes) -> _Slot:
        return self._blocks.fill(planes.buffers, planes.layout)

    def _keep_array(self, pixels: np.ndarray) -> _Slot:
        return self._blocks.fill([pixels.reshape(-1)], pixels.shape)


def _viewed(memory: Tensor, layout: YuvLayout | tuple[int, ...]) -> ByteImage:
    if isinstance(layout, YuvLayout):
        return layout.image(*memory.split(layout.lengths))
    return memory.view(layout)


def _as_image(image: _Slot | ByteImage) -> ByteImage:
    if isinstance(image, _Slot):
        return _viewed(image.block[image.start : image.end], image.layout)
    return image


def _row(image: ByteImage, form: InputFormat) -> np.ndarray:
    """The image's row of the table, with addresses that count from its storage's start."""
    sampling = sampling_of(image, form.size, form.letterbox, False, form.style.placement)
    addresses = [int(x.tensor.storage_offset()) for x in sampling.planes]
    return np.array(table_row(sampling, addresses), np.int64)


@lru_cache(maxsize=256)
def _row_at_address_zero(layout: YuvLayout | tuple[int, ...], form: InputFormat) -> np.ndarray:
    length = sum(layout.lengths) if isinstance(layout, YuvLayout) else int(np.prod(layout))
    return _row(_viewed(torch.empty(length, dtype=torch.uint8, device="meta"), layout), form)
