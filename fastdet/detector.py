"""Images in, detections out."""

import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from fastdet.detections import Detections
from fastdet.files import StrPath
from fastdet.inference.engine.engine import Engine
from fastdet.inference.predictor import Predictor
from fastdet.inference.tiled import TiledPredictor
from fastdet.media.choice import FrameChoice, ValueRange, checked_range
from fastdet.media.images import Encoded, Image, as_picture
from fastdet.models.class_choice import Classes, Conf, chosen_classes, thresholds_of
from fastdet.models.model import Model
from fastdet.models.network import Forward
from fastdet.ops.arguments import check_tensor
from fastdet.options import (
    DEFAULT_CONF,
    DEFAULT_IOU,
    MOST_IN_A_BATCH,
    MOST_WORKERS,
    Backend,
    Color,
    DetectOptions,
    Precision,
    check_choice,
    check_count,
)
from fastdet.streams.feeds import image_feed, is_feed, open_feeds
from fastdet.streams.video_frames import VideoFrame, detect_feeds, detect_videos
from fastdet.threads import openmp
from fastdet_kernels.errors import FastdetError

_Result = TypeVar("_Result")


class Detector:
    """A model on a device. Make one with `fastdet.load`.

    Attributes:
        names: The class names.
        size: The (height, width) of the network's input. With `rect`, a picture's may be smaller.
        batch_size: How many images or frames go through the network together.
    """

    def __init__(
        self,
        model: Model,
        device: torch.device,
        precision: Precision,
        backend: Backend,
        cuda_graphs: bool = True,
    ) -> None:
        model = replace(model, decoder=model.decoder.to(device))
        self.model, self.names, self.size = model, model.names, model.input.size
        self.device, self.backend = device, backend
        self._engine = Engine(model, device, precision, backend, cuda_graphs)
        self.cuda_graphs, self._checked_size = cuda_graphs, self.size
        self.batch_size = model.batch_size or self._engine.default_batch_size()

    def __reduce__(self) -> tuple[Any, ...]:
        # The engine's locks, graphs and packed weights are made afresh.
        arguments = self.model, self.device, self.precision, self.backend, self.cuda_graphs
        return Detector, arguments, {"batch_size": self.batch_size}

    def __repr__(self) -> str:
        (height, width), classes = self.size, len(self.names)
        size = f"{'up to ' * bool(self.model.input.stride)}{height}x{width}"
        way = f", in {self.runs_in}" if self.runs_in else ""
        return f"<Detector: {classes} classes, {size}, {self.precision} on {self.device}{way}>"

    @property
    def runs_in(self) -> str | None:
        """For an ONNX file or a module, which can run in two ways: what runs it, and why."""
        if self.model.not_lowered or "layout" not in self.model.reading:
            return self.model.not_lowered
        if self._engine.runner == "PyTorch":
            return f"PyTorch, because no kernels of fastdet's run {self.precision} on {self.device}"
        layout = self.model.reading["layout"]
        return f"{self._engine.runner}, because fastdet knows its layers and its {layout} decode"

    @overload
    def __call__(
        self, images: list[Any] | tuple[Any, ...], conf: Conf = ..., iou: float = ...,
        max_det: int | None = ..., classes: Classes = ..., color: Color = ...,
        *, value_range: ValueRange | None = ..., tile: int | None = ..., reduce_jpeg: bool = ...,
        agnostic: bool = ...,
    ) -> list[Detections]: ...  # fmt: skip
    @overload
    def __call__(
        self, images: Image, conf: Conf = ..., iou: float = ...,
        max_det: int | None = ..., classes: Classes = ..., color: Color = ...,
        *, value_range: ValueRange | None = ..., tile: int | None = ..., reduce_jpeg: bool = ...,
        agnostic: bool = ...,
    ) -> Detections: ...  # fmt: skip
    def __call__(
        self,
        images: Image | list[Any] | tuple[Any, ...],
        conf: Conf = DEFAULT_CONF,
        iou: float = DEFAULT_IOU,
        max_det: int | None = None,
        classes: Classes = None,
        color: Color = "bgr",
        *,
        value_range: ValueRange | None = None,
        tile: int | None = None,
        reduce_jpeg: bool = False,
        agnostic: bool = False,
    ) -> Detections | list[Detections]:
        """Detect objects in an image, or in each of a list of images of any sizes.

        Args:
            images: A path, the bytes of an image file, a PIL image, a NumPy [H, W, C] array or an
                RGB [C, H, W] tensor.
            conf: Keep scores above this. {"person": 0.5, "*": 0.25} gives classes their own.
            iou: Drop a box that overlaps a better one of its class by more than this.
            max_det: Keep only each image's best. By default there is no limit.
            classes: The names or numbers of the classes to keep.
            color: The channel order of NumPy arrays.
            value_range: The values of black and white, in images of more than 8 bits.
            tile: Also look at overlapping squares of this many pixels, to find small objects.
            reduce_jpeg: Decode large JPEG files at a fraction of their size, which is faster.
            agnostic: Boxes suppress each other whatever their classes.
        """
        check_choice("color", color, Color)
        options = self.options(conf, iou, max_det, classes, tile, reduce_jpeg, agnostic)
        predictor = self.predictor(options)
        read = partial(
            as_picture,
            color=color,
            value_range=checked_range(value_range),
            least_side=predictor.least_jpeg_side,
        )
        listed = images if isinstance(images, list | tuple) else [images]
        results = predictor.predict(listed, read)
        return results if listed is images else results[0]

    def video(
        self,
        source: StrPath | Iterable[StrPath] | Iterable[Image],
        conf: Conf = DEFAULT_CONF,
        iou: float = DEFAULT_IOU,
        max_det: int | None = None,
        classes: Classes = None,
        *,
        stride: int = 1,
        fps: float | None = None,
        start: float = 0.0,
        end: float | None = None,
        track: int | None = None,
        value_range: ValueRange | None = None,
        tile: int | None = None,
        agnostic: bool = False,
        skip_still: bool = False,
        batch_size: int | None = None,
        workers: int = 1,
        color: Color = "bgr",
    ) -> Generator[VideoFrame, None, None]:
        """The frames of one or several videos, lazily and in order, with their detections.

        A source is a file, a named pipe, "-" for standard input, a camera's address, or an
        iterable of images. Only a camera drops frames, when the model falls behind.

        If a file is damaged or unreadable, a FastdetError follows all the frames that did decode.

        Args:
            stride: Take the frames whose index divides by this.
            fps: Take the first frame of each 1 / fps seconds.
            start: In seconds.
            end: In seconds, and not included.
            track: Which picture track, from 0. A file with several needs it.
            value_range: The values of black and white, in grey video of more than 8 bits.
            tile: Also look at overlapping squares of this many pixels, to find small objects.
            agnostic: Boxes suppress each other whatever their classes.
            skip_still: Where nothing has changed, repeat the last detections and skip the network.
            workers: Files to decode at once. Above 1, their frames are interleaved.
            color: The channel order of NumPy arrays, in an iterable of images.
        """
        sources = [source] if isinstance(source, str | PathLike) else source
        if (
            not isinstance(sources, Iterable)
            or isinstance(source, Encoded)
            or getattr(source, "ndim", 4) != 4
        ):
            raise FastdetError(
                "source: expected the path of a video file, a camera's address or an iterable of "
                f"images, got {type(source).__name__}"
            )
        check_choice("color", color, Color)
        batch_size = self.batch_size if batch_size is None else batch_size
        check_count("batch_size", batch_size, MOST_IN_A_BATCH)
        check_count("workers", workers, MOST_WORKERS)
        options = self.options(conf, iou, max_det, classes, tile, agnostic=agnostic)
        predictor = self.predictor(options, batch_size)
        choice = FrameChoice(stride, fps, start, end, track, value_range)
        rest: Iterator[Any] = iter(sources)
        first = list(islice(rest, 1))
        if first and not isinstance(first[0], str | PathLike):
            return detect_feeds(
                predictor, [image_feed(chain(first, rest), color, choice)], skip_still
            )
        named = [*first, *rest]
        if any(map(is_feed, named)):
            return detect_feeds(predictor, open_feeds(named, choice, warnings.warn), skip_still)
        return detect_videos(predictor, list(map(Path, named)), choice, workers, skip_still)

    @property
    def precision(self) -> Precision:
        """The network's precision. It becomes fp32 if a lower one keeps overflowing."""
        return self._engine.precision

    @property
    def graph_replays(self) -> int:
        """The number of batches that a CUDA graph has run."""
        return self._engine.graph_replays

    def options(
        self,
        conf: Conf,
        iou: float,
        max_det: int | None,
        classes: Classes,
        tile: int | None = None,
        reduce_jpeg: bool = False,
        agnostic: bool = False,
    ) -> DetectOptions:
        """A call's settings, checked against this model."""
        lowest, each = thresholds_of(conf, self.names, DEFAULT_CONF)
        chosen = chosen_classes(classes, self.names)
        return DetectOptions(lowest, iou, max_det, chosen, tile, reduce_jpeg, bool(agnostic), each)

    def predictor(self, options: DetectOptions, batch_size: int | None = None) -> Predictor:
        kind = TiledPredictor if options.tile else Predictor
        return kind(self._engine, options, batch_size or self.batch_size)

    def decode(self, batch: Tensor) -> Tensor:
        """Every prediction for float [B, C, H, W] input from 0 to 1, as `ops.yolo_decode` gives.

        A Darknet input may have any size that the network fits. For SSD, objectness is 1.
        A network that takes values from 0 to 255 is given those. For YOLOX, they are BGR.
        """
        if isinstance(batch, np.ndarray):
            batch = torch.from_numpy(batch.copy())
        decoder = self.model.decoder
        return self.on_heads(
            batch,
            lambda heads: decoder.decode(heads, (batch.shape[2], batch.shape[3]), self.backend),
        )

    def on_heads(self, batch: Tensor, finish: Callable[[list[Tensor]], _Result]) -> _Result:
        """`finish` the raw heads for the input that `decode` takes, once they are finite."""
        check_tensor("batch", batch, ("B", self.model.input.channels, "H", "W"))
        if (size := (batch.shape[2], batch.shape[3])) != self._checked_size:
            if self.model.check_size:
                self.model.check_size(size)
            self._checked_size = size

        def if_finite(forward: Forward, dtype: torch.dtype) -> _Result | None:
            with openmp.sharing_threads():  # PyTorch's ops come before and after.
                heads = forward.run(batch.to(self.device, dtype))
            # One NaN or infinity spoils a sum, which is faster than testing each value.
            # The input counts too, since a fused ReLU can turn NaN into 0.
            sums = [x.sum(dtype=torch.float32).to(self.device) for x in (batch, *heads)]
            return finish(heads) if torch.stack(sums).isfinite().all() else None

        return self._engine.in_safe_precision(if_finite)
