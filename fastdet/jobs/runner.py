"""Running sources through the pipeline into their writers. A bad source does not stop the rest."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass

from fastdet.files import OnFailure, SourceError, is_disk_full
from fastdet.inference.predictor import Predictor
from fastdet.interrupts import stop_if_interrupted
from fastdet.jobs.decoding import DrawingRoom, SourceReader
from fastdet.jobs.feed_writer import LiveSource
from fastdet.jobs.parts import Part
from fastdet.jobs.sources import JobSource
from fastdet.jobs.tally import RecordCounts, Tally
from fastdet.jobs.writers import MakeWriter
from fastdet.media.choice import FrameChoice
from fastdet.store.drawings import draw_record
from fastdet.store.records import Record, make_records, still_record
from fastdet.streams.events import Begin, End, Event, Frame
from fastdet.streams.feeds import prepare_feeds
from fastdet.streams.files import damage_message
from fastdet.streams.pipeline import decoder_threads, default_workers, run_pipeline
from fastdet_kernels.errors import FastdetError

_SECONDS_BETWEEN_UPDATES = 0.2
_CORES_PER_DECODER = 4  # A decoder's own threads keep about so many busy.


@dataclass(frozen=True)
class RunOptions:
    """How a job reads its sources, and where their results go."""

    choice: FrameChoice
    make_writer: MakeWriter
    workers: int | None
    """The number of files to decode at once, if the user gave one."""
    in_order: bool
    """Each file's records come before the next one's, as printing needs."""
    draws: bool
    skips_still: bool = False
    draws_labels: bool = True

    def decoders(self, cores: int, on_gpu: bool) -> int:
        """How many decoders a process with so many cores should use on a lone video."""
        decoding_is_the_limit = on_gpu or self.skips_still
        useful = min(default_workers(), cores // _CORES_PER_DECODER) * decoding_is_the_limit
        return self.workers or max(1, useful)


class Runner:
    """Runs files or feeds on one predictor, and keeps the job's `tally`."""

    def __init__(
        self,
        predictor: Predictor,
        options: RunOptions,
        on_failure: OnFailure,
        update: Callable[[Tally], None],
    ) -> None:
        self.tally = Tally()
        self._predictor, self._options = predictor, options
        self._on_failure, self._update = on_failure, update
        self._open: set[SourceReader] = set()
        self._names = predictor.model.names

    def run(self, sources: Sequence[JobSource]) -> Generator[Record, None, None]:
        """Run the sources, and yield each new record once it is written.

        A source that fails is reported. A full disk, a failure of the model or a signal raises.
        """
        options = self._options
        feeds = [source.feed for source in sources if isinstance(source, LiveSource)]
        if feeds:
            prepare_feeds(self._predictor, feeds)
        workers = len(feeds) or min(options.workers or default_workers(), len(sources)) or 1
        videos = sum(source.is_video for source in sources)
        threads = decoder_threads(1 if options.in_order else min(workers, videos))
        # In order, one encoder works at a time anyway.
        room = DrawingRoom() if options.draws and not options.in_order else None
        least_side, updated = self._predictor.least_jpeg_side, 0.0

        def opened(source: JobSource) -> SourceReader:
            writer = options.make_writer(source)
            reader = SourceReader(
                writer, options.choice, options.skips_still, threads, room, least_side
            )
            self._open.add(reader)
            return reader

        batches = run_pipeline(
            self._predictor, map(opened, sources), workers,
            in_order=options.in_order and not feeds, bounds_bytes=options.draws, live=bool(feeds),
            # Feeds come at their own pace, so the times would show no limit.
            skips_still=options.skips_still, times=None if feeds else self.tally.times,
        )  # fmt: skip
        try:
            for events in batches:
                yield from self._write_batch(events)
                stop_if_interrupted()
                if (now := time.monotonic()) > updated + _SECONDS_BETWEEN_UPDATES:
                    updated = now
                    self._update(self.tally)
        finally:
            batches.close()
            for reader in self._open:
                reader.writer.close()
            if feeds:  # Their job usually ends by Ctrl-C, and still gets a summary.
                self.tally.videos += sum(reader.has_new_results for reader in self._open)
                self.tally.dropped = sum(feed.dropped for feed in feeds)
                self._update(self.tally)
        self._update(self.tally)

    def _write_batch(self, events: list[Event]) -> Iterator[Record]:
        frames = [event for event in events if isinstance(event, Frame)]
        for feed in {x.source.feed for x in frames if x.source.feed}:
            feed.received()
        detected = [
            (x.source.writer.label, x.index, x.time, x.detections)
            for x in frames
            if x.detections is not None
        ]
        records, written = iter(make_records(detected)), {frame.source for frame in frames}
        for event in events:
            if isinstance(event, Frame):
                if event.still:
                    record = still_record(event.source.last_detected, event.index, event.time)
                else:
                    record = event.source.last_detected = event.extra or next(records)
                if self._write(event, record):
                    yield record
            elif isinstance(event, Begin):
                self._begin(event)
            else:
                self._end(event)
            stop_if_interrupted()
        # A silent camera's file has to be finished on time too.
        for reader in [x for x in self._open.copy() if x.feed or x in written]:
            try:
                reader.writer.flush()
            except FastdetError as error:
                reader.write_error = _unless_disk_is_full(error)

    def _begin(self, event: Begin) -> None:
        reader, choice, tally = event.source, self._options.choice, self.tally
        writer, source = reader.writer, reader.writer.source
        rate, seconds, _ = writer.info = event.info
        if reader.pending is not None:
            return
        whole, until = (source.whole, source.until) if isinstance(source, Part) else (source, None)
        since = writer.after.time if writer.after else 0
        reader.pending = choice.expected(rate, until.time if until else seconds, since)
        tally.frames_pending += reader.pending
        tally.video_bytes_met += source.video_bytes
        if seconds:
            tally.measured_bytes += whole.video_bytes
            tally.measured_frames += choice.expected(rate, seconds)

    def _write(self, frame: Frame, record: Record) -> bool:
        """Write and count a frame's record. Returns whether it is a new result of this run."""
        reader, tally = frame.source, self.tally
        if reader.write_error:
            return False
        try:
            writer, labels, drawn = reader.writer, self._options.draws_labels, None
            if frame.bgr and writer.keeps_pictures:
                writer.offer_picture(record, frame.bgr)
            if frame.bgr and (writer.draws or not writer.keeps_pictures):
                drawn = draw_record(record, self._names, frame.bgr(), labels)
            writer.write(record, drawn)
        except FastdetError as error:
            reader.write_error = _unless_disk_is_full(error)
            return False
        if reader.pending:
            reader.pending, tally.frames_pending = reader.pending - 1, tally.frames_pending - 1
        # The frame after a part's end is for the next part to count.
        is_own = reader.writer.counted_until < frame.index <= reader.writer.until
        if not is_own or (frame.extra and not frame.bgr):
            return False
        tally.count(RecordCounts.of(record), self._predictor)
        if frame.time is None:
            tally.further_pages += reader.has_new_results
            tally.images += not reader.has_new_results
        reader.has_new_results = True
        return True

    def _end(self, event: End) -> None:
        reader, writer, tally = event.source, event.source.writer, self.tally
        error, is_part = reader.write_error or event.error, isinstance(writer.source, Part)
        is_new = reader.has_new_results or writer.counted_until >= 0
        for counts, repeats in writer.discarded.items():
            tally.count(counts, self._predictor, -repeats)
        try:
            writer.flush()
            if not error:
                writer.finish()
                tally.skipped += not is_new and not is_part
                tally.videos += is_new and writer.source.is_video and not is_part
        except FastdetError as failure:
            error = error or failure
        writer.close()
        self._open.remove(reader)
        tally.files_met += not is_part
        tally.images_met += not writer.source.is_video
        tally.frames_pending -= reader.pending or 0
        tally.video_bytes_met += writer.source.video_bytes * (reader.pending is None)
        path = reader.name
        if error:
            error = _unless_disk_is_full(error)
            if not is_part:  # The whole video runs after its parts, and meets the same fault.
                self._on_failure(SourceError(str(error), path))
        elif writer.damage:
            damage = writer.damage
            message = damage_message(path, damage) if writer.source.is_video else damage
            self._on_failure(SourceError(message, path))


def _unless_disk_is_full(error: FastdetError) -> FastdetError:
    if is_disk_full(error):
        raise FastdetError(f"{error}. Make room, and run the same command to go on") from error
    return error
