"""Pictures of any size to one batch of network input."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fastdet import ops
from fastdet.media.images import Picture
from fastdet.media.planes import YuvPlanes
from fastdet.models.model import InputFormat
from fastdet.options import Backend, Color
from fastdet_kernels.errors import FastdetError
from fastdet_kernels.sampling import GREY_BITS, GREY_WEIGHTS, Area, area_of, shown_size
from fastdet_kernels.yuv import YuvImage

Pixels = Picture | YuvPlanes

_CONVERSIONS = {
    ("bgr", 3, 3): cv2.COLOR_BGR2RGB,
    ("bgr", 3, 1): cv2.COLOR_BGR2GRAY,
    ("rgb", 3, 1): cv2.COLOR_RGB2GRAY,
}
_BLACK = torch.zeros(1, 1, 1, dtype=torch.uint8, device="cpu")


class Staged(NamedTuple):
    """A picture that is ready for its batch."""

    image: Any
    """RGB, grey or YUV bytes, in the form that its stager's `batch` reads."""
    size: tuple[int, int]
    """The picture's own (height, width)."""
    floats: Tensor | None = None
    """Resized pixels that must not be rounded. The image then only holds their place."""
    pixel_aspect: float = 1.0
    """The width of the picture's own pixels over their height."""

    @property
    def shown_size(self) -> tuple[int, int]:
        """The (height, width) whose shape the picture has in a letterbox."""
        return shown_size(self.size, self.pixel_aspect)


class Batch(NamedTuple):
    source: Tensor
    """Something for each picture, on the device: its pixels, number or row of Triton's table."""
    render: Callable[[Tensor, torch.dtype, int | None], Tensor]
    """Turns a source into the network's [B, C, H, W]. That can be part of a CUDA graph.

    It may pad the channels with zeros, to the number that it is given.
    """
    sizes: list[tuple[int, int]]
    """Each picture's own (height, width)."""
    input_size: tuple[int, int] | None
    """None if the pictures need several. `source` then numbers the `Staged` ones that are kept."""
    content: Tensor | None
    """Where each letterboxed picture lies in the input, as `yolo_detect` takes it."""
    kept: Sequence[Any] = ()
    """The memory that a table points to, or the `Staged` pictures that are not yet batched."""
    uploaded: torch.cuda.Event | None = None
    """Marks the end of the upload, if that runs on a stream of its own."""

    @staticmethod
    def unmade(staged: Sequence[Staged]) -> "Batch":
        """Pictures that have to be sorted or cut before they can be batched."""
        numbers, sizes = torch.arange(len(staged), device="cpu"), [x.size for x in staged]
        return Batch(numbers, lambda x, *_: x, sizes, None, None, staged)

    def pixels(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.render(self.source, dtype, None)

    def part(self, part: slice) -> "Batch":
        if len(self.sizes[part]) == len(self.sizes):
            return self
        content = None if self.content is None else self.content[part]
        return self._replace(source=self.source[part], sizes=self.sizes[part], content=content)

    def padded_inputs(self, size: int) -> tuple[Tensor, Tensor | None]:
        """`source` and `content`, with the last picture repeated until there are `size`."""

        def padded(x: Tensor) -> Tensor:
            missing = size - len(x)
            return torch.cat([x, x[-1:].expand(missing, *x.shape[1:])]) if missing else x

        return padded(self.source), None if self.content is None else padded(self.content)

    def wait_for_upload(self, device: torch.device) -> None:
        """Make the device's current stream wait. The host does not."""
        if self.uploaded is not None:
            self.uploaded.wait(torch.cuda.current_stream(device))


class Stager:
    """Makes batches whose source is their pixels. `stage` may run in many threads at once."""

    def __init__(self, form: InputFormat, device: torch.device, backend: Backend) -> None:
        self._form, self._device, self._backend = form, device, backend

    def form_for(self, shown: tuple[int, int]) -> InputFormat:
        """The input that a picture of this size gets. A batch's pictures must all get the same."""
        return _for_picture(self._form, shown) if self._form.stride else self._form

    def stage(self, picture: Pixels) -> Staged:
        """An array is resized now. That is quicker than copying it whole, and frees its memory."""
        shown = shown_size(picture.size, aspect := picture.pixel_aspect)
        if (form := self.form_for(shown)).channels not in (1, 3):
            raise FastdetError(
                f"images need a network with 1 or 3 channels, and this one has {form.channels}. "
                "Build its input yourself, and call `decode`"
            )
        staged = partial(Staged, size=picture.size, pixel_aspect=aspect)
        if isinstance(picture, YuvPlanes):
            return staged(self._keep_planes(picture))
        pixels = picture.pixels
        size, kept_size = _staged_sizes(shown, form)
        # The kernel would take a tensor's pixels for square ones.
        in_floats = form.float_resize or (aspect != 1 and isinstance(pixels, Tensor))
        if in_floats and pixels.dtype in (np.uint8, torch.uint8):
            pixels = pixels / 255 if isinstance(pixels, Tensor) else pixels / np.float32(255)
        if not isinstance(pixels, Tensor):
            if pixels.dtype == np.uint8:
                pixels = _resize_array(pixels, picture.color, kept_size, form.channels)
                return staged(self._keep_array(pixels))
            pixels = torch.from_numpy(_resize_array(pixels, picture.color, size, form.channels))
        elif pixels.is_floating_point():
            pixels = resize_floats(pixels, size, form.channels)
        else:
            return staged(pixels)
        return staged(_BLACK.expand(*kept_size, 1), floats=pixels)

    def whole(self, picture: Pixels) -> Picture | YuvImage:
        """A picture at its full size, in the form from which tiles are best cut as views."""
        if isinstance(picture, YuvPlanes):
            return picture.layout.image(*map(torch.from_numpy, picture.buffers))
        return picture

    def batch(self, staged: Sequence[Staged]) -> Batch:
        sizes, pictures = [picture.size for picture in staged], list(staged)
        form = self.form_for(staged[0].shown_size)
        rest = sizes, form.size, self._content(staged, form)
        if not (form.style.planar and self._device.type == "cpu"):
            return Batch(self._pixels(pictures, form), lambda x, dtype, _: x.to(dtype), *rest)

        # ONNX Runtime reads this input in place. A lane that makes its own part finds it in its
        # cache and reuses the memory, where batches that wait in a queue each need fresh pages.
        def render(numbers: Tensor, dtype: torch.dtype, _: int | None) -> Tensor:
            return self._pixels([pictures[number] for number in numbers.tolist()], form).to(dtype)

        return Batch(torch.arange(len(pictures), device="cpu"), render, *rest)

    def _pixels(self, staged: Sequence[Staged], form: InputFormat) -> Tensor:
        pixels = ops.preprocess(
            [picture.image for picture in staged], form.size, letterbox=form.letterbox,
            channels=form.channels, style=form.style, device=self._device, backend=self._backend,
        )  # fmt: skip
        for index, picture in enumerate(staged):
            if (floats := picture.floats) is not None:
                (top, left), (rows, columns), _ = _area(picture.shown_size, form)
                area = pixels[index].narrow(1, top, rows).narrow(2, left, columns)
                area.copy_((floats.flip(2) if form.style.bgr else floats).permute(2, 0, 1))
                if form.style.white != 1:
                    area.mul_(form.style.white)
        return pixels

    def _keep_planes(self, planes: YuvPlanes) -> Any:
        return planes.layout.image(*map(torch.from_numpy, planes.buffers))

    def _keep_array(self, pixels: np.ndarray) -> Any:
        return torch.from_numpy(pixels)

    def _content(self, staged: Sequence[Staged], form: InputFormat) -> Tensor | None:
        if not form.letterbox:
            return None
        areas = np.divide([_area(x.shown_size, form).content for x in staged], form.size[::-1] * 2)
        return torch.from_numpy(areas.astype(np.float32)).to(self._device)


_for_picture = lru_cache(maxsize=64)(InputFormat.for_picture)


@lru_cache(maxsize=64)
def _area(size: tuple[int, int], form: InputFormat) -> Area:
    return area_of(size, form.size, form.letterbox, form.style.placement)


@lru_cache(maxsize=64)
def _staged_sizes(size: tuple[int, int], form: InputFormat) -> tuple[tuple[int, int], ...]:
    """A picture's size in the input, and the size at which the kernel is given it.

    YOLOX's rounding can leave a picture a pixel short on its long side. The kernel would resize
    that a second time, so it gets such a picture whole.
    """
    fitted = _area(size, form).size
    return fitted, fitted if _area(fitted, form).size == fitted else size


def _resize_array(
    pixels: np.ndarray, color: Color, size: tuple[int, int], channels: int
) -> np.ndarray:
    # OpenCV would first copy all of an image whose channels are reversed, or stored apart.
    if pixels.strides[2] < 0:
        pixels, color = pixels[..., ::-1], "rgb" if color == "bgr" else "bgr"
    conversion = _CONVERSIONS.get((color, pixels.shape[2], channels))
    resize = partial(cv2.resize, dsize=size[::-1], interpolation=cv2.INTER_LINEAR)
    is_planar = pixels.strides[2] > pixels.strides[1]
    resized = cv2.merge([*map(resize, np.moveaxis(pixels, 2, 0))]) if is_planar else resize(pixels)
    return (resized if conversion is None else cv2.cvtColor(resized, conversion)).reshape(*size, -1)


def resize_floats(pixels: Tensor, size: tuple[int, int], channels: int) -> Tensor:
    """OpenCV's bilinear resize, for RGB floats that are on a GPU."""
    planes = pixels.permute(2, 0, 1)[None]
    resized = functional.interpolate(planes, size, mode="bilinear")[0].permute(1, 2, 0)
    if resized.shape[2] > channels:
        red, green, blue = (resized[..., i : i + 1] * w for i, w in enumerate(GREY_WEIGHTS))
        resized = (red + green + blue) / 2**GREY_BITS
    return resized
