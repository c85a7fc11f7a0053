"""A predictor that runs each picture as overlapping tiles."""

from collections.abc import Callable, Sequence
from itertools import islice
from threading import Lock
from typing import TypeVar

from fastdet.detections import Detections
from fastdet.inference.engine.engine import Engine
from fastdet.inference.engine.graphs import When
from fastdet.inference.predictor import Predictor
from fastdet.inference.preprocess import Batch, Pixels, Staged
from fastdet.inference.tiles import Rect, check_box_count, cropped, for_each_tile, joined, tiles_of
from fastdet.media.images import AnamorphicPicture, Picture
from fastdet.options import DetectOptions

_Image = TypeVar("_Image")
# A list's pictures are read until their tiles fill this many batches, so that few batches go short.
_BATCHES_AT_ONCE = 4
_READ_AT_ONCE = 4  # Each in a thread. More large pictures would take much memory.


class TiledPredictor(Predictor):
    """Its batches keep whole pictures. Tiles are cut only as they go into the network."""

    def __init__(self, engine: Engine, options: DetectOptions, batch_size: int) -> None:
        super().__init__(engine, for_each_tile(options), batch_size)
        self._picture_options = options

    def stage(self, picture: Pixels) -> Staged:
        staged = Staged(picture, picture.size, None, picture.pixel_aspect)
        self._rects(staged)  # Too many tiles are refused now, while their source is known.
        return staged

    def batch(self, staged: Sequence[Staged]) -> Batch:
        whole = self._stager.whole
        pictures = self._with_room(lambda: [x._replace(image=whole(x.image)) for x in staged])
        return Batch.unmade(pictures)

    def run(self, batch: Batch, record: When = "on repeat", pads: bool = False) -> list[Detections]:
        batch.wait_for_upload(self.engine.device)
        layouts = [self._rects(picture) for picture in batch.kept]
        tiles = [(x, rect) for x, own in zip(batch.kept, layouts, strict=True) for rect in own]
        owners = [picture for picture, own in enumerate(layouts) for _ in own]
        owners_in_batch, boxes, lock = dict[int, list[int]](), [0] * len(layouts), Lock()

        def batch_of(part: slice) -> Batch:
            made = Predictor.batch(self, [self._staged_tile(*tile) for tile in tiles[part]])
            owners_in_batch[id(made)] = owners[part]
            return made

        def run(made: Batch) -> list[Detections]:
            # Padding lets one CUDA graph serve the last, short batch of tiles too.
            results = self._retrying(record, pads or len(tiles) > self.batch_size, made)
            with lock:  # Boxes are counted as they come, so that too many never fill the memory.
                for picture, result in zip(owners_in_batch.pop(id(made)), results, strict=True):
                    boxes[picture] += len(result)
                    check_box_count(boxes[picture], len(layouts[picture]))
            return results

        found = iter(self._in_parts(batch_of, len(tiles), run))
        return [
            joined(list(islice(found, len(rects))), rects, self._picture_options, x.pixel_aspect)
            for x, rects in zip(batch.kept, layouts, strict=True)
        ]

    def predict(
        self, images: Sequence[_Image], read: Callable[[_Image], Pixels]
    ) -> list[Detections]:
        results, staged, tiles = list[Detections](), list[Staged](), 0
        for first in range(0, len(images), _READ_AT_ONCE):
            new = self._staged(images[first : first + _READ_AT_ONCE], read, in_lanes=True)
            staged, tiles = staged + new, tiles + sum(len(self._rects(x)) for x in new)
            if tiles >= _BATCHES_AT_ONCE * self.batch_size or first + len(new) == len(images):
                results += self.run(self.batch(staged))
                staged, tiles = [], 0
        return results

    def _rects(self, picture: Staged) -> tuple[Rect, ...]:
        assert self.options.tile
        return tiles_of(picture.size, int(self.options.tile), picture.pixel_aspect)

    def _staged_tile(self, picture: Staged, rect: Rect) -> Staged:
        tile = cropped(picture.image, rect)
        if isinstance(tile, Picture):
            return self._stager.stage(AnamorphicPicture.of(tile, picture.pixel_aspect))
        return picture._replace(image=tile, size=tile.size)
