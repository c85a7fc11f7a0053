"""Pictures to detections, in three steps: stage each picture, batch them, and run the batch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

import cv2
import numpy as np
import torch
from torch import Tensor

from fastdet.detections import Detections
from fastdet.inference.engine.devices import is_lack_of_memory
from fastdet.inference.engine.engine import Engine
from fastdet.inference.engine.graphs import When
from fastdet.inference.postprocess import by_class_conf, check_class_ids, in_pixels
from fastdet.inference.preprocess import Batch, Pixels, Staged
from fastdet.inference.tiles import NOTABLE_SHRINKING
from fastdet.models.network import Forward
from fastdet.ops.unpadded import cached_settings, first_slots, until_room
from fastdet.options import DetectOptions
from fastdet.threads import lanes
from fastdet_kernels.errors import FastdetError
from fastdet_kernels.padded import HostDetections, PaddedDetections, pack, to_host, unpack
from fastdet_kernels.settings import LiveSettings, NmsSettings

_Image = TypeVar("_Image")
_Result = TypeVar("_Result")

_FULL_ENOUGH = 0.75
_NO_NMS = 2.0  # No overlap is above this.


class Predictor:
    """An engine with one call's options. Its three steps may each run in a thread of their own.

    Attributes:
        short_size: If not 0, batches of this size have a CUDA graph too, and need less padding.
    """

    def __init__(self, engine: Engine, options: DetectOptions, batch_size: int) -> None:
        self.engine, self.options, self.batch_size = engine, options, batch_size
        self.model, self.short_size = engine.model, 0
        # Tiles share their batches with the whole picture, so all are padded to the full size.
        form = replace(self.model.input, stride=None) if options.tile else self.model.input
        self._stager, self._most = engine.new_stager(form), self.model.decoder.most_detections
        self._limit = min(options.max_det or self._most, self._most)
        self._rules = {"conf": options.conf, "iou": options.iou, **self.model.decoder.nms_rules}
        if options.agnostic:
            # Even for a model that needs no NMS. A box that fails its own class's threshold must
            # suppress none, so then NMS waits for `by_class_conf`.
            self._rules |= {"agnostic": True, "iou": _NO_NMS if options.class_conf else options.iou}

    @property
    def least_jpeg_side(self) -> int | None:
        """How small a JPEG file may be decoded, or None if it must be decoded in full."""
        return max(self.model.input.size) if self.options.reduce_jpeg else None

    def shrinks_notably(self, size: tuple[int, int]) -> bool:
        """Whether a picture of this size gets no tiles, and shrinks so far that tiles may help."""
        if self.options.tile and max(size) > self.options.tile:
            return False
        sides = zip(size, self.model.input.size, strict=True)
        return any(side > NOTABLE_SHRINKING * seen for side, seen in sides)

    def stage(self, picture: Pixels) -> Staged:
        """What can be done for one picture alone."""
        return self._with_room(partial(self._stager.stage, picture))

    def batch(self, staged: Sequence[Staged]) -> Batch:
        if len(self._by_input_size(staged)) > 1:
            return Batch.unmade(staged)
        return self._with_room(partial(self._stager.batch, staged))

    def run(self, batch: Batch, record: When = "on repeat", pads: bool = False) -> list[Detections]:
        """With `pads`, a short batch is filled up so that a full one's CUDA graph serves it."""
        return self._in_parts(batch.part, len(batch.sizes), partial(self._retrying, record, pads))

    def predict(
        self, images: Sequence[_Image], read: Callable[[_Image], Pixels]
    ) -> list[Detections]:
        """All three steps, for any number of images."""

        def batch_of(part: slice) -> Batch:
            # On a CPU, the parts already have a lane each.
            return self.batch(self._staged(images[part], read, in_lanes=not self.engine.on_cpu))

        return self._in_parts(batch_of, len(images), partial(self._retrying, "on repeat", False))

    def _staged(
        self, images: Sequence[_Image], read: Callable[[_Image], Pixels], in_lanes: bool
    ) -> list[Staged]:
        # Another thread would not be on the CUDA stream that made a tensor.
        threads = None if in_lanes and not any(isinstance(x, Tensor) for x in images) else 1
        return lanes.in_lanes(lambda x: [self.stage(read(x))], images, threads)

    def _by_input_size(self, staged: Sequence[Staged]) -> list[list[int]]:
        """The numbers of the pictures that get each size of input."""
        groups: dict[tuple[int, int], list[int]] = {}
        for number, picture in enumerate(staged):
            groups.setdefault(self._stager.form_for(picture.shown_size).size, []).append(number)
        return [*groups.values()]

    def _each_size_apart(self, record: When, staged: list[Staged]) -> list[Detections]:
        # Such small batches are rarely alike, so they are neither padded nor recorded at once.
        record, results = "never" if record == "now" else record, dict[int, Detections]()
        for numbers in self._by_input_size(staged):
            found = self._retrying(record, False, self.batch([staged[x] for x in numbers]))
            results.update(zip(numbers, found, strict=True))
        return [results[number] for number in range(len(staged))]

    def _with_room(self, allocate: Callable[[], _Result]) -> _Result:
        # The network may hold the memory only for a try that it then gives up, so wait for that.
        for turn in nullcontext(), self.engine.turn:
            try:
                with turn:
                    return allocate()
            except (RuntimeError, MemoryError, cv2.error) as error:
                if not is_lack_of_memory(error):
                    raise
        raise FastdetError(
            f"{self.engine.device}: out of memory for a batch's pictures. Lower the batch size or "
            "the input size"
        )

    def _in_parts(
        self,
        batch_of: Callable[[slice], Batch],
        count: int,
        run: Callable[[Batch], list[Detections]],
    ) -> list[Detections]:
        size, at_once = self.engine.part_size(max(1, min(count, self.batch_size)))
        parts = lanes.even_parts(count, size, at_once)
        return lanes.in_lanes(
            lambda part: run(batch_of(part)), parts, at_once, self.engine.is_compiled
        )

    def _retrying(self, record: When, pads: bool, batch: Batch) -> list[Detections]:
        """Run in smaller parts after a lack of memory, and in fp32 after an overflow."""
        if batch.input_size is None:
            return self._each_size_apart(record, [batch.kept[x] for x in batch.source.tolist()])
        engine, results = self.engine, list[Detections]()
        while (done := len(results)) < len(batch.sizes):
            part = batch.part(slice(done, done + engine.most_that_fit))
            size = len(part.sizes)
            try:
                if pads and engine.has_graphs:
                    size = self._padded_size(size, record)
                    part = part.part(slice(size))
                    if record == "now" and 0 < self.short_size < size:
                        # A job records graphs only at its first batch, so the short one is due too.
                        few = part.part(slice(self.short_size))
                        engine.in_safe_precision(
                            partial(self._detect, few, self.short_size, record)
                        )
                results += engine.in_safe_precision(partial(self._detect, part, size, record))
                continue
            except (RuntimeError, MemoryError) as error:
                if not is_lack_of_memory(error, size):
                    raise
            engine.make_room(size)  # Only now has the traceback let go of the activations.
        engine.note_that_it_fitted()
        return results

    def _padded_size(self, pictures: int, record: When) -> int:
        """The size of the CUDA graph that takes the first of so many pictures.

        Several short batches do less work than a full one that is mostly padding. With that, a
        feed that once fell behind would never catch up.
        """
        is_sparse = pictures <= _FULL_ENOUGH * self.batch_size
        is_short = is_sparse and self.short_size and record != "now"
        return min(self.short_size if is_short else self.batch_size, self.engine.most_that_fit)

    def _detect(
        self, batch: Batch, size: int, record: When, forward: Forward, dtype: torch.dtype
    ) -> list[Detections] | None:
        """None if the heads held NaN or infinity, so that a detection may be missing."""
        batch.wait_for_upload(self.engine.device)
        slots, first = first_slots(self._limit), None
        if self.engine.has_graphs and forward.recordable:
            heads, first = self._through_graph(batch, size, record, forward, dtype, slots)
        else:
            pixels = batch.render(batch.source, dtype, forward.padded_channels)
            sparing = forward.run_for_conf
            heads = sparing(pixels, self.options.conf) if sparing else forward.run(pixels)

        def with_slots(count: int) -> tuple[list[Detections] | None, bool]:
            padded = first if first and count == slots else None
            padded = padded or to_host(
                self._decode(heads, batch, self._settings(count), batch.content, self._mask)
            )
            if self.model.decoder.network_numbers_classes:
                check_class_ids(padded, self.model.names)
            if self.options.class_conf:
                padded = by_class_conf(padded, self.options, self._rules.get("diou_exponent"))
            found, counts = in_pixels(padded, batch.sizes, self.model.names)
            # Boxes that are dropped take slots too, so a full buffer can hold under the limit.
            pairs = zip(found or (), counts, strict=False)
            return found, any(used == count and len(x) < self._limit for x, used in pairs)

        found = until_room(with_slots, slots, self._most)
        return found and [x if len(x) <= self._limit else x[: self._limit] for x in found]

    def _through_graph(
        self,
        batch: Batch,
        size: int,
        record: When,
        forward: Forward,
        dtype: torch.dtype,
        slots: int,
    ) -> tuple[list[Tensor], HostDetections]:
        """The heads, and the first try at their detections, which comes back in one copy."""
        settings, count = self._settings(slots), len(batch.sizes)

        def work(inputs: Sequence[Tensor | None]) -> list[Tensor]:
            source, content, mask, thresholds = inputs
            assert source is not None
            heads = forward.run(batch.render(source, dtype, forward.padded_channels))
            live = LiveSettings.of(settings, thresholds)
            return [pack(self._decode(heads, batch, live, content, mask)), *heads]

        thresholds = self.engine.constant(settings.conf, settings.overlap_limit)
        inputs = *batch.padded_inputs(size), self._mask, thresholds
        packed, *heads = self.engine.run_graph(
            (dtype, slots, batch.input_size, settings.agnostic), work, inputs, record
        )
        return [x[:count] for x in heads] if size > count else heads, unpack(packed)

    def _decode(
        self,
        heads: Sequence[Tensor],
        batch: Batch,
        settings: NmsSettings,
        content: Tensor | None,
        mask: Tensor | None,
    ) -> PaddedDetections:
        size, backend = batch.input_size, self.engine.backend
        assert size
        return self.model.decoder.detect(heads, size, settings, content, mask, backend)

    def _settings(self, slots: int) -> NmsSettings:
        return cached_settings(max_det=slots, **self._rules)

    @cached_property
    def _mask(self) -> Tensor | None:
        if self.options.classes is None:
            return None
        mask = np.isin(np.arange(len(self.model.names)), self.options.classes)
        return torch.from_numpy(mask).to(self.engine.device)
