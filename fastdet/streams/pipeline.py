"""Decoding, uploading, inference and the caller's own work, all at once, on many files."""

import math
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from itertools import chain

import torch

from fastdet.inference.engine.graphs import When
from fastdet.inference.predictor import Predictor
from fastdet.inference.preprocess import Batch
from fastdet.inference.tiles import TooManyTiles
from fastdet.streams import batching
from fastdet.streams.batching import Gathered, gather
from fastdet.streams.events import End, Event, Frame, FrameSource
from fastdet.threads.cores import usable_cores
from fastdet.threads.crew import Crew, Producer
from fastdet_kernels.errors import FastdetError

_SECONDS_FOR_A_BATCH = 2.0
# Long enough for the cameras of the last batch to offer their newest frames for the next one.
_LIVE_PATIENCE = 0.003
# Still frames without pixels cost little to queue, so decoders go on while the model is busy.
_STILL_FRAMES_AHEAD = 512
# On a GPU, a batch of up to one part in so many of the full size is padded only that far.
_SHORT_BATCHES_IN_A_FULL_ONE = 8


def default_workers() -> int:
    return min(8, max(2, usable_cores()))


def decoder_threads(videos_at_once: int) -> int:
    # More than a fair share, since the last long video of a job has the machine to itself.
    return max(2, 2 * usable_cores() // max(2, videos_at_once))


@dataclass
class Times:
    """The seconds that the model spent waiting for input, working, and waiting for the writer."""

    decoding: float = 0.0
    model: float = 0.0
    writing: float = 0.0
    batches: int = 0
    """How many batches these times cover. The first is left out, since it compiles."""


def run_pipeline(
    predictor: Predictor,
    sources: Iterable[FrameSource],
    workers: int,
    *,
    in_order: bool = False,
    deadline: float = _SECONDS_FOR_A_BATCH,
    bounds_bytes: bool = False,
    live: bool = False,
    skips_still: bool = False,
    times: Times | None = None,
) -> Generator[list[Event], None, None]:
    """The sources' events with their detections, a batch at a time. Each source keeps its order.

    While it waits it gives empty lists, so that the caller can do its own chores.

    Args:
        workers: The number of sources to read at once.
        in_order: Finish each source before the next, in place of mixing their frames.
        deadline: The seconds for which a picture may wait for others to fill its batch.
        bounds_bytes: Make smaller batches where frames keep many pixels.
        live: A batch is whatever has come by the time that the model is free.
        skips_still: The sources leave out still frames, so that many batches go short.
    """
    if live or skips_still:
        predictor.short_size = predictor.batch_size // _SHORT_BATCHES_IN_A_FULL_ONE
    bounds_bytes |= bool(predictor.options.tile)
    size, most_bytes = predictor.batch_size, batching.BATCH_BYTES if bounds_bytes else math.inf

    def weigh(event: Event) -> float:
        if not isinstance(event, Frame):
            return 1
        if event.still and not event.bgr:
            return size / _STILL_FRAMES_AHEAD
        return max(1, event.held_bytes * size // most_bytes)

    with Crew(_LIVE_PATIENCE) if live else Crew() as crew:
        merge = crew.in_order if in_order else crew.interleaved
        producers = (_staged(predictor, source) for source in sources)
        arrivals = merge(producers, workers, size, weigh)
        gathered = gather(arrivals, size, most_bytes, 0 if live else deadline)
        # A feed's CUDA tensors are staged on the default stream, which an upload must then follow.
        uploads = _uploaded(predictor, gathered, own_stream=not live)
        batches = filter(None, uploads) if live else chain.from_iterable(crew.ahead(uploads))
        detected = _detected(predictor, batches, times or Times())
        for results in crew.ahead(detected):
            yield from results or [[]]


def _staged(predictor: Predictor, source: FrameSource) -> Producer[Event]:
    with closing(source.events()) as events:
        for event in events:
            if isinstance(event, Frame) and event.picture is not None:
                try:
                    event.staged, event.picture = predictor.stage(event.picture), None
                except TooManyTiles as error:
                    yield End(source, FastdetError(f"{source.name}: {error}"))
                    return
                if predictor.options.tile:  # The picture then stays whole until it has been run.
                    event.held_bytes = max(event.held_bytes, 3 * math.prod(event.staged.size))
            yield event


@cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all jobs, since PyTorch reuses freed memory only on the stream that allocated it."""
    return torch.cuda.Stream(device)


def _uploaded(
    predictor: Predictor, batches: Producer[Gathered], own_stream: bool
) -> Producer[tuple[Gathered, Batch | None]]:
    device = predictor.engine.device
    stream = _upload_stream(device) if own_stream and device.type == "cuda" else None
    for gathered in filter(None, batches):
        staged = [frame.staged for frame in gathered.frames if frame.staged]
        for frame in gathered.frames:
            frame.staged = None
        if not staged or stream is None:
            batch = predictor.batch(staged) if staged else None
        else:  # On its own stream, the upload overlaps the network.
            with torch.cuda.device(device), torch.cuda.stream(stream):
                batch = predictor.batch(staged)._replace(uploaded=stream.record_event())
        del staged
        yield gathered, batch


def _detected(
    predictor: Predictor, batches: Iterator[tuple[Gathered, Batch | None]], times: Times
) -> Producer[list[Event]]:
    free_since = None  # Until the first batch is done, the time goes to compiling.
    for (events, frames, is_last), batch in batches:
        started = time.perf_counter()
        if batch:
            # A graph is recorded before the first result. Later, the caller's own CUDA calls could
            # clash with that. A lone job of one batch is quicker without one.
            record: When = "never" if free_since else "on repeat" if is_last else "now"
            for frame, found in zip(frames, predictor.run(batch, record, pads=True), strict=True):
                frame.detections = found
        finished = time.perf_counter()
        yield events
        now = time.perf_counter()
        if free_since is not None:
            times.decoding += started - free_since
            times.model += finished - started
            times.writing += now - finished
            times.batches += batch is not None
        if batch or free_since is not None:
            free_since = now
